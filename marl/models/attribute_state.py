"""Saves, restores and copies the state that users' modules keep outside `state_dict`.

That state is non-persistent buffers, and scalars, arrays and tensors in plain attributes or nested in their lists,
tuples and dicts. Examples are a step counter and a fixed random projection. A module's class can exclude attributes by
listing their names in `transient_attributes`.

Each value has a path, which is stored in files: `MODULE_PATH.NAME`, followed by `#INDEX` for each leaf of a container
after the first.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from marl import serialization
from marl.accelerate.backends.torch_internals import get_non_persistent_buffer_names, pytree
from marl.models.user_modules import find_user_modules

AttributeValue = bool | int | float | Tensor
MAX_CONTAINER_LENGTH = 4096
"""A longer container is assumed to be a log and is skipped, since copying it would slow down each target update."""
_SCALARS_KEY = "scalars"
_CONTAINER_TYPES = (list, tuple, dict)
_TORCH_ATTRIBUTES = set(vars(nn.Module()))


class _FlattenedAttribute(NamedTuple):
    owner: nn.Module
    name: str
    leaves_by_path: dict[str, object]
    structure: pytree.TreeSpec


def get_attributes(module: nn.Module) -> dict[str, AttributeValue]:
    """Return the attribute values of the user-defined submodules of `module`, by path."""
    values = {}
    for attribute in _flatten_attributes(module):
        for path, leaf in attribute.leaves_by_path.items():
            value = _to_attribute_value(leaf)
            if value is not None:
                values[path] = value
    return values


@torch.no_grad()
def set_attributes(module: nn.Module, attributes: Mapping[str, AttributeValue]) -> None:
    """Copy a result of `get_attributes` into `module`.

    Only None, scalars, arrays and tensors are overwritten, so a file cannot replace a method or a submodule.
    """
    device = next(module.buffers(), torch.empty(0)).device
    _create_missing_attributes(module, attributes)
    for owner, name, leaves_by_path, structure in _flatten_attributes(module):
        new_leaves = [_assign_leaf(leaf, attributes.get(path), device) for path, leaf in leaves_by_path.items()]
        if any(new is not old for new, old in zip(new_leaves, leaves_by_path.values(), strict=True)):
            setattr(owner, name, pytree.tree_unflatten(new_leaves, structure))


def encode_attributes(attributes: Mapping[str, AttributeValue]) -> dict[str, Tensor]:
    """Return `attributes` in a form that safetensors can store: copies of the tensors, and the scalars as JSON."""
    state = {path: value.detach().clone() for path, value in attributes.items() if isinstance(value, Tensor)}
    scalars = {path: value for path, value in attributes.items() if path not in state}
    if scalars:
        state[_SCALARS_KEY] = serialization.encode_json_tensor(scalars)
    return state


def decode_attributes(state: Mapping[str, Tensor]) -> dict[str, AttributeValue]:
    """Invert `encode_attributes`."""
    scalars = serialization.decode_json_tensor(state[_SCALARS_KEY]) if _SCALARS_KEY in state else {}
    return scalars | {path: tensor for path, tensor in state.items() if path != _SCALARS_KEY}


class AttributeState:
    """Checkpoints the attributes of `module` that have changed since this object was created.

    Unchanged attributes are omitted, so a checkpoint never overrides a constant that the user has edited in the source.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._initial_values = {path: _copy_to_cpu(value) for path, value in get_attributes(module).items()}

    def state_dict(self) -> dict[str, Tensor]:
        values = get_attributes(self._module)
        return encode_attributes({path: value for path, value in values.items() if self._has_changed(path, value)})

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        set_attributes(self._module, decode_attributes(state))

    def _has_changed(self, path: str, value: AttributeValue) -> bool:
        initial_value = self._initial_values.get(path)
        if isinstance(initial_value, Tensor) and isinstance(value, Tensor):
            return not torch.equal(initial_value, value.cpu())
        return type(initial_value) is not type(value) or bool(initial_value != value)


def _flatten_attributes(module: nn.Module) -> Iterator[_FlattenedAttribute]:
    for owner_path, owner in find_user_modules(module).items():
        names = (vars(owner).keys() - _TORCH_ATTRIBUTES) | get_non_persistent_buffer_names(owner)
        for name in sorted(names.difference(getattr(owner, "transient_attributes", ()))):
            leaves, structure = pytree.tree_flatten(getattr(owner, name), is_leaf=_is_leaf)
            path = f"{owner_path}.{name}"
            leaves_by_path = {f"{path}#{index}" if index else path: leaf for index, leaf in enumerate(leaves)}
            yield _FlattenedAttribute(owner, name, leaves_by_path, structure)


def _is_leaf(value: object) -> bool:
    return type(value) not in _CONTAINER_TYPES or len(value) > MAX_CONTAINER_LENGTH  # type: ignore[arg-type]


def _to_attribute_value(leaf: object) -> AttributeValue | None:
    """Return `leaf` as a scalar or tensor, or None if its type is not saved."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        return torch.from_numpy(leaf.copy())
    leaf = serialization.to_builtin(leaf)
    return leaf if isinstance(leaf, AttributeValue) and not isinstance(leaf, nn.Parameter) else None


def _create_missing_attributes(module: nn.Module, attributes: Mapping[str, AttributeValue]) -> None:
    """Create the instance attributes that the source module acquired after its construction."""
    user_modules = find_user_modules(module)
    for path, value in attributes.items():
        owner_path, _, name = path.rpartition(".")
        owner = user_modules.get(owner_path)
        if owner is None:
            continue
        if name.isidentifier() and getattr(owner, name, None) is None:
            setattr(owner, name, None)
        elif isinstance(getattr(type(owner), name, None), AttributeValue):
            vars(owner).setdefault(name, value)  # It shadows a class-level default.


def _assign_leaf(leaf: object, value: object, device: torch.device) -> object:
    """Return `leaf` if it could be set to `value` in place or must not be set, or else the object that replaces it."""
    is_assignable = leaf is None or _to_attribute_value(leaf) is not None
    if not isinstance(value, AttributeValue) or not is_assignable:
        return leaf
    if not isinstance(value, Tensor):
        is_unchanged = type(serialization.to_builtin(leaf)) is type(value) and leaf == value
        return leaf if is_unchanged else value
    if isinstance(leaf, np.ndarray):
        return leaf if np.array_equal(leaf, value.numpy()) else value.numpy().copy()
    if not isinstance(leaf, Tensor):
        return value.to(device, copy=True)
    if leaf.shape == value.shape and leaf.dtype == value.dtype and leaf.is_contiguous():
        return leaf.copy_(value)
    return value.to(leaf.device, copy=True)


def _copy_to_cpu(value: AttributeValue) -> AttributeValue:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
