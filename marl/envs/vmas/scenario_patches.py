"""Speeds up the full reset of VMAS's `sampling` scenario, which spends seconds in a Python loop over its grid."""

import torch
from torch import Tensor
from vmas.simulator.scenario import BaseScenario

SAMPLING_MODULE = "vmas.scenarios.sampling"
CANDIDATE_COUNT = 4


class BatchedPeakSearch:
    """Replaces the method `nomrlize_pdf` (VMAS's spelling), which sets `max_pdf` to each env's highest grid density.

    It ranks all grid points in one batched computation. The scenario's own `sample` then evaluates the best
    `CANDIDATE_COUNT` points, so that the result is bit-identical despite rounding errors in the ranking.
    """

    def __init__(self, scenario: BaseScenario) -> None:
        self._scenario = scenario

    def __call__(self, env_index: int | None = None) -> None:
        scenario = self._scenario
        if env_index is not None or not all(map(_is_isotropic, scenario.cov_matrices)):
            type(scenario).nomrlize_pdf(scenario, env_index)
            return
        grid_x = self._make_grid_axis(half_size=scenario.xdim, bound=scenario.world.x_semidim)
        grid_y = self._make_grid_axis(half_size=scenario.ydim, bound=scenario.world.y_semidim)
        density = grid_x.new_zeros(scenario.world.batch_dim, len(grid_x), len(grid_y))
        for gaussian in scenario.gaussians:
            # An isotropic Gaussian is the product of one univariate Gaussian for each axis.
            variance = gaussian.covariance_matrix[:, :1, 0]
            exponent_x = -((grid_x - gaussian.loc[:, [0]]) ** 2) / (2 * variance)
            exponent_y = -((grid_y - gaussian.loc[:, [1]]) ** 2) / (2 * variance)
            density.addcmul_((exponent_x.exp() / variance)[:, :, None], exponent_y.exp()[:, None])
        candidate_count = min(CANDIDATE_COUNT, len(grid_x) * len(grid_y))
        for flat_indices in density.flatten(1).topk(candidate_count).indices.T:
            points = torch.stack([grid_x[flat_indices // len(grid_y)], grid_y[flat_indices % len(grid_y)]], dim=1)
            scenario.max_pdf = torch.maximum(scenario.max_pdf, scenario.sample(points, norm=False))

    def _make_grid_axis(self, half_size: float, bound: float) -> Tensor:
        coordinates = torch.arange(
            -half_size, half_size, step=self._scenario.grid_spacing, device=self._scenario.world.device
        )
        return coordinates.clamp(-bound, bound)


def _is_isotropic(covariance: Tensor) -> bool:
    """Return whether each matrix of `covariance` `[env, 2, 2]` is a multiple of the identity."""
    return torch.equal(covariance, covariance[:, :1, :1] * torch.eye(2, device=covariance.device))
