"""Runs Inductor's wrapper once without computing anything, and records its calls, as a CUDA graph capture does.

All shapes are static, so each run of the wrapper would make the same calls on buffers of the same sizes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from marl.accelerate.backends.cpu.code_generation import GeneratedCode
from marl.accelerate.backends.cpu.program import BufferView, Call
from marl.accelerate.backends.torch_internals import TorchDispatchMode, get_storage_id, pytree

aten = torch.ops.aten
_ALLOCATORS = (aten.empty.memory_format, aten.empty_strided.default)


class KernelSource(NamedTuple):
    """A C++ function named `kernel`, and the type of each of its parameters."""

    parameter_types: list[str]
    source: str


@dataclass
class CapturedGraph:
    """The calls of one run of the wrapper. Each output is dense, and has a buffer of its own."""

    input_count: int
    kernels: dict[str, KernelSource] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    buffer_sizes: list[int] = field(default_factory=list)
    """In bytes, by buffer index."""
    constants: dict[int, Tensor] = field(default_factory=dict)
    """By buffer index."""
    outputs: list[BufferView] = field(default_factory=list)


def capture_calls(code: GeneratedCode, example_inputs: Sequence[Tensor], loop_iteration_count: int) -> CapturedGraph:
    """Record the calls of the wrapper `code`.

    Args:
        code: The result of `generate_code`.
        example_inputs: Tensors with the layout of the graph's inputs, each at the start of its own storage.
        loop_iteration_count: The number of iterations of the graph's `while_loop`, or 0 if it has none.
    """
    from torch._inductor.async_compile import AsyncCompile

    recorder = _CallRecorder(example_inputs, loop_iteration_count)
    graph = recorder.graph
    graph.constants = {recorder.get_view(tensor).buffer_index: tensor for tensor in code.constants.values()}
    namespace: dict[str, Any] = {"__name__": "wrapper"}
    with mock.patch.object(AsyncCompile, "cpp_pybinding", recorder.define_kernel):
        exec(code.source, namespace)
    namespace.update(code.constants)
    unavailable_buffers = {*range(graph.input_count), *graph.constants}
    with recorder, torch.no_grad():
        for output in namespace["call"](list(example_inputs)):
            view = recorder.get_view(output)
            fills_buffer = output.nbytes == graph.buffer_sizes[view.buffer_index] and 0 not in output.stride()
            if view.buffer_index in unavailable_buffers or not fills_buffer:
                view = recorder.get_view(output.clone())
            unavailable_buffers.add(view.buffer_index)
            graph.outputs.append(view)
    return graph


class _CallRecorder(TorchDispatchMode):
    """Records operators instead of executing them. Their results are uninitialised, so no memory page is touched."""

    def __init__(self, inputs: Sequence[Tensor], loop_iteration_count: int) -> None:
        from torch._subclasses import FakeTensorMode

        super().__init__()
        self.graph = CapturedGraph(input_count=len(inputs))
        self._fake_mode = FakeTensorMode()
        self._loop_iteration_count = loop_iteration_count
        self._condition_call_counts: set[int] = set()
        # Each tensor is kept alive, so that the id of its storage is not reused.
        self._buffers_by_storage_id: dict[int, tuple[int, Tensor]] = {}
        for tensor in inputs:
            self.get_view(tensor)

    def get_view(self, tensor: Tensor) -> BufferView:
        """Return the description of `tensor`. A storage that is new becomes the next buffer."""
        storage_id = get_storage_id(tensor)
        if storage_id not in self._buffers_by_storage_id:
            self._buffers_by_storage_id[storage_id] = (len(self.graph.buffer_sizes), tensor)
            self.graph.buffer_sizes.append(tensor.untyped_storage().nbytes())
        return BufferView(
            buffer_index=self._buffers_by_storage_id[storage_id][0],
            byte_offset=int(tensor.storage_offset()) * tensor.itemsize,
            shape=tuple(tensor.shape),
            strides=tensor.stride(),
            dtype=tensor.dtype,
        )

    def define_kernel(self, parameter_types: list[str], source: str) -> Callable[..., None]:
        """Replaces the compilation of a kernel. The function that it returns only records its calls."""
        name = f"kernel{len(self.graph.kernels)}"
        self.graph.kernels[name] = KernelSource(parameter_types, source)
        return lambda *args: self._add_call(name, args, {})

    def _add_call(self, name: str, args: Any, kwargs: Any, results: Sequence[Tensor | None] = ()) -> None:
        arguments = pytree.tree_map_only(Tensor, self.get_view, (tuple(args), kwargs, tuple(results)))
        self.graph.calls.append(Call(name, *arguments))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func in _ALLOCATORS:
            return func(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags:
            return self._read_loop_condition(func, args[0])
        originals: dict[int, Tensor] = {}

        def make_fake(tensor: Tensor) -> Tensor:
            fake = _allocate_like(tensor)
            originals[id(fake)] = tensor
            return fake

        with self._fake_mode:
            fake_args, fake_kwargs = pytree.tree_map_only(Tensor, make_fake, (args, kwargs))
            fake_results, structure = pytree.tree_flatten(func(*fake_args, **fake_kwargs))
        new_results = [
            _allocate_like(item) if isinstance(item, Tensor) and id(item) not in originals else None
            for item in fake_results
        ]
        self._add_call(str(func), args, kwargs, new_results)
        results = [
            originals.get(id(item), item) if new_result is None else new_result
            for item, new_result in zip(fake_results, new_results, strict=True)
        ]
        return pytree.tree_unflatten(results, structure)

    def _read_loop_condition(self, func: Any, condition: Tensor) -> bool:
        """The wrapper may read one result of the condition twice, with no call in between."""
        if not self._loop_iteration_count or condition.dtype != torch.bool:
            raise NotImplementedError(f"the generated code reads a tensor's value with {func}")
        self._condition_call_counts.add(len(self.graph.calls))
        return len(self._condition_call_counts) <= self._loop_iteration_count


def _allocate_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
