"""Moves the corresponding tensors of a population's members into one buffer, with a leading member axis.

Each member keeps its own tensor objects, which become views of its row of that buffer.
"""

import gc
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from marl.accelerate.backends.torch_internals import get_storage_id
from marl.accelerate.errors import NotCompilableError

MemberTensors = Sequence[Tensor | None]
"""One tensor for each member, all with the same layout. A member that has ended has None."""


class _Row(NamedTuple):
    buffer: Tensor
    """Bytes `[member, byte]`."""
    member_index: int
    storage: UntypedStorage


class StackedStorage:
    """The buffers of one population.

    Args:
        get_used_prefixes: Returns views of the first bytes of any storages whose other bytes are uninitialised. Those
            are not copied, so the operating system need not allocate them.
    """

    def __init__(self, get_used_prefixes: Callable[[], Iterable[Tensor]] = tuple) -> None:
        self._get_used_prefixes = get_used_prefixes
        self._used_byte_counts: dict[int, int] = {}
        self._rows: dict[int, _Row] = {}
        """By the id of the row's storage."""

    def stack_tensors(self, groups: Sequence[MemberTensors]) -> list[Tensor]:
        """Return a tensor `[member, ...]` for each of `groups`, which shares memory with that group's tensors.

        All other views of the same memory move too. A tensor that all members share is expanded instead.

        Raises:
            NotCompilableError: If the members' tensors do not correspond one to one.
        """
        self._used_byte_counts = {get_storage_id(prefix): prefix.nbytes for prefix in self._get_used_prefixes()}
        live_tensors = _index_live_tensors(groups)
        return [self._stack_group(group, live_tensors) for group in groups]

    def _stack_group(self, group: MemberTensors, live_tensors: dict[int, list[weakref.ref[Tensor]]]) -> Tensor:
        tensors = {index: tensor for index, tensor in enumerate(group) if tensor is not None}
        first = next(iter(tensors.values()))
        if len({(tensor.storage_offset(), tensor.untyped_storage().nbytes()) for tensor in tensors.values()}) > 1:
            raise NotCompilableError("the members' tensors have different memory layouts")
        storage_ids = set(map(get_storage_id, tensors.values()))
        if not first.numel() or (len(storage_ids) == 1 and len(tensors) > 1):
            return first.detach().expand(len(group), *first.shape)
        if len(storage_ids) == len(tensors) and storage_ids.isdisjoint(self._rows):
            self._move_to_new_buffer(group, live_tensors)
        buffer = self._find_buffer(tensors).view(first.dtype)
        shape = (len(group), *first.shape)
        return buffer.as_strided(shape, (buffer.shape[1], *first.stride()), first.storage_offset())

    def _find_buffer(self, tensors: dict[int, Tensor]) -> Tensor:
        """Return the buffer that holds each of `tensors` in the row of its member."""
        buffers = set()
        for member_index, tensor in tensors.items():
            row = self._rows.get(get_storage_id(tensor))
            buffers.add(row.buffer if row is not None and row.member_index == member_index else None)
        buffer = buffers.pop()
        if buffer is None or buffers:
            raise NotCompilableError("some members share a tensor that others do not")
        return buffer

    def _move_to_new_buffer(self, group: MemberTensors, live_tensors: dict[int, list[weakref.ref[Tensor]]]) -> None:
        first = next(tensor for tensor in group if tensor is not None)
        first_byte_count = self._used_byte_counts.get(get_storage_id(first))
        byte_count = first.untyped_storage().nbytes()
        buffer = torch.empty(len(group), byte_count, dtype=torch.uint8, device=first.device)
        for member_index, tensor in enumerate(group):
            # A storage object of its own keeps `deepcopy` and `torch.save` from copying the other members' rows.
            storage = buffer.untyped_storage()[member_index * byte_count : (member_index + 1) * byte_count]
            # The graph also computes the rows of ended members, so those need valid indices and counters.
            source = (first if tensor is None else tensor).untyped_storage()
            used_count = (
                first_byte_count if tensor is None else self._used_byte_counts.pop(get_storage_id(tensor), None)
            )
            storage[:used_count].copy_(source[:used_count])
            if tensor is None:
                continue
            for reference in live_tensors.pop(get_storage_id(tensor)):
                view = reference()
                if view is not None:
                    view.data = view.new_empty(0).set_(storage, view.storage_offset(), view.shape, view.stride())
            self._rows[get_storage_id(tensor)] = _Row(buffer, member_index, storage)


def _index_live_tensors(groups: Sequence[MemberTensors]) -> dict[int, list[weakref.ref[Tensor]]]:
    """Return all existing tensors by the id of their storage. No public API changes a storage's address in place."""
    tensors = [candidate for candidate in gc.get_objects() if issubclass(type(candidate), Tensor)]
    tensors += [tensor for group in groups for tensor in group if tensor is not None]  # `gc.freeze` may hide them.
    references: dict[int, list[weakref.ref[Tensor]]] = {}
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        with suppress(RuntimeError):  # Sparse and fake tensors have no storage.
            references.setdefault(get_storage_id(tensor), []).append(weakref.ref(tensor))
    return references
