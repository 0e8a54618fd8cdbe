"""The compile cache of CPU graphs. An entry is a pickled `Program`, `KEY.program`, and its checksum `KEY.sha256`."""

import hashlib
import inspect
import logging
import os
import pickle
import platform
from pathlib import Path

import filelock
import torch

from marl.accelerate import cancellation, pipeline, serialized_graph
from marl.accelerate.backends import inductor_ops
from marl.accelerate.backends.cpu import (
    capture,
    code_generation,
    cpp_compiler,
    cpp_source,
    inductor_patches,
    memory_planning,
    onednn,
    program,
)
from marl.accelerate.backends.cpu.runtime import CpuKernel
from marl.accelerate.passes import (
    cse,
    decompositions,
    graph_editor,
    layout,
    loop_rerolling,
    matmul,
    output_aliasing,
    traced_nodes,
)
from marl.accelerate.serialized_graph import SerializedGraph

log = logging.getLogger("marl")
CODE_GENERATION_MODULES = (
    capture,
    code_generation,
    cpp_compiler,
    cpp_source,
    cse,
    decompositions,
    graph_editor,
    inductor_ops,
    inductor_patches,
    layout,
    loop_rerolling,
    matmul,
    memory_planning,
    onednn,
    output_aliasing,
    pipeline,
    program,
    serialized_graph,
    traced_nodes,
)
"""The modules that determine the machine code of a graph. Their source is part of the cache key."""


def get_cache_directory() -> Path:
    """Return `$MARL_CACHE`, or else `marl` in the user's cache directory. It is safe to delete."""
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "marl"
    return Path(os.environ.get("MARL_CACHE") or default_directory).expanduser()


def is_cache_empty() -> bool:
    """Return whether the cache has no entry."""
    return not any(get_cache_directory().glob("*.program"))


def get_entry_path(graph: SerializedGraph) -> Path:
    """Return the path of the entry for `graph`, compiled by this version of marl and torch for this machine."""
    environment = (
        torch.__version__,
        torch.get_num_threads(),
        platform.libc_ver(),
        sorted(torch.cpu.get_capabilities().items()),
        onednn.is_available(),
    )
    sources = [inspect.getsource(module) for module in CODE_GENERATION_MODULES]
    key = hashlib.sha256(repr((graph, sources, environment)).encode()).hexdigest()[:32]
    return get_cache_directory() / f"{key}.program"


def load_or_build(graph: SerializedGraph) -> CpuKernel:
    """Return the compiled function of `graph`. A missing or damaged entry is built first.

    Raises:
        CompilationCancelled: If a build is needed, and the training loop is stopping.
    """
    path = get_entry_path(graph)
    if not is_entry_valid(path):
        with cancellation.cancel_on_signal():
            build_entry(graph, path)
    return CpuKernel(pickle.loads(path.read_bytes()))


def is_entry_valid(path: Path) -> bool:
    """Return whether the entry `path` exists and matches its checksum."""
    try:
        return path.with_suffix(".sha256").read_bytes() == _compute_checksum(path.stem, path.read_bytes())
    except OSError:
        return False


def build_entry(graph: SerializedGraph, path: Path) -> None:
    """Build the entry `path` unless it is valid. Of several processes, the first builds it and the others wait."""
    with filelock.FileLock(path.with_suffix(".lock")):
        if is_entry_valid(path):
            return
        if path.exists():
            log.warning("The compile cache entry %s does not match its checksum. Rebuilding it.", path)
        temporary_path = path.with_name(f".{path.name}")
        try:
            temporary_path.write_bytes(pickle.dumps(pipeline.build_cpu_program(graph)))
            path.with_suffix(".sha256").write_bytes(_compute_checksum(path.stem, temporary_path.read_bytes()))
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def _compute_checksum(key: str, content: bytes) -> bytes:
    """The checksum covers `key`, so an entry that was copied from another key is invalid."""
    return hashlib.sha256(key.encode() + content).hexdigest().encode()
