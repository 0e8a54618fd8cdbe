"""Action distributions, against Monte Carlo estimates and torch's distributions."""

import math

import pytest
import torch

from marl import UsageError, specs
from marl.models.distributions import (
    Categorical,
    Composite,
    Deterministic,
    Gaussian,
    MultiCategorical,
    TanhGaussian,
    flat_size,
    from_flat,
)

BOX = specs.Box((3, 2), (0, -10), (1, 30))
NESTED = specs.Composite({"move": BOX, "talk": specs.Composite({"word": specs.Discrete(3, 5)})})


@pytest.mark.parametrize(
    ("spec", "continuous", "expected_class", "expected_size"),
    [
        (BOX, Gaussian, Gaussian, 4),
        (BOX, TanhGaussian, TanhGaussian, 4),
        (specs.Box((3, 2, 5), -1, 1), TanhGaussian, TanhGaussian, 20),
        (specs.Box((3,), -1, 1), Gaussian, Gaussian, 2),
        (specs.Discrete(3, 5), Gaussian, Categorical, 5),
        (specs.MultiDiscrete(3, (2, 5)), Gaussian, MultiCategorical, 7),
        (NESTED, Gaussian, Composite, 9),
    ],
)
def test_distribution_has_correct_shapes_gradients_kl_and_entropy(spec, continuous, expected_class, expected_size):
    assert flat_size(spec, continuous) == expected_size
    flat = (0.3 * torch.randn(7, 3, expected_size)).requires_grad_()
    first = from_flat(spec, flat, continuous=continuous)
    second = from_flat(spec, flat.detach() * 0.5, continuous=continuous)
    assert type(first) is expected_class
    assert spec.encode(first.mode).shape == spec.encode(first.sample()).shape == (7, 3, spec.num_features)
    assert first.log_prob(first.sample()).shape == first.log_prob(first.rsample()).shape == (7, 3)

    (spec.encode(first.rsample()) * torch.randn(spec.num_features)).sum().backward()
    assert flat.grad.abs().min() > 0

    samples = first.sample((4000,))
    estimated_kl = (first.log_prob(samples) - second.log_prob(samples)).mean(0)
    torch.testing.assert_close(first.kl(second), estimated_kl, atol=0.12, rtol=0.1)
    torch.testing.assert_close(torch.distributions.kl_divergence(first, second), first.kl(second))
    if continuous is Gaussian:
        torch.testing.assert_close(first.entropy(), -first.log_prob(samples).mean(0), atol=0.1, rtol=0)


def test_tanh_gaussian_log_prob_matches_transformed_normal():
    mean = torch.randn(7, 3, 2) / 2
    std = torch.rand(7, 3, 2) / 2 + 0.1
    transforms = [torch.distributions.TanhTransform(), torch.distributions.AffineTransform(BOX.center, BOX.scale)]
    reference = torch.distributions.TransformedDistribution(torch.distributions.Normal(mean, std), transforms)
    distribution = TanhGaussian(mean, std, BOX)
    action = distribution.rsample()
    assert BOX.fault(action) is None
    expected = reference.log_prob(action).sum(-1)
    for value in (action, action.clone()):  # The clone misses the cached unsquashed sample.
        torch.testing.assert_close(distribution.log_prob(value), expected, atol=1e-3, rtol=0)


def test_tanh_gaussian_log_prob_is_accurate_for_saturated_sample():
    distribution = TanhGaussian(torch.full((1, 1), 20.0), torch.full((1, 1), 1e-3), specs.Box((1, 1), -1, 1))
    log_prob = distribution.log_prob(distribution.rsample()).item()
    assert log_prob == pytest.approx(40 - math.log(4) + 5.5, abs=3)


def test_masked_action_has_zero_probability_and_gradient():
    logits = torch.tensor([[[9.0, 0.0, math.log(3)]]], requires_grad=True)
    distribution = Categorical(logits, mask=torch.tensor([[[False, True, True]]]))
    one_hot = distribution.rsample((8000,))
    assert distribution.mode.item() == 2
    assert set(one_hot.unique().tolist()) == {0, 1}
    assert one_hot.mean(0).flatten().tolist() == pytest.approx([0, 0.25, 0.75], abs=0.02)
    assert distribution.sample((2000,)).min() == 1
    assert distribution.entropy().item() == pytest.approx(-0.25 * math.log(0.25) - 0.75 * math.log(0.75))

    (distribution.entropy() + distribution.kl(distribution) + one_hot[..., 1].mean()).backward()
    assert logits.grad.isfinite().all()
    assert logits.grad[0, 0, 0] == 0


def test_undefined_quantities_and_invalid_arguments_raise():
    deterministic = from_flat(BOX, torch.zeros(7, 3, 2), continuous=Deterministic)
    assert deterministic.sample().tolist() == deterministic.mode.tolist() == [[[0.5, 10]] * 3] * 7
    squashed = TanhGaussian.from_flat(BOX, torch.zeros(3, 4))
    for call, message in [
        (deterministic.entropy, "no entropy"),
        (lambda: deterministic.log_prob(deterministic.mode), "no density"),
        (lambda: deterministic.kl(deterministic), "no KL"),
        (squashed.entropy, "no closed form"),
        (lambda: squashed.kl(Gaussian.from_flat(BOX, torch.zeros(3, 4))), "from TanhGaussian to Gaussian"),
        (lambda: TanhGaussian.flat_size(specs.Box((1, 1), 0)), "two bounds or none"),
        (lambda: from_flat(BOX, torch.zeros(3, 5)), "needs 4 outputs"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
