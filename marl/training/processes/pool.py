"""Runs jobs on this machine, each in its own process.

A `concurrent.futures` process pool is not used, because one killed worker breaks the whole pool, and because each of
its workers imports the user's main script again.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol, cast

from marl.training.processes.worker import STOP, write_message
from marl.training.signals import DeferredStop

POLL_INTERVAL_SECONDS = 0.1
MAX_PROCESSES_PER_GPU = 4
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")
_SIGKILL = 9  # The signal module has no SIGKILL on Windows.


class WorkerJob(Protocol):
    """The parent's side of the work of one process."""

    @property
    def log_path(self) -> Path | None:
        """The file to which the worker's output is appended. With None it goes to this process's stderr."""

    def serialize_function(self) -> bytes:
        """Return the pickled function that the worker calls with its `Channel`."""

    def handle_message(self, message: Any) -> object:
        """Process a message of the worker, and return the reply for `Channel.request_reply`."""

    def handle_exit(self, exit_code: int) -> None:
        """Called after the worker's last message, unless the pool is stopping."""


def count_available_cores() -> int:
    """Return the number of cores that this process may use, which under SLURM is less than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def make_thread_variables(threads: int) -> dict[str, str]:
    """Return the environment variables that limit a worker to `threads` threads."""
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


def make_import_path_variables() -> dict[str, str]:
    """Return the environment variables with which a worker on this machine can import whatever this process can."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def describe_worker_exit(exit_code: int, memory_parameters: str) -> str:
    """Return the error message for a worker that died. `memory_parameters` names what to lower after SIGKILL."""
    cause = f"signal {-exit_code}: {signal.strsignal(-exit_code)}" if exit_code < 0 else f"exit code {exit_code}"
    hint = f" If memory ran out, lower {memory_parameters}." if exit_code == -_SIGKILL else ""
    return f"The worker died ({cause}).{hint}"


def run_in_workers(
    pending_jobs: deque[WorkerJob],
    *,
    max_concurrent: int,
    threads: int,
    print_message: Callable[[str], None] = lambda _: None,
) -> None:
    """Run jobs in order. On Ctrl-C or SIGTERM, start no more, and wait until the active ones have checkpointed.

    Args:
        pending_jobs: The jobs to run. A job may append further ones when it exits.
        max_concurrent: The maximum number of worker processes.
        threads: The number of threads of each worker.
        print_message: Acknowledges a signal.
    """
    events: _EventQueue = queue.SimpleQueue()
    workers: list[_Worker] = []
    try:
        with DeferredStop(print_message) as stop:
            while workers or (pending_jobs and not stop.requested_signal):
                if stop.requested_signal:
                    for worker in workers:
                        worker.request_stop()
                elif pending_jobs and len(workers) < max_concurrent:
                    workers.append(_Worker(pending_jobs.popleft(), threads, events))
                    continue
                try:
                    worker, event = events.get(timeout=POLL_INTERVAL_SECONDS)
                except queue.Empty:
                    continue
                if event is not None:
                    worker.dispatch_message(*event)
                    continue
                workers.remove(worker)
                exit_code = worker.close()
                if not stop.requested_signal:
                    worker.job.handle_exit(exit_code)
    finally:
        for worker in workers:
            worker.close()


type _EventQueue = queue.SimpleQueue[tuple[_Worker, tuple[Any, bool] | None]]
"""Holds each message of each worker with whether it needs a reply, and then None for the worker's exit."""


class _Worker:
    """A running worker process, and a thread that moves its messages to `events`."""

    def __init__(self, job: WorkerJob, threads: int, events: _EventQueue) -> None:
        self.job = job
        self._is_stop_requested = False
        payload = job.serialize_function()
        # With -m, __main__ would be one of marl's files, so the tracer would not guard a scenario that was pickled from
        # the user's __main__.
        command = [sys.executable, "-P", "-c", "from marl.training.processes import worker; worker.main()"]
        environment = os.environ | make_thread_variables(threads) | make_import_path_variables()
        if job.log_path is not None:
            job.log_path.parent.mkdir(parents=True, exist_ok=True)
        with nullcontext() if job.log_path is None else job.log_path.open("ab") as log_file:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log_file, env=environment
            )
        self._stdin = cast(BinaryIO, self._process.stdin)
        threading.Thread(target=self._read_messages, args=(events,), daemon=True).start()
        write_message(self._stdin, payload)

    def _read_messages(self, events: _EventQueue) -> None:
        try:
            with cast(BinaryIO, self._process.stdout) as stdout, suppress(EOFError, pickle.UnpicklingError):
                while True:
                    events.put((self, pickle.load(stdout)))
            self._process.wait()
        finally:
            events.put((self, None))

    def dispatch_message(self, message: Any, needs_reply: bool) -> None:
        reply = self.job.handle_message(message)
        if needs_reply:
            write_message(self._stdin, (reply,))

    def request_stop(self) -> None:
        if not self._is_stop_requested:
            self._is_stop_requested = True
            write_message(self._stdin, STOP)

    def close(self) -> int:
        """Kill the process if it is still running, and return its exit code."""
        self._process.kill()
        with suppress(OSError):
            self._stdin.close()
        return self._process.wait()
