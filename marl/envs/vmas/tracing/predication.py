"""Predicated execution: operations under a branch always run, and their writes apply only if it is taken."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from marl.accelerate.backends.torch_internals import OpOverload, get_overload, get_storage_id, get_tensor_id
from marl.accelerate.random_operators import HOST_SYNC_OPERATORS, sample_if
from marl.accelerate.releasing_tracer import ReleasingTracer
from marl.accelerate.stack_frames import get_current_location
from marl.accelerate.tracer import Variability, find_mutated_tensors, find_tensors

aten = torch.ops.aten
_DIVISION_NAMES = ("div", "floor_divide", "remainder", "fmod")


class PredicatedTracer(ReleasingTracer):
    """A tracer whose in-place writes, random operations and guards are conditional on `predicate`.

    It also tracks conditional aliases. After `x = a if condition else b`, eager execution shares the memory of `x` with
    `a` or `b`, whereas the graph computes a copy. The trace is aborted if a write could expose the difference.

    Attributes:
        predicate: A bool scalar that is true if eager execution would reach the running code. None means always.
        has_conditional_sampling: Whether a random operation ran under a predicate.
    """

    def __init__(self, guarded_tensors: Iterable[Tensor]) -> None:
        super().__init__(guarded_tensors)
        self.predicate: Tensor | None = None
        self.has_conditional_sampling = False
        self._creation_predicates: dict[int, Tensor] = {}
        """For each storage that was allocated under a predicate, that predicate. Writes under it need no masking."""
        self._alias_sources: dict[int, set[int]] = {}
        """For each copy that is an alias in eager execution, the storages that it may share."""
        self._stale_storages: dict[int, str] = {}
        """The storages that eager execution may have changed through an alias, with the location of that write."""
        self._frozen_copies: dict[int, dict[int, Tensor]] = {}
        """The results of `freeze_tensor` by storage and tensor id, until the next write to that storage."""

    @contextmanager
    def restrict_predicate(self, condition: Tensor) -> Iterator[None]:
        """Add the bool scalar `condition` to the predicate inside the `with` block."""
        outer_predicate = self.predicate
        self.predicate = condition if outer_predicate is None else outer_predicate & condition
        try:
            yield
        finally:
            self.predicate = outer_predicate

    def trace_operation(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Run and trace `func`. Under a predicate, each tensor that it writes becomes `where(predicate, new, old)`."""
        mutated_tensors = find_mutated_tensors(func, args, kwargs)
        for tensor in mutated_tensors:
            self._frozen_copies.pop(get_storage_id(tensor), None)
        if self._alias_sources:
            self._check_aliases(find_tensors([args, kwargs]), mutated_tensors)
        trace_unconditionally = super().trace_operation
        predicate = self.predicate
        if predicate is None:
            return trace_unconditionally(func, *args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags and func not in HOST_SYNC_OPERATORS:
            return self._sample_conditionally(func, args, kwargs)
        if torch.Tag.inplace_view in func.tags:
            self.abort_tracing("reshapes a tensor in place under a branch on a tensor's value")
        previous_values = [
            (tensor, trace_unconditionally(aten.clone.default, tensor))
            for tensor in mutated_tensors
            if self._creation_predicates.get(get_storage_id(tensor)) is not predicate
        ]
        result = trace_unconditionally(func, *self._mask_unsafe_operands(func, args), **kwargs)
        for tensor, previous_value in previous_values:
            selected_value = trace_unconditionally(aten.where.self, predicate, tensor, previous_value)
            trace_unconditionally(aten.copy_.default, tensor, selected_value)
        operand_storages = set(map(get_storage_id, find_tensors([args, kwargs])))
        for storage in set(map(get_storage_id, find_tensors(result))) - operand_storages:
            self._creation_predicates[storage] = predicate
        return result

    def _sample_conditionally(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Trace a random operation that advances the generator only if the branch is taken, as in eager execution."""
        is_in_place = func in (aten.uniform_.default, aten.normal_.default)
        takes_size = func in (aten.rand.default, aten.randn.default)
        takes_tensor = is_in_place or func in (aten.rand_like.default, aten.randn_like.default)
        is_supported = takes_size or (takes_tensor and args[0].is_contiguous())
        if not is_supported or kwargs.get("generator") is not None:
            self.abort_tracing(f"samples with {func.overloadpacket.__name__} under a branch on a tensor's value")
        self.has_conditional_sampling = True
        make_zeros = aten.zeros.default if takes_size else aten.zeros_like.default
        template = self.trace_operation(make_zeros, args[0], **({} if is_in_place else kwargs))
        low_or_mean = float(args[1]) if len(args) > 1 else 0.0
        high_or_std = float(args[2]) if len(args) > 2 else 1.0
        is_normal = func.__name__.startswith(("randn", "normal"))
        samples = self.trace_operation(
            get_overload(sample_if), template, self.predicate, is_normal, low_or_mean, high_or_std
        )
        return self.trace_operation(aten.copy_.default, args[0], samples) if is_in_place else samples

    def _mask_unsafe_operands(self, func: OpOverload, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Replace integer divisors and indices where the predicate is false, since they may be zero or out of range."""
        name = func.overloadpacket.__name__.rstrip("_")
        if name in _DIVISION_NAMES:
            operand_index = 1
            safe_value = 1
        elif name in ("index", "index_put", "take", "embedding"):
            operand_index = 1
            safe_value = 0
        elif any(word in name for word in ("index", "gather", "scatter")) and len(args) > 2:
            operand_index = 2
            safe_value = 0
        else:
            return args

        def mask_operand(operand: Any) -> Any:
            if isinstance(operand, list | tuple):
                return list(map(mask_operand, operand))
            if not isinstance(operand, Tensor) or operand.is_floating_point() or operand.dtype == torch.bool:
                return operand
            if self.get_variability(operand) == Variability.CONSTANT:
                return operand
            return ReleasingTracer.trace_operation(self, aten.where.ScalarOther, self.predicate, operand, safe_value)

        return *args[:operand_index], mask_operand(args[operand_index]), *args[operand_index + 1 :]

    def add_guard(self, condition: Tensor) -> None:
        """Add a guard that `condition` is true whenever the predicate is."""
        super().add_guard(condition if self.predicate is None else condition | ~self.predicate)

    def freeze_tensor(self, tensor: Tensor) -> Tensor:
        """Return a copy that must not be written. Until `tensor` is written, each call returns the same copy."""
        if self._alias_sources:
            self._check_aliases([tensor], mutated_tensors=[])
        copies = self._frozen_copies.setdefault(get_storage_id(tensor), {})
        if get_tensor_id(tensor) not in copies:
            copies[get_tensor_id(tensor)] = tensor.clone()
        return copies[get_tensor_id(tensor)]

    def merge_tensors(self, condition: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """Return `first if condition else second` as a copy that is marked as an alias of both."""
        return self.mark_as_alias(torch.where(condition, first, second), first, second)

    def mark_as_alias(self, copy: Tensor, *sources: Tensor) -> Tensor:
        """Record that `copy` shares memory with one of `sources` in eager execution, and return `copy`."""
        source_storages = [self._get_source_storages(get_storage_id(source)) for source in sources]
        self._alias_sources[get_storage_id(copy)] = set().union(*source_storages)
        return copy

    def may_alias(self, first: Tensor, second: Tensor) -> bool:
        """Return whether two tensors with separate storages may share memory in eager execution."""
        return bool(self._alias_sources) and get_storage_id(second) in self._find_aliases(get_storage_id(first))

    def find_conditional_alias(self, tensors: dict[str, Tensor]) -> str | None:
        """Return the path of one of `tensors` that in eager execution may alias another, or be changed by an alias."""
        if not self._alias_sources:
            return None
        storages = set(map(get_storage_id, tensors.values()))
        for path, tensor in tensors.items():
            storage = get_storage_id(tensor)
            if storage in self._stale_storages or self._find_aliases(storage) & storages:
                return path
        return None

    def _get_source_storages(self, storage: int) -> set[int]:
        return self._alias_sources.get(storage, {storage})

    def _find_aliases(self, storage: int) -> set[int]:
        sources = self._get_source_storages(storage)
        copies = {copy for copy, copy_sources in self._alias_sources.items() if not sources.isdisjoint(copy_sources)}
        return (sources | copies) - {storage}

    def _check_aliases(self, operands: list[Tensor], mutated_tensors: list[Tensor]) -> None:
        """Abort if an operand is stale, and mark the aliases of `mutated_tensors` as stale."""
        for storage in self._stale_storages.keys() & map(get_storage_id, operands):
            reason = "writes into a tensor that has an alias depending on a value that changes"
            self.abort_tracing(reason, self._stale_storages[storage])
        for tensor in mutated_tensors:
            if aliases := self._find_aliases(get_storage_id(tensor)):
                self._stale_storages |= dict.fromkeys(aliases, get_current_location())
