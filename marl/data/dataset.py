"""Offline datasets of complete episodes, and their safetensors file."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import torch
from tensordict import TensorDict
from torch import Tensor

from marl import serialization
from marl.data.d4rl import GROUP_NAME, Columns, check_columns, convert_arrays
from marl.data.readers import extract_minari_arrays, read_arrays
from marl.data.replay_buffer import TERMINATED, TRUNCATED
from marl.envs.base import Env, build_tensordict
from marl.errors import UsageError
from marl.specs import Box, Key, Leaf
from marl.validation import check_memory

SUFFIX = ".safetensors"
DEFAULT_NAME = "The dataset"
ACTION_TOLERANCE = 1e-3
"""An action scaled to [-1, 1] may exceed its bounds by this much, which counts as a rounding error and is clamped."""


class Dataset:
    """An offline dataset: complete episodes, concatenated. `Dataset.load` and `marl.record` return one.

    `len(dataset)` is its number of frames.

    Args:
        columns: Tensors `[frame, ...]` under the keys of `Env.step`. Each episode, including the last, must end with
            `("next", "terminated")` or `("next", "truncated")`.
        groups: The names of the groups.
        name: The name of the dataset in error messages.

    Raises:
        UsageError: If a column is missing or invalid, or the last episode is incomplete.
    """

    action_mode: str | None = None
    """As `Evaluation.action_mode`, in a dataset that `marl.record` returned. It is not saved."""

    def __init__(self, columns: Mapping[Key, Tensor], groups: Sequence[str], name: str = DEFAULT_NAME) -> None:
        self.columns = dict(sorted(columns.items()))
        self.groups = list(groups)
        self.name = name
        check_columns({_format_key(key): column for key, column in self.columns.items()}, name)
        reward_keys = [("next", group, "reward") for group in groups]
        for key in (TERMINATED, TRUNCATED, *reward_keys):
            if key not in self.columns:
                raise UsageError(f"{name} lacks {_format_key(key)!r}. Record it again.")
        for key in (TERMINATED, TRUNCATED):
            if self.columns[key].dtype != torch.bool or self.columns[key].ndim != 1:
                raise UsageError(f"{name}: {_format_key(key)!r} must hold one flag for each frame, true or false.")
        done = self.columns[TERMINATED] | self.columns[TRUNCATED]
        if not done[-1]:
            raise UsageError(f"{name} ends within an episode. Set the last entry of {_format_key(TRUNCATED)!r}.")
        self._episode_ends = done.nonzero().flatten()

    @staticmethod
    def load(source: Any, *, infer_layout: bool = True) -> Dataset:
        """Load a dataset. Nothing is downloaded or unpickled.

        Args:
            source: One of the following, or a list of them, which are concatenated.

                - A `Dataset`, or a file from `marl.record` or `Dataset.save`.
                - A local Minari dataset: its id, its directory or the `MinariDataset`.
                - Arrays in the D4RL format: an HDF5 file, an NPZ file or a dict.
            infer_layout: Whether to detect interleaved environments, mixed precision and autoreset rows in arrays.
                With False, only the next row can continue a row, and only if their values agree at float32 precision.

        Raises:
            UsageError: If the source is missing, corrupt, or too large for the available memory.
        """
        if isinstance(source, Dataset):
            return source
        if isinstance(source, list | tuple):
            return _concatenate_datasets([Dataset.load(item, infer_layout=infer_layout) for item in source])
        name = DEFAULT_NAME
        arrays: Mapping[str, Any]
        if isinstance(source, str | os.PathLike):
            name = str(source)
            path = Path(source).expanduser()
            if path.suffix.lower() == SUFFIX:
                return _read_safetensors(path, name)
            arrays = read_arrays(path)
        elif hasattr(source, "iterate_episodes"):
            arrays = extract_minari_arrays(source, name)
        elif isinstance(source, Mapping):
            arrays = source
        else:
            raise UsageError(
                "A dataset must be a path, a Minari id, a Dataset, a dict of arrays or a list of those, "
                f"not an object of type {type(source).__name__}."
            )
        return Dataset(convert_arrays(arrays, name, infer_layout), [GROUP_NAME], name)

    def save(self, path: str | Path, overwrite: bool = False) -> Path:
        """Write the dataset to one safetensors file.

        Args:
            path: The destination, which must end in `.safetensors`.
            overwrite: Whether to replace an existing file.

        Returns:
            The path of the file.
        """
        path = check_destination(path, overwrite)
        tensors = {
            "/".join(quote(name, safe="") for name in key): column.clone() for key, column in self.columns.items()
        }
        serialization.write_tensors(path, "dataset", tensors, {"groups": self.groups})
        return path

    def __len__(self) -> int:
        return len(self.columns[TERMINATED])

    @property
    def episodes(self) -> int:
        """The number of episodes."""
        return len(self._episode_ends)

    @property
    def lengths(self) -> Tensor:
        """The number of steps in each episode, `[episode]`."""
        return self._episode_ends.diff(prepend=torch.tensor([-1]))

    @property
    def agent_returns(self) -> dict[str, Tensor]:
        """The undiscounted returns of each group, `[episode, agent]`."""
        returns = {}
        for group in self.groups:
            rewards = self.columns["next", group, "reward"].flatten(1).double()
            cumulative_returns = rewards.cumsum(0)[self._episode_ends]
            returns[group] = cumulative_returns.diff(dim=0, prepend=torch.zeros_like(cumulative_returns[:1])).float()
        return returns

    @property
    def returns(self) -> dict[str, Tensor]:
        """The undiscounted returns of each group, averaged over its agents, `[episode]`."""
        return {group: returns.mean(-1) for group, returns in self.agent_returns.items()}

    def digest(self) -> str:
        """Return a hash that is equal for the same frames in the same order, whatever their source."""
        digest = hashlib.sha256()
        for key, column in self.columns.items():
            digest.update(repr((key, tuple(column.shape), column.dtype)).encode())
            digest.update(column.contiguous().numpy().data)
        return digest.hexdigest()[:16]

    def __repr__(self) -> str:
        terminated_fraction = self.columns[TERMINATED].sum().item() / self.episodes
        lines = [f"{self.episodes:,} episodes, {len(self):,} frames; {terminated_fraction:.0%} terminated"]
        if self.action_mode is not None:
            lines.append(f"Policy actions: {self.action_mode}")
        for group, returns in self.returns.items():
            quantiles = f"lowest {returns.min():.2f}, median {returns.quantile(0.5):.2f}, highest {returns.max():.2f}"
            lines.append(f"{group}: return {returns.mean():.2f} ({quantiles})")
        return "\n".join(lines)

    def to_transitions(self, env: Env) -> TensorDict:
        """Return all frames in the layout of `env.step`, with batch size `[frame]`.

        Args:
            env: The environment whose specs the data must match. If both have one group, its name may differ.

        Raises:
            UsageError: If the groups, keys, shapes or values do not match the specs, or an action violates its mask.
        """
        group_names = {}
        if len(self.groups) == len(env.groups) == 1:
            group_names = dict(zip(self.groups, env.groups, strict=True))
        elif set(self.groups) != set(env.groups):
            problem = f"it has the groups {self.groups}, and the task has {list(env.groups)}"
            raise self._make_mismatch_error(env, problem)
        unmatched_columns = {_rename_group(key, group_names): column for key, column in self.columns.items()}
        leaves = {}
        for key, spec in get_column_specs(env).items():
            if key in unmatched_columns:
                leaves[key] = self._convert_column(unmatched_columns.pop(key), key=key, spec=spec, env=env)
            elif _strip_next(key)[1:] == ("alive",):
                leaves[key] = torch.ones(len(self), *spec.shape, dtype=torch.bool)
            else:
                raise self._make_mismatch_error(env, f"it lacks {_format_key(key)!r}")
        if unmatched_columns:
            raise self._make_mismatch_error(env, f"the task has no {_format_key(next(iter(unmatched_columns)))!r}")
        transitions = build_tensordict(leaves, len(self), env.groups)
        for group in env.groups:
            invalid_frames = _find_mask_violations(transitions[group], env, group)
            if len(invalid_frames):
                problem = f"'{group}/action' violates '{group}/action_mask' at frame {invalid_frames[0]}"
                raise self._make_mismatch_error(env, problem)
        return transitions

    def _convert_column(self, column: Tensor, key: Key, spec: Leaf, env: Env) -> Tensor:
        """Validate `column` against `spec`, and return it with the spec's shape and dtype."""
        label = repr(_format_key(key))
        if _squeeze_shape(column.shape[1:]) != _squeeze_shape(spec.shape):
            problem = f"a frame of {label} has shape {list(column.shape[1:])}, and its space has {list(spec.shape)}"
            raise self._make_mismatch_error(env, problem)
        column = column.reshape(len(column), *spec.shape)
        spec = spec.to("cpu")  # type: ignore[assignment]
        if spec.dtype.is_floating_point:
            column = column.to(spec.dtype)
        if isinstance(spec, Box) and column.dtype == spec.dtype:
            if key[1:2] != ("action",):  # Observations often exceed the bounds that an environment declares.
                return column
            clamped = spec.clamp(column)
            column = torch.where((column - clamped).abs() <= ACTION_TOLERANCE * spec.scale, clamped, column)
        elif column.is_floating_point() and (column != column.round()).any():
            raise self._make_mismatch_error(env, f"{label} holds fractions, and its space has integers")
        if validation_error := spec.fault(column):
            raise self._make_mismatch_error(env, f"{label} {validation_error}")
        return column.to(spec.dtype)

    def _make_mismatch_error(self, env: Env, problem: str) -> UsageError:
        return UsageError(
            f"{self.name} does not fit {env.name}: {problem}. Use the task and options that it was recorded with."
        )


