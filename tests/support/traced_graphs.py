"""Helpers that trace, optimise and compile small tensor functions."""

import torch

from marl.accelerate import compiler
from marl.accelerate.pipeline import optimize_graph
from marl.accelerate.tracer import Tracer


def trace_function(function, *inputs):
    """Return the graph of `function`, which must first use `inputs` in their order and return a sequence of tensors."""
    with Tracer() as tracer:
        outputs = function(*inputs)
    return tracer.build_graph(outputs)


def compile_function(function, *example_inputs):
    """Return `function` as machine code, with a list as its result."""
    kernel = compiler.compile_graph(trace_function(function, *example_inputs), example_inputs)
    return lambda *inputs: list(kernel(list(inputs)))


def optimize_and_compare(function):
    """Return the optimised graph of a function of one `[3, 2]` tensor, after checking its outputs on a new input."""
    optimized = optimize_graph(trace_function(function, torch.rand(3, 2)), reroll_loops=True)
    new_input = torch.rand(3, 2)
    actual = optimized(new_input.clone())
    torch.testing.assert_close(list(actual), list(function(new_input.clone())), atol=0, rtol=0)
    assert len({tensor.data_ptr() for tensor in actual}) == len(actual), "Outputs must not share memory."
    return optimized


def count_nodes(module, operator_name):
    return sum(operator_name in str(node.target) for node in module.graph.nodes)
