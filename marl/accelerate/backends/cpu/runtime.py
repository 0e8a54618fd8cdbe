"""Loads and runs a `Program`. This needs neither TorchInductor nor a compiler."""

import ctypes
import operator
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from marl.accelerate.backends.cpu.program import BufferView, Call, Program
from marl.accelerate.backends.torch_internals import pytree


class CpuKernel:
    """A loaded program, with the arena for its intermediate results. Only one thread at a time may run it."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._run_segment = _load_entry_point(program.library)
        self._output_templates = [
            torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device="cpu") for view in program.outputs
        ]
        arena = torch.empty(program.memory_plan.arena_bytes, dtype=torch.uint8, device="cpu")
        self._owned_tensors = [*program.constants, arena]
        self._owned_addresses = [tensor.data_ptr() for tensor in self._owned_tensors]
        self._table_type = ctypes.c_void_p * (program.input_count + len(program.outputs) + len(self._owned_tensors))
        self._operators_on_owned_tensors: dict[int, Callable[[], None]] = {}

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run the program once, and return its outputs in new tensors."""
        outputs = list(map(torch.empty_like, self._output_templates))
        self._bind_tensors([*inputs, *outputs])(1)
        return outputs

    def bind_inputs(self, inputs: Sequence[Tensor]) -> Callable[[int], None]:
        """Return a function that runs the program a given number of times on `inputs`, and discards its outputs."""
        return self._bind_tensors([*inputs, *self._output_templates])

    def _bind_tensors(self, tensors: list[Tensor]) -> Callable[[int], None]:
        expected_count = self._program.input_count + len(self._output_templates)
        if len(tensors) != expected_count:
            raise ValueError(f"The program has {expected_count} inputs and outputs, but got {len(tensors)}.")
        addresses = self._table_type()
        addresses[:] = [*map(Tensor.data_ptr, tensors), *self._owned_addresses]
        steps = [
            step if isinstance(step, int) else self._get_bound_operator(index, step, tensors)
            for index, step in enumerate(self._program.steps)
        ]
        return partial(self._run_steps, steps, addresses, tensors)

    def _run_steps(
        self, steps: list[int | Callable[[], None]], addresses: Any, tensors: list[Tensor], count: int
    ) -> None:
        """`tensors` is a parameter only to keep the memory at `addresses` allocated."""
        python_count, native_count = (1, count) if steps == [0] else (count, 1)
        for _ in range(python_count):
            for step in steps:
                if not isinstance(step, int):
                    step()
                elif (message := self._run_segment(step, addresses, native_count)) is not None:
                    raise RuntimeError(message.decode(errors="replace"))

    def _get_bound_operator(self, step_index: int, call: Call, tensors: list[Tensor]) -> Callable[[], None]:
        if step_index in self._operators_on_owned_tensors:
            return self._operators_on_owned_tensors[step_index]
        table = [*tensors, *self._owned_tensors]
        table_indices = []

        def make_tensor(view: BufferView) -> Tensor:
            table_index, byte_offset = self._program.memory_plan.locate_view(view)
            table_indices.append(table_index)
            base = table[table_index]
            offset = (base.storage_offset() * base.itemsize + byte_offset) // view.dtype.itemsize
            tensor = torch.empty(0, dtype=view.dtype, device="cpu")
            return tensor.set_(base.untyped_storage(), offset, view.shape, view.strides)

        arguments = pytree.tree_map_only(BufferView, make_tensor, (call.args, call.kwargs, call.results))
        bound_operator = partial(_run_operator, operator.attrgetter(call.name)(torch.ops), *arguments)
        if all(table_index >= len(tensors) for table_index in table_indices):
            self._operators_on_owned_tensors[step_index] = bound_operator
        return bound_operator


def _run_operator(function: Any, args: Any, kwargs: Any, destinations: Sequence[Tensor | None]) -> None:
    result = function(*args, **kwargs)
    results = [result] if isinstance(result, Tensor) else pytree.tree_leaves(result)
    for destination, item in zip(destinations, results, strict=True):
        if destination is not None and item is not None:
            destination.copy_(item)


def _load_entry_point(library: bytes) -> Callable[[int, Any, int], bytes | None]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        path = Path(directory) / "graph.so"
        path.write_bytes(library)
        entry_point = ctypes.CDLL(str(path)).run_segment
    entry_point.argtypes = (ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
    entry_point.restype = ctypes.c_char_p
    return entry_point
