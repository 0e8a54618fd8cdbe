"""A kernel whose first result differs from the eager one is replaced by eager execution."""

import pytest
import torch

from marl.accelerate import StaticFunction, compiler, verification


@pytest.fixture(autouse=True)
def verified_backend(interpreted, monkeypatch):
    """Verify kernels on a CPU, as on a GPU."""
    monkeypatch.setattr(verification, "needs_verification", lambda device: True)


@pytest.fixture
def incorrect_backend(monkeypatch):
    """A backend whose kernels add 1 to their first input."""

    def compile_graph(graph, example_inputs):
        return torch.no_grad()(lambda inputs: graph(inputs[0] + 1, *inputs[1:]))

    monkeypatch.setattr(compiler, "compile_graph", compile_graph)


def run_random_walk(compile):
    """Return the position after each of eight random steps, and the `StaticFunction` that takes a step."""
    torch.manual_seed(0)
    position = torch.zeros(2)
    function = StaticFunction(lambda: position.add_(2 * torch.rand(2)), "The function", compile)
    positions = []
    for _ in range(8):
        function()
        positions.append(position.tolist())
    return positions, function


def test_correct_kernel_passes_verification(caplog):
    expected, _ = run_random_walk(compile=False)
    actual, function = run_random_walk(compile=True)
    assert actual == expected
    assert function.compiled
    assert not caplog.messages


def test_incorrect_static_function_falls_back_with_the_eager_result(incorrect_backend, caplog):
    expected, _ = run_random_walk(compile=False)
    actual, function = run_random_walk(compile=True)
    assert actual == expected
    assert not function.compiled
    (message,) = caplog.messages
    assert "differs from the eager one" in message


def test_incorrect_pure_graph_falls_back_with_the_eager_result(incorrect_backend, caplog):
    kernel = compiler.compile_pure_graph(torch.fx.symbolic_trace(lambda x: (x + 1,)), [torch.ones(3)])
    for value in (1.0, 5.0):
        (result,) = kernel([torch.full((3,), value)])
        assert result.tolist() == [value + 1] * 3
    (message,) = caplog.messages
    assert "differs from the eager one" in message
