"""The data that describes a graph on the CPU: a fixed sequence of calls on buffers of fixed sizes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from marl.accelerate.backends.torch_internals import pytree


@dataclass(frozen=True)
class BufferView:
    """A strided view of the buffer `buffer_index`. The first buffers are the graph's inputs."""

    buffer_index: int
    byte_offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Call:
    """A call of a generated kernel or of an operator, with a `BufferView` in place of each tensor."""

    name: str
    """The name of a kernel, or that of an operator in `torch.ops`, such as `"aten.mm.out"`."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[BufferView | None, ...] = ()
    """For each item of the flattened result, its destination if the operator allocates it."""

    def get_views(self) -> list[BufferView]:
        """Return all views that the call reads or writes."""
        leaves = pytree.tree_leaves((self.args, self.kwargs, self.results))
        return [leaf for leaf in leaves if isinstance(leaf, BufferView)]


@dataclass(frozen=True)
class MemoryPlan:
    """The location of each buffer.

    The machine code receives a table of addresses: those of the inputs, the outputs, the constants, and the arena.
    """

    locations: dict[int, tuple[int, int]]
    """The index in the address table and the byte offset, by buffer index."""
    arena_bytes: int

    def locate_view(self, view: BufferView) -> tuple[int, int]:
        """Return the index in the address table and the byte offset of the first element of `view`."""
        table_index, byte_offset = self.locations[view.buffer_index]
        return table_index, byte_offset + view.byte_offset


@dataclass(frozen=True, kw_only=True)
class Program:
    """A compiled graph, which a process can run without importing TorchInductor."""

    library: bytes
    """The shared library, which exports `run_segment`."""
    steps: list[int | Call]
    """Each is the index of a segment of the library, or the call of an operator that has no generated code."""
    input_count: int
    outputs: list[BufferView]
    constants: list[Tensor]
    memory_plan: MemoryPlan
