"""The compilation pipelines for the CPU and the GPU: the order of the graph passes, and then the backend."""

import copy
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from torch import Tensor, fx

from marl.accelerate.backends import cuda_graph
from marl.accelerate.backends.cpu import (
    capture,
    code_generation,
    cpp_compiler,
    cpp_source,
    inductor_patches,
    memory_planning,
)
from marl.accelerate.backends.cpu.program import Program
from marl.accelerate.passes import cse, decompositions, layout, loop_rerolling, matmul, output_aliasing, random_inputs
from marl.accelerate.serialized_graph import SerializedGraph
from marl.accelerate.verification import RngState

log = logging.getLogger("marl")
EARLY_MATERIALIZATION_OPTIONS = {"realize_reads_threshold": 1, "realize_opcount_threshold": 16}
"""Inductor options for graphs without a simulator step, which store intermediate results instead of recomputing them.

In a learner's update, recomputing a value in each kernel that reads it gains nothing, and gives more code to compile.
"""


def optimize_graph(module: fx.GraphModule, *, reroll_loops: bool) -> fx.GraphModule:
    """Return a shorter copy of the traced graph `module` that gives bit-identical results.

    Args:
        reroll_loops: Whether to also replace equal iterations by a `while_loop`, and to deduplicate stacks.
    """
    optimized = fx.GraphModule(module, copy.deepcopy(module.graph))
    cse.eliminate_common_subexpressions(optimized.graph)
    if reroll_loops:
        cse.deduplicate_stacks(optimized)
        loop_rerolling.reroll_loop(optimized)
    loop_rerolling.remove_iteration_markers(optimized.graph)
    optimized.recompile()
    return optimized


def build_cpu_program(graph: SerializedGraph) -> Program:
    """Compile `graph` for the CPU.

    A patch of Inductor can match the method that it wraps and still conflict with other changes in a new torch. A build
    that fails is therefore repeated once without the optional patches.
    """
    with (
        code_generation.pause_garbage_collection(),
        code_generation.configure_inductor({} if graph.has_simulator_step else EARLY_MATERIALIZATION_OPTIONS),
        cpp_compiler.precompile_header_in_background() as precompiled_header,
        inductor_patches.apply_patches(inductor_patches.BUG_FIXES),
    ):
        with inductor_patches.apply_patches(inductor_patches.PATCHES) as applied_patches:
            try:
                return _run_cpu_pipeline(graph, precompiled_header)
            except Exception:
                if not applied_patches:
                    raise
                log.debug("The build failed. Repeating it without the patches of TorchInductor.", exc_info=True)
        return _run_cpu_pipeline(graph, precompiled_header)


def _run_cpu_pipeline(graph: SerializedGraph, precompiled_header: Future[str | None]) -> Program:
    def run_post_grad_passes(functional_graph: fx.Graph) -> None:
        output_aliasing.clone_aliased_outputs(functional_graph)
        matmul.rewrite_matmuls(functional_graph)
        if graph.has_simulator_step:
            layout.convert_to_batch_last(functional_graph)

    module, example_inputs = graph.deserialize()
    decompositions.apply_decompositions(module.graph)
    module = optimize_graph(module, reroll_loops=True)
    code = code_generation.generate_code(module, example_inputs, run_post_grad_passes)
    captured_graph = capture.capture_calls(code, example_inputs, loop_rerolling.get_loop_iteration_count(module))
    memory_plan = memory_planning.plan_memory(captured_graph)
    source, steps = cpp_source.generate_source(captured_graph, memory_plan)
    return Program(
        library=cpp_compiler.compile_library(source, precompiled_header.result()),
        steps=steps,
        input_count=len(example_inputs),
        outputs=captured_graph.outputs,
        constants=list(captured_graph.constants.values()),
        memory_plan=memory_plan,
    )


def compile_cuda_kernel(
    module: fx.GraphModule, example_inputs: Sequence[Tensor]
) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """Compile the traced graph `module` for the device of `example_inputs`, with its random operations hoisted out."""
    optimized = optimize_graph(module, reroll_loops=False)
    samplers = random_inputs.hoist_random_operations(optimized, example_inputs[0].device)
    rng_state = RngState()
    example_samples = [sampler() for sampler in samplers]
    rng_state.restore()
    compiled_function = cuda_graph.compile_module(optimized, [*example_inputs, *example_samples])
    return lambda inputs: compiled_function(*inputs, *(sampler() for sampler in samplers))
