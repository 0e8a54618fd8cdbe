"""Codecs, which convert between one agent's values in a Gymnasium space and the batched arrays of a `Spec`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike

from marl.errors import UsageError
from marl.specs import Box, Composite, Discrete, Key, MultiDiscrete, Spec

ACTION_MASK_KEY = "action_mask"
MAX_INTEGER_BOX_VALUES = 256
"""The maximum number of values along one axis of an integer `Box` action space, which becomes `MultiDiscrete`."""
MAX_DISCRETE_VALUES = 2**20
MAX_BOX_ELEMENTS = 2**24
INFINITY_THRESHOLD = 1e38
"""A bound beyond this counts as infinite, since environments often use the largest float32 for infinity."""


class SpaceMismatchError(Exception):
    """A space is unsupported, or a value does not match its space. `with_context` converts it for the user."""

    def __init__(self, key: Key, problem: str) -> None:
        super().__init__(f"{'.'.join(key)!r} {problem}")

    def with_context(self, task_name: str, agent: object) -> UsageError:
        """Return a `UsageError` that also names the task, and the agent unless it is None."""
        location = task_name if agent is None else f"{task_name}, agent {agent!r}"
        return UsageError(f"{location}: {self}.")


class Codec(ABC):
    """Converts the values of one space. Its leaves are always in the order of `Spec.leaves`."""

    key: Key
    """The nested key of the space's data."""

    @abstractmethod
    def make_spec(self, agent_count: int) -> Spec:
        """Return the spec of a group of `agent_count` agents with this space."""

    @abstractmethod
    def write(self, value: Any, arrays: Mapping[Key, np.ndarray], index: tuple[int, int]) -> None:
        """Copy each leaf of `value` into `arrays[key][index]`, where `index` is `(env, agent)`."""

    @abstractmethod
    def decode(self, leaves: Iterator[np.ndarray]) -> list[Any]:
        """Consume one `[env, agent, ...]` array per leaf, and return a new value of the space per env and agent."""

    def flatten_mask(self, mask: Any) -> list[np.ndarray]:
        """Convert a `mask`, flat or as Gymnasium's `sample(mask)` takes it, to flat arrays to be concatenated."""
        return []


class BoxCodec(Codec):
    """Stores a `Box` as float32, except that uint8 observations stay uint8."""

    def __init__(self, space: spaces.Box, key: Key) -> None:
        if math.prod(space.shape) > MAX_BOX_ELEMENTS:
            raise SpaceMismatchError(
                key, f"has shape {list(space.shape)}, which is more than {MAX_BOX_ELEMENTS:,} elements"
            )
        self.space = space
        self.key = key

    def make_spec(self, agent_count: int) -> Spec:
        low = self.space.low.astype(np.float64)
        high = self.space.high.astype(np.float64)
        return Box(
            (agent_count, *(self.space.shape or (1,))),
            low=np.where(low < -INFINITY_THRESHOLD, -np.inf, low),
            high=np.where(high > INFINITY_THRESHOLD, np.inf, high),
            dtype=torch.uint8 if self.space.dtype == np.uint8 else torch.float32,
        )

    def write(self, value: Any, arrays: Mapping[Key, np.ndarray], index: tuple[int, int]) -> None:
        array = arrays[self.key]
        array[index] = _convert_to_array(value, shape=self.space.shape, dtype=array.dtype, key=self.key)

    def decode(self, leaves: Iterator[np.ndarray]) -> list[Any]:
        rows = next(leaves).astype(self.space.dtype).reshape(-1, *self.space.shape)
        # Even a valid action may need clipping: rounding to float32 can move it past a bound such as 0.1.
        rows = np.minimum(np.maximum(rows, self.space.low), self.space.high)
        if np.count_nonzero(np.isfinite(rows)) < rows.size:
            raise SpaceMismatchError(self.key, "holds NaN or an infinity")
        # The ellipsis keeps a value of shape () an array.
        return [rows[row, ...] for row in range(len(rows))]


