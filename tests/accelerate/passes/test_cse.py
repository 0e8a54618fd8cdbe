"""Common subexpression elimination shortens a graph and keeps its results bit-identical."""

import torch

from marl.accelerate.pipeline import optimize_graph
from tests.support.traced_graphs import count_nodes, optimize_and_compare, trace_function


def test_equal_expressions_are_merged_unless_a_mutation_intervenes():
    def compute_outputs(x):
        sine = x.sin()
        repeated_sine = x.sin()
        mutated = x.cos()
        before_mutation = mutated.exp()
        mutated[0] += 1
        return sine, repeated_sine, before_mutation, mutated.exp(), x.cos()

    optimized = optimize_and_compare(compute_outputs)
    assert [count_nodes(optimized, name) for name in ("sin", "cos", "exp")] == [1, 2, 2]


def test_only_stack_with_two_duplicates_becomes_an_index():
    def compute_outputs(x):
        sine = x.sin()
        cosine = x.cos()
        return torch.stack([sine, cosine, sine, sine], -1), torch.stack([sine, cosine, sine])

    assert count_nodes(optimize_and_compare(compute_outputs), "index") == 1


def test_random_operations_are_not_merged():
    graph = trace_function(lambda: [torch.rand(5) - torch.rand(5)])
    (difference,) = optimize_graph(graph, reroll_loops=True)()
    assert difference.all()
