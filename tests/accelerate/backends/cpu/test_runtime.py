"""A program repeats in place on its bound inputs, and calls the operators that have no generated code."""

import pytest
import torch

from marl.accelerate import compiler
from tests.support.traced_graphs import compile_function, trace_function

ROW_COUNT = 100_000


def write_row(cursor, previous, current, rows):
    next_cursor = cursor + 1
    previous.copy_(current)
    current.add_(rows[cursor][0] + 1)
    rows[next_cursor] = current
    cursor.copy_(next_cursor)
    return [torch.zeros(1)]


def make_inputs():
    """`current` is a strided view at an unaligned offset."""
    return [torch.zeros(1, dtype=torch.int64), torch.zeros(3), torch.arange(7.0)[1::2], torch.zeros(ROW_COUNT, 3)]


@pytest.mark.medium
def test_procedure_repeats_in_place_without_copying_an_indexed_input():
    graph = trace_function(write_row, *make_inputs())
    actual = make_inputs()
    expected = make_inputs()
    procedure = compiler.compile_procedure(graph, actual)
    procedure(0)
    procedure(5)
    for _ in range(5):
        write_row(*expected)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    program = compiler.compile_graph(graph, actual)._program
    assert program.steps == [0]
    assert program.memory_plan.arena_bytes < ROW_COUNT

    actual[0].fill_(ROW_COUNT - 2)
    with pytest.raises(RuntimeError, match="index out of bounds"):
        procedure(2)


@pytest.mark.slow
def test_operators_without_generated_code_use_the_tensors_of_each_call():
    def compute_outputs(values, totals):
        sorted_values, order = values[1:].sort(0)
        totals[1:].add_((2 * sorted_values).cumsum(0))
        constant = torch.tensor([3.0, 1.0, 2.0] * 4).view(4, 3)
        constant[0] += values[0]
        return [order, totals.cumprod(0), values.view(torch.int32), constant, torch.rand(2, 3).T, values[:0] * 2]

    kernel = compile_function(compute_outputs, torch.randn(5, 3), torch.randn(5, 3))
    results = []
    for seed in range(2):
        values, totals = torch.randn(2, 5, 3)
        expected_totals = totals.clone()
        torch.manual_seed(seed)
        expected = [*compute_outputs(values, expected_totals), expected_totals]
        torch.manual_seed(seed)
        results.append(([*kernel(values, totals), totals], expected))
    for actual, expected in results:
        torch.testing.assert_close(actual, expected)
