"""What the online trainer stores in the replay buffer."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from marl import MADDPG, Task
from marl.training.trainer import Trainer
from tests.support.evaluation_envs import Bidding
from tests.support.small_configs import SHORT_RUN_SETTINGS, SHORT_TAG_TASK, run_trainer
from tests.support.toy_envs import ToyEnv
from tests.support.toy_scenarios import Counting


@pytest.mark.parametrize("num_envs", [pytest.param(1, marks=pytest.mark.slow), 32])
def test_noise_schedule_continues_across_resume(num_envs):
    algorithm = MADDPG(sigma_init=0.3, sigma_end=0.1, annealing_frames=1920, warmup_frames=0, updates_per_frame=1e-9)
    task = Task(Counting, agents=8)
    checkpoint = run_trainer(task, algorithm, frames=960, num_envs=num_envs).state_dict()
    trainer = Trainer(task.make(num_envs), algorithm, seed=0, compile=False)
    trainer.load_state_dict(checkpoint)
    with trainer.stream:
        while trainer.frames < 1920:
            trainer.step()
    transitions = trainer.replay[:]["agent"]
    noise = transitions["action"] - trainer.policies["agent"].act(transitions["observation"])
    assert noise.view(4, -1).std(1).tolist() == pytest.approx([0.275, 0.225, 0.175, 0.125], abs=0.01)


def test_warmup_covers_action_bounds_and_replay_stores_executed_actions():
    executed_actions = []

    class RecordsActions(ToyEnv):
        def __init__(self):
            super().__init__(actions=spaces.Box(np.float32([0, -10]), np.float32([1, 30])), agents=1)

        def reward(self, agent, action):
            executed_actions.append(action.tolist())
            return 0.0

    algorithm = MADDPG(warmup_frames=500, sigma_init=3, updates_per_frame=1e-9)
    actions = run_trainer(Task(RecordsActions), algorithm, frames=600, num_envs=10).replay[:]["agent", "action"][:, 0]
    assert actions.tolist() == executed_actions
    warmup_actions, noisy_actions = actions.split(500)
    assert [*warmup_actions.amin(0), *warmup_actions.amax(0)] == pytest.approx([0, -10, 1, 30], abs=0.5)
    assert [*noisy_actions.amin(0), *noisy_actions.amax(0)] == [0, -10, 1, 30]


def test_stateless_function_team_gets_no_noise_and_its_next_action_is_stored():
    teams = {"adversary": MADDPG(**SHORT_RUN_SETTINGS), "agent": lambda observation: observation[..., 2:4]}
    transitions = run_trainer(SHORT_TAG_TASK, teams, frames=40, num_envs=4).replay[:]
    for group_data in (transitions["agent"], transitions["next", "agent"]):
        assert torch.equal(group_data["action"], group_data["observation"][..., 2:4])


class ThreeStepBidding(Bidding):
    def __init__(self):
        super().__init__()
        self.length = 3


def test_stateful_function_team_is_called_once_per_step_and_its_next_action_is_stored():
    first_flags = []

    def bid_call_count(observation, first):
        first_flags.append(bool(first.all()))
        return torch.full_like(observation, len(first_flags) / 10)

    teams = {"red": MADDPG(hidden=(4,), buffer_size=100), "blue": bid_call_count}
    trainer = run_trainer(Task(ThreeStepBidding), teams, frames=12, num_envs=2)
    assert first_flags == [True, False, False] * 2
    next_actions = trainer.replay[::2]["next", "blue", "action"].flatten()
    assert next_actions.tolist() == pytest.approx([0.2, 0.3, 0.3, 0.5, 0.6, 0.6])
