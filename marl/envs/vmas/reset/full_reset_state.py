"""Detects state that all envs share and that only the full reset resamples, such as the goal in MPE's tasks."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from vmas.simulator.environment import Environment

from marl.accelerate.guards.state_snapshot import StateSnapshot
from marl.envs.vmas.scratch_simulator import ScratchSimulatorFactory

MAX_ENV_COUNT = 7
"""The batch is kept small because the full reset of some scenarios loops over the envs in Python."""
RESET_COUNT = 12
"""A uniform choice between two goals is the same in this many resets with probability 1/2048."""


class BranchExclusiveState(NamedTuple):
    """The paths of the values that vary between repeated calls of one branch of `reset_world_at`, but not the other."""

    full_reset_paths: list[str]
    """The values that vary only in the full reset, and that all envs share."""
    one_env_reset_paths: list[str]
    """The values that vary only in the one-env reset. It is left empty if the full reset varies no shared value."""


def find_branch_exclusive_state(factory: ScratchSimulatorFactory) -> BranchExclusiveState:
    """Run each branch of the reset `RESET_COUNT` times on a scratch simulator, and compare what they change."""
    with factory.isolate_side_effects():
        simulator = factory.build_stepped_simulator(min(factory.live_simulator.num_envs, MAX_ENV_COUNT))
        full_paths = _find_varying_paths(simulator, reset=lambda: simulator._reset(return_observations=False))
        tensors = StateSnapshot(simulator).get_tensors()
        # A path that is not in `tensors` is that of a Python value, which all envs share.
        shared_paths = {
            path for path in full_paths if path not in tensors or _is_shared(tensors[path], simulator.num_envs)
        }
        if not shared_paths:
            return BranchExclusiveState(full_reset_paths=[], one_env_reset_paths=[])
        one_env_paths = _find_varying_paths(simulator, reset=lambda: simulator._reset_at(0, return_observations=False))
    return BranchExclusiveState(
        full_reset_paths=sorted(shared_paths - one_env_paths), one_env_reset_paths=sorted(one_env_paths - full_paths)
    )


def _find_varying_paths(simulator: Environment, reset: Callable[[], object]) -> set[str]:
    """Return the paths of the Python values and tensors that differ between the results of repeated `reset` calls."""
    reset()
    snapshot = StateSnapshot(simulator)
    first_python_values = snapshot.python_values
    first_tensors = snapshot.clone_tensors()
    paths: set[str] = set()
    for _ in range(RESET_COUNT - 1):
        reset()
        snapshot = snapshot.retake_if_changed()
        paths.update(path for path, _ in snapshot.python_values.items() ^ first_python_values.items())
        for path, tensor in snapshot.get_tensors().items():
            if path in first_tensors and not torch.equal(tensor, first_tensors[path]):
                paths.add(path)
    return paths


def _is_shared(tensor: Tensor, num_envs: int) -> bool:
    """Return whether `tensor` has no env axis, or has the same value for every env."""
    if num_envs not in tensor.shape:
        return True
    return len(tensor) == num_envs and bool((tensor == tensor[0]).all())
