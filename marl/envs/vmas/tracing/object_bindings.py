"""Captures and restores the bindings in Python objects: attributes, items, globals and closure variables."""

import operator
from collections import deque
from collections.abc import Iterable
from types import CellType
from typing import Any

from torch import Tensor

from marl.accelerate.guards.introspection import is_empty_cell
from marl.accelerate.guards.state_snapshot import (
    UNREADABLE,
    AttributeView,
    ReachableNames,
    Slot,
    StateSnapshot,
    ValueCheck,
)
from marl.envs.vmas.tracing.symbolic import UNBOUND, SymbolicUnion

Bindings = dict[object, dict[Any, Any]]
"""For each container of a `BindingTracker`, by identifier, its values by key. The values are not copied."""


class BindingTracker:
    """Tracks the mutable containers reachable from some roots, so that each side of a branch can start from one state.

    Args:
        reachable_names: Limits the traversal from each root.
    """

    def __init__(self, reachable_names: ReachableNames) -> None:
        self._reachable_names = reachable_names
        self._containers: dict[object, Slot] = {}
        """A whole container has the key None. An `AttributeView` has one entry for each attribute."""
        self._value_checks: list[ValueCheck] = []

    def add_root(self, root: object, known: "ContainerCollector | None" = None) -> None:
        """Track every container that is reachable from `root`, and those of the current traversal `known`."""
        for collector in (known, ContainerCollector(root, self._reachable_names, known)):
            if collector is not None:
                self._containers |= collector.tracker._containers
                self._value_checks.extend(collector.unrestorable_checks)

    def add_container(self, container: Any, keys: Iterable[Any] = ()) -> None:
        """Track a list, deque, dict or cell, or the attributes `keys` of an `AttributeView`."""
        if isinstance(container, AttributeView):
            for key in keys:
                owner = container.find_owner(key)
                if isinstance(owner, CellType):
                    self.add_container(owner)
                else:
                    self._containers[id(owner), key] = (container, key)
        elif not isinstance(container, tuple):
            self._containers[id(container)] = (container, None)

    def has_container(self, container: object) -> bool:
        return id(container) in self._containers

    def is_restorable(self) -> bool:
        """Return whether the state that `restore_bindings` omits, such as sets and arrays, is known to be unchanged."""
        may_advance_iterator = "next" in self._reachable_names.names
        if may_advance_iterator and any(expected == UNREADABLE for _, expected in self._value_checks):
            return False
        return all(read_contents() == expected for read_contents, expected in self._value_checks)

    def capture_bindings(self) -> Bindings:
        return {identifier: _read_bindings(container, key) for identifier, (container, key) in self._containers.items()}

    def restore_bindings(self, bindings: Bindings) -> None:
        for identifier, values in bindings.items():
            container, key = self._containers[identifier]
            current = container if type(container) is dict else _read_bindings(container, key)
            if not have_same_bindings(current, values):
                _write_bindings(container, values)


def have_same_keys(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    """Return whether two dicts have equal keys in the same order."""
    return list(first) == list(second)


def have_same_bindings(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    """Return whether two dicts have equal keys in the same order, and identical values."""
    return list(first) == list(second) and all(map(operator.is_, first.values(), second.values()))


def _read_bindings(container: Any, key: Any) -> dict[Any, Any]:
    if type(container) is dict:
        return container.copy()
    if isinstance(container, CellType):
        return {None: UNBOUND if is_empty_cell(container) else container.cell_contents}
    if isinstance(container, AttributeView):
        return {key: container[key]}
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def _write_bindings(container: Any, values: dict[Any, Any]) -> None:
    if isinstance(container, CellType):
        container.cell_contents = values[None]
        if values[None] is UNBOUND:
            del container.cell_contents
    elif isinstance(container, list | deque):
        container.clear()
        container.extend(values.values())
    else:
        if isinstance(container, dict) and not have_same_keys(container, values):
            container.clear()
        for key, value in values.items():
            container[key] = value


class ContainerCollector(StateSnapshot):
    """A traversal that collects containers. While `is_current` is true, a new traversal would find the same ones.

    Args:
        root: The object at which the traversal starts.
        reachable_names: Limits the traversal.
        known: A current traversal, whose objects this one skips.

    Attributes:
        tracker: Holds the containers.
        unrestorable_checks: The checks of the sets and opaque objects, whose contents the tracker cannot restore.
    """

    def __init__(
        self, root: object, reachable_names: ReachableNames | None = None, known: "ContainerCollector | None" = None
    ) -> None:
        self.unrestorable_checks: list[ValueCheck] = []
        self.tracker = BindingTracker(reachable_names or ReachableNames())
        self._known_ids = () if known is None else known._visited.keys()
        super().__init__(root, reachable_names)

    def _visit_value(self, path: str, value: Any) -> None:
        if id(value) not in self._known_ids:
            super()._visit_value(path, value)

    def _add_children(self, path: str, container: Any, keys: Iterable[Any], key_format: str) -> None:
        keys = list(keys)
        self.tracker.add_container(container, keys)
        super()._add_children(path, container, keys, key_format=key_format)

    def _add_child(self, path: str, container: Any, key: Any, value: Any) -> None:
        if not isinstance(value, Tensor):
            self._add_identity_check(container, key, value)  # A snapshot omits it for a placeholder.
        if isinstance(value, SymbolicUnion):
            # Tensors and placeholders have `__torch_function__`, and hold no containers.
            self._queue.extend((path, case) for _, case in value.cases if not hasattr(case, "__torch_function__"))
        super()._add_child(path, container, key, value=value)

    def _expand_object(self, path: str, value: Any) -> str:
        previous_count = len(self._value_checks)
        description = super()._expand_object(path, value)
        if not isinstance(value, dict):
            self.unrestorable_checks.extend(self._value_checks[previous_count:])
        return description