def get_column_specs(env: Env) -> dict[Key, Leaf]:
    """Return the spec of one frame of each column of a dataset for `env`."""
    observation_specs = dict(env.observation_spec.leaves())
    specs = observation_specs | dict(env.action_spec.leaves())
    specs |= {("next", *key): spec for key, spec in observation_specs.items()}
    specs |= {("next", group, "reward"): Box((len(agents), 1)) for group, agents in env.groups.items()}
    return specs | dict.fromkeys((TERMINATED, TRUNCATED), Box((), low=0, high=1, dtype=torch.bool))


def check_destination(path: str | Path, overwrite: bool) -> Path:
    """Return `path` with `~` expanded, or raise `UsageError` if a dataset cannot be written there."""
    path = Path(path).expanduser()
    if path.suffix.lower() != SUFFIX or path.is_dir():
        raise UsageError(f"A dataset must be written to a file whose name ends in {SUFFIX}, not to {path}.")
    if path.exists() and not overwrite:
        raise UsageError(f"{path} already exists. Choose another name, or pass overwrite=True (--overwrite).")
    existing_parent = next(parent for parent in path.absolute().parents if parent.exists())
    if not existing_parent.is_dir() or not os.access(existing_parent, os.W_OK):
        raise UsageError(f"{path} cannot be written, since {existing_parent} is not a writable directory.")
    return path


