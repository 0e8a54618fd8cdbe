"""The sum tree of prioritised experience replay (Schaul et al., 2016; arXiv:1511.05952)."""

import math

import torch
from torch import Tensor, nn

from marl.validation import check_memory

BRANCHING_FACTOR = 32
"""A million transitions need only four levels."""
PRIORITY_EPSILON = 1e-3
"""Added to each absolute TD error, which is in units of the reward RMS, so that no priority is 0."""


class SumTree(nn.Module):
    """Samples the newest `capacity` positions of a replay buffer in proportion to their priorities.

    It reads no tensor into Python, so sampling and updating can be part of a compiled update.

    Args:
        capacity: The number of leaves.
        priority_exponent: Alpha: a priority is `(abs(td_error) + PRIORITY_EPSILON) ** priority_exponent`.
        device: The device of the replay buffer.
    """

    highest: Tensor
    """The maximum priority so far. This name and `levelN` are stored in checkpoints."""

    def __init__(self, capacity: int, priority_exponent: float, device: torch.device) -> None:
        super().__init__()
        check_memory(
            f"A priority for each of {capacity:,} frames",
            nbytes=9 * capacity,  # The float32 leaves, the inner nodes, and a checkpoint's copy of both.
            hint="Lower buffer_size.",
            device=device,
        )
        self.capacity = capacity
        self._depth = 0
        parent_count = capacity
        while parent_count > 1 or not self._depth:
            parent_count = math.ceil(parent_count / BRANCHING_FACTOR)
            self.register_buffer(f"level{self._depth}", torch.zeros(parent_count * BRANCHING_FACTOR, device=device))
            self._depth += 1
        self.register_buffer("highest", torch.ones((), device=device))
        self._priority_exponent = torch.tensor(float(priority_exponent), device=device)

    @property
    def _levels(self) -> list[Tensor]:
        """The node values of each level, starting with the leaves."""
        return [self.get_buffer(f"level{depth}") for depth in range(self._depth)]

    def _set_priorities(self, positions: Tensor, priorities: Tensor) -> None:
        nodes = positions % self.capacity
        values = priorities
        for level in self._levels:
            level.index_put_((nodes,), values)
            nodes = nodes // BRANCHING_FACTOR
            # Recomputing the sums, instead of adding differences, keeps rounding errors from accumulating.
            values = level.view(-1, BRANCHING_FACTOR)[nodes].sum(1)

    def add(self, positions: Tensor) -> None:
        """Give the new transitions at `positions` the maximum priority so far, so that they are sampled soon."""
        self._set_priorities(positions, self.highest.expand(len(positions)))

    @torch.no_grad()
    def update(self, positions: Tensor, td_errors: Tensor) -> None:
        """Set the priorities at `positions` from their `td_errors`. Both are `[batch]`."""
        priorities = (td_errors.abs() + PRIORITY_EPSILON) ** self._priority_exponent
        self.highest.clamp_(min=priorities.max())
        self._set_priorities(positions, priorities)

    def sample(self, batch_size: int, replay_count: Tensor, importance_exponent: Tensor) -> tuple[Tensor, Tensor]:
        """Sample positions with replacement.

        Args:
            batch_size: The number of samples.
            replay_count: `Replay.count`, which maps a leaf to the newest position that it can hold.
            importance_exponent: Beta, from 0 (no bias correction) to 1 (full correction).

        Returns:
            The positions and their importance-sampling weights, divided by the largest. Both are `[batch_size]`.
        """
        device = replay_count.device
        nodes = replay_count.new_zeros(batch_size)
        child_indices = torch.arange(BRANCHING_FACTOR, device=device)
        uniform_samples = torch.rand(self._depth, batch_size, 1, device=device)
        for level, uniform in zip(reversed(self._levels), uniform_samples, strict=True):
            child_sums = level.view(-1, BRANCHING_FACTOR)[nodes]
            cumulative_sums = child_sums.cumsum(1)
            child = (cumulative_sums <= uniform * cumulative_sums[:, -1:]).sum(1)
            # Rounding could otherwise select an empty child at the end.
            last_nonempty_child = torch.where(child_sums > 0, child_indices, 0).amax(1)
            nodes = nodes * BRANCHING_FACTOR + child.minimum(last_nonempty_child)
        weights = self._levels[0][nodes] ** -importance_exponent
        newest_position = replay_count - 1
        return newest_position - (newest_position - nodes) % self.capacity, weights / weights.max()
