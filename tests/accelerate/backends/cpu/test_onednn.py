"""Products through oneDNN's microkernel equal torch's, for each layout and each division between threads."""

import itertools

import pytest
import torch

from marl.accelerate import compiler
from marl.accelerate.backends.cpu import onednn
from marl.accelerate.tracer import mark_iteration_end
from tests.support.traced_graphs import trace_function

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not onednn.is_available(), reason="needs oneDNN and AVX2")]


def compute_products(features, weights, bias):
    """No size is a multiple of a block size."""
    state = features[0]
    for _ in range(4):
        state = (state @ weights[0, :, :150] / 12).sin()
        mark_iteration_end()
    products = [
        state,
        features.sum(1),
        features.sum((0, 1), keepdim=True),
        features[2, :, 7:] @ weights[2, 7:, 3:],
        features[0, :1] @ weights[0],
        features[0, :9] @ weights[0, :, :5],
        features[0].T @ features[1, :, :5],
        features[0, :, ::2] @ weights[0, ::2],
        features.mT @ features,
        features[:1].expand(3, -1, -1).bmm(weights),
        torch.nn.functional.linear(features[2], weights[0].T, bias),
        features[0].double() @ weights[0].double(),
    ]
    for left, right in itertools.product(
        (features, features.mT.contiguous().mT), (weights, weights.mT.contiguous().mT)
    ):
        products += [left @ right, left[1] @ right[1]]
    return products


@pytest.mark.parametrize("thread_count", [1, 2])
def test_products_match_eager(thread_count):
    def sample_inputs():
        return [torch.randn(3, 531, 150), torch.randn(3, 150, 163), torch.randn(163)]

    torch.manual_seed(0)
    examples = sample_inputs()
    inputs = sample_inputs()
    torch.set_num_threads(thread_count)
    try:
        kernel = compiler.compile_graph(trace_function(compute_products, *examples), examples)
        actual = kernel(inputs.copy())
    finally:
        torch.set_num_threads(1)
    expected = compute_products(*(tensor.double() for tensor in inputs))
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-5, check_dtype=False)
    operator_calls = [step for step in kernel._program.steps if not isinstance(step, int)]
    assert [call.args[0].dtype for call in operator_calls if "mm" in call.name] == [torch.float64]
