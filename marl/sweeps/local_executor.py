"""Runs groups of jobs on this machine, each in its own process."""

from collections import deque
from collections.abc import Sequence
from functools import partial

import cloudpickle

from marl.sweeps.job import FinishCallback
from marl.sweeps.job_group import JobGroup
from marl.training.processes.pool import describe_worker_exit, run_in_workers
from marl.training.processes.worker import Channel

LOG_TAIL_LINES = 20


def run_in_processes(
    groups: Sequence[JobGroup], max_concurrent: int, threads: int, on_finished: FinishCallback
) -> None:
    """Run `groups` in order. On Ctrl-C or SIGTERM, start no more, and wait until the active ones have checkpointed.

    Args:
        groups: The jobs of each process.
        max_concurrent: The maximum number of worker processes.
        threads: The number of threads of each worker.
        on_finished: Called for each job that succeeds or fails, but not for one that is interrupted.
    """
    memory_fraction = 1 / min(max_concurrent, len(groups))
    worker_jobs = [_GroupWorkerJob(group, threads, memory_fraction, on_finished) for group in groups]
    run_in_workers(deque(worker_jobs), max_concurrent=max_concurrent, threads=threads)


class _GroupWorkerJob:
    """The `WorkerJob` for a `JobGroup`. Each message is the name of a job that has ended, with its error or None."""

    def __init__(self, group: JobGroup, threads: int, memory_fraction: float, on_finished: FinishCallback) -> None:
        self.log_path = group.jobs[0].log_path
        self._group = group
        self._worker_function = partial(_execute_group, group, threads, memory_fraction)
        self._on_finished = on_finished
        self._unreported_jobs = {job.name: job for job in group.jobs}

    def serialize_function(self) -> bytes:
        return cloudpickle.dumps(self._worker_function)

    def handle_message(self, message: tuple[str, str | None]) -> None:
        job_name, error = message
        self._on_finished(self._unreported_jobs.pop(job_name), error)

    def handle_exit(self, exit_code: int) -> None:
        for job in self._unreported_jobs.values():
            summary = describe_worker_exit(exit_code, memory_parameters="jobs or buffer_size")
            log_lines = self._group.jobs[0].read_log_lines()[-LOG_TAIL_LINES:]
            self._on_finished(job, "\n".join([summary, "", *log_lines]))


def _execute_group(group: JobGroup, threads: int, memory_fraction: float, channel: Channel) -> None:
    group.train_runs(threads, memory_fraction, on_finished=lambda job, error: channel.send_message((job.name, error)))
