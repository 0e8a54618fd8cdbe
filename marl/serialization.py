"""marl's JSON and safetensors files. Reading one never runs code.

Each file has a header that stores its file type under `"kind"` and its format version under `"format"`.
"""

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from marl.atomic_io import atomic_write, check_replaceable, write_text
from marl.errors import UsageError

FORMAT_VERSION = 1
MAX_JSON_BYTES = 2**26


def write_json(path: Path, file_type: str, content: Mapping[str, Any]) -> None:
    """Write `content` to `path` atomically, with the header of `file_type`."""
    document = {"kind": file_type, "format": FORMAT_VERSION, **content}
    write_text(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path, file_type: str) -> dict[str, Any]:
    """Return the content and header of a file from `write_json`.

    Raises:
        UsageError: If the file is missing, damaged, too large, of a newer format, or not of `file_type`.
    """
    with wrap_read_errors(path, file_type):
        check_file(path, max_bytes=MAX_JSON_BYTES)
        document = json.loads(path.read_bytes())
        _check_header(document, path, file_type)
        return document


def write_tensors(
    path: Path, file_type: str, tensors: Mapping[str, Tensor], content: Mapping[str, Any], overwrite: bool = True
) -> None:
    """Write a safetensors file atomically, with JSON metadata and a checksum.

    Args:
        path: The destination.
        file_type: What the file holds, such as `"policy"`.
        tensors: The tensors by name. No two may share memory.
        content: JSON-serialisable metadata.
        overwrite: If false, an existing file of `file_type` is kept as a backup, and any other raises `UsageError`.
    """
    # The metadata is a JSON string inside the JSON header of safetensors, so its quotes are escaped.
    check_replaceable(path, signature=rf"\"kind\": \"{file_type}\"", overwrite=overwrite)
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {"kind": file_type, "format": FORMAT_VERSION, **content}
    metadata["checksum"] = compute_checksum(cpu_tensors, metadata)
    with atomic_write(path, keep_backup=not overwrite) as temporary_path:
        save_file(cpu_tensors, temporary_path, {"marl": json.dumps(metadata)})


def read_tensors(
    path: Path, file_type: str, mmap_prefixes: tuple[str, ...] = ()
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and metadata of a file from `write_tensors`, after verifying its checksum if it has one.

    Args:
        path: The file.
        file_type: The expected file type.
        mmap_prefixes: Tensors whose names start with one of these stay memory-mapped, for a caller that copies them
            immediately. All others are copied here, so a later change to the file does not affect them.

    Raises:
        UsageError: If the file is missing, damaged, of a newer format, or not of `file_type`.
    """
    with wrap_read_errors(path, file_type):
        check_file(path)
        with safe_open(path, "pt") as file:
            safetensors_metadata = file.metadata() or {}
            metadata = json.loads(safetensors_metadata.get("marl", "null"))
            _check_header(metadata, path, file_type)
            mapped_tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        tensors = {
            name: tensor if name.startswith(mmap_prefixes) else tensor.clone()
            for name, tensor in mapped_tensors.items()
        }
        if "checksum" in metadata:
            stored_checksum = metadata.pop("checksum")
            if stored_checksum != compute_checksum(tensors, metadata):
                raise UsageError(
                    f"{path} is damaged: its content does not match its checksum. Restore it from a copy. "
                    "If you edited it on purpose, remove the key 'checksum' from its metadata."
                )
        return tensors, metadata


def compute_checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> str:
    """Return the CRC-32 of `metadata` and of the name, dtype, shape and bytes of each contiguous CPU tensor."""
    checksum = zlib.crc32(json.dumps(metadata).encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        checksum = zlib.crc32(json.dumps([name, str(tensor.dtype), tensor.shape]).encode(), checksum)
        # Unlike reshape, as_strided also gives stride 1 to a tensor of one element, which view(dtype) requires.
        tensor_bytes = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
        checksum = zlib.crc32(tensor_bytes.numpy().data, checksum)
    return f"crc32:{checksum:08x}"


@contextmanager
def wrap_read_errors(path: Path, file_type: str) -> Iterator[None]:
    """Convert any exception from reading or parsing a file into a `UsageError` that names `path`."""
    try:
        yield
    except UsageError as error:
        if str(path) in str(error):
            raise
        raise type(error)(f"{path}: {error}") from error
    except FileNotFoundError:
        raise UsageError(f"There is no {file_type} file {path}.") from None
    except PermissionError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error
    except Exception as error:
        raise UsageError(
            f"{path} is damaged, or is not a {file_type} file ({type(error).__name__}: {error})."
        ) from error


def check_file(path: Path, max_bytes: float = math.inf) -> None:
    """Raise `UsageError` unless `path` is a regular file of 1 to `max_bytes` bytes. Reading a pipe could block."""
    size = path.stat().st_size
    if not path.is_file():
        raise UsageError(f"{path} is not a file.")
    if not size:
        raise UsageError(f"{path} is damaged: it is empty.")
    if size > max_bytes:
        raise UsageError(f"{path} has {size:,} bytes, and the limit for such a file is {max_bytes:,.0f}.")


def _check_header(header: object, path: Path, file_type: str) -> None:
    if not isinstance(header, dict) or not {"kind", "format"} <= header.keys():
        raise UsageError(f"{path} is damaged, or is not a {file_type} file: it lacks marl's 'kind' and 'format'.")
    if header["kind"] != file_type:
        raise UsageError(f"{path} is a {header['kind']!r} file, not a {file_type} file.")
    if header["format"] > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format {header['format']}, and this marl reads up to {FORMAT_VERSION}. Upgrade marl."
        )


def encode_json_tensor(data: object) -> Tensor:
    """Return the JSON of `data` as a uint8 tensor, so that it can be part of a state dict."""
    return torch.frombuffer(bytearray(json.dumps(data).encode()), dtype=torch.uint8)


def decode_json_tensor(tensor: Tensor) -> Any:
    """Return the data in a tensor from `encode_json_tensor`."""
    return json.loads(tensor.numpy().tobytes())


def to_builtin(value: Any) -> Any:
    """Convert a NumPy scalar to a Python scalar, which JSON can encode. Return any other value unchanged."""
    return value.item() if isinstance(value, np.generic) else value


def escape_csv_formula[Cell](cell: Cell) -> Cell | str:
    """Prefix `cell` with an apostrophe if it is text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def flatten_state_dicts(state_dicts: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Merge `{prefix: {name: tensor}}` into one state dict with the keys `"prefix/name"`."""
    return {
        f"{prefix}/{name}": tensor for prefix, state_dict in state_dicts.items() for name, tensor in state_dict.items()
    }


def extract_state_dict(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the state dict that `flatten_state_dicts` merged into `tensors` under `prefix`."""
    key_prefix = f"{prefix}/"
    return {key.removeprefix(key_prefix): tensor for key, tensor in tensors.items() if key.startswith(key_prefix)}