class DiscreteCodec(Codec):
    """Stores integers. Each has one of `sizes` values, counted from `start` in the space and from 0 in the spec."""

    def __init__(self, space: spaces.Space, key: Key, sizes: ArrayLike, start: ArrayLike) -> None:
        self.space = space
        self.key = key
        self.sizes = np.asarray(sizes, np.int64)
        self.start = np.asarray(start, np.int64)
        if self.sizes.sum(dtype=np.float64) > MAX_DISCRETE_VALUES:
            raise SpaceMismatchError(
                key, f"has more than {MAX_DISCRETE_VALUES:,} discrete values, which is too many for one-hot encoding"
            )
        self.is_scalar = isinstance(space, spaces.Discrete)

    def make_spec(self, agent_count: int) -> Spec:
        if self.is_scalar:
            return Discrete(agent_count, self.sizes.item())
        return MultiDiscrete(agent_count, self.sizes.ravel().tolist())

    def write(self, value: Any, arrays: Mapping[Key, np.ndarray], index: tuple[int, int]) -> None:
        zero_based = _convert_to_array(value, shape=self.sizes.shape, dtype=self.start.dtype, key=self.key) - self.start
        arrays[self.key][index] = zero_based if self.is_scalar else zero_based.ravel()

    def decode(self, leaves: Iterator[np.ndarray]) -> list[Any]:
        rows = next(leaves).reshape(-1, *self.sizes.shape)
        if rows.dtype.kind != "i" or np.count_nonzero(rows % self.sizes != rows):
            raise SpaceMismatchError(self.key, f"must hold integers from 0 to {(self.sizes - 1).tolist()}")
        rows = rows + self.start
        return rows.tolist() if self.is_scalar else [np.asarray(row).astype(self.space.dtype) for row in rows]

    def flatten_mask(self, mask: Any) -> list[np.ndarray]:
        if mask is None:
            return [np.ones(self.sizes.sum(), bool)]
        flat_mask = _flatten_nested_mask(mask)
        if isinstance(self.space, spaces.MultiBinary) and flat_mask.size == self.sizes.size:
            # In Gymnasium's mask, 0 or 1 forces a bit to that value, and 2 allows both.
            flat_mask = np.stack([flat_mask != 1, flat_mask != 0], -1).ravel()
        return [flat_mask]


class CompositeCodec(Codec):
    """Stores a `Dict`, or a `Tuple` with the keys `"0"`, `"1"` and so on. `excluded_name` is not stored."""

    def __init__(
        self, space: spaces.Dict | spaces.Tuple, key: Key, is_action: bool, excluded_name: str | None = None
    ) -> None:
        self.key = key
        self._is_tuple = isinstance(space, spaces.Tuple)
        subspaces: dict[Any, Any] = dict(space.spaces if isinstance(space, spaces.Dict) else enumerate(space.spaces))
        self._names = list(subspaces)
        self.parts = {
            name: make_codec(subspaces[name], (*key, str(name)), is_action)
            for name in sorted(subspaces, key=str)
            if name != excluded_name
        }

    def make_spec(self, agent_count: int) -> Spec:
        return Composite({str(name): part.make_spec(agent_count) for name, part in self.parts.items()})

    def write(self, value: Any, arrays: Mapping[Key, np.ndarray], index: tuple[int, int]) -> None:
        entries = self.get_named_parts(value)
        for name, part in self.parts.items():
            part.write(entries[name], arrays, index)

    def get_named_parts(self, value: Any) -> Mapping[Any, Any]:
        """Return the entries of `value` by name, or raise `SpaceMismatchError` unless the space has the same names."""
        if self._is_tuple and isinstance(value, tuple | list | np.ndarray):
            value = dict(enumerate(value))
        if not isinstance(value, Mapping):
            raise SpaceMismatchError(self.key, f"is a {type(value).__name__}, but its space has the keys {self._names}")
        mismatched_names = value.keys() ^ self._names
        if mismatched_names:
            name = min(mismatched_names, key=str)
            raise SpaceMismatchError((*self.key, str(name)), "is not in the space" if name in value else "is missing")
        return value

    def decode(self, leaves: Iterator[np.ndarray]) -> list[Any]:
        columns = {name: part.decode(leaves) for name, part in self.parts.items()}
        rows = zip(*(columns[name] for name in self._names), strict=True)
        return list(rows) if self._is_tuple else [dict(zip(self._names, row, strict=True)) for row in rows]

    def flatten_mask(self, mask: Any) -> list[np.ndarray]:
        is_flat = isinstance(mask, np.ndarray) or (isinstance(mask, list | tuple) and all(map(np.isscalar, mask)))
        if is_flat:
            return [_flatten_nested_mask(mask)]
        masks = dict(enumerate(mask)) if isinstance(mask, tuple | list) else mask or {}
        return [flat_mask for name, part in self.parts.items() for flat_mask in part.flatten_mask(masks.get(name))]


