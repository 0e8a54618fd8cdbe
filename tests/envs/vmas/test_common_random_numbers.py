"""`CommonRandomNumbers` gives every block of a batch the samples of one batch of `period` rows."""

import pytest
import torch

from marl.envs.vmas.common_random_numbers import CommonRandomNumbers
from marl.rng import RandomStream

BATCH_SIZE = 7
PERIOD = 3
ROWS_IN_BLOCK = torch.arange(BATCH_SIZE) % PERIOD


def make_mode():
    return CommonRandomNumbers(batch_size=BATCH_SIZE, period=PERIOD, device=torch.device("cpu"))


@pytest.mark.parametrize(
    "sample",
    [
        lambda row_count: torch.rand(row_count, 2),
        lambda row_count: torch.randn(2, row_count).T,
        lambda row_count: torch.empty(row_count, 2).uniform_(-1, 1),
        lambda row_count: torch.randn_like(torch.zeros(row_count)),
    ],
    ids=["factory", "second_axis", "in_place", "like"],
)
def test_samples_and_generator_state_equal_those_of_one_block(sample):
    with RandomStream(0):
        expected = sample(PERIOD)[ROWS_IN_BLOCK]
        expected_shared_sample = torch.rand(5)
    with RandomStream(0), make_mode():
        assert torch.equal(sample(BATCH_SIZE), expected)
        assert torch.equal(torch.rand(5), expected_shared_sample)


def test_blocks_keep_their_distribution_parameters():
    means = 10.0 * torch.arange(BATCH_SIZE)
    with RandomStream(0):
        noise = torch.normal(torch.zeros(PERIOD), 1.0)
    with RandomStream(0), make_mode():
        samples = torch.normal(means, 1.0)
    torch.testing.assert_close(samples, means + noise[ROWS_IN_BLOCK])


def test_has_sampled_refers_to_latest_block():
    mode = make_mode()
    with mode:
        torch.rand(())
    assert mode.has_sampled
    with mode:
        torch.zeros(BATCH_SIZE)
    assert not mode.has_sampled
