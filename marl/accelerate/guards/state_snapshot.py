"""A snapshot of all the state reachable from an object, which detects changes to tensors and to Python values.

Paths and value descriptions are stored: checkpoints hold tensors by path, and a digest of `python_values`.
"""

import enum
import functools
import itertools
import operator
import pickle
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from marl.accelerate.backends.torch_internals import get_storage_id, get_tensor_version
from marl.accelerate.guards import introspection
from marl.code_origin import get_file_owner, may_hold_user_state

Slot = tuple[Any, Any]
"""A `(container, key)` pair that locates a value as `container[key]`."""
TensorVersions = dict[str, tuple[Tensor, int]]
"""For each path, the tensor and its version counter, which every in-place operation increments."""
ValueCheck = tuple[Callable[[], object], object]
"""A function that reads the contents of an object, and its expected result."""

UNREADABLE = "unreadable"
"""The description of an object whose contents cannot be read, such as a Python generator."""
_PRIMITIVE_TYPES = (type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, np.generic)
_LEAF_TYPES = (*_PRIMITIVE_TYPES, torch.dtype, torch.device, torch.Size)
_EXCLUDED_MODULE_PREFIXES = ("marl.envs.", "marl.accelerate.", "gym.spaces.")
"""Snapshots skip marl's replacements for VMAS methods, the tracer's own objects, and VMAS's Gym spaces."""
_IMMUTABLE_TYPE_FLAG = 1 << 8
"""CPython's `Py_TPFLAGS_IMMUTABLETYPE`, which most classes that are implemented in C have."""


@dataclass
class ReachableNames:
    """The names through which some code can reach state. They limit what a `StateSnapshot` visits."""

    attributes: set[str] | None = None
    """The instance attributes that the code can access. None means all of them."""
    names: set[str] = field(default_factory=set)
    """The names that the code mentions. Only these are looked up in classes and modules."""
    namespaces: dict[str, tuple[dict[str, Any], set[str]]] = field(default_factory=dict)
    """For each source file, its globals and the names of those that the code uses."""
    write_only: set[str] = field(default_factory=set)
    """The attributes that the code assigns and never reads."""
    variables: frozenset[str] = frozenset()
    """The names of the Python numbers that the graph takes as inputs."""
    mixed_types: frozenset[str] = frozenset()
    """The attributes that hold a tensor after some branches of the code, and another type after others."""


