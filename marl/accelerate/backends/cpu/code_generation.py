"""Lowers a graph with TorchInductor to C++ kernels and a Python *wrapper*, which allocates buffers and calls them.

`torch._inductor.compile` would also trace the graph twice more, match patterns that marl's graphs do not contain, and
compile each kernel as an extension module of its own. Those stages take longer than the ones below.
"""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from marl.accelerate.backends.inductor_ops import EAGER_RNG_OPTIONS

REQUIRED_OPTIONS = {
    **EAGER_RNG_OPTIONS,
    # These options are for GPUs, or add code to the wrapper that is never run.
    "comprehensive_padding": False,
    "graph_partition": False,
    "benchmark_harness": False,
    "compile_threads": 1,
    # Its rewrites of matrix products would precede, and interfere with, those of `passes/matmul.py`.
    "pattern_matcher": False,
}
TUNING_OPTIONS = {
    # Trust the CPU's flags instead of compiling and running a test program for each instruction set.
    "cpp.vec_isa_ok": True,
    # The number of elements per thread from which a loop is worth the synchronisation of OpenMP.
    "cpp.min_chunk_size": 4096,
}
"""Inductor options that affect only speed."""


class GeneratedCode(NamedTuple):
    """The source of the wrapper module, which contains that of the kernels, and the constant tensors that it names."""

    source: str
    constants: dict[str, Tensor]


def select_supported_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the Inductor `options` that the installed torch has."""
    from torch._inductor import config

    supported_names = config.get_config_copy().keys()
    return {name: value for name, value in options.items() if name in supported_names}


@contextmanager
def configure_inductor(extra_options: Mapping[str, Any]) -> Iterator[None]:
    """Apply this module's options and `extra_options`. Those that the installed torch lacks are ignored."""
    from torch._inductor import config

    with config.patch(select_supported_options({**REQUIRED_OPTIONS, **TUNING_OPTIONS, **extra_options})):
        yield


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector. Inductor creates millions of objects, and few become garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def import_compiler() -> None:
    """Import TorchInductor now, so that forked processes need not each import it."""
    with pause_garbage_collection():
        import torch._inductor.compile_fx  # noqa: F401


def warm_up_compiler() -> None:
    """Lower a tiny graph, which triggers the imports and the initialisation that Inductor defers to its first use."""
    module = fx.symbolic_trace(lambda matrix: [(matrix @ matrix).exp()])
    with pause_garbage_collection(), configure_inductor({}):
        generate_code(module, [torch.empty(16, 16)], post_grad_pass=lambda graph: None)


def generate_code(
    module: fx.GraphModule, example_inputs: Sequence[Tensor], post_grad_pass: Callable[[fx.Graph], None]
) -> GeneratedCode:
    """Lower `module`. Call it inside `configure_inductor`.

    Args:
        module: The graph, which may mutate its inputs.
        example_inputs: Tensors with the shapes, strides and dtypes of the graph's inputs. Their values are not read.
        post_grad_pass: Rewrites the functional graph, and each loop body, just before Inductor lowers it to loops.
    """
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.compile_fx import _recursive_post_grad_passes
    from torch._inductor.debug import DebugContext
    from torch._inductor.fx_passes.post_grad import remove_noop_ops, view_to_reshape
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def run_custom_passes(graph: fx.Graph) -> None:
        remove_noop_ops(graph)  # Inductor runs it only with its pattern matcher.
        post_grad_pass(graph)

    # Tracing a while_loop requires a ShapeEnv, although all shapes are static.
    fake_mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    fake_inputs = list(map(fake_mode.from_tensor, example_inputs))
    with tracing(TracingContext(fake_mode)), torch.no_grad(), V.set_fake_mode(fake_mode), DebugContext():
        with fake_mode:
            functional_module = _functionalize_and_decompose(module, fake_inputs)
        view_to_reshape(functional_module)
        output: Any = functional_module.graph.output_node()
        output.meta["original_output_strides"] = [node.meta["val"].stride() for node in output.args[0]]
        output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))
        with config.patch(post_grad_custom_post_pass=run_custom_passes):
            _recursive_post_grad_passes(functional_module, is_inference=True)
        lowering = GraphLowering(functional_module, fake_inputs, shape_env=fake_mode.shape_env, is_inference=True)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*fake_inputs)
            wrapper, _ = lowering.codegen()
    return GeneratedCode(wrapper.value, lowering.constants)


def _functionalize_and_decompose(module: fx.GraphModule, fake_inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Return a graph of Inductor's operators, whose only mutations are final copies into its inputs."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._inductor.decomposition import select_decomp_table
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
    from torch.fx.experimental.proxy_tensor import make_fx

    def call_module(inputs: tuple[Tensor, ...], constants: dict[str, Tensor]) -> Any:
        return torch.func.functional_call(module, constants, inputs), inputs

    def call_and_write_back(*inputs: Tensor) -> list[Tensor]:
        call_functionalized = dispatch_functionalize(call_module, FunctionalTensorMode())
        constants = {name: buffer.clone() for name, buffer in module.named_buffers()}  # Cloning makes them fake.
        outputs, final_values = call_functionalized(inputs, constants)
        for tensor, final_value in zip(inputs, final_values, strict=True):
            if final_value is not tensor:
                tensor.copy_(final_value)
        return list(outputs)

    with enable_python_dispatcher():
        functional_module = make_fx(call_and_write_back, select_decomp_table())(*fake_inputs)
    functional_module.graph.eliminate_dead_code()
    return functional_module
