"""Finds the mutable objects that a scenario can reach, and reads, writes and restores their contents.

Paths are stored: `scenario_state` identifies objects in checkpoints by them.
"""

import argparse
import enum
import functools
import inspect
import itertools
import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from marl.accelerate.guards import introspection
from marl.code_origin import is_scenario_module
from marl.source_code import walk_code

GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_BUFFER_TYPES = (Tensor, np.ndarray, *GENERATOR_TYPES)
_SCALAR_TYPES = {type(None), bool, int, float, str}
_WRAPPER_ATTRIBUTES = introspection.WRAPPER_ATTRIBUTES | {functools.cached_property: ("func",)}


@dataclass(eq=False)
class GlobalVariable:
    """One name in a module's namespace, as a container. The module's other names may be unrelated to the scenario."""

    namespace: dict[str, Any]
    name: str


_GLOBAL_VARIABLES: WeakValueDictionary[tuple[int, str], GlobalVariable] = WeakValueDictionary()
"""Interns `GlobalVariable` objects, so that a variable has the same identity in every `ObjectGraph`."""


class ObjectGraph:
    """A breadth-first traversal of attributes, containers, classes, closures and the globals that functions name.

    Library objects are opaque, except for VMAS objects, tensors, arrays and random number generators.

    Args:
        roots: The objects at which the traversal starts, by path.
        scenario_class: The packages of this class and its bases count as user code, even if they are installed.

    Attributes:
        containers: The objects that `read_contents` accepts, each by the first path that reaches it.
        buffers: The tensors, arrays and random number generators, by path.
        definitions: The classes and functions, by path.
    """

    def __init__(self, roots: Mapping[str, Any], scenario_class: type) -> None:
        self.containers: dict[str, Any] = {}
        self.buffers: dict[str, Any] = {}
        self.definitions: dict[str, Any] = {}
        self._scenario_packages = {base.__module__.partition(".")[0] for base in scenario_class.__mro__}
        visited: dict[int, Any] = {}
        used_paths: set[str] = set()
        queue = deque(roots.items())
        while queue:
            path, value = queue.popleft()
            if type(value) in _SCALAR_TYPES or id(value) in visited:
                continue
            visited[id(value)] = value
            # Classes and globals of different modules can have the same name.
            while path in used_paths:
                path += "'"
            used_paths.add(path)
            queue.extend(self._visit_object(path, value))

    def _visit_object(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Register `value`, and yield its children with their paths."""
        if isinstance(value, type | FunctionType):
            self.definitions[path] = value
        if isinstance(value, _BUFFER_TYPES) and _is_writable(value):
            self.buffers[path] = value
        elif isinstance(value, FunctionType):
            if self._is_scenario_module(value.__module__):
                yield from _iterate_function_children(path, value)
        elif type(value) in _WRAPPER_ATTRIBUTES:
            yield from ((f"{path}.{name}", getattr(value, name)) for name in _WRAPPER_ATTRIBUTES[type(value)])
        elif isinstance(value, tuple):
            yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
        elif self._is_container(value):
            self.containers[path] = value
            yield from _iterate_container_children(path, value)
        if isinstance(value, type):
            yield from ((f"class {base.__qualname__}", base) for base in value.__bases__)
        else:
            yield f"class {type(value).__qualname__}", type(value)
            if callable(value):
                yield f"{path}.__wrapped__", inspect.getattr_static(value, "__wrapped__", None)

    def _is_container(self, value: Any) -> bool:
        if isinstance(value, dict | list | set | deque | CellType | GlobalVariable):
            return True
        if isinstance(value, ModuleType):
            return self._is_scenario_module(value.__name__)
        if isinstance(value, type):
            return not issubclass(value, enum.Enum) and self._is_scenario_module(value.__module__)
        module_name = type(value).__module__
        is_transparent = module_name.startswith("vmas.") or isinstance(value, SimpleNamespace | argparse.Namespace)
        return not isinstance(value, enum.Enum) and (is_transparent or self._is_scenario_module(module_name))

    def _is_scenario_module(self, name: str | None) -> bool:
        return is_scenario_module(name or "", self._scenario_packages)


def _is_writable(buffer: Any) -> bool:
    if isinstance(buffer, Tensor):
        return buffer.layout == torch.strided
    if isinstance(buffer, np.ndarray):
        return buffer.flags.writeable
    return not isinstance(buffer, random.SystemRandom)


def _iterate_function_children(path: str, function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in introspection.get_closure_cells(function).items():
        yield f"{path}.{name}", cell
    for name in introspection.FUNCTION_STATE_ATTRIBUTES:
        yield f"{path}.{name}", getattr(function, name)
    namespace = function.__globals__
    for name in _find_nested_global_names(function.__code__):
        variable = _GLOBAL_VARIABLES.setdefault((id(namespace), name), GlobalVariable(namespace, name))
        yield f"global {name}", variable


@functools.cache
def _find_nested_global_names(code: CodeType) -> list[str]:
    """Return the sorted names of the globals that `code` and the functions nested in it use."""
    return sorted({name for nested_code in walk_code(code) for name in introspection.find_global_names(nested_code)})


def _iterate_container_children(path: str, container: Any) -> Iterator[tuple[str, Any]]:
    contents = read_contents(container)
    if isinstance(container, dict):
        for index, (key, item) in enumerate(contents.items()):
            yield f"{path}.keys[{index}]", key
            item_path = f"{path}[{key!r}]" if type(key) in _SCALAR_TYPES else f"{path}.values[{index}]"
            yield item_path, item
    elif isinstance(contents, dict):
        yield from ((f"{path}.{name}", item) for name, item in contents.items())
    elif not isinstance(container, set):  # A set's order differs between processes, so its items have no stable path.
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(contents))


def read_contents(container: Any) -> Any:
    """Return a shallow copy of a container: a list for a list, set or deque, else a dict of items or attributes."""
    if isinstance(container, list | set | deque):
        return list(container)
    if isinstance(container, dict):
        return dict(container)
    if isinstance(container, GlobalVariable):
        return {"value": container.namespace[container.name]} if container.name in container.namespace else {}
    if isinstance(container, CellType):
        return {} if introspection.is_empty_cell(container) else {"cell_contents": container.cell_contents}
    attributes = dict(getattr(container, "__dict__", {}))
    if isinstance(container, type | ModuleType):
        return {
            name: item
            for name, item in attributes.items()
            if isinstance(item, FunctionType) or not name.startswith(("__", "_abc_"))
        }
    return attributes | {name: getattr(container, name) for name in introspection.get_slot_names(container)}


def write_contents(container: Any, contents: Any) -> None:
    """Give `container` the `contents` from `read_contents`. It is not written to if it already has them."""
    current_contents = read_contents(container)
    if _are_identical(current_contents, contents):
        return
    if isinstance(container, list | deque):
        container.clear()
        container.extend(contents)
    elif isinstance(container, set):
        container.clear()
        container.update(contents)
    elif isinstance(container, dict):
        container.clear()
        for key, item in contents.items():
            container[key] = item
    elif isinstance(container, GlobalVariable):
        if contents:
            container.namespace[container.name] = contents["value"]
        else:
            del container.namespace[container.name]
    else:
        _write_attributes(container, contents, current_contents)


def _write_attributes(owner: object, attributes: dict[str, Any], current_attributes: dict[str, Any]) -> None:
    # The methods of `type` and `object` bypass a frozen dataclass and any custom `__setattr__`.
    base: Any = type if isinstance(owner, type) else object
    for name in current_attributes.keys() - attributes.keys():
        base.__delattr__(owner, name)
    for name, value in attributes.items():
        is_property = base is object and isinstance(getattr(type(owner), name, None), property)
        if not is_property and (name not in current_attributes or current_attributes[name] is not value):
            base.__setattr__(owner, name, value)


def _are_identical(first: Any, second: Any) -> bool:
    """Return whether two results of `read_contents` hold the same objects in the same order."""
    if isinstance(first, dict):
        return _are_identical([*first, *first.values()], [*second, *second.values()])
    return len(first) == len(second) and all(a is b for a, b in zip(first, second, strict=True))


def get_items(contents: Any) -> list[tuple[Any, Any]]:
    """Return the `(key, value)` or `(index, value)` pairs of a result of `read_contents`."""
    return list(contents.items() if isinstance(contents, dict) else enumerate(contents))


def read_buffer(buffer: Any) -> Any:
    """Return a copy of a tensor or array, or the state of a random number generator."""
    if isinstance(buffer, Tensor):
        return buffer.detach().clone()
    if isinstance(buffer, np.ndarray):
        return np.array(buffer)
    if isinstance(buffer, np.random.Generator):
        return buffer.bit_generator.state
    return buffer.getstate() if isinstance(buffer, random.Random) else buffer.get_state()


def write_buffer(buffer: Any, state: Any) -> None:
    """Write the `state` from `read_buffer` into `buffer` in place. An expanded tensor cannot be written to."""
    if isinstance(buffer, Tensor):
        if not torch.equal(buffer, state) and 0 not in buffer.stride():
            buffer.detach().copy_(state)
    elif isinstance(buffer, np.ndarray):
        buffer[...] = state
    elif isinstance(buffer, np.random.Generator):
        buffer.bit_generator.state = state
    elif isinstance(buffer, random.Random):
        buffer.setstate(state)
    else:
        buffer.set_state(state.cpu() if isinstance(state, Tensor) else state)


class ObjectBackup:
    """A copy of the contents of every container and buffer in `graph`."""

    def __init__(self, graph: ObjectGraph) -> None:
        self._containers = [(container, read_contents(container)) for container in graph.containers.values()]
        self._buffers = [(buffer, read_buffer(buffer)) for buffer in graph.buffers.values()]

    def restore(self) -> None:
        """Write the saved contents back into the original objects."""
        for container, contents in self._containers:
            write_contents(container, contents)
        for buffer, state in self._buffers:
            write_buffer(buffer, state)

    def restore_python_values(self) -> None:
        """Restore everything except tensors, which keep their current bindings and values."""
        for container, contents in self._containers:
            current_items = dict(get_items(read_contents(container)))
            restored_contents = contents.copy()
            for key, item in get_items(contents):
                if isinstance(item, Tensor) and isinstance(current_items.get(key), Tensor):
                    restored_contents[key] = current_items[key]
            write_contents(container, restored_contents)
        for buffer, state in self._buffers:
            if not isinstance(buffer, Tensor):
                write_buffer(buffer, state)


@contextmanager
def roll_back_changes(roots: Mapping[str, Any], scenario_class: type, scenario: object = None) -> Iterator[None]:
    """Undo all changes to the objects reachable from `roots` when the `with` block ends.

    An iterator cannot be rewound. It is replaced by one `itertools.tee` fork inside the block, and by another after it.

    Args:
        roots: As in `ObjectGraph`.
        scenario_class: As in `ObjectGraph`.
        scenario: An instance whose references to such iterators are also replaced after the block.
    """
    graph = ObjectGraph(roots, scenario_class)
    backup = ObjectBackup(graph)
    items = (item for container in graph.containers.values() for _, item in get_items(read_contents(container)))
    iterators = {id(item): item for item in items if _is_forkable_iterator(item)}
    forks = {iterator_id: itertools.tee(iterator) for iterator_id, iterator in iterators.items()}
    if forks:
        _replace_items(graph, {iterator_id: temporary for iterator_id, (temporary, _) in forks.items()})
    try:
        yield
    finally:
        backup.restore()
        if forks:
            permanent_forks = {iterator_id: permanent for iterator_id, (_, permanent) in forks.items()}
            _replace_items(ObjectGraph({**roots, "scenario": scenario}, scenario_class), permanent_forks)


def _is_forkable_iterator(value: object) -> bool:
    return type(value).__module__ in ("itertools", "builtins") and isinstance(value, Iterator)


def _replace_items(graph: ObjectGraph, replacements: dict[int, Any]) -> None:
    """In every container of `graph`, replace each item whose id is a key of `replacements`."""
    for container in graph.containers.values():
        contents = read_contents(container)
        for key, item in get_items(contents):
            contents[key] = replacements.get(id(item), item)
        write_contents(container, contents)
