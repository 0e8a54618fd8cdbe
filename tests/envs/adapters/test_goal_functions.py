"""The goal functions of goal-conditioned envs."""

import pytest
import torch

from marl import Task
from tests.support.toy_envs import TaggedGoals


class AbstractTermination(TaggedGoals):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


class EmptyTermination(TaggedGoals):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        pass


class ScalarGoalReward(TaggedGoals):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return 0.0 if achieved_goal == desired_goal else -1.0


@pytest.mark.parametrize("source", [AbstractTermination, EmptyTermination, ScalarGoalReward])
def test_compute_reward_is_wrapped_and_a_stub_compute_terminated_is_ignored(source):
    compute_reward, compute_terminated = Task(source).make().get_goal_functions()
    achieved = torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1)
    assert compute_reward(achieved, torch.full_like(achieved, 2)).flatten().tolist() == [-1, 0, -1]
    assert compute_terminated is None
