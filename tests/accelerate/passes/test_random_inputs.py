"""Random operations that are hoisted out of a graph give the same samples as in eager execution."""

import torch

from marl.accelerate.passes.random_inputs import hoist_random_operations
from marl.accelerate.traced_call import TracedCall


def test_hoisted_random_operations_equal_eager_samples():
    output = torch.zeros(3, 5)

    def function():
        noise = torch.empty(5, 3).uniform_(1, 2).T + torch.rand(3, 5).mul_(2) + torch.randn_like(output)
        dropped, mask = torch.native_dropout(noise, 0.3, True)
        output.copy_(torch.normal(dropped, noise.abs()) + mask + torch.randint(9, (5,)))

    torch.manual_seed(0)
    call = TracedCall()
    call.trace_function(function)
    expected = output.clone()
    graph = call.build_graph()
    call.undo_effects()
    samplers = hoist_random_operations(graph, output.device)
    graph(*call.inputs, *(sample() for sample in samplers))
    assert len(samplers) == 6
    torch.testing.assert_close(output, expected)
