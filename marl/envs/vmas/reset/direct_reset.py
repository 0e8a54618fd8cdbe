"""Resets some envs of a bundled scenario on the live simulator, and undoes the effects on the other envs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from marl.accelerate.guards.state_snapshot import StateSnapshot
from marl.envs.base import merge_by_mask
from marl.envs.vmas.reset.sampling_plan import EnvAxes


def reset_envs_individually(snapshot: StateSnapshot, env_indices: Iterable[int], env_axes: EnvAxes) -> None:
    """Call the scenario's one-env reset for each of `env_indices`, on the simulator that is the root of `snapshot`."""
    simulator = snapshot.root
    for index in env_indices:
        previous_tensors = snapshot.get_tensors()
        simulator._reset_at(index, return_observations=False)
        snapshot = snapshot.retake_if_changed()
        for path, tensor in snapshot.get_tensors().items():
            previous = previous_tensors.get(path)
            if path in env_axes and previous is not None and tensor.ndim < previous.ndim:
                # VMAS's ball_trajectory replaces a batched tensor by the value for this env. Restore the env axis.
                mask = torch.arange(simulator.num_envs, device=simulator.device) == index
                snapshot.set_tensor(path, merge_by_mask(mask, tensor, previous, axis=env_axes[path]))


class UnmaskedStateBackup:
    """A copy of a simulator's tensors from before a reset, from which the envs outside `mask` are restored after it.

    Even a one-env reset can change other envs. For example, VMAS's joints realign their links in the whole batch.

    Args:
        snapshot: The simulator's state before the reset.
        mask: Bool `[env]`, true for the envs that are being reset.
        env_axes: The env axis of each tensor to back up.
    """

    def __init__(self, snapshot: StateSnapshot, mask: Tensor, env_axes: EnvAxes) -> None:
        self._snapshot = snapshot
        self._mask = mask
        self._env_axes = env_axes
        self._tensor_versions = snapshot.get_tensor_versions()
        self._old_values = {path: tensor.clone() for path, tensor in snapshot.get_tensors().items() if path in env_axes}

    def restore_unmasked_envs(self) -> StateSnapshot:
        """Restore the unmasked rows of each tensor that the reset wrote, and return a current snapshot."""
        snapshot = self._snapshot.retake_if_changed()
        # A reset that shuffles a list of entities changes the paths of their tensors, but not their slots.
        old_paths = {(id(container), key): path for path, (container, key) in self._snapshot.tensor_slots.items()}
        merged_values = {}
        for path in snapshot.find_written_paths(self._tensor_versions):
            container, key = snapshot.tensor_slots[path]
            old_path = old_paths.get((id(container), key), path)
            old_value = self._old_values.get(old_path)
            new_value = snapshot.get_tensor(path)
            if old_value is not None and old_value.shape == new_value.shape:
                merged_values[path] = merge_by_mask(self._mask, new_value, old_value, axis=self._env_axes[old_path])
        snapshot.restore_tensors(merged_values)
        return snapshot
