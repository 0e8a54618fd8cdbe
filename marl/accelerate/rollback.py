"""Undoes the in-place writes of static code under a condition that is itself a tensor."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from marl.accelerate.backends.torch_internals import TorchDispatchMode, get_storage_id
from marl.accelerate.tracer import find_mutated_tensors, find_tensors


class ConditionalRollback(TorchDispatchMode):
    """Copies each existing tensor before recorded code writes to it. Both the copy and the rollback can be traced.

    Args:
        is_enabled: With False, nothing is recorded.
    """

    def __init__(self, is_enabled: bool = True) -> None:
        super().__init__()
        self._is_enabled = is_enabled
        self._is_paused = False
        self._new_tensors: dict[int, Tensor] = {}
        """The tensors that recorded code allocated, by storage id. Holding them keeps those ids unique."""
        self._backups: list[tuple[Tensor, Tensor]] = []

    def record_writes(self) -> AbstractContextManager[object]:
        """Return the context whose writes `undo_writes_unless` undoes."""
        return self if self._is_enabled else nullcontext()

    @contextmanager
    def pause_recording(self) -> Iterator[None]:
        """Exclude the writes inside the `with` block from the rollback."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        for tensor in find_mutated_tensors(func, args, kwargs):
            if get_storage_id(tensor) not in self._new_tensors:
                self._backups.append((tensor, tensor.clone()))
        result = func(*args, **kwargs)
        is_literal = func is torch.ops.aten.lift_fresh.default
        argument_storages = set() if is_literal else set(map(get_storage_id, find_tensors([args, kwargs])))
        for tensor in find_tensors(result):
            if get_storage_id(tensor) not in argument_storages:
                self._new_tensors[get_storage_id(tensor)] = tensor
        return result

    def undo_writes_unless(self, success: Tensor) -> None:
        """Restore the earlier values if the bool scalar `success` is false. Call it after recording."""
        for tensor, previous_values in reversed(self._backups):
            tensor.copy_(torch.where(success, tensor, previous_values))
