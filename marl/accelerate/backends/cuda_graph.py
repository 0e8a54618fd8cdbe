"""Compiles a graph for the GPU, and replays its kernels as a CUDA graph, which avoids launching each from Python."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from marl.accelerate.backends.cpu.code_generation import pause_garbage_collection
from marl.accelerate.backends.inductor_ops import EAGER_RNG_OPTIONS
from marl.accelerate.errors import NotCompilableError

DETERMINISM_OPTIONS = {"deterministic": True, "shape_padding": False}
"""Without these, autotuning benchmarks would decide the order of floating-point reductions."""


def compile_module(module: fx.GraphModule, example_inputs: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
    """Compile `module` with TorchInductor, which keeps the kernels in its own cache."""
    from torch._inductor import standalone_compile

    # Autotuning at compile time would run the kernels on random inputs, which may be out of range as indices.
    options = EAGER_RNG_OPTIONS | DETERMINISM_OPTIONS | {"triton.autotune_at_compile_time": False}
    return standalone_compile(
        module, [*example_inputs], dynamic_shapes="from_example_inputs", options={"config_patches": options}
    )


class CudaGraph:
    """Captures the GPU work of `run`. Each call replays that work, which overwrites the tensors in `result`.

    `run` is executed twice before the capture, each time followed by `undo`. The generators' state is restored.

    Raises:
        NotCompilableError: If the capture fails.
    """

    def __init__(self, run: Callable[[], Any], device: torch.device, undo: Callable[[], None] = lambda: None) -> None:
        self._undo = undo
        self._run = run  # Keeps alive the tensors whose addresses the CUDA graph holds.
        try:
            self._capture(run, device)
        except Exception as error:
            raise NotCompilableError.from_exception(error, "capturing a CUDA graph") from error

    def _capture(self, run: Callable[[], Any], device: torch.device) -> None:
        self._graph = torch.cuda.CUDAGraph()
        side_stream = torch.cuda.Stream(device)
        main_stream = torch.cuda.current_stream(device)
        side_stream.wait_stream(main_stream)
        with torch.cuda.device(device), torch.random.fork_rng(devices=[device]), torch.cuda.stream(side_stream):
            try:
                run()  # Libraries allocate their workspaces on first use, which must be on a side stream.
                self._undo()
                with _forbid_host_sync():
                    run()
                self._undo()
            finally:
                del self._undo  # It holds the tensors of a trace.
                main_stream.wait_stream(side_stream)
            # Freeing an old CUDA graph during a capture would invalidate the capture.
            with pause_garbage_collection(), torch.cuda.graph(self._graph, stream=side_stream):
                self.result = run()

    def __call__(self) -> None:
        self._graph.replay()


class CudaGraphPool:
    """Captures CUDA graphs that share their temporary memory. They must leave no result in it."""

    def __init__(self) -> None:
        self._memory_pool: Any = None

    def capture_graph(self, run: Callable[[], object], device: torch.device) -> Callable[[], None]:
        """Return a function that replays the GPU work of `run`, whose kernels must all have been captured before."""
        graph = torch.cuda.CUDAGraph()
        with pause_garbage_collection(), torch.cuda.device(device), torch.cuda.graph(graph, pool=self._memory_pool):
            run()
        self._memory_pool = graph.pool()
        return graph.replay


class CudaGraphKernel:
    """Runs a pure `function` of tensors as a CUDA graph.

    A CUDA graph works on fixed addresses, so each call copies the inputs into static buffers and clones the outputs.
    """

    def __init__(self, function: Callable[[list[Tensor]], Sequence[Tensor]], example_inputs: Sequence[Tensor]) -> None:
        static_inputs = [example.clone() for example in example_inputs]
        self._cuda_graph = CudaGraph(lambda: function(static_inputs.copy()), static_inputs[0].device)
        self._input_groups = _group_by_dtype(static_inputs)
        self._output_groups = _group_by_dtype(self._cuda_graph.result)

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        for indices, static_inputs in self._input_groups:
            torch._foreach_copy_(static_inputs, [inputs[index] for index in indices])
        self._cuda_graph()
        outputs: dict[int, Tensor] = {}
        for indices, static_outputs in self._output_groups:
            clones = torch._foreach_mul(static_outputs, True)  # Clones all in one call, and keeps any dtype.
            outputs.update(zip(indices, clones, strict=True))
        return [outputs[index] for index in range(len(outputs))]


@contextmanager
def _forbid_host_sync() -> Iterator[None]:
    """Make a host synchronisation raise. It would raise during a capture too, but leave the GPU's generator broken."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)


def _group_by_dtype(tensors: Sequence[Tensor]) -> list[tuple[list[int], list[Tensor]]]:
    """Return the indices and the tensors of each dtype. One kernel launch can copy such a group."""
    indices_by_dtype: dict[torch.dtype, list[int]] = {}
    for index, tensor in enumerate(tensors):
        indices_by_dtype.setdefault(tensor.dtype, []).append(index)
    return [(indices, [tensors[index] for index in indices]) for indices in indices_by_dtype.values()]
