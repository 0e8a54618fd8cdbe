"""Reads NPZ files, HDF5 files and Minari datasets into arrays in the D4RL format."""

from __future__ import annotations

import importlib
import math
import re
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple
from zipfile import ZipFile

import numpy as np
import torch

from marl import serialization
from marl.accelerate.backends.torch_internals import pytree
from marl.data.d4rl import ACTION_MASK_KEY, FIELDS, make_non_numeric_error
from marl.errors import UsageError
from marl.optional_dependencies import is_installed, require_package
from marl.validation import check_memory, check_number, check_tree_within

if TYPE_CHECKING:
    from marl.envs.adapters.space_codecs import Codec

MAX_MINARI_EPISODES = 10**7
MAX_MINARI_SPACE_SIZE = 2**24
"""These bound a Minari dataset's metadata, from which Minari allocates memory before it reads any episode."""
_MINARI_ID = re.compile(r"[\w-][\w/-]*-v\d+")


class _ArrayHeader(NamedTuple):
    """The shape and dtype of an array that has not been loaded."""

    shape: tuple[int, ...]
    dtype: np.dtype


def read_arrays(path: Path) -> dict[str, Any]:
    """Read a file or a Minari directory. A `path` that does not exist is tried as the id of a local Minari dataset."""
    if path.is_dir():
        return _read_minari(path)
    if not path.exists():
        dataset_id = path.as_posix()
        if not _MINARI_ID.fullmatch(dataset_id):
            raise UsageError(f"There is no dataset file or directory {path}.")
        directory = _import_optional("minari.storage").get_dataset_path(dataset_id)
        if not directory.is_dir():
            raise UsageError(
                f"There is no directory or Minari dataset {dataset_id}. To fetch one, run: minari download {dataset_id}"
            )
        return _read_minari(directory)
    readers = {".npz": _read_npz, ".hdf5": _read_hdf5, ".h5": _read_hdf5}
    if path.suffix.lower() not in readers:
        raise UsageError(f"{path} is not a dataset: the suffix must be one of .safetensors, {', '.join(readers)}.")
    with serialization.wrap_read_errors(path, "dataset"):
        serialization.check_file(path)
        return readers[path.suffix.lower()](path)


def _import_optional(module_name: str) -> ModuleType:
    require_package(module_name.partition(".")[0], "offline", "This dataset")
    return importlib.import_module(module_name)


def _check_loading_memory(headers: Iterable[_ArrayHeader]) -> None:
    """Raise `UsageError` if loading, converting and copying these arrays would exceed the available memory."""
    nbytes = 0
    for shape, dtype in headers:
        item_size = 1 if dtype in (np.uint8, bool) else max(dtype.itemsize, 8)  # Integers are converted to int64.
        nbytes += math.prod(shape) * item_size
    check_memory("Loading its arrays", 2 * nbytes, "Use fewer episodes.")


def _is_used_field(array_name: str) -> bool:
    return array_name.partition("/")[0] in FIELDS


def _read_npz(path: Path) -> dict[str, Any]:
    npy = np.lib.format
    with ZipFile(path) as archive:
        member_names = {name.removesuffix(".npy"): name for name in archive.namelist()}
        member_names = {field: name for field, name in member_names.items() if _is_used_field(field)}
        headers = []
        for field, name in member_names.items():
            with archive.open(name) as file:
                read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
                shape, _, dtype = read_header(file)
            if dtype.hasobject:
                raise make_non_numeric_error(field, str(path))
            # A negative size in a corrupt header must not lower the estimate.
            headers.append(_ArrayHeader(tuple(map(abs, shape)), dtype))
        _check_loading_memory(headers)
        return {field: npy.read_array(archive.open(name), allow_pickle=False) for field, name in member_names.items()}


def _read_hdf5(path: Path) -> dict[str, Any]:
    h5py = _import_optional("h5py")

    def read_node(node: Any) -> Any:
        return {name: read_node(child) for name, child in node.items()} if isinstance(node, h5py.Group) else node[()]

    with h5py.File(path, "r") as file:
        _check_loading_memory(header for name, header in _read_hdf5_headers(file).items() if _is_used_field(name))
        return {field: read_node(file[field]) for field in FIELDS if field in file}


def _read_hdf5_headers(file: Any) -> dict[str, _ArrayHeader]:
    """Return the header of each array in an open `h5py.File`.

    Raises:
        UsageError: If the file refers to other files, or links to a group twice, which could form a cycle.
    """
    h5py = _import_optional("h5py")
    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    headers = {}
    visited_group_ids = {file["/"].id}
    # External links are checked first, since a soft link may resolve through one.
    for name in sorted(links, key=lambda name: not isinstance(links[name], h5py.ExternalLink)):
        node = None if isinstance(links[name], h5py.ExternalLink) else file[name]
        if node is None or (isinstance(node, h5py.Dataset) and (node.external or node.is_virtual)):
            raise UsageError(f"{name!r} is stored in another file, which is not read. Copy its data into this file.")
        if isinstance(node, h5py.Dataset):
            headers[name] = _ArrayHeader(node.shape or (), node.dtype)
        elif node.id in visited_group_ids:
            raise UsageError(f"{name!r} is a second name of a group. Remove that link.")
        else:
            visited_group_ids.add(node.id)
    return headers


