"""The batched peak search gives the same result as the grid loop of VMAS's `sampling` scenario."""

import pytest
import torch
import vmas

from marl import Task


@pytest.mark.medium
@pytest.mark.parametrize("options", [{"cov": [0.001, 0.3, 0.05]}, {"xdim": 0.5, "n_gaussians": 9}])
def test_batched_peak_search_equals_plain_vmas(options):
    options = options | {"grid_spacing": 0.125}
    env = Task("vmas/sampling", **options).make(200, seed=3, compile=False)
    reference = vmas.make_env("sampling", 200, seed=3, **options)
    assert torch.equal(env.scenario.max_pdf, reference.scenario.max_pdf)
