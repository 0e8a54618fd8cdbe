"""`Task.opposed`, and its effects on training and cross-play."""

import pytest
import torch

import marl
from tests.support.evaluation_envs import Bidding, RockPaperScissors


class SharedRewardWithCosts(Bidding):
    def reward(self, agent, action):
        return self.red_reward - 0.1 * float(action[0]) ** 2


class SharedRewardWithWinner(Bidding):
    def reward(self, agent, action):
        return 1.0

    def info(self, agent):
        return {"outcome": 1.0 if agent == "red_0" else -1.0}


class DeclaredPartners(Bidding):
    def __init__(self, opposed=False):
        super().__init__()
        self.metadata["opposed"] = opposed


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (marl.Task("vmas/simple_tag", max_steps=30), True),
        (marl.Task("vmas/simple_adversary", max_steps=10), True),
        (marl.Task("marl/speaker_listener", max_steps=5), False),
        (marl.Task("vmas/balance"), False),
        (marl.Task(RockPaperScissors), True),
        (marl.Task(RockPaperScissors, shared=True), False),
        (marl.Task(SharedRewardWithCosts), False),
        (marl.Task(SharedRewardWithWinner), True),
        (marl.Task(DeclaredPartners), False),
    ],
    ids=repr,
)
def test_opposition_is_inferred_or_declared(task, expected):
    rng_state = torch.get_rng_state()
    assert task.opposed is expected
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.medium
def test_invalid_declaration_raises_usage_error():
    with pytest.raises(marl.UsageError, match="declares opposed='no'"):
        marl.crossplay(marl.Task(DeclaredPartners, opposed="no"), {"random": "random"}, 2)


@pytest.mark.parametrize(("source", "are_partners"), [(SharedRewardWithCosts, True), (Bidding, False)])
@pytest.mark.medium
def test_random_share_baselines_and_ratings_apply_only_to_opponents(source, are_partners):
    algorithm = marl.IPPO(hidden=(4,), rollout_frames=32, batch_size=16)
    runs = [marl.train(source, algorithm, 96, random_share=fraction, progress=False) for fraction in (0.5, 0)]
    assert (runs[0].policies["red"].digest() == runs[1].policies["red"].digest()) == are_partners
    assert ("red/yardstick/random/return" not in runs[0].metrics[-1]) == are_partners
    assert marl.crossplay(source, {"run": runs[0]}, 2).cooperative == are_partners
