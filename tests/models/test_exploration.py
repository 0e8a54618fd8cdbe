"""Exploration modules."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential

from marl import AdditiveGaussian, EpsilonGreedy, OrnsteinUhlenbeck, Policy, UsageError
from marl.specs import Box, Composite, Discrete, MultiDiscrete

BOX = Box((3, 2), (0, -10), (1, 30))
ACTION_KEY = ("team", "action")


def make_data(action, **entries):
    num_envs = len(action)
    return TensorDict({"team": TensorDict({"action": action.clone()}, (num_envs, 3)), **entries}, (num_envs,))


def sample_noise(module, num_envs, **entries):
    """Return the noise that `module` adds to the centre of `BOX`."""
    return module(make_data(BOX.center.expand(num_envs, 3, 2), **entries))[ACTION_KEY] - BOX.center


def test_gaussian_noise_is_independent_and_scaled_by_half_the_range():
    module = AdditiveGaussian(BOX, ACTION_KEY, sigma_init=0.1, sigma_end=0.1)
    noise = sample_noise(module, num_envs=20_000).flatten(1)
    torch.testing.assert_close(noise.std(0), torch.tensor([0.05, 2.0] * 3), rtol=0.03, atol=0)
    torch.testing.assert_close(noise.T.corrcoef(), torch.eye(6), atol=0.03, rtol=0)


def test_gaussian_noise_is_clamped_and_does_not_modify_the_spec():
    original_spec = BOX.to_json()
    data = AdditiveGaussian(BOX, ACTION_KEY, sigma_init=5)(make_data(BOX.rand(100)))
    assert BOX.fault(data[ACTION_KEY]) is None
    assert BOX.to_json() == original_spec


def test_annealing_counts_frames_and_is_restored_from_state_dict():
    schedule = {"sigma_init": 0.9, "sigma_end": 0.1, "annealing_frames": 1000}
    original = AdditiveGaussian(BOX, ACTION_KEY, **schedule)
    original.step(250)
    restored = AdditiveGaussian(BOX, ACTION_KEY, **schedule)
    restored.load_state_dict(original.state_dict())
    assert restored.sigma == pytest.approx(0.7)
    restored.step(5000)
    assert restored.sigma == pytest.approx(0.1)


def test_ornstein_uhlenbeck_noise_is_correlated_until_the_env_resets():
    module = OrnsteinUhlenbeck(BOX, ACTION_KEY, sigma_init=0.1, sigma_end=0.1, theta=0.1)
    for _ in range(40):
        before = sample_noise(module, num_envs=4000) / BOX.scale
    first = torch.arange(4000) < 2000
    after = sample_noise(module, num_envs=4000, first=first) / BOX.scale
    correlations = [
        torch.stack([before[envs].flatten(), after[envs].flatten()]).corrcoef()[0, 1] for envs in (first, ~first)
    ]
    assert correlations == pytest.approx([0, 0.9], abs=0.03)
    assert before.std() == pytest.approx(0.1, rel=0.03)


def test_epsilon_greedy_uses_its_slice_of_the_action_mask():
    action_spec = Composite({"a": Discrete(3, 2), "b": MultiDiscrete(3, (4,))})
    env_spec = Composite({"team": Composite({"action": action_spec})})
    module = EpsilonGreedy(env_spec, (*ACTION_KEY, "b"), epsilon_init=0.5, epsilon_end=0.5)
    data = make_data(action_spec.rand(4000).apply(torch.zeros_like))
    data["team", "action_mask"] = torch.tensor([1, 1, 1, 0, 0, 1], dtype=torch.bool).expand(4000, 3, 6)
    frequencies = module(data)[*ACTION_KEY, "b"].flatten().bincount() / 12_000
    assert frequencies.tolist() == pytest.approx([0.75, 0, 0, 0.25], abs=0.02)


def test_epsilon_greedy_rejects_continuous_actions():
    with pytest.raises(UsageError, match="cannot explore"):
        EpsilonGreedy(BOX, ACTION_KEY)


def test_exploration_perturbs_policy_action_only_in_training_mode():
    policy = Policy("team", Box((3, 5)), BOX)
    actor = TensorDictSequential(policy, AdditiveGaussian(BOX, ACTION_KEY))
    data = TensorDict({"team": TensorDict({"observation": torch.randn(7, 3, 5)}, (7, 3))}, (7,))
    deterministic_action = policy.act(data["team", "observation"])
    assert not torch.equal(actor(data)[ACTION_KEY], deterministic_action)
    assert torch.equal(actor.eval()(data)[ACTION_KEY], deterministic_action)