class StateSnapshot:
    """A breadth-first traversal of the attributes, containers, classes, closures and globals reachable from `root`.

    Each value is addressed by a path such as `.world._agents[0]._state._pos`.

    Args:
        root: The object at which the traversal starts, such as a VMAS simulator.
        reachable_names: Limits the traversal. By default it covers all instance attributes, and no class attributes or
            globals.

    Attributes:
        tensor_slots: The location of each tensor, by path. Tensors are not copied.
        python_values: A description of every other value, and of each tensor's dtype and shape, by path. Two snapshots
            with equal `python_values` differ only in the values of their tensors.
    """

    def __init__(self, root: Any, reachable_names: ReachableNames | None = None) -> None:
        self.root = root
        self.tensor_slots: dict[str, Slot] = {}
        self.python_values: dict[str, str] = {}
        self._reachable_names = reachable_names or ReachableNames()
        # Holding each visited object prevents its id from being reused.
        self._visited: dict[int, tuple[str, object]] = {}
        self._queue: deque[tuple[str, Any]] = deque([("", root)])

        # What `is_current` checks. It runs before each compiled call, and parallel lists let it loop in C.
        self._item_containers: list[Any] = []
        self._item_keys: list[Any] = []
        self._item_values: list[Any] = []
        self._attribute_owners: list[Any] = []
        self._attribute_names: list[str] = []
        self._attribute_values: list[Any] = []
        self._sized_containers: list[Any] = []
        self._value_checks: list[ValueCheck] = []

        for index, (namespace, names) in enumerate(self._reachable_names.namespaces.values()):
            self._add_children(f"globals{index}", namespace, sorted(names & namespace.keys()), key_format=".{}")
        while self._queue:
            path, value = self._queue.popleft()
            self._visit_value(path, value)
        self._container_sizes = list(map(len, self._sized_containers))
        self._tensor_containers = [container for container, _ in self.tensor_slots.values()]
        self._tensor_keys = [key for _, key in self.tensor_slots.values()]

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the tensor that each slot currently holds, by path."""
        return {path: container[key] for path, (container, key) in self.tensor_slots.items()}

    def clone_tensors(self) -> dict[str, Tensor]:
        """Return a copy of the tensor that each slot currently holds, by path."""
        return {path: tensor.clone() for path, tensor in self.get_tensors().items()}

    def get_tensor_versions(self) -> TensorVersions:
        """Return the baseline for a later call of `find_written_paths`."""
        return {path: (tensor, get_tensor_version(tensor)) for path, tensor in self.get_tensors().items()}

    def find_written_paths(self, tensor_versions: TensorVersions) -> list[str]:
        """Return the paths of the tensors that were added, rebound or changed in place since `tensor_versions`.

        `tensor_versions` may come from an earlier snapshot of the same root.
        """
        written_paths = []
        for path, tensor in self.get_tensors().items():
            previous_tensor, previous_version = tensor_versions.get(path, (None, None))
            if previous_tensor is not tensor or previous_version != get_tensor_version(tensor):
                written_paths.append(path)
        return written_paths

    def get_tensor(self, path: str) -> Tensor:
        """Return the tensor that the slot at `path` currently holds."""
        container, key = self.tensor_slots[path]
        return container[key]

    def set_tensor(self, path: str, tensor: Tensor) -> None:
        """Rebind the slot at `path` to `tensor`. An item of a tuple cannot be rebound, so it is written in place."""
        container, key = self.tensor_slots[path]
        if isinstance(container, tuple):
            container[key].copy_(tensor)
        else:
            container[key] = tensor

    def overwrite_tensor(self, path: str, values: Tensor) -> None:
        """Copy `values` into the tensor at `path`, so that its aliases change too. An expanded tensor is rebound."""
        tensor = self.get_tensor(path)
        if 0 in tensor.stride():
            self.set_tensor(path, values)
        else:
            tensor.copy_(values)

    def restore_tensors(self, values: dict[str, Tensor]) -> None:
        """Give the tensor at each path its value from `values`.

        The first pass writes in place, which preserves aliases. The second rebinds aliases that need different values.
        """
        for write_tensor in (self.overwrite_tensor, self.set_tensor):
            for path, tensor in values.items():
                if not torch.equal(self.get_tensor(path), tensor):
                    write_tensor(path, tensor)

    def unalias_tensors(self, paths: Iterable[str]) -> None:
        """Rebind each of `paths` to a contiguous copy of its tensor, except for items of tuples."""
        for path in paths:
            container, key = self.tensor_slots[path]
            if not isinstance(container, tuple):
                container[key] = container[key].clone(memory_format=torch.contiguous_format)

    def find_aliases(self) -> dict[str, set[str]]:
        """Return, for each path whose tensor shares its storage, all the paths that share that storage."""
        paths_by_storage: dict[int, set[str]] = {}
        for path, tensor in self.get_tensors().items():
            paths_by_storage.setdefault(get_storage_id(tensor), set()).add(path)
        return {path: paths for paths in paths_by_storage.values() if len(paths) > 1 for path in paths}

    def take_unfiltered_snapshot(self) -> "StateSnapshot":
        """Return a new snapshot of `root` with all instance attributes, including those that the code does not name."""
        return StateSnapshot(self.root, replace(self._reachable_names, attributes=None))

    def is_current(self) -> bool:
        """Return whether all Python values are unchanged and each tensor slot still holds a tensor.

        This is much cheaper than a new traversal. It compares by identity, so it also returns False if a value was
        replaced by an equal one.
        """
        items = map(operator.getitem, self._item_containers, self._item_keys)
        attributes = map(getattr, self._attribute_owners, self._attribute_names)
        tensors = map(operator.getitem, self._tensor_containers, self._tensor_keys)
        try:
            return (
                list(map(len, self._sized_containers)) == self._container_sizes
                and all(map(operator.is_, items, self._item_values))
                and all(map(operator.is_, attributes, self._attribute_values))
                and all(map(isinstance, tensors, itertools.repeat(Tensor)))
                and all(read_contents() == expected for read_contents, expected in self._value_checks)
            )
        except (LookupError, AttributeError, ValueError):
            return False

    def retake_if_changed(self) -> Self:
        """Return this snapshot if it is current, and otherwise a new snapshot of `root`."""
        return self if self.is_current() else type(self)(self.root, self._reachable_names)

    def find_changed_path(self, python_values: dict[str, str]) -> str | None:
        """Return the first path whose description differs from that in `python_values`, or None if none does."""
        if self.python_values == python_values:
            return None
        paths = (*self.python_values, *python_values)
        return next(path for path in paths if self.python_values.get(path) != python_values.get(path))

    def _add_children(self, path: str, container: Any, keys: Iterable[Any], key_format: str) -> None:
        """Add `container[key]` for each of `keys`. `key_format` formats a key as the suffix of the child's path."""
        if not isinstance(container, AttributeView):
            self._sized_containers.append(container)
        for index, key in enumerate(keys):
            child_path = path + key_format.format(key if isinstance(key, str | int) else f"#{index}")
            self._add_child(child_path, container, key, value=container[key])

    def _add_child(self, path: str, container: Any, key: Any, value: Any) -> None:
        if isinstance(value, Tensor):
            self.tensor_slots[path] = (container, key)
            self.python_values[path] = f"{value.dtype}{list(value.shape)}"
        elif not type(value).__module__.startswith(_EXCLUDED_MODULE_PREFIXES):
            self._add_identity_check(container, key, value)
            self._queue.append((path, value))

    def _add_identity_check(self, container: Any, key: Any, value: Any) -> None:
        """Make `is_current` check that `container[key] is value`, without the Python methods of `AttributeView`."""
        if isinstance(container, AttributeView):
            owner = container.find_owner(key)
            if not isinstance(owner, type):
                self._attribute_owners.append(owner)
                self._attribute_names.append(key)
                self._attribute_values.append(value)
                return
            container = vars(owner)
        self._item_containers.append(container)
        self._item_keys.append(key)
        self._item_values.append(value)

    def _visit_value(self, path: str, value: Any) -> None:
        if isinstance(value, _LEAF_TYPES):
            self.python_values[path] = repr(value)
        elif id(value) in self._visited and not isinstance(value, tuple | MethodType):
            first_path, _ = self._visited[id(value)]
            self.python_values[path] = f"is {first_path}"
        else:
            self._visited[id(value)] = (path, value)
            self.python_values[path] = self._expand_object(path, value)

    def _expand_object(self, path: str, value: Any) -> str:
        """Queue the children of `value`, and return a description of the state that they do not cover."""
        type_name = type(value).__qualname__
        if isinstance(value, type | ModuleType):
            if may_hold_user_state(value):
                self._add_shared_attributes(path, value)
            return value.__name__
        if isinstance(value, BuiltinFunctionType):
            self._queue.append((f"{path}.__self__", value.__self__))
            return value.__qualname__
        if isinstance(value, FunctionType):
            if get_file_owner(value.__code__.co_filename) == "user":
                self._add_function_state(path, value)
            return _describe_code(value.__code__)
        if type(value) in introspection.WRAPPER_ATTRIBUTES:
            names = introspection.WRAPPER_ATTRIBUTES[type(value)]
            self._queue.extend((f"{path}.{name}", getattr(value, name)) for name in names)
            return type_name
        if isinstance(value, list | tuple | deque):
            self._add_children(path, value, range(len(value)), key_format="[{}]")
            return type_name
        if isinstance(value, dict):
            self._add_children(path, value, list(value), key_format="[{}]")
            self._value_checks.append((functools.partial(list, value), list(value)))
            return type_name + repr([_describe_key(key) for key in value])
        if isinstance(value, set | frozenset):
            self._value_checks.append((functools.partial(set, value), set(value)))
            return type_name + _describe_key(value)
        if _stores_state_in_attributes(type(value)):
            self._add_instance_attributes(path, value)
            return type_name
        description = _describe_opaque_object(value)
        self._value_checks.append((functools.partial(_describe_opaque_object, value), description))
        return description

    def _add_shared_attributes(self, path: str, owner: type | ModuleType) -> None:
        """Add the attributes of a class or module that the code mentions, including those of user base classes."""
        owners = list(filter(may_hold_user_state, owner.__mro__)) if isinstance(owner, type) else [owner]
        namespaces = list(map(vars, owners))
        mentioned_names = {name for namespace in namespaces for name in self._reachable_names.names & namespace.keys()}
        names = sorted(name for name in mentioned_names if not name.startswith("__"))
        self._add_children(path, AttributeView(owner), names, key_format=".{}")
        self._sized_containers.extend(namespaces)

    def _add_function_state(self, path: str, function: FunctionType) -> None:
        for name, cell in introspection.get_closure_cells(function).items():
            if name != "__class__" and not introspection.is_empty_cell(cell):
                self._add_children(path, AttributeView(cell), ["cell_contents"], key_format=f".{name}")
        self._add_children(path, AttributeView(function), introspection.FUNCTION_STATE_ATTRIBUTES, key_format=".{}")

    def _add_instance_attributes(self, path: str, instance: object) -> None:
        attributes = getattr(instance, "__dict__", {})
        reachable_attributes = self._reachable_names.attributes
        # torch looks up the attributes of its objects by computed names, so all of them are reachable.
        if reachable_attributes is None or any(base.__module__.startswith("torch") for base in type(instance).__mro__):
            names = sorted(attributes)
        else:
            names = sorted(reachable_attributes & attributes.keys())
        self._add_children(path, attributes, names, key_format=".{}")
        self._add_children(path, AttributeView(instance), introspection.get_slot_names(instance), key_format=".{}")
        self._add_class(path, instance)

    def _add_class(self, path: str, instance: object) -> None:
        if may_hold_user_state(type(instance)):
            self._queue.append((f"{path}.__class__", type(instance)))


