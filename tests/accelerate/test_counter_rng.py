"""Counter-based random numbers have the distributions of torch's, and depend only on their key."""

import pytest
import torch
from scipy import stats

from marl.accelerate.counter_rng import use_counter_rng

SAMPLE_COUNT = 20_000
MIN_P_VALUE = 1e-3
SAMPLERS = {
    "rand": lambda: torch.rand(SAMPLE_COUNT),
    "rand_like": lambda: torch.rand_like(torch.empty(SAMPLE_COUNT, dtype=torch.float64)),
    "randn": lambda: torch.randn(SAMPLE_COUNT),
    "randn_like": lambda: torch.randn_like(torch.empty(SAMPLE_COUNT)),
    "randint": lambda: torch.randint(-3, 4, (SAMPLE_COUNT,)),
    "large_randint": lambda: torch.randint(2**62, (SAMPLE_COUNT,)),
    "uniform_": lambda: torch.empty(SAMPLE_COUNT).uniform_(-2, 5),
    "normal_": lambda: torch.empty(SAMPLE_COUNT).normal_(3, 0.5),
    "normal": lambda: torch.normal(torch.ones(SAMPLE_COUNT), torch.full((SAMPLE_COUNT,), 2.0)),
    "exponential_": lambda: torch.empty(SAMPLE_COUNT).exponential_(2),
    "bernoulli": lambda: torch.bernoulli(torch.full((SAMPLE_COUNT,), 0.3)),
    "dropout": lambda: torch.nn.functional.dropout(torch.ones(SAMPLE_COUNT), 0.2),
    "native_dropout": lambda: torch.native_dropout(torch.ones(SAMPLE_COUNT), 0.2, True)[0],
}


def sample_with_key(sampler, key):
    with use_counter_rng(key):
        return sampler()


@pytest.mark.parametrize("name", SAMPLERS)
def test_distribution_equals_torch_and_generator_is_unused(name):
    torch.manual_seed(0)
    rng_state = torch.get_rng_state()
    actual = sample_with_key(SAMPLERS[name], torch.tensor([1, 2]))
    assert torch.equal(torch.get_rng_state(), rng_state)
    expected = SAMPLERS[name]()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert stats.ks_2samp(actual.double(), expected.double()).pvalue > MIN_P_VALUE


def test_samples_are_uncorrelated_across_elements_operations_calls_and_keys():
    def sample_twice():
        return [torch.rand(SAMPLE_COUNT), torch.rand(SAMPLE_COUNT)]

    key = torch.tensor([0, 0])
    samples = [*sample_with_key(sample_twice, key), *sample_with_key(sample_twice, key)]
    for neighbor_key in ([0, 1], [1, 0]):
        samples += sample_with_key(sample_twice, torch.tensor(neighbor_key))
    samples.append(samples[0].roll(1))
    correlations = torch.stack(samples).corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 4 / SAMPLE_COUNT**0.5


def test_one_element_is_uniform_across_calls():
    key = torch.tensor([5, 6])
    samples = torch.stack([sample_with_key(lambda: torch.rand(()), key) for _ in range(300)])
    assert stats.kstest(samples, "uniform").pvalue > MIN_P_VALUE


def test_equal_keys_give_equal_samples():
    first, second = (sample_with_key(SAMPLERS["randn"], torch.tensor([7, 8])) for _ in range(2))
    assert torch.equal(first, second)
