"""`marl.check`, the environment checker."""

import math

import pytest
import torch
from vmas.scenarios.mpe.simple import Scenario as Simple

from marl.envs import checker
from marl.envs.checker import check
from marl.envs.task import Task
from marl.errors import UsageError
from tests.support.toy_envs import CountingEnv, DeadAgents, FailingEnv, MaskedActions


def test_report_describes_a_valid_task():
    report = check(Task(DeadAgents, masks="info"), episodes=11)
    assert report.ok
    assert report.lengths == [9] * 11
    assert report.returns == {"agent": pytest.approx([13] * 11)}
    assert str(report).splitlines() == [
        "DeadAgents",
        "group agent: agent_0, agent_1, agent_2",
        "  action_mask: Box([3, 3], low=0.0, high=1.0, bool)",
        "  alive: Box([3], low=0.0, high=1.0, bool)",
        "  observation: Box([3, 1], low=0.0, high=100.0, float32)",
        "  action: Discrete(agents=3, n=3)",
        "  mean return of random actions: 13",
        "horizon: unknown",
        "episodes: 11, of 9 to 9 steps",
        "compiled: no, only VMAS scenarios compile",
        "no faults found",
    ]


@pytest.mark.parametrize("task", [MaskedActions, "pettingzoo/simple_tag_v4", Task("vmas/balance", max_steps=5)])
@pytest.mark.medium
def test_valid_task_has_no_faults(task):
    report = check(task, episodes=2, compile=False)
    assert report.faults == []
    assert len(report.lengths) == 2


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"position": (0, math.nan)}, "agent 'agent_1': 'observation.position' holds NaN after a step"),
        ({"position": (0, 7)}, "agent 'agent_1': 'observation.position' holds 7, outside -1 to 1"),
        ({"position": (0, 0, 0)}, "agent 'agent_1': 'observation.position' has shape [3]"),
        ({"step_reward": math.inf}, "agent 'agent_1': 'reward' holds an infinity"),
        ({"step_reward": [1, 2]}, "agent 'agent_1': 'reward' is [1, 2], not one number"),
        ({"failure": "raise"}, "raised KeyError: 'injected failure'"),
    ],
)
def test_fault_is_reported_once_with_agent_and_key(options, fault):
    report = check(Task(FailingEnv, **options), episodes=20)
    assert not report.ok
    assert len(report.faults) == 1
    assert fault in report.faults[0]
    assert fault in str(report)


def test_nan_reward_in_a_vmas_scenario_is_reported():
    class NanReward(Simple):
        def reward(self, agent):
            return torch.full_like(super().reward(agent), math.nan)

    report = check(Task(NanReward, max_steps=3), episodes=2, compile=False)
    assert report.faults == ["agent 'agent_0': 'reward' holds NaN after a step"]


def test_endless_episode_is_reported(monkeypatch):
    monkeypatch.setattr(checker, "ENDLESS_EPISODE_STEPS", 20)
    assert "max_steps" in check(Task(CountingEnv, length=50), episodes=1).faults[0]


def test_zero_episodes_raises_usage_error():
    with pytest.raises(UsageError, match="episodes"):
        check(CountingEnv, episodes=0)