class AttributeView:
    """Gives item access to the attributes of `target`. For a class, it bypasses descriptors."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def find_owner(self, name: str) -> Any:
        """Return the object that stores the attribute `name`. For a class, that may be a base class."""
        if isinstance(self._target, type):
            return next((base for base in self._target.__mro__ if name in vars(base)), self._target)
        return self._target

    def __getitem__(self, name: str) -> Any:
        if isinstance(self._target, type):
            return vars(self.find_owner(name))[name]
        return getattr(self._target, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.find_owner(name), name, value)


def _stores_state_in_attributes(cls: type) -> bool:
    """Return False for classes that are implemented in C, such as arrays and iterators, and for their subclasses."""
    return cls.__name__ == "SimpleNamespace" or not any(
        base.__flags__ & _IMMUTABLE_TYPE_FLAG or base.__module__ in ("_random", "torch._C")
        for base in cls.__mro__[:-1]
        if base.__module__ != "typing"
    )


def _describe_key(key: object) -> str:
    """Return a description of a dict key or a set that is the same in every process."""
    if isinstance(key, _PRIMITIVE_TYPES):
        return repr(key)
    if isinstance(key, Collection) and not isinstance(key, Tensor):
        descriptions = list(map(_describe_key, key))
        return repr(descriptions if isinstance(key, tuple) else sorted(descriptions))
    return str(getattr(key, "name", None) or getattr(key, "__name__", type(key).__name__))


def _describe_opaque_object(value: object) -> str:
    """Return the type and a checksum of the pickled state of `value`, or `UNREADABLE` if it cannot be pickled."""
    try:
        state = value.get_state().numpy() if isinstance(value, torch.Generator) else value
        return f"{type(value).__qualname__} {zlib.crc32(pickle.dumps(state))}"
    except (TypeError, AttributeError, pickle.PicklingError):
        return UNREADABLE


@functools.cache
def _describe_code(code: CodeType) -> str:
    constants = [constant for constant in code.co_consts if isinstance(constant, _PRIMITIVE_TYPES)]
    return f"{code.co_qualname} {zlib.crc32(code.co_code + repr((code.co_names, constants)).encode())}"
