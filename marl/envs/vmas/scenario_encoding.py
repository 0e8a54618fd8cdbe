"""Encodes the objects of a scenario as JSON values and tensors, and decodes them without running user code.

The tags and the layout of the encoded values are stored in checkpoints.
"""

import enum
import hashlib
import random
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.envs.vmas.scenario_objects import (
    GENERATOR_TYPES,
    ObjectGraph,
    get_items,
    read_buffer,
    read_contents,
    write_buffer,
    write_contents,
)

Encoded = Any
"""A JSON scalar, or a list whose first item is a tag."""
Entries = dict[str, Encoded]
"""An object's attributes or items by name. An object without named entries has the single entry `CONTENTS_KEY`."""

CONTENTS_KEY = "*"
DELETED = ["deleted"]
OPAQUE = ["opaque"]
"""The encoding of a value that cannot be serialized."""
_NEW_OBJECT_PREFIX = "new "
_CONSTRUCTIBLE_TYPES: dict[str, type] = {
    cls.__name__: cls
    for cls in (dict, list, set, OrderedDict, Counter, SimpleNamespace, random.Random, np.random.RandomState)
}
_SEQUENCE_TYPES: dict[str, type] = {"items": list, "tuple": tuple, "frozenset": frozenset}


class ObjectEncoder:
    """Encodes `known_objects` and the other objects of `graph`.

    Args:
        graph: The objects that the scenario reaches now.
        known_objects: The mutable objects that existed at construction, by their path at that time.
        definitions: The classes and functions that existed at construction, by path.
        device: The simulator's device.

    Attributes:
        constructors: How to create each object that is not in `known_objects`, by path.
        tensors: The tensors that encoded values refer to, by content digest.
        array_tensors: Those of `tensors` that hold the data of NumPy arrays.
    """

    def __init__(
        self, graph: ObjectGraph, *, known_objects: dict[str, Any], definitions: dict[str, Any], device: torch.device
    ) -> None:
        self.constructors: dict[str, Encoded] = {}
        self.tensors: dict[str, Tensor] = {}
        self.array_tensors: dict[str, Tensor] = {}
        self._device = device
        self._paths_by_id = {id(value): path for path, value in (definitions | known_objects).items()}
        self._objects = dict(known_objects)
        for path, value in (graph.containers | graph.buffers).items():
            if id(value) not in self._paths_by_id and (constructor := self._encode_constructor(value)):
                new_path = _NEW_OBJECT_PREFIX + path
                self._paths_by_id[id(value)] = new_path
                self._objects[new_path] = value
                self.constructors[new_path] = constructor

    def encode_objects(self) -> dict[str, Entries]:
        """Return the entries of each object, by path."""
        return {path: self._encode_entries(value) for path, value in self._objects.items()}

    def _encode_constructor(self, value: Any) -> Encoded:
        """Return how to create an empty object like `value`, or None if that would need to run its class's code."""
        cls = type(value)
        if cls is _CONSTRUCTIBLE_TYPES.get(cls.__name__):
            return ["builtin", cls.__name__]
        if cls is deque:
            return ["deque", value.maxlen]
        if cls is np.ndarray and not value.dtype.hasobject:
            return ["array", value.dtype.str, list(value.shape)]
        if cls is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
            return ["default_rng"]
        if cls is torch.Generator:
            return ["torch_generator", self._encode_value(value.device)]
        if cls.__new__ is object.__new__ and id(cls) in self._paths_by_id:
            return ["instance", self._paths_by_id[id(cls)]]
        return None

    def _encode_entries(self, value: Any) -> Entries:
        if isinstance(value, (np.ndarray, *GENERATOR_TYPES)):
            return {CONTENTS_KEY: self._encode_buffer_state(read_buffer(value))}
        contents = read_contents(value)
        if isinstance(contents, dict) and all(type(key) is str and key != CONTENTS_KEY for key in contents):
            return {name: self._encode_value(item) for name, item in contents.items()}
        items = list(map(self._encode_value, contents.items() if isinstance(contents, dict) else contents))
        return {CONTENTS_KEY: ["items", sorted(items, key=repr) if isinstance(value, set) else items]}

    def _encode_buffer_state(self, state: Any) -> Encoded:
        """Encode a result of `read_buffer`. Its dicts and arrays are copies, so they are encoded by value."""
        if isinstance(state, dict):
            return ["dict", {key: self._encode_buffer_state(item) for key, item in state.items()}]
        if isinstance(state, tuple):
            return ["tuple", list(map(self._encode_buffer_state, state))]
        if isinstance(state, np.ndarray) and not state.dtype.hasobject:
            key = self._store_tensor(torch.from_numpy(np.frombuffer(state.tobytes(), np.uint8).copy()))
            self.array_tensors[key] = self.tensors[key]
            return ["array", key, state.dtype.str, list(state.shape)]
        return self._encode_value(state)

    def _encode_value(self, value: Any) -> Encoded:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._paths_by_id:
            return ["reference", self._paths_by_id[id(value)]]
        if isinstance(value, Tensor) and value.layout == torch.strided:
            return ["tensor", self._store_tensor(value), self._encode_value(value.device)]
        if isinstance(value, torch.device):
            # A checkpoint may be loaded on another device, so only the relation to the simulator's device is saved.
            return ["device", "simulator" if value.type == self._device.type else "cpu"]
        if isinstance(value, np.generic):
            return ["scalar", self._encode_buffer_state(np.asarray(value))]
        if isinstance(value, MethodType):
            return ["method", self._encode_value(value.__func__), self._encode_value(value.__self__)]
        if type(value) is tuple:
            return ["tuple", list(map(self._encode_value, value))]
        if type(value) is frozenset:
            return ["frozenset", sorted(map(self._encode_value, value), key=repr)]
        if isinstance(value, enum.Enum):
            return ["enum", self._encode_value(type(value)), value.name]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["namedtuple", self._encode_value(type(value)), list(map(self._encode_value, value))]
        return OPAQUE

    def _store_tensor(self, tensor: Tensor) -> str:
        """Add a CPU copy of `tensor` to `tensors`, and return its key: a digest of its dtype, shape and values."""
        values = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        digest = hashlib.sha256(f"{values.dtype}{list(values.shape)}".encode())
        digest.update(values.reshape(-1).view(torch.uint8).numpy())
        key = digest.hexdigest()[:24]
        self.tensors[key] = values
        return key


