"""Remembers the initial value of each variable in this process, so that run-time state does not alter an identity.

A variable is identified by its *owner* (a namespace, class, instance, dict, function or closure cell) and its name.
"""

import weakref
from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

Description = Any
"""JSON data that describes a value. It is a string for a scalar, and None for an undefined variable."""
VariableSnapshot = dict[tuple[int, Hashable], Description]
"""The description of each variable, by the id of its owner and its name."""

is_tracking = ContextVar("is_tracking", default=False)
"""Whether the current code runs inside `track_state`."""


class InitialValue(NamedTuple):
    description: Description
    references: list[FunctionType | type]
    """The user's functions and classes that the value refers to."""


@dataclass
class VariableHistory:
    """What this process has observed of the variables of one owner."""

    owner: object = None
    """An owner that supports no weak reference is kept alive, so that its id is not reused."""
    initial_names: list[Hashable] | None = None
    """The variables that existed when all of the owner's variables were first described."""
    initial_values: dict[Hashable, InitialValue] = field(default_factory=dict)
    state_names: set[Hashable] = field(default_factory=set)
    """The variables that have changed inside `track_state`."""
    final_scalars: dict[Hashable, str] = field(default_factory=dict)
    """The description of each scalar in `state_names` when `track_state` last saw it change."""

    def mark_as_state(self, name: Hashable, before: Description, after: Description) -> None:
        """Record that the description of the variable `name` changed from `before` to `after` at run time."""
        if isinstance(before, str) and isinstance(after, str):
            if name not in self.state_names:
                self.initial_values[name] = InitialValue(before, references=[])
            self.final_scalars[name] = after
        self.state_names.add(name)

    def detect_reassignment(self, name: Hashable, description: Description) -> None:
        """If a scalar has changed since the end of the run that modified it, make `description` its initial value."""
        if isinstance(description, str) and self.final_scalars[name] != description and not is_tracking.get():
            self.initial_values[name] = InitialValue(description, references=[])
            self.final_scalars[name] = description


_histories_by_owner_id: dict[int, VariableHistory] = {}


def get_history(owner: object) -> VariableHistory:
    """Return the history of the variables of `owner`, which is created on first use."""
    if id(owner) not in _histories_by_owner_id:
        history = VariableHistory()
        _histories_by_owner_id[id(owner)] = history
        try:
            weakref.finalize(owner, _histories_by_owner_id.pop, id(owner), None)
        except TypeError:
            history.owner = owner
    return _histories_by_owner_id[id(owner)]


def mark_changes_as_state(before: VariableSnapshot, after: VariableSnapshot) -> None:
    """Mark each variable that differs between two snapshots as run-time state."""
    for key in before.keys() | after.keys():
        owner_id, name = key
        if before.get(key) != after.get(key) and owner_id in _histories_by_owner_id:
            _histories_by_owner_id[owner_id].mark_as_state(name, before=before.get(key), after=after.get(key))
