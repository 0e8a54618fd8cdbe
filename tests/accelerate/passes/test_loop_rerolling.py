"""Only provably equal iterations become a `while_loop`, and the results stay bit-identical."""

import pickle

import pytest
import torch

import marl
from marl.accelerate import compiler
from marl.accelerate.pipeline import optimize_graph
from marl.accelerate.serialized_graph import SerializedGraph
from marl.accelerate.tracer import mark_iteration_end
from tests.support.traced_graphs import count_nodes, optimize_and_compare

ITERATION_COUNT = 6


def read_invariant(x, state, index, history):
    return (state + x.exp()).sin()


def differ_before_first_marker(x, state, index, history):
    return (state * (0.5 if index == 0 else 1.5)).sin()


def use_index_as_constant(x, state, index, history):
    return (state * index).sin()


def mutate_input(x, state, index, history):
    return state.add_(x)


def differ_in_last_iteration(x, state, index, history):
    return (state + x).T.T if index < ITERATION_COUNT - 1 else state - x


def leak_intermediate_value(x, state, index, history):
    history.append(state.cos())
    return state.sin()


def read_two_iterations_back(x, state, index, history):
    history.append(state)
    return state.sin() + history[max(index - 1, 0)]


@pytest.mark.parametrize(
    ("loop_body", "expected_loop_count"),
    [
        (read_invariant, 1),
        (differ_before_first_marker, 1),
        (use_index_as_constant, 0),
        (mutate_input, 0),
        (differ_in_last_iteration, 0),
        (leak_intermediate_value, 0),
        (read_two_iterations_back, 0),
    ],
)
def test_only_equal_functional_iterations_are_rerolled(loop_body, expected_loop_count):
    def run_loop(x):
        state = x * 2
        history = []
        for index in range(ITERATION_COUNT):
            state = loop_body(x, state, index, history)
            mark_iteration_end()
        return state, *history[-2:]

    assert count_nodes(optimize_and_compare(run_loop), "while_loop") == expected_loop_count


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["give_way", "simple_tag", "ball_trajectory", "reverse_transport"])
def test_vmas_substeps_are_rerolled_after_serialization(scenario, monkeypatch, interpreted):
    traces = []
    monkeypatch.setattr(compiler, "compile_graph", lambda graph, inputs: traces.append((graph, inputs)))
    marl.Task(f"vmas/{scenario}").make(5, compile=True)
    ((graph, inputs),) = traces
    serialized = pickle.loads(pickle.dumps(SerializedGraph.from_graph(graph, inputs)))
    deserialized, _ = serialized.deserialize()
    optimized = optimize_graph(deserialized, reroll_loops=True)
    assert count_nodes(optimized, "while_loop") == 1
    torch.testing.assert_close(optimized(*inputs), graph(*inputs), atol=0, rtol=0)
