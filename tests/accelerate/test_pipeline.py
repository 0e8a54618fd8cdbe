"""After all graph passes, the machine code for the CPU computes the values of the traced function.

Each graph takes many seconds to compile, so one graph covers several passes.
"""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from marl.accelerate.backends.cpu import inductor_patches
from marl.accelerate.backends.torch_internals import get_storage_id
from marl.accelerate.tracer import mark_iteration_end
from tests.support.traced_graphs import compile_function

pytestmark = pytest.mark.medium
ENV_COUNT = 37
"""Not a multiple of any SIMD width, so that each vectorised loop has a tail."""
FLOAT32_ULP = 2**-23


def compute_loop_and_products(positions, weights, triangular_factor):
    """A rerolled loop and each kind of product, on tensors with short axes on both sides of the env axis."""
    for _ in range(4):
        maximum = positions.amax((1, 2), keepdim=True)
        positions = (positions + 0.1 * positions.sum(-1, keepdim=True) - maximum.tanh()).sin()
        mark_iteration_end()
    first, second, third = positions.unbind(1)
    pairs = torch.stack([first, first, second, third, third, first], 1)
    features = torch.cat([positions.flatten(1), pairs.amin(1), pairs.sum(0).flatten().expand(ENV_COUNT, -1)], -1)
    return (
        pairs,
        torch.cat([first, second]),
        positions.movedim(0, 1) * first,
        first @ weights[:2],
        features @ weights[:, :3],
        features @ weights,
        torch.bmm(positions, positions.mT),
        torch.linalg.solve_triangular(triangular_factor, positions, upper=False),
        torch.linalg.solve_triangular(triangular_factor.mT, positions, upper=True),
    )


def compute_pairwise_features(positions, weights):
    """A simulator's operations on pairs of entities, of which there are enough to fill a SIMD vector too."""
    mark_iteration_end()
    entities = positions.unbind(1)
    pair_indices = range(19)
    first = torch.stack([entities[index % 3] for index in pair_indices], 1)
    second = torch.stack([entities[min(index, 1)] for index in pair_indices], 1)
    distances = (first - 2 * second).norm(dim=-1)
    both_sides = torch.stack([first, second])
    scattered = positions.clone()
    scattered[:, 1] = distances[:, :2]
    scattered[:, :2, 1] = distances[:, 2:4]
    mutated_cosines = positions[:, 0, :1].expand(-1, 3).cos()
    mutated_cosines[:, torch.tensor([0, 2])] = 0.0
    duplicate_outputs = []
    for _ in range(2):
        duplicate_outputs += [distances[:, 0] * 3, distances * 3, torch.zeros(ENV_COUNT)]
    scalar_flags = [
        (distances > 1).any(),
        (positions > 9).any(),
        first.isnan().any(),
        distances.sqrt().log().sqrt().isnan().any(),
    ]
    return (
        mutated_cosines,
        *duplicate_outputs,
        (distances[:, 0] * 3)[:, None].clone(),
        positions[:, 1, :1].expand(-1, 3).cos(),
        distances,
        distances > 1,
        (distances > 3).any(1),
        torch.stack(scalar_flags),
        *distances.min(1),
        both_sides.sum(0),
        both_sides.amax((0, 3), keepdim=True),
        scattered,
        torch.cat([first, second]) * 2,
        positions[:, :1].expand(-1, 5, -1).cos() * first[:, :5],
        positions[:, 2:].expand(-1, 7, -1).sin(),
        (positions.flatten(1) @ weights[:6].repeat(1, 2)).tanh() + distances[:, 1:],
    )


@pytest.mark.slow
def test_batch_last_kernel_matches_eager_and_returns_separate_contiguous_outputs():
    def compute_outputs(positions, weights, triangular_factor):
        return [
            *compute_loop_and_products(positions, weights, triangular_factor),
            *compute_pairwise_features(positions, weights),
        ]

    def sample_inputs():
        return [torch.randn(ENV_COUNT, 3, 2), torch.randn(20, 9), torch.rand(ENV_COUNT, 3, 3) + torch.eye(3)]

    torch.manual_seed(0)
    kernel = compile_function(compute_outputs, *sample_inputs())
    inputs = sample_inputs()
    outputs = kernel(*inputs)
    torch.testing.assert_close(outputs, compute_outputs(*inputs), atol=1e-4, rtol=1e-4)
    assert all(output.is_contiguous() for output in outputs)
    assert len(set(map(get_storage_id, [*inputs, *outputs]))) == len(inputs) + len(outputs)


@pytest.fixture(scope="module")
def cold_build(tmp_path_factory):
    """One build of decomposed functions and products on two threads, with an empty cache and one obsolete patch."""

    def compute_outputs(x, y, left, right):
        return x.tanh(), torch.logaddexp(x, y), torch.logaddexp(y, x), left @ right, left.mT @ left

    torch.manual_seed(0)
    edge_values = torch.tensor([0.0, 1e-30, 1e-3, 9.1, 80.0, 3e38, torch.inf, torch.nan])
    edge_values = torch.cat([edge_values, -edge_values])
    edge_pairs = torch.cartesian_prod(edge_values, edge_values)
    grid = torch.linspace(-30, 30, 100_001)
    x = torch.cat([grid, edge_pairs[:, 0]])
    y = torch.cat([torch.zeros_like(grid), edge_pairs[:, 1]])
    inputs = [x, y, torch.randn(3, 134, 128), torch.randn(3, 128, 130)]

    obsolete_patch = dataclasses.replace(inductor_patches.PATCHES[0], method_name="removed_method")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("MARL_CACHE", str(tmp_path_factory.mktemp("cache")))
        monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
        monkeypatch.setattr(inductor_patches, "PATCHES", (obsolete_patch, *inductor_patches.PATCHES))
        kernel = compile_function(compute_outputs, *inputs)
    exact_outputs = compute_outputs(*(tensor.double() for tensor in inputs))
    return SimpleNamespace(
        actual=kernel(*inputs),
        expected=[output.float() for output in exact_outputs],
    )


def test_tanh_and_logaddexp_are_within_4_ulp(cold_build):
    torch.testing.assert_close(
        cold_build.actual[:3], cold_build.expected[:3], rtol=4 * FLOAT32_ULP, atol=1e-37, equal_nan=True
    )
    assert cold_build.actual[0].nan_to_num().abs().max() == 1


def test_products_split_between_threads_match_eager(cold_build):
    torch.testing.assert_close(cold_build.actual[3:], cold_build.expected[3:], atol=1e-4, rtol=1e-4)
