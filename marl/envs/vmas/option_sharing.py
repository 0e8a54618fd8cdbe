"""Decides which mutable task options a simulator may share with the caller."""

import copy
import random
from collections.abc import Iterator, Mapping
from functools import partial
from numbers import Number
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from marl.envs.vmas.registry import is_scenario

if TYPE_CHECKING:
    from marl.envs.task import Task

SCALAR_TYPES = (Number, str, bytes, type(None), PurePath, torch.device, torch.dtype)
GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


def is_shareable(value: object) -> bool:
    """Return whether `value` is mutable and not a random generator.

    A generator is always copied, so that equal seeds give equal episodes.
    """
    if isinstance(value, tuple):
        return any(map(is_shareable, value))
    return not isinstance(value, SCALAR_TYPES + GENERATOR_TYPES)


def isolate_options(task: "Task") -> "Task":
    """Return a copy of `task` whose scenario cannot modify the caller's mutable options, for probes and evaluation.

    If `task` has no mutable options, or is not a VMAS scenario, it is returned unchanged.
    """
    bound_options = task.source.keywords if isinstance(task.source, partial) else {}
    all_options = bound_options | task.options
    if not is_scenario(task.source) or not any(map(is_shareable, all_options.values())):
        return task
    task = copy.copy(task)
    # One call, so that an object that both refer to stays shared between them.
    task.source, task.options = copy.deepcopy((task.source, task.options))
    return task


class OptionSnapshot:
    """Records the contents of a mutable option, to detect a `make_world` that consumes it or stores objects in it."""

    def __init__(self, value: object) -> None:
        self._value = value
        self._leaves = dict(_iterate_leaves(value, path=(), visited=set()))

    def is_preserved(self) -> bool:
        """Return whether every entry is unchanged, and any new entry is a scalar, such as a default value."""
        leaves = dict(_iterate_leaves(self._value, path=(), visited=set()))
        new_leaves = [leaves[path] for path in leaves.keys() - self._leaves.keys()]
        return self._leaves.items() <= leaves.items() and all(isinstance(leaf, str) for leaf in new_leaves)


def _iterate_leaves(value: Any, path: tuple[Any, ...], visited: set[int]) -> Iterator[tuple[tuple[Any, ...], object]]:
    """Yield the path and a comparable summary of `value` and of each object in it.

    Only the summary of a scalar is a string, which is how `is_preserved` recognizes one.
    """
    if isinstance(value, SCALAR_TYPES):
        yield path, repr(value)
        return
    if id(value) in visited:
        return
    visited.add(id(value))
    children: Mapping[Any, Any] = {}
    if isinstance(value, torch.Tensor | np.ndarray):
        yield path, (repr(value.tolist()),)
    elif isinstance(value, list | tuple | set):
        yield path, len(value)
        children = dict(enumerate(value))
    else:
        yield path, type(value)
        if isinstance(value, Mapping):
            children = value
        elif not callable(value):
            children = getattr(value, "__dict__", {})
    for key, child in children.items():
        yield from _iterate_leaves(child, path=(*path, key), visited=visited)
