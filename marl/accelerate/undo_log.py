"""Records the values that a traced call overwrites, so that the call can be undone."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MIN_PARTIAL_BACKUP_BYTES = 2**24
"""From this size, only the overwritten elements of a tensor are copied. A replay buffer may fill most of the memory."""


class _Entry(NamedTuple):
    tensor: Tensor
    indices: tuple[Tensor, ...]
    """The elements of `tensor` that were overwritten. The empty tuple selects all."""
    previous_values: Tensor


class UndoLog:
    """The written regions of a call's inputs, with their earlier values."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def add_region(self, tensor: Tensor, indices: Sequence[Tensor] = ()) -> None:
        """Record `tensor[indices]`, which is about to be overwritten. By default that is the whole tensor."""
        index_copies = tuple(index.clone() for index in indices)
        self._entries.append(_Entry(tensor, index_copies, tensor.detach()[index_copies].clone()))

    def get_tensors(self) -> list[Tensor]:
        """Return the tensor of each region."""
        return [entry.tensor for entry in self._entries]

    def read_regions(self) -> list[Tensor]:
        """Return a copy of the current values of each region."""
        return [entry.tensor.detach()[entry.indices].clone() for entry in self._entries]

    @torch.no_grad()
    def write_regions(self, values: Sequence[Tensor]) -> None:
        """Write a result of `read_regions`. Where regions overlap, the earliest takes effect."""
        for entry, region_values in reversed(list(zip(self._entries, values, strict=True))):
            if entry.indices:
                entry.tensor.index_put_(entry.indices, region_values)
            else:
                entry.tensor.copy_(region_values)

    def undo_writes(self) -> None:
        """Restore the values from before the call."""
        self.write_regions([entry.previous_values for entry in self._entries])
