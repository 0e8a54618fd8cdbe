"""A scenario that is not vectorised trains with one env, and is evaluated with one simulator per episode."""

import pytest

import marl
from tests.support.small_configs import make_small_algorithm
from tests.support.toy_scenarios import Duel

pytestmark = pytest.mark.medium


class ScalarReward(Duel):
    def reward(self, agent):
        reward = super().reward(agent)
        return reward if reward > 0 else 2 * reward


class ScalarReset(ScalarReward):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        if self.world.agents[0].state.pos[:, 0] > 0.5:
            self.world.agents[0].state.pos[:, 1] = 0.0


@pytest.mark.parametrize("scenario", [ScalarReward, ScalarReset])
def test_unvectorised_scenario_needs_one_env_for_training_but_not_for_evaluation(scenario):
    with pytest.raises(RuntimeError, match="train with num_envs=1"):
        marl.train(scenario, make_small_algorithm(marl.MADDPG), frames=8, num_envs=2, progress=False)
    teams = {"red": "scripted", "blue": lambda observation: 0 * observation[..., :2]}
    evaluation = marl.evaluate(scenario, teams, episodes=5)
    assert evaluation.returns["red"].tolist() == [1.0] * 5
    assert evaluation.returns["blue"].tolist() == [-2.0] * 5


@pytest.mark.parametrize("scenario", [pytest.param(ScalarReward, marks=pytest.mark.slow), ScalarReset])
def test_unvectorised_scenario_trains_with_one_env(scenario, interpreted):
    run = marl.train(scenario, make_small_algorithm(marl.MADDPG), frames=40, num_envs=1, compile=True, progress=False)
    assert "red/yardstick/random/return" in run.metrics[-1]


def test_unvectorised_scenario_supports_crossplay():
    table = marl.crossplay(ScalarReward, {"scripted": "scripted", "random": "random"}, episodes=4, progress=False)
    assert "scripted" in str(table)
