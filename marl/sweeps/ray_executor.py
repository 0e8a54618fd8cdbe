"""Runs jobs on Ray."""

import dataclasses
import logging
import math
import os
import socket
import tempfile
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from marl.errors import UsageError
from marl.sweeps.job import FinishCallback
from marl.sweeps.job_group import JobGroup
from marl.training.processes.pool import count_available_cores, make_import_path_variables, make_thread_variables
from marl.training.signals import DeferredStop

log = logging.getLogger("marl")
MAX_RETRIES = 3
POLL_INTERVAL_SECONDS = 0.2
CONNECT_TIMEOUT_SECONDS = 10
OBJECT_STORE_BYTES = 100 * 2**20
"""Only pickled jobs pass through Ray's object store, which by default reserves 30% of the memory."""
LOCAL_ONLY_VARIABLES = {
    # Despite its name, this also binds Ray to the loopback interface on Linux.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@contextmanager
def connect_to_cluster(address: str, cpus: int | None = None) -> Iterator[None]:
    """Connect to a Ray cluster for the duration of the context.

    Args:
        address: The cluster's address, `"auto"`, or `"local"` to start one that makes no external connections.
        cpus: The number of CPUs of a local cluster, by default all available ones.
    """
    with ExitStack() as stack:
        if address == "local":
            stack.enter_context(patch.dict(os.environ, LOCAL_ONLY_VARIABLES | make_import_path_variables()))
        import ray

        if ray.is_initialized():
            if address != "auto":
                raise UsageError("This process has already joined a Ray cluster. To use that one, give ray='auto'.")
        elif address == "local":
            stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            stack.callback(ray.shutdown)
            _start_local_cluster(cpus or count_available_cores())
        else:
            stack.callback(ray.shutdown)
            _join_cluster(address)
        yield


def _start_local_cluster(cpus: int) -> None:
    import ray

    # Even with the dashboard and usage statistics off, Ray starts an API server that queries the metadata addresses of
    # three cloud providers, and no option disables that. Detecting TPUs can query them too.
    with patch("ray._private.services.start_api_server", return_value=("", None)):
        try:
            ray.init(
                "local",
                num_cpus=cpus,
                resources={"TPU": 0},
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.WARNING,
            )
        except Exception as error:  # If one of its processes dies, Ray raises a bare Exception and only logs the cause.
            log_directory = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray")
            raise OSError(
                f"Ray did not start ({error}). Its logs are under {log_directory}. A sweep on one machine also works "
                "without Ray."
            ) from error


def _join_cluster(address: str) -> None:
    import ray

    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        if port.isdigit():  # Fail quickly, since ray.init retries an unreachable address for minutes.
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError, OverflowError) as error:
        raise UsageError(
            f"Could not join a Ray cluster at {address!r} ({error}). Give the HOST:PORT that `ray start --head` "
            "printed, or 'local' to start one."
        ) from error


