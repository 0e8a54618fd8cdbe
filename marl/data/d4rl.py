"""Converts flat arrays in the D4RL format (Fu et al., 2020) to the columns of a `Dataset`."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl.data.replay_buffer import TERMINATED, TRUNCATED
from marl.data.row_order import (
    REORDERING_HINT,
    SuccessorMatcher,
    check_episode_major,
    find_autoreset_rows,
    find_episode_order,
)
from marl.errors import UsageError
from marl.specs import Key

log = logging.getLogger("marl")

Columns = dict[Key, Tensor]
"""Tensors `[frame, ...]` by nested key."""
GROUP_NAME = "agent"
TERMINATION_FIELDS = ("terminals", "terminated", "terminations")
TRUNCATION_FIELDS = ("timeouts", "truncated", "truncations")
FIELDS = ("observations", "next_observations", "actions", "rewards", *TERMINATION_FIELDS, *TRUNCATION_FIELDS)
"""The arrays that are read. Any others, such as D4RL's `infos` and `metadata`, are ignored."""
ACTION_MASK_KEY = "action_mask"


def check_columns(columns: Mapping[str, Tensor], name: str) -> None:
    """Raise `UsageError` if the `columns` of the dataset `name` are empty, of unequal lengths or not finite."""
    first_field = next(iter(columns), "")
    for field, column in columns.items():
        if not column.ndim or not column.numel():
            raise UsageError(f"{name}: {field!r} is empty. It needs a row for each frame.")
        if len(column) != len(columns[first_field]):
            raise UsageError(
                f"{name}: {field!r} has {len(column):,} rows and {first_field!r} has {len(columns[first_field]):,}. "
                "Each needs one row for each frame."
            )
        if column.is_floating_point() and not column.isfinite().all():
            row = (~column.isfinite()).nonzero()[0, 0]
            raise UsageError(f"{name}: {field!r} holds NaN or an infinity in row {row}. Fix or drop that episode.")


def convert_arrays(arrays: Mapping[str, Any], name: str, infer_layout: bool = True) -> Columns:
    """Return the episodes in `arrays` as the columns of one group, `GROUP_NAME`.

    With `next_observations`, the rows of a vector environment may be interleaved, and an episode also ends wherever no
    row continues it. Without them, the last row of a truncated episode has no known successor, and is dropped.

    Args:
        arrays: The arrays in `FIELDS`, each `[frame, ...]`. A nested field is a dict, or has names with slashes.
        name: The name of the dataset in error messages.
        infer_layout: As in `Dataset.load`.
    """
    tensors = {key: _convert_to_tensor(value, key, name) for key, value in _iterate_leaves(arrays) if key[0] in FIELDS}
    observations = _select_field(tensors, "observations")
    next_observations = _select_field(tensors, "next_observations")
    actions = _select_field(tensors, "actions")
    for field, leaves in [("observations", observations), ("actions", actions), ("rewards", ("rewards",) in tensors)]:
        if not leaves:
            raise UsageError(f"{name} lacks {field!r}. It needs observations, actions, rewards and terminals.")
    check_columns({"/".join(key): column for key, column in tensors.items()}, name)
    terminated, truncated = _read_done_flags(tensors, has_successors=bool(next_observations), name=name)
    row_count = len(terminated)
    rewards = tensors["rewards",].float().reshape(row_count, -1)

    is_flagged_end = terminated | truncated
    row_order = torch.arange(row_count)
    is_discontinued = row_order == row_count - 1
    is_dropped = torch.zeros_like(terminated)
    if next_observations:
        if _get_shapes(observations) != _get_shapes(next_observations):
            raise UsageError(f"{name}: 'next_observations' must have the keys and shapes of 'observations'.")
        matcher = SuccessorMatcher(observations, next_observations, allow_rounding=infer_layout)
        if infer_layout:
            row_order, is_discontinued = find_episode_order(matcher, is_flagged_end, name)
        else:
            is_discontinued[:-1] = matcher.find_discontinuities(stride=1)
        truncated |= is_discontinued & ~terminated
    else:
        # No value is bootstrapped after termination, so the row's own observation can serve as its successor.
        successor_rows = row_order + ~is_flagged_end
        next_observations = {key: column[successor_rows] for key, column in observations.items()}
        is_dropped = truncated & ~terminated
        if is_dropped.all():
            raise UsageError(f"{name}: every row is the last of its episode. Add 'next_observations'.")
        if infer_layout:
            check_episode_major(observations, terminated=terminated, truncated=truncated, name=name)
        truncated |= is_dropped.roll(-1) & ~terminated

    if infer_layout:
        is_continued_end = (is_flagged_end & ~is_discontinued)[row_order]
        autoreset_rows = find_autoreset_rows(
            observations,
            next_observations,
            rewards,
            end_rows=row_order[is_continued_end],
            candidate_rows=row_order[is_continued_end.roll(1)],
        )
        if len(autoreset_rows):
            log.warning(
                "%s: %s rows are dropped, since each is the reset of a vector env with next-step autoreset.",
                name,
                f"{len(autoreset_rows):,}",
            )
            is_dropped[autoreset_rows] = True
    row_order = row_order[~is_dropped[row_order]]

    columns = _make_observation_columns(observations, prefix=())
    columns |= _make_observation_columns(next_observations, prefix=("next",))
    columns |= {(GROUP_NAME, "action", *key): column for key, column in actions.items()}
    if rewards.shape[1] == 1:  # A single agent's arrays have no agent dimension.
        columns = {key: column.unsqueeze(1) for key, column in columns.items()}
    columns |= {("next", GROUP_NAME, "reward"): rewards.unsqueeze(-1), TERMINATED: terminated, TRUNCATED: truncated}
    if row_order.equal(torch.arange(row_count)):  # Indexing would copy every column.
        return columns
    return {key: column[row_order] for key, column in columns.items()}