def make_codec(space: spaces.Space, key: Key, is_action: bool = False) -> Codec:
    """Return the codec of `space`.

    Args:
        space: An action, observation or state space.
        key: The nested key under which its values are stored.
        is_action: Whether it is an action space. A `MultiBinary` or an integer `Box` is discrete only as an action.

    Raises:
        SpaceMismatchError: If the space is unsupported or too large.
    """
    if isinstance(space, spaces.Dict | spaces.Tuple) and space.spaces:
        return CompositeCodec(space, key, is_action)
    if isinstance(space, spaces.Discrete):
        return DiscreteCodec(space, key, sizes=space.n, start=space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return DiscreteCodec(space, key, sizes=space.nvec, start=space.start)
    if isinstance(space, spaces.MultiBinary):
        if is_action:
            return DiscreteCodec(space, key, sizes=np.full(space.shape, 2), start=0)
        return BoxCodec(spaces.Box(0, 1, space.shape), key)
    if not isinstance(space, spaces.Box):
        raise SpaceMismatchError(
            key,
            f"has the space {space}, which has no fixed numeric shape. "
            "Use Gymnasium's Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of them",
        )
    if not is_action or space.low.dtype.kind == "f":
        return BoxCodec(space, key)
    sizes = space.high.astype(np.float64) - space.low + 1
    if sizes.max() > MAX_INTEGER_BOX_VALUES:
        raise SpaceMismatchError(
            key,
            f"is an integer Box with more than {MAX_INTEGER_BOX_VALUES} values along an axis. "
            "Use a float Box and round it, or MultiDiscrete",
        )
    return DiscreteCodec(space, key, sizes=sizes, start=space.low)


def _convert_to_array(value: Any, shape: tuple[int, ...], dtype: np.dtype, key: Key) -> np.ndarray:
    """Return `value` as an array, or raise if broadcasting to `shape` or a cast to an integer `dtype` changes it."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise SpaceMismatchError(key, f"is ragged, but its space has shape {list(shape)}") from None
    if array.dtype.kind not in "fiub":
        raise SpaceMismatchError(key, f"is a {type(value).__name__} that does not hold numbers")
    if array.shape != shape:
        raise SpaceMismatchError(key, f"has shape {list(array.shape)}, but its space has shape {list(shape)}")
    if dtype.kind != "f" and array.dtype != dtype:
        with np.errstate(invalid="ignore"):
            is_changed = array.astype(dtype) != array
        if is_changed.any():
            raise SpaceMismatchError(key, f"holds {array[is_changed][0]}, which is not a value of type {dtype}")
    return array


def _flatten_nested_mask(mask: Any) -> np.ndarray:
    if isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        return np.concatenate([_flatten_nested_mask(component) for component in mask])
    return np.ravel(mask)