class _UndecodableError(Exception):
    """The saved value is opaque or refers to an object that no longer exists, so the current value is kept."""


class ObjectDecoder:
    """Writes encoded entries into existing objects.

    Call `construct_objects`, then `apply_entries` for each object, and then `write_tensors`.

    Args:
        objects: The objects, classes and functions that existed at construction, by path.
        tensors: The tensors that encoded values refer to.
        device: The simulator's device.
        allow_nan: If False, a tensor that contains NaN is not loaded.
    """

    def __init__(
        self, objects: dict[str, Any], tensors: Mapping[str, Tensor], *, device: torch.device, allow_nan: bool
    ) -> None:
        self._objects = objects
        self._tensors = tensors
        self._device = device
        self._allow_nan = allow_nan
        self._replacements: dict[int, tuple[Tensor, Tensor]] = {}
        """By the id of each decoded tensor that replaced one of the same shape and dtype: it, and the original."""

    def construct_objects(
        self, constructors: dict[str, Encoded], changes: dict[str, Entries], graph: ObjectGraph
    ) -> None:
        """Create the objects of `constructors`, without contents.

        An object with opaque entries in `changes` cannot be rebuilt, so the one at its path in `graph` is used instead.
        """
        for path, constructor in constructors.items():
            if _contains_opaque(list(changes.get(path, {}).values())):
                existing_object = graph.containers.get(path.removeprefix(_NEW_OBJECT_PREFIX))
                if existing_object is not None:
                    self._objects[path] = existing_object
                continue
            match constructor:
                case ["builtin", name]:
                    self._objects[path] = _CONSTRUCTIBLE_TYPES[name]()
                case ["deque", max_length]:
                    self._objects[path] = deque(maxlen=max_length)
                case ["array", dtype, shape]:
                    self._objects[path] = np.zeros(shape, dtype)
                case ["default_rng"]:
                    self._objects[path] = np.random.default_rng(0)
                case ["torch_generator", device]:
                    self._objects[path] = torch.Generator(self._decode_value(device))
                case ["instance", class_path] if isinstance(self._objects.get(class_path), type):
                    self._objects[path] = object.__new__(self._objects[class_path])

    def apply_entries(self, path: str, entries: Entries) -> None:
        """Write `entries` into the object at `path`. Entries that cannot be decoded keep their current values."""
        target = self._objects.get(path)
        if target is None:
            return
        if entries.get(CONTENTS_KEY, DELETED) != DELETED:
            self._replace_contents(target, entries[CONTENTS_KEY])
            return
        contents = read_contents(target)
        if not isinstance(contents, dict):
            return
        if CONTENTS_KEY in entries:  # The dict had other keys at construction, and now has only strings.
            contents = {key: item for key, item in contents.items() if type(key) is str}
        for name, entry in entries.items():
            if entry == DELETED:
                contents.pop(name, None)
                continue
            try:
                contents[name] = self._decode_value(entry, current_value=contents.get(name))
            except _UndecodableError:
                continue
        write_contents(target, contents)

    def write_tensors(self, graph: ObjectGraph, previous_values: dict[int, tuple[Tensor, Tensor]]) -> None:
        """Copy decoded values into the tensors that they replaced, which preserves views and aliases.

        Aliases whose values have diverged since construction get separate tensors.

        Args:
            graph: The objects after `apply_entries`.
            previous_values: By the id of each tensor that existed before `apply_entries`: it, and a copy of it.
        """
        for values, original in self._replacements.values():
            write_buffer(original, values)
        for container in graph.containers.values():
            contents = read_contents(container)
            for key, item in get_items(contents):
                if id(item) in self._replacements:
                    values, original = self._replacements[id(item)]
                elif id(item) in previous_values:
                    original, values = previous_values[id(item)]
                else:
                    continue
                contents[key] = original if _have_equal_values(original, values) else values
            write_contents(container, contents)

    def _replace_contents(self, target: Any, entry: Encoded) -> None:
        try:
            contents = self._decode_value(entry)
        except _UndecodableError:
            return
        if entry[0] != "items":
            # The size of a torch generator's state depends on its device.
            if getattr(read_buffer(target), "shape", None) == getattr(contents, "shape", None):
                write_buffer(target, contents)
        elif isinstance(target, dict | list | set | deque):
            write_contents(target, dict(contents) if isinstance(target, dict) else contents)

    def _decode_value(self, entry: Encoded, current_value: object = None) -> Any:
        if not isinstance(entry, list):
            return entry
        match entry:
            case ["reference", path] if path in self._objects:
                return self._objects[path]
            case ["tensor", key, device] if key in self._tensors:
                return self._decode_tensor(self._tensors[key].to(self._decode_value(device), copy=True), current_value)
            case ["device", name]:
                return self._device if name == "simulator" else torch.device("cpu")
            case ["array", key, dtype, shape]:
                return np.frombuffer(self._tensors[key].cpu().numpy().tobytes(), dtype).reshape(shape).copy()
            case ["scalar", array]:
                return self._decode_value(array)[()]
            case ["dict", items]:
                return {key: self._decode_value(item) for key, item in items.items()}
            case ["items" | "tuple" | "frozenset" as tag, items]:
                return _SEQUENCE_TYPES[tag](self._decode_value(item) for item in items)
            case ["method", function, instance]:
                return MethodType(self._decode_value(function), self._decode_value(instance))
            case ["enum", cls, name] if name in getattr(self._decode_value(cls), "__members__", ()):
                return self._decode_value(cls)[name]
            case ["namedtuple", cls, items]:
                return tuple.__new__(self._decode_value(cls), [self._decode_value(item) for item in items])
        raise _UndecodableError

    def _decode_tensor(self, tensor: Tensor, current_value: object) -> Tensor:
        if not self._allow_nan and tensor.isnan().any():
            raise _UndecodableError
        if isinstance(current_value, Tensor):
            tensor = tensor.to(current_value.device)
            if (current_value.shape, current_value.dtype) == (tensor.shape, tensor.dtype):
                self._replacements[id(tensor)] = (tensor, current_value)
        return tensor


def is_encoded_tensor(entry: Encoded) -> bool:
    return isinstance(entry, list) and entry[0] == "tensor"


def _contains_opaque(entry: Encoded) -> bool:
    return entry == OPAQUE or (isinstance(entry, list) and any(map(_contains_opaque, entry)))


def _have_equal_values(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, this treats NaN as equal to itself."""
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