def _read_minari(directory: Path) -> dict[str, Any]:
    from gymnasium.spaces import flatdim

    candidates = (directory / "data", directory)
    data_directory = next((candidate for candidate in candidates if (candidate / "metadata.json").is_file()), None)
    if data_directory is None:
        raise UsageError(
            f"{directory} is not a Minari dataset: it has no data/metadata.json. To make a dataset from a run, use "
            "`marl record`."
        )
    minari = _import_optional("minari")
    check_tree_within(data_directory, directory)
    with serialization.wrap_read_errors(directory, "dataset"):
        serialization.check_file(data_directory / "metadata.json", serialization.MAX_JSON_BYTES)
        metadata = _import_optional("minari.dataset.minari_storage").MinariStorage.read_raw_metadata(data_directory)
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise UsageError(
                f"{directory} does not state its spaces, so Minari would run the code that it names. "
                "If you trust it, pass minari.MinariDataset(directory / 'data') as the dataset."
            )
        check_number("total_episodes", metadata["total_episodes"], low=0, high=MAX_MINARI_EPISODES, integer=True)
        if metadata["data_format"] == "hdf5":
            serialization.check_file(data_directory / "main_data.hdf5")
            with _import_optional("h5py").File(data_directory / "main_data.hdf5", "r") as file:
                _check_loading_memory(_read_hdf5_headers(file).values())
        elif metadata["data_format"] in ("arrow", "parquet") and not is_installed("pyarrow"):
            raise UsageError(
                f"{directory} is stored as {metadata['data_format']}, which needs the package pyarrow. "
                "Run: pip install pyarrow"
            )
        dataset = minari.MinariDataset(data_directory)
        for space in (dataset.observation_space, dataset.action_space):
            check_number("The size of a space", flatdim(space), low=0, high=MAX_MINARI_SPACE_SIZE)
        return extract_minari_arrays(dataset, str(directory))


def extract_minari_arrays(dataset: Any, name: str) -> dict[str, Any]:
    """Return the concatenated episodes of a `MinariDataset`, whose name in error messages is `name`."""
    from marl.envs.adapters.space_codecs import SpaceMismatchError, make_codec

    try:
        observation_codec = make_codec(dataset.observation_space, ("observations",))
        action_codec = make_codec(dataset.action_space, ("actions",), is_action=True)
    except SpaceMismatchError as error:
        raise error.with_context(name, None) from None
    observation_spec = observation_codec.make_spec(1)
    action_spec = action_codec.make_spec(1)
    # The file size is no estimate, since images are JPEG-encoded. Observations count twice, for next_observations.
    _check_loading_memory(
        _ArrayHeader((dataset.total_steps, *leaf.shape), torch.empty(0, dtype=leaf.dtype).numpy().dtype)
        for spec in (observation_spec, observation_spec, action_spec)
        for _, leaf in spec.leaves()
    )
    episodes = []
    for episode in dataset.iterate_episodes():
        step_count = len(episode.rewards)
        observations = _convert_to_spec_layout(episode.observations, observation_codec)
        action_mask = (episode.infos or {}).get(ACTION_MASK_KEY, ())
        has_own_mask = isinstance(observations, dict) and ACTION_MASK_KEY in observations
        if action_spec.num_discrete_actions and len(action_mask) == step_count + 1 and not has_own_mask:
            observations = {ACTION_MASK_KEY: action_mask, "observation": observations}
        is_unflagged_end = (np.arange(step_count) == step_count - 1) & ~np.asarray(episode.terminations, bool)
        episodes.append(
            {
                "observations": pytree.tree_map(lambda array: array[:-1], observations),
                "next_observations": pytree.tree_map(lambda array: array[1:], observations),
                "actions": _convert_to_spec_layout(episode.actions, action_codec),
                "rewards": episode.rewards,
                "terminated": episode.terminations,
                "truncated": np.logical_or(episode.truncations, is_unflagged_end),
            }
        )
    if not episodes:
        raise UsageError(f"{name} is empty: it has no episodes.")
    return pytree.tree_map(lambda *arrays: np.concatenate(arrays), *episodes)


def _convert_to_spec_layout(values: Any, codec: Codec) -> Any:
    """Convert a batch from a Gymnasium space: tuples become dicts, and discrete values count from 0."""
    from marl.envs.adapters.space_codecs import CompositeCodec, DiscreteCodec

    if isinstance(codec, CompositeCodec):
        return {str(name): _convert_to_spec_layout(values[name], child) for name, child in codec.parts.items()}
    if isinstance(codec, DiscreteCodec):
        indices = np.asarray(values) - codec.start
        return indices if codec.is_scalar else indices.reshape(len(indices), -1)
    return np.asarray(values)