def _read_safetensors(path: Path, name: str) -> Dataset:
    with serialization.wrap_read_errors(path, "dataset"):
        check_memory("Loading it", path.stat().st_size, "Record fewer episodes.")
        tensors, header = serialization.read_tensors(path, "dataset")
        columns = {tuple(map(unquote, label.split("/"))): column for label, column in tensors.items()}
        return Dataset(columns, header["groups"], name)


def _concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    if not datasets:
        raise UsageError("The list of datasets is empty. Pass at least one.")
    first, *others = datasets
    if not others:
        return first
    for other in others:
        if problem := _find_column_mismatch(first.columns, other.columns):
            raise UsageError(f"{first.name} and {other.name} cannot be mixed: {problem}. Mix recordings of one task.")
    columns: Columns = {
        key: torch.cat([dataset.columns[key].reshape(-1, *column.shape[1:]) for dataset in datasets])
        for key, column in first.columns.items()
    }
    return Dataset(columns, first.groups, "The mixture of datasets")


def _find_column_mismatch(first: Columns, second: Columns) -> str | None:
    """Describe the first difference in keys or frame shapes, if there is one."""
    if unshared_keys := first.keys() ^ second.keys():
        return f"only one has {_format_key(min(unshared_keys))!r}"
    for key in first:
        first_shape = list(first[key].shape[1:])
        second_shape = list(second[key].shape[1:])
        if _squeeze_shape(first_shape) != _squeeze_shape(second_shape):
            return f"{_format_key(key)!r} has the shapes {first_shape} and {second_shape}"
    return None


def _find_mask_violations(group_batch: TensorDict, env: Env, group: str) -> Tensor:
    """Return the indices of the frames in which an active agent takes an action that its mask forbids."""
    action_mask = group_batch.get("action_mask")
    if action_mask is None:
        return torch.zeros(0)
    one_hot_actions = [
        leaf.encode(group_batch[key]) for key, leaf in env.action_spec[group].leaves() if leaf.num_discrete_actions
    ]
    is_invalid = (torch.cat(one_hot_actions, -1).bool() & ~action_mask).any(-1)
    return (is_invalid & group_batch.get("alive", True)).any(-1).nonzero().flatten()


def _squeeze_shape(shape: Sequence[int]) -> list[int]:
    """Drop dimensions of size 1, such as that of a single agent, which other libraries omit."""
    return [size for size in shape if size != 1]


def _strip_next(key: Key) -> Key:
    return key[1:] if key[0] == "next" else key


def _rename_group(key: Key, group_names: Mapping[str, str]) -> Key:
    prefix = ("next",) if key[0] == "next" else ()
    group, *suffix = _strip_next(key)
    return (*prefix, group_names.get(group, group), *suffix)


def _format_key(key: Key) -> str:
    return "/".join(key)
