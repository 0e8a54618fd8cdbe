"""Property tests of the action distributions over seeded random specs, against SciPy."""

import numpy as np
import pytest
import torch
from scipy import special, stats

from marl.models.distributions import ClippedGaussian, Deterministic, Gaussian, TanhGaussian, flat_size, from_flat
from marl.specs import Box, get_nested
from tests.support.random_specs import (
    BATCH_SIZE,
    SEEDS,
    assert_valid_value,
    flatten_per_agent,
    get_component_sizes,
    make_random_case,
)

pytestmark = [
    pytest.mark.medium,
    pytest.mark.parametrize("seeds", [SEEDS[:30], pytest.param(SEEDS[30:], marks=pytest.mark.slow)], ids=str),
]


def compute_box_statistics(distribution_class, leaf, outputs, value):
    """Return the log-probability, KL divergence and entropy of each element, stacked. Equal bounds give NaN.

    `outputs` holds the means and log standard deviations of two distributions. The KL divergence is between them.
    """
    low = flatten_per_agent(leaf.low, leaf)
    high = flatten_per_agent(leaf.high, leaf)
    is_bounded = np.isfinite(high - low)
    center = np.where(is_bounded, (low + high) / 2, np.clip(0, low, high))
    scale = np.where(is_bounded, (high - low) / 2, 1)
    mean, log_std = np.split(outputs[0], 2, -1)
    other_mean, other_log_std = np.split(outputs[1], 2, -1)
    std = np.exp(log_std)
    other_std = np.exp(other_log_std)

    normalized = (value - center) / scale
    log_prob = stats.norm.logpdf(normalized, mean, std) - np.log(scale)
    if distribution_class is ClippedGaussian:
        log_prob = np.where(value >= high, stats.norm.logsf(normalized, mean, std), log_prob)
        log_prob = np.where(value <= low, stats.norm.logcdf(normalized, mean, std), log_prob)
    if distribution_class is TanhGaussian:
        log_jacobian = np.log(scale * (1 - normalized**2))
        log_prob = np.where(is_bounded, stats.norm.logpdf(np.arctanh(normalized), mean, std) - log_jacobian, log_prob)
    kl_divergence = other_log_std - log_std + (std**2 + (mean - other_mean) ** 2) / (2 * other_std**2) - 0.5
    entropy = 0.5 * np.log(2 * np.pi * np.e * (scale * std) ** 2)
    return np.where(scale == 0, np.nan, np.stack([log_prob, kl_divergence, entropy]))


def compute_categorical_statistics(logits, mask, action):
    """Return the statistics of `compute_box_statistics` for one discrete component."""
    probs, other_probs = special.softmax(np.where(mask, logits, -np.inf), -1)
    log_prob = np.log(np.take_along_axis(probs, action[..., None].astype(int), -1))[..., 0]
    return np.stack([log_prob, stats.entropy(probs, other_probs, axis=-1), stats.entropy(probs, axis=-1)])


def compute_reference_statistics(distribution_class, spec, outputs, mask, value):
    """Return the log-probability, KL divergence and entropy, summed over all leaves: `[3, BATCH_SIZE, agent]`."""
    totals = 0
    for key, leaf in spec.leaves():
        elements = flatten_per_agent(get_nested(value, key), leaf)
        if isinstance(leaf, Box):
            leaf_outputs, outputs = np.split(outputs, [2 * leaf.num_features], -1)
            with np.errstate(all="ignore"):
                totals = totals + compute_box_statistics(distribution_class, leaf, leaf_outputs, elements).sum(-1)
        for component, size in enumerate(get_component_sizes(leaf)):
            logits, outputs = np.split(outputs, [size], -1)
            totals = totals + compute_categorical_statistics(logits, mask[..., :size], elements[..., component])
            mask = mask[..., size:]
    return totals


@pytest.mark.parametrize("distribution_class", [Gaussian, ClippedGaussian, TanhGaussian])
def test_log_prob_kl_and_entropy_match_scipy(distribution_class, seeds):
    for seed in seeds:
        _, spec, mask = make_random_case(seed, allow_half_bounded=distribution_class is not TanhGaussian)
        output_size = flat_size(spec, distribution_class)
        outputs = (0.4 * torch.randn(2, BATCH_SIZE, spec.shape[0], output_size)).clamp(-0.8, 0.2)
        distribution = from_flat(spec, outputs[0], mask=mask, continuous=distribution_class)
        other_distribution = from_flat(spec, outputs[1], mask=mask, continuous=distribution_class)
        value = distribution.sample()

        statistics = [distribution.log_prob(value), distribution.kl(other_distribution)]
        if distribution_class is not TanhGaussian:  # Its entropy has no closed form.
            statistics.append(distribution.entropy())
        actual = np.stack(statistics)
        expected = compute_reference_statistics(
            distribution_class, spec, outputs=outputs.double().numpy(), mask=mask, value=value
        )[: len(actual)]
        assert np.isfinite(actual).all()
        is_defined = ~np.isnan(expected)
        np.testing.assert_allclose(actual[is_defined], expected[is_defined], atol=0.02)


@pytest.mark.parametrize("distribution_class", [Deterministic, ClippedGaussian, TanhGaussian])
def test_outputs_of_any_magnitude_give_valid_actions_and_finite_gradients(distribution_class, seeds):
    for seed in seeds:
        rng, spec, mask = make_random_case(seed, allow_half_bounded=distribution_class is not TanhGaussian)
        magnitude = 10 ** rng.uniform(-1, 4)
        output = magnitude * torch.randn(BATCH_SIZE, spec.shape[0], flat_size(spec, distribution_class))
        output.requires_grad_()
        distribution = from_flat(spec, output, mask=mask, continuous=distribution_class)
        assert_valid_value(spec, distribution.mode, mask)
        assert_valid_value(spec, distribution.sample(), mask)

        reparameterized_sample = distribution.rsample()
        objective = spec.encode(reparameterized_sample, normalize=True).sum()
        objective = objective + spec.encode(distribution.relaxed_sample(), normalize=True).sum()
        if distribution_class is not Deterministic:
            action = reparameterized_sample if distribution_class is TanhGaussian else distribution.sample()
            objective = objective + distribution.log_prob(action).sum()
        assert objective.isfinite()
        assert torch.autograd.grad(objective, output)[0].isfinite().all()


def test_discrete_action_frequencies_match_their_probabilities(seeds):
    for seed in seeds:
        _, spec, mask = make_random_case(seed)
        distribution = from_flat(spec, torch.randn(BATCH_SIZE, spec.shape[0], flat_size(spec)), mask)
        for key, leaf in spec.leaves():
            if leaf.num_discrete_actions:
                component = distribution.get_component(key)
                frequencies = leaf.encode(component.sample((1000,))).mean(0)
                assert ((frequencies - component.probs).abs() < 0.08).all()
                assert not frequencies[component.probs == 0].any()
