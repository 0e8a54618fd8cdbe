from typing import NamedTuple

import pytest
import torch

from marl import Task
from marl.data.hindsight import HindsightRelabeler
from tests.support import toy_envs
from tests.support.small_configs import make_filled_replay

ORIGINAL_GOAL = -1
ALWAYS_RELABEL = 1e9


class Transition(NamedTuple):
    achieved_goal: float
    desired_goal: float
    reward: float
    terminated: bool


def sample_relabeled_transitions(env_class, n_step=1, **options):
    """Sample from the last 15 of 20 steps, which achieve the goals 105 to 109 and 200 to 209."""
    torch.manual_seed(0)
    env = Task(env_class).make(1)
    replay = make_filled_replay(env, steps=20, capacity=15)
    relabeler = HindsightRelabeler(env, "agent", **options)
    batch = relabeler.gather(replay, replay.sample_positions(3000), n_step=n_step, gamma=0.5)
    observation = batch["agent", "observation"]
    assert torch.equal(observation["desired_goal"], batch["next", "agent", "observation", "desired_goal"])
    columns = (
        observation["achieved_goal"],
        observation["desired_goal"],
        batch["next", "agent", "reward"],
        batch["next", "terminated"],
    )
    return list(map(Transition, *(column.flatten().tolist() for column in columns)))


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_goals_come_from_stored_part_of_same_episode(strategy):
    transitions = sample_relabeled_transitions(toy_envs.TaggedGoals, strategy=strategy, relabel_ratio=3)
    original_count = sum(transition.desired_goal == ORIGINAL_GOAL for transition in transitions)
    assert original_count / len(transitions) == pytest.approx(0.25, abs=0.03)
    expected = set()
    for episode in (range(105, 110), range(200, 210)):
        for step in episode:
            goal_steps = {"future": range(step, episode.stop), "final": episode[-1:], "episode": episode}[strategy]
            for goal in (ORIGINAL_GOAL, *(goal_step + 1 for goal_step in goal_steps)):
                expected.add(Transition(step, goal, reward=0 if goal == step + 1 else -1, terminated=False))
    assert set(transitions) == expected


def test_recomputed_termination_ends_n_step_return():
    outcomes = {
        (transition.desired_goal - transition.achieved_goal, transition.reward, transition.terminated)
        for transition in sample_relabeled_transitions(toy_envs.EndingGoals, n_step=3)
        if transition.desired_goal != ORIGINAL_GOAL
    }
    distant_outcomes = {(distance, -1.75, False) for distance in range(4, 11)}
    assert outcomes == {(1, 0, True), (2, -1, True), (3, -1.5, True)} | distant_outcomes


def test_strategy_goal_assignment_and_reward_can_be_replaced():
    transitions = sample_relabeled_transitions(
        toy_envs.TaggedGoals,
        strategy=lambda step, last_step: step,
        assign_goal=lambda observation, goal: observation.set("desired_goal", -goal),
        compute_reward=lambda achieved, desired: achieved[..., 0] + desired[..., 0],
    )
    assert any(transition.desired_goal != ORIGINAL_GOAL for transition in transitions)
    for achieved_goal, desired_goal, reward, _ in transitions:
        next_goal = achieved_goal + 1
        assert (desired_goal, reward) in ((ORIGINAL_GOAL, -1), (-next_goal, 2 * next_goal))


def test_each_agent_gets_its_own_achieved_goal():
    env = Task("marl/reach", n_agents=3, max_steps=5).make(2)
    replay = make_filled_replay(env, steps=5)
    relabeler = HindsightRelabeler(env, "agent", strategy="final", relabel_ratio=ALWAYS_RELABEL)
    batch = relabeler.gather(replay, torch.arange(10))
    final_goals = replay[-2:]["next", "agent", "observation", "achieved_goal"]
    assert torch.equal(batch["agent", "observation", "desired_goal"], final_goals.repeat(5, 1, 1))
    assert not batch["next", "agent", "reward"][-2:].any()


class TerminatesAtGoal(toy_envs.ToyEnv):
    """Both agents achieve the step number, and the episode terminates at their goal of 3."""

    def __init__(self):
        super().__init__(toy_envs.TaggedGoals.observation_space, length=3)

    def observe(self, agent):
        return {"achieved_goal": super().observe(agent), "desired_goal": [3.0]}

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)

    compute_reward = compute_terminated


def test_agents_stay_active_where_relabeling_removes_termination():
    env = Task(TerminatesAtGoal).make(1)
    relabeler = HindsightRelabeler(env, "agent", strategy=lambda step, _: 0 * step, relabel_ratio=ALWAYS_RELABEL)
    batch = relabeler.gather(make_filled_replay(env, steps=3), torch.arange(3))
    assert batch["next", "terminated"].tolist() == [True, False, False]
    assert batch["next", "agent", "alive"][1:].all()