def make_non_numeric_error(field: str, name: str) -> UsageError:
    """Return the error for a `field` of the dataset `name` that is not a numeric array."""
    return UsageError(f"{name}: {field!r} is ragged or not numeric. Pass one array with a row for each frame.")


def _iterate_leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if not isinstance(value, Mapping):
        yield key, value
        return
    for name, child in value.items():
        yield from _iterate_leaves(child, (*key, *str(name).split("/")))


def _convert_to_tensor(value: Any, key: Key, name: str) -> Tensor:
    """Return a contiguous copy as float32, int64, uint8 or bool."""
    if isinstance(value, Tensor) and value.is_floating_point():
        value = value.float()  # NumPy has no bfloat16.
    try:
        array = value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
    except ValueError:
        raise make_non_numeric_error("/".join(key), name) from None
    dtype: np.typing.DTypeLike
    if array.dtype.kind == "f":
        dtype = np.float32
    elif array.dtype in (np.uint8, bool):
        dtype = array.dtype
    elif array.dtype.kind in "iu":
        dtype = np.int64
    else:
        raise make_non_numeric_error("/".join(key), name)
    with np.errstate(over="ignore"):  # check_columns reports the resulting infinities.
        return torch.from_numpy(np.array(array, dtype, order="C"))


def _select_field(tensors: Columns, field: str) -> Columns:
    """Return the leaves of one field, with its name removed from their keys."""
    return {key[1:]: column for key, column in tensors.items() if key[0] == field}


def _get_shapes(columns: Columns) -> dict[Key, torch.Size]:
    return {key: column.shape for key, column in columns.items()}


def _read_done_flags(tensors: Columns, has_successors: bool, name: str) -> tuple[Tensor, Tensor]:
    """Return `terminated` and `truncated`, bool `[frame]`. The last row is truncated unless it is terminated."""
    terminated = _read_flag(tensors, TERMINATION_FIELDS, name)
    truncated = _read_flag(tensors, TRUNCATION_FIELDS, name)
    if terminated is None:
        raise UsageError(f"{name} lacks 'terminals' (or 'terminated'), which marks where an episode terminated.")
    if truncated is None and not has_successors:
        raise UsageError(
            f"{name} has neither 'timeouts' (or 'truncated') nor 'next_observations', so its episode boundaries are "
            "unknown. Add 'timeouts', all false if every episode terminated."
        )
    truncated = torch.zeros_like(terminated) if truncated is None else truncated.clone()
    truncated[-1] |= ~terminated[-1]
    return terminated, truncated


def _read_flag(tensors: Columns, aliases: tuple[str, ...], name: str) -> Tensor | None:
    """Return the bool array that is stored under one or more of `aliases`, or None if there is none."""
    columns = {field: tensors[field,] for field in aliases if (field,) in tensors}
    if not columns:
        return None
    for field, column in columns.items():
        has_extra_dimension = column.numel() != len(column)
        if has_extra_dimension or ((column != 0) & (column != 1)).any():
            hint = f" Are these the arrays of a vector env? {REORDERING_HINT}" if has_extra_dimension else ""
            raise UsageError(f"{name}: {field!r} must hold one flag for each frame, true or false.{hint}")
    first, *others = (column.flatten().bool() for column in columns.values())
    if not all(first.equal(other) for other in others):
        raise UsageError(f"{name}: {' and '.join(map(repr, columns))} mean the same but differ. Keep one.")
    return first


def _make_observation_columns(leaves: Columns, prefix: Key) -> Columns:
    """Apply the adapters' convention: the action mask moves out of the observation, to an entry of the group.

    If the only other key is `observation`, that level of nesting is removed.
    """
    columns: Columns = {}
    observation = {key: column for key, column in leaves.items() if key != (ACTION_MASK_KEY,)}
    if (ACTION_MASK_KEY,) in leaves:
        columns[*prefix, GROUP_NAME, ACTION_MASK_KEY] = leaves[ACTION_MASK_KEY,] != 0
        if {key[0] for key in observation} == {"observation"}:
            observation = {key[1:]: column for key, column in observation.items()}
    for key, column in (observation or leaves).items():
        columns[*prefix, GROUP_NAME, "observation", *key] = column
    return columns
