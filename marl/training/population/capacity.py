"""Estimates how many members fit in memory and in the limit on open files."""

import dataclasses
import math
import sys
from contextlib import suppress

import psutil
import torch

from marl.envs.vmas.reset.initial_state_cache import get_training_cache_sizes
from marl.system_memory import get_available_memory
from marl.training.population.member import Member
from marl.training.population.shared_state import preserve_task_state
from marl.training.runs.run import Run
from marl.training.session import TrainingSession
from marl.validation import MAX_MEMORY_FRACTION, record_memory_checks

BYTES_PER_FLOAT = 4
OBSERVATION_COPIES = 64
"""The simulator's state and intermediate results, and those of the evaluation env, in multiples of the observations."""
MEMBER_HOST_BYTES = 30_000_000
"""The Python objects of one member: its simulators, traces and guards."""
PROCESS_HOST_BYTES = 600_000_000
"""The interpreter and libraries of a worker process, or the compiler."""
CUDA_CONTEXT_BYTES = 1_000_000_000
FILES_PER_LOGGER = 4
RESERVED_FILE_COUNT = 64
"""The descriptors that are left for the compiler, for writes and for the user's code."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemberProfile:
    """The result of a dry run, which applies to every seed."""

    untrained_run: Run
    groups: list[str]
    explores_statically: bool
    """Whether every learner's exploration can be part of a compiled collection step."""
    device: torch.device
    device_bytes: float
    """The estimated peak size of the member's tensors. On a CPU, replay rows that stay unwritten take no memory."""
    replay_bytes: int
    replay_capacity: int
    file_count: int
    """The number of descriptors that stay open while the member trains."""


@torch.inference_mode(False)
@torch.enable_grad()
def profile_member(member: Member) -> MemberProfile:
    """Build the member's env and learners without writing anything. Raise `UsageError` as a dry run of `train` does."""
    arguments = member.replace_arguments(dry_run=True).arguments
    with preserve_task_state(arguments.task), record_memory_checks() as sizes, TrainingSession(arguments) as session:
        env = session.trainer.env
        replay = session.trainer.replay
        feature_count = sum(math.prod(leaf.shape) for _, leaf in env.observation_spec.leaves())
        initial_state_count, _ = get_training_cache_sizes(env.device, env.num_envs, allows_oversizing=True)
        env_bytes = BYTES_PER_FLOAT * env.num_envs * feature_count * (OBSERVATION_COPIES + initial_state_count)
        unwritten_fraction = max(0, 1 - arguments.frames / replay.capacity)
        has_unwritten_pages = env.device.type == "cpu" and arguments.dataset is None
        return MemberProfile(
            untrained_run=session.make_run(),
            groups=list(env.groups),
            explores_statically=all(learner.explores_statically for learner in session.trainer.learners.values()),
            device=env.device,
            device_bytes=sum(sizes) + env_bytes - (unwritten_fraction * replay.nbytes if has_unwritten_pages else 0),
            replay_bytes=replay.nbytes,
            replay_capacity=replay.capacity,
            file_count=0 if arguments.out is None else 1 + FILES_PER_LOGGER * len(arguments.loggers),
        )


def find_max_population_size(profile: MemberProfile, start_frames: int, memory_fraction: float = 1) -> tuple[int, str]:
    """Return how many members can train in this process at once, which is at least 1, and the limiting resource.

    Args:
        profile: The profile of any of the members.
        start_frames: The frame count at which they resume.
        memory_fraction: The fraction of the available memory that this process may use.
    """
    # A replay buffer exists twice while it moves into stacked storage. On a CPU, only its written rows do.
    is_cpu = profile.device.type == "cpu"
    copied_fraction = min(1, start_frames / profile.replay_capacity) if is_cpu else 1
    limits = _compute_memory_limits(
        profile.device,
        device_bytes=profile.device_bytes + copied_fraction * profile.replay_bytes,
        host_bytes=MEMBER_HOST_BYTES,
        memory_fraction=memory_fraction,
    )
    if is_cpu:  # Linux refuses one allocation that exceeds the physical memory, even if most of it stays unwritten.
        limits["the total memory"] = MAX_MEMORY_FRACTION * psutil.virtual_memory().total / profile.replay_bytes
    if profile.file_count:
        limits["the limit on open files"] = (_count_available_files() - RESERVED_FILE_COUNT) / profile.file_count
    resource_name = min(limits, key=limits.__getitem__)
    return max(1, int(limits[resource_name])), resource_name


def find_max_process_count(profile: MemberProfile) -> int:
    """Return how many worker processes with one such member each fit in memory. It is at least 1."""
    context_bytes = 0 if profile.device.type == "cpu" else CUDA_CONTEXT_BYTES
    limits = _compute_memory_limits(
        profile.device,
        device_bytes=profile.device_bytes + context_bytes,
        host_bytes=PROCESS_HOST_BYTES,
        memory_fraction=1,
    )
    return max(1, int(min(limits.values())))


def _compute_memory_limits(
    device: torch.device, *, device_bytes: float, host_bytes: float, memory_fraction: float
) -> dict[str, float]:
    """Return how many times the given sizes fit, by the name of the memory."""
    usable_fraction = memory_fraction * MAX_MEMORY_FRACTION
    usable_host_bytes = usable_fraction * get_available_memory() - PROCESS_HOST_BYTES
    if device.type == "cpu":
        return {"the free memory": usable_host_bytes / (device_bytes + host_bytes)}
    torch.cuda.empty_cache()
    free_device_bytes, _ = torch.cuda.mem_get_info(device)
    return {
        "the free memory": usable_host_bytes / host_bytes,
        f"the free memory of {device}": usable_fraction * free_device_bytes / device_bytes,
    }


def _count_available_files() -> float:
    """Return how many more descriptors this process may open."""
    with suppress(ImportError):  # Windows has neither the module nor such a limit.
        import resource

        soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft_limit != resource.RLIM_INFINITY:
            return soft_limit - psutil.Process().num_fds()
    return sys.maxsize
