"""The checks that a sweep makes before it trains or writes anything."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cloudpickle

from marl import serialization
from marl.envs.task import resolve_device
from marl.errors import UsageError
from marl.optional_dependencies import require_package
from marl.sweeps.config import Study
from marl.sweeps.job import Job
from marl.sweeps.tables import prefix_errors
from marl.training.config_parsing import MAX_RUNS
from marl.training.processes.pool import count_available_cores
from marl.training.runs.layout import SETTINGS_FILE, STUDY_FILE
from marl.training.runs.run_directory import check_run_directory
from marl.validation import check_choice, check_number, check_path_within

MAX_CPUS = 1024
MAX_THREADS_PER_CORE = 8
"""The limit on oversubscription by all local runs together."""
MAX_LISTED_ERRORS = 10


def check_resource_arguments(
    *, jobs: int | None, cpus: int, gpus: float, ray: str | None, shard: tuple[int, int], population_size: int | None
) -> None:
    """Validate the arguments of `sweep` with these names."""
    if jobs is not None:
        check_number("jobs", jobs, low=1, high=MAX_RUNS, integer=True)
    if population_size is not None:
        check_number("population_size", population_size, low=1, high=MAX_RUNS, integer=True)
    check_number("cpus", cpus, low=1, high=MAX_CPUS, integer=True)
    check_number("gpus", gpus, low=0, high=1)
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise UsageError(f"shard must be a pair, such as (1, 4) for the first of 4 shards, not {shard!r}.")
    shard_number, shard_count = shard
    check_number("The number of shards", shard_count, low=1, high=MAX_RUNS, integer=True)
    check_number("Shards count from 1, so the shard", shard_number, low=1, high=shard_count, integer=True)
    if ray is None and gpus:
        raise UsageError(
            f"gpus is {gpus:g}, but only Ray reserves GPUs, so set ray too. Without Ray, set device in the study."
        )
    if ray is not None:
        if not isinstance(ray, str) or not ray:
            raise UsageError(f"ray must be 'local', 'auto' or the address of a cluster, not {ray!r}.")
        require_package("ray", "ray", "A sweep on Ray")


def check_thread_count(thread_count: int) -> None:
    """Raise `UsageError` if `thread_count` threads would oversubscribe this machine too heavily."""
    max_threads = MAX_THREADS_PER_CORE * count_available_cores()
    if thread_count > max_threads:
        raise UsageError(
            f"jobs times cpus is {thread_count:,} threads, and the limit on this machine is {max_threads:,}, which is "
            f"{MAX_THREADS_PER_CORE} for each core. Lower jobs or cpus."
        )


def check_output_directory(study: Study) -> None:
    """Raise `UsageError` if the output directory holds something else, or a job's path resolves outside it."""
    directory = study.output_directory
    if directory.is_file() or (directory / SETTINGS_FILE).exists():
        raise UsageError(f"{directory} is a file or a single run. Set out to another directory.")
    index_path = directory / STUDY_FILE
    with serialization.wrap_read_errors(index_path, "study"):
        existing_name = serialization.read_json(index_path, "study")["name"] if index_path.exists() else study.name
        if existing_name != study.name:
            raise UsageError(
                f"{directory} holds the study {existing_name!r}. Set out to another directory, or give this study that "
                "name."
            )
    for job in study.jobs:
        for path in (job.run_directory, job.log_path, job.failure_path):
            check_path_within(path, directory)


def check_jobs(jobs: Sequence[Job], *, use_ray: bool, gpus: float) -> list[Job]:
    """Dry-run each combination of task and method, and compare it with the existing runs.

    Returns:
        `jobs`, each with the identity of the user's code.

    Raises:
        UsageError: With all the combinations that cannot run, not just the first.
    """
    jobs_by_combination: dict[tuple[str, str], list[Job]] = {}
    for job in jobs:
        jobs_by_combination.setdefault((job.task_label, job.method_label), []).append(job)
    checked_jobs: dict[str, Job] = {}
    errors = []
    for (task_label, method_label), seed_jobs in jobs_by_combination.items():
        try:
            with prefix_errors(f"{method_label} on {task_label}"):
                checked_jobs |= {job.name: job for job in _check_combination(seed_jobs, use_ray=use_ray, gpus=gpus)}
        except UsageError as error:
            errors.append(error)
    if len(errors) == 1:
        raise errors[0]
    if errors:
        raise UsageError(format_error_list(f"{len(errors)} combinations cannot run:", errors)) from errors[0]
    return [checked_jobs[job.name] for job in jobs]


def _check_combination(jobs: Sequence[Job], *, use_ray: bool, gpus: float) -> list[Job]:
    """Check jobs that differ only in their seed, normally with a single dry run."""
    settings = _dry_run_job(jobs[0], use_ray=use_ray, gpus=gpus)
    code_record = settings.get("code")
    checksums = jobs[0].compute_source_checksums() if code_record else {}
    for job in jobs:
        try:
            check_run_directory(job.run_directory, settings | {"seed": job.seed}, job.allow_code_changes)
        except UsageError:
            # A run from another release has its own task revision and groups, so it needs its own dry run.
            _dry_run_job(job, use_ray=use_ray, gpus=gpus)
    return [replace(job, code_record=code_record, source_checksums=checksums) for job in jobs]


def _dry_run_job(job: Job, *, use_ray: bool, gpus: float) -> dict[str, Any]:
    device = str(job.train_options.get("device", "auto"))
    if use_ray:
        check_choice(f"With gpus={gpus:g} on Ray, device", device, ("auto", "cuda" if gpus else "cpu"))
    elif device != "auto":
        resolve_device(device)
    try:
        cloudpickle.dumps(job)  # It has to be sent to a worker.
        return job.dry_run()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{type(error).__name__}: {error}") from error


def format_error_list(heading: str, errors: Sequence[object]) -> str:
    """Return `heading`, followed by up to `MAX_LISTED_ERRORS` of `errors` on indented lines."""
    lines = [heading, *map(str, errors[:MAX_LISTED_ERRORS])]
    if len(errors) > MAX_LISTED_ERRORS:
        lines.append(f"and {len(errors) - MAX_LISTED_ERRORS} more")
    return "\n  ".join(lines)
