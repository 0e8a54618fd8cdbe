"""The labels with which `DependencyTracker` tracks the dependencies of individual tensor elements.

Each tensor element has an int64 label. Its high bits are a hash of the expression that computed the element, which is
equal for corresponding elements of different envs. Its low `OWNER_BITS` bits are the owner: the env whose state or
random samples the expression uses.
"""

import functools
import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

OWNER_BITS = 22
LITERAL = 0
"""The owner of an element that depends on no input. Its expression is its value."""
SHARED = 1
"""The owner of an element that depends only on inputs without an env axis."""
FIRST_ENV = 2
"""Env `i` is the owner `FIRST_ENV + i`."""
UNKNOWN = (1 << OWNER_BITS) - 1
"""The owner of an element that depends on several envs, on the previous episode or on uninitialized memory."""
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


def get_owners(labels: Tensor) -> Tensor:
    """Return the owner of each label."""
    return labels & UNKNOWN


def get_expressions(labels: Tensor) -> Tensor:
    """Return the expression hash of each label."""
    return labels >> OWNER_BITS


def _make_labels(hashes: Tensor, owners: Tensor | int) -> Tensor:
    return (hashes & ~UNKNOWN) | owners


def _mix_hashes(hashes: Tensor | int, values: Tensor) -> Tensor:
    mixed = (values ^ hashes) * _HASH_MULTIPLIER
    return (mixed ^ (mixed >> 31)) * _HASH_MULTIPLIER + 1


def _hash_repr(description: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(description).encode(), digest_size=8).digest(), signed=True)


def label_literals(values: Tensor) -> Tensor:
    """Return labels with the owner `LITERAL`, whose expressions are equal where `values` are equal."""
    bits = values.detach().to("cpu", torch.float64).contiguous().view(torch.int64)
    return _make_labels(_mix_hashes(0, bits ^ (bits >> 32)), LITERAL)


def label_symbols(name: object, shape: Sequence[int], owner: int) -> Tensor:
    """Return labels of `shape` with a distinct expression for each element and each `name`, all with `owner`."""
    hashes = _mix_hashes(_hash_repr(name), torch.arange(torch.Size(shape).numel()))
    return _make_labels(hashes, owner).view(tuple(shape))


def label_env_rows(name: object, shape: Sequence[int], env_axis: int) -> Tensor:
    """Return labels of `shape` in which each env along `env_axis` is the owner of its row.

    All rows have the expressions that `label_symbols` gives a tensor with one row.
    """
    row = label_symbols(name, [*shape[:env_axis], 1, *shape[env_axis + 1 :]], LITERAL)
    owners = torch.arange(FIRST_ENV, FIRST_ENV + shape[env_axis])
    return row | owners.view(-1, *[1] * (len(shape) - env_axis - 1))


def combine_labels(operation: object, operands: Sequence[Tensor]) -> Tensor:
    """Return the labels of the result of an elementwise `operation` on `operands`, which are broadcast together."""
    first_hashes, *other_hashes = (
        _mix_hashes(_hash_repr((operation, position)), get_expressions(labels))
        for position, labels in enumerate(operands)
    )
    return _make_labels(sum(other_hashes, first_hashes), functools.reduce(_merge_owners, map(get_owners, operands)))


def _merge_owners(first: Tensor, second: Tensor) -> Tensor:
    has_two_envs = (torch.minimum(first, second) >= FIRST_ENV) & (first != second)
    return torch.maximum(first, second).masked_fill_(has_two_envs, UNKNOWN)


def reduce_labels(operation: object, labels: Tensor, axes: Sequence[int]) -> Tensor:
    """Return the labels of the result of an `operation` that reduces `axes`, which are kept with size 1."""
    axes = sorted({axis % labels.ndim for axis in axes}) if labels.ndim else []
    result_shape = [1 if axis in axes else size for axis, size in enumerate(labels.shape)]
    kept_axes = [axis for axis in range(labels.ndim) if axis not in axes]
    operand_count = torch.Size([labels.shape[axis] for axis in axes]).numel()
    operands = labels.permute(kept_axes + axes).reshape(torch.Size(result_shape).numel(), operand_count)
    if not operand_count:
        return label_symbols(operation, [], SHARED).expand(result_shape)
    position_hashes = _mix_hashes(_hash_repr(operation), torch.arange(operand_count))
    hashes = _mix_hashes(position_hashes, get_expressions(operands)).sum(-1)
    owners = get_owners(operands)
    # The owners are ordered from LITERAL to UNKNOWN, so the result has the highest, unless two envs are involved.
    max_owner = owners.amax(-1, keepdim=True)
    has_several_envs = ((owners >= FIRST_ENV) & (owners != max_owner)).any(-1)
    return _make_labels(hashes, max_owner.squeeze(-1).masked_fill(has_several_envs, UNKNOWN)).view(result_shape)