def check_cluster(output_directory: Path, *, cpus: int, gpus: float, can_autoscale: bool) -> None:
    """Raise `UsageError` if no node can run a job, or if one that can has no write access to `output_directory`.

    Args:
        output_directory: The sweep's directory, which must exist.
        cpus: The CPUs that each job reserves.
        gpus: The GPUs that each job reserves.
        can_autoscale: Whether a suitable node may join later. If so, having none is only a warning.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = [
        node
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU", 0) >= cpus and node["Resources"].get("GPU", 0) >= gpus
    ]
    if not nodes:
        message = f"No Ray node has the {cpus} CPUs and {gpus:g} GPUs that each run requests."
        if not can_autoscale:
            raise UsageError(f"{message} Lower cpus or gpus.")
        log.warning("%s The sweep waits for one to join.", message)

    # A new file with a unique name distinguishes shared storage from a local directory with the same path.
    probe_path = output_directory / f".visible-{uuid.uuid4().hex}"
    probe_path.touch()
    try:
        check_access: Any = ray.remote(num_cpus=0)(lambda path: os.access(path, os.W_OK))
        strategies = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        futures = [
            check_access.options(scheduling_strategy=strategy).remote(str(probe_path)) for strategy in strategies
        ]
        results = ray.get(futures)
    finally:
        probe_path.unlink()
    failed_hosts = [
        node["NodeManagerHostname"] for node, can_write in zip(nodes, results, strict=True) if not can_write
    ]
    if failed_hosts:
        raise UsageError(
            f"The Ray nodes {', '.join(failed_hosts)} cannot write to {output_directory}. Set out to a directory on "
            "storage that all nodes share, under the same path."
        )


def count_workers(*, cpus: int, gpus: float) -> int:
    """Return how many workers with these reservations the connected cluster can run at once, which may be 0."""
    import ray

    worker_count = 0
    for resources in (node["Resources"] for node in ray.nodes() if node["Alive"]):
        gpu_limit = resources.get("GPU", 0) * math.floor(1 / gpus) if gpus else math.inf
        worker_count += int(min(resources.get("CPU", 0) // cpus, gpu_limit))
    return worker_count


def run_on_ray(
    groups: Sequence[JobGroup], *, max_concurrent: int, cpus: int, gpus: float, on_finished: FinishCallback
) -> None:
    """Run `groups` on the connected cluster. On Ctrl-C or SIGTERM, wait until the active ones have checkpointed.

    Ray restarts a job whose worker was killed, and `train` then resumes it. A job that raises is not retried.

    Args:
        groups: The jobs of each worker.
        max_concurrent: The maximum number of submitted groups.
        cpus: The CPUs that each group reserves, and its number of threads.
        gpus: The GPUs that each group reserves. With 0, jobs train on the CPU.
        on_finished: Called for each job that succeeds or fails, but not for one that is interrupted.
    """
    import ray

    # With max_calls=1 each group gets a new worker process, so its memory and GPU are freed when it ends.
    execute_remotely = ray.remote(
        num_cpus=cpus,
        num_gpus=gpus,
        max_calls=1,
        max_retries=MAX_RETRIES,
        runtime_env={"env_vars": make_thread_variables(cpus)},
    )(_execute_group)
    pending = deque(groups)
    running: dict[ray.ObjectRef, JobGroup] = {}
    with DeferredStop() as stop:
        while running or (pending and not stop.requested_signal):
            while pending and len(running) < max_concurrent and not stop.requested_signal:
                group = pending.popleft()
                running[execute_remotely.options(name=group.jobs[0].name).remote(group, cpus, gpus)] = group
            if stop.requested_signal:
                for future in running:
                    ray.cancel(future)  # This acts like Ctrl-C in the worker.
                ray.wait(list(running), num_returns=len(running))
            finished_futures, _ = ray.wait(list(running), timeout=POLL_INTERVAL_SECONDS)
            for future in finished_futures:
                jobs = running.pop(future).jobs
                try:
                    errors_by_name = ray.get(future)
                except ray.exceptions.RayError as error:
                    if stop.requested_signal:
                        continue
                    message = f"{type(error).__name__}: {error}"
                    errors_by_name = {job.name: None if job.is_finished() else message for job in jobs}
                for job in jobs:
                    on_finished(job, errors_by_name[job.name])


def _execute_group(group: JobGroup, cpus: int, gpus: float) -> dict[str, str | None]:
    """Return the error message of each job, or None for a success, by its name."""
    if not gpus:
        group = JobGroup(
            [dataclasses.replace(job, train_options={**job.train_options, "device": "cpu"}) for job in group.jobs]
        )
    errors_by_name: dict[str, str | None] = {}
    memory_fraction = gpus or min(1, cpus / count_available_cores())
    group.train_runs(cpus, memory_fraction, on_finished=lambda job, error: errors_by_name.update({job.name: error}))
    return errors_by_name
