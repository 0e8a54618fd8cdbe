"""Compiles a traced graph for its device, and decides whether a compiler failure is an error or an eager fallback."""

import functools
import inspect
import logging
import os
import platform
import shutil
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor, fx

from marl.accelerate import cache, cancellation, pipeline, verification
from marl.accelerate.backends.cpu.runtime import CpuKernel
from marl.accelerate.backends.cuda_graph import CudaGraphKernel
from marl.accelerate.errors import NotCompilableError
from marl.accelerate.serialized_graph import SerializedGraph
from marl.accelerate.tracer import has_host_sync
from marl.errors import UsageError

Kernel = Callable[[list[Tensor]], Sequence[Tensor]]
"""A compiled graph. Its inputs must have the shapes, dtypes and strides of the examples. It may empty the list."""
Procedure = Callable[[int], None]
"""A compiled graph that is bound to its inputs. `procedure(count)` runs it `count` times."""
_DEFAULT_COMPILERS = {"Darwin": "clang++", "Windows": "cl"}
_is_compilation_required = ContextVar("is_compilation_required", default=False)
# A CPU build imports this module, which warns on a machine without a GPU if torch was built for CUDA.
logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: "No CUDA runtime" not in str(record.msg))


def raise_compiler_errors[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function that has a `compile` parameter.

    During a call with `compile=True`, a failure of the compiler raises `UsageError` instead of causing a fallback.
    """
    parameter_names = inspect.signature(function).parameters

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        arguments = dict(zip(parameter_names, args, strict=False)) | kwargs
        token = _is_compilation_required.set(_is_compilation_required.get() or arguments.get("compile") is True)
        try:
            return function(*args, **kwargs)
        finally:
            _is_compilation_required.reset(token)

    return wrapper


def require_compiler() -> None:
    """Raise `NotCompilableError` unless `$CXX`, or else the platform's default C++ compiler, is installed."""
    executable = os.environ.get("CXX", _DEFAULT_COMPILERS.get(platform.system(), "g++"))
    if shutil.which(executable) is None:
        raise NotCompilableError(f"no C++ compiler was found (install {executable}, or set CXX)")


def has_compiler() -> bool:
    """Return whether a C++ compiler is installed."""
    try:
        require_compiler()
    except NotCompilableError:
        return False
    return True


def compile_graph(graph: fx.GraphModule, example_inputs: Sequence[Tensor]) -> Kernel:
    """Compile a traced graph with TorchInductor. For the CPU, the result comes from the compile cache if possible.

    Args:
        graph: The graph, which may mutate its inputs.
        example_inputs: Tensors with the shapes, dtypes, strides and device of the inputs.

    Raises:
        NotCompilableError: If the compiler fails.
        UsageError: Instead, if the user passed `compile=True`. See `raise_compiler_errors`.
    """
    example_inputs = [example.detach() for example in example_inputs]
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]), torch.no_grad():
            if any(example.is_cuda for example in example_inputs):
                with cancellation.cancel_on_signal():
                    return pipeline.compile_cuda_kernel(graph, example_inputs)
            return cache.load_or_build(SerializedGraph.from_graph(graph, example_inputs))
    except cancellation.CompilationCancelled:
        # The run is stopping. The interpreted graph completes the current step, so that a checkpoint can be written.
        return torch.no_grad()(lambda inputs: graph(*inputs))
    except Exception as error:
        reason = NotCompilableError.from_exception(error, "the compiler")
        if _is_compilation_required.get():
            message = f"compile is True, but {reason}. Set compile to 'auto' or False to run uncompiled."
            raise UsageError(message) from error
        raise reason from error


def compile_procedure(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Procedure:
    """Like `compile_graph`, for a graph whose only effect is to mutate `inputs`. Its outputs are discarded.

    The procedure keeps using the memory that `inputs` have now, so they must be updated in place only.
    """
    bound_inputs = [tensor.detach() for tensor in inputs]
    kernel = compile_graph(graph, bound_inputs)
    if isinstance(kernel, CpuKernel):
        return kernel.bind_inputs(bound_inputs)

    def run_procedure(count: int) -> None:
        for _ in range(count):
            kernel(bound_inputs.copy())

    return run_procedure


def compile_pure_graph(graph: fx.GraphModule, example_inputs: Sequence[Tensor]) -> Kernel:
    """Like `compile_graph`, for a graph that mutates none of its inputs.

    On a GPU, the kernel is replayed as a CUDA graph where possible, and its first result is verified.
    """
    kernel = compile_graph(graph, example_inputs)
    if any(example.is_cuda for example in example_inputs) and not has_host_sync(graph):
        kernel = CudaGraphKernel(kernel, example_inputs)
    if any(verification.needs_verification(example.device) for example in example_inputs):
        return verification.VerifiedKernel(kernel, graph)
    return kernel
