"""Horizontal fusion gives the same results with fewer operations."""

import itertools

import pytest
import torch

from marl.accelerate.passes.horizontal_fusion import fuse_horizontally
from marl.accelerate.tracer import Tracer

aten = torch.ops.aten


def trace_graph(function, inputs):
    tracer = Tracer()
    with tracer:
        outputs = function(*inputs)
    return tracer.build_graph(outputs), tracer.inputs


def assert_fusion_preserves_results(function, input_count=4):
    """Compare the graphs on other inputs than the traced ones, and return the fused graph."""
    graph, inputs = trace_graph(function, [torch.randn(5, 2) for _ in range(input_count)])
    fused = fuse_horizontally(graph, inputs)
    inputs = [torch.randn_like(tensor) for tensor in inputs]
    torch.manual_seed(0)
    expected = graph(*inputs)
    torch.manual_seed(0)
    torch.testing.assert_close(fused(*inputs), expected, rtol=0, atol=0)
    return fused


def compute_pair_penalties(*positions):
    penalties = [torch.zeros(5) for _ in positions]
    for first, second in itertools.combinations(range(len(positions)), 2):
        distance = torch.linalg.vector_norm(positions[first] - positions[second], dim=-1)
        penalties[first] += distance
        penalties[second] -= distance
    return penalties


def test_pairwise_operations_become_one_operation():
    fused = assert_fusion_preserves_results(compute_pair_penalties, input_count=6)
    assert len(fused.graph.find_nodes(op="call_function", target=aten.linalg_vector_norm.default)) == 1


def write_through_views(*positions):
    outputs = []
    for position in positions:
        copy = position * torch.tensor([2.0, 3.0])
        column = copy[:, 1]
        outputs.append(column + 1)
        copy[1:] += 5
        outputs += [column + 1, copy]
    return outputs


def select_and_join(*positions):
    pairs = torch.stack([*positions, *positions[::-1]], dim=-2).abs()
    columns = [pairs[:, index] * position for index, position in zip((7, -2, 0, 0), positions, strict=True)]
    joined = [
        torch.cat([column, position, column], dim=-1) for column, position in zip(columns, positions, strict=True)
    ]
    return [result for tensor in joined for result in tensor.min(dim=-1)] + joined


def sample_at_different_depths(*positions):
    first_noise = torch.rand_like(positions[0].abs().sqrt())
    return [position + first_noise + torch.randn(5, 2) + torch.empty(5, 2).uniform_(-2, 3) for position in positions]


def mix_dtypes(*positions):
    return [position * position.double().sum() + (position > 0).long().sum() // 2 for position in positions]


@pytest.mark.parametrize("function", [write_through_views, select_and_join, sample_at_different_depths, mix_dtypes])
def test_fusion_preserves_results(function):
    assert_fusion_preserves_results(function)


@pytest.mark.parametrize(
    "function", [lambda tensor: [tensor.abs().as_strided((2,), (3,))], lambda tensor: [torch.rand_like(tensor.T)]]
)
def test_graph_that_depends_on_strides_is_not_fused(function):
    assert fuse_horizontally(*trace_graph(function, [torch.randn(5, 2)])) is None
