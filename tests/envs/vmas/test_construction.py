"""Building a simulator from a user's scenario: options, time limits and continuous messages."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from vmas.simulator.core import Agent, World
from vmas.simulator.dynamics.forward import Forward
from vmas.simulator.dynamics.holonomic_with_rot import HolonomicWithRotation
from vmas.simulator.utils import ScenarioUtils

import marl
from marl import Task, UsageError
from marl.envs.vmas import registry
from tests.support.toy_envs import collect_random_steps
from tests.support.toy_scenarios import Counting, add_random_actions


class SizedByConstructor(Counting):
    def __init__(self, agent_count):
        super().__init__()
        self.agent_count = agent_count

    def make_world(self, batch_dim, device):
        return super().make_world(batch_dim, device, agents=self.agent_count)


class ForwardsToParent(SizedByConstructor):
    def __init__(self, **settings):
        super().__init__(**settings)


class SkipsParentConstructor(SizedByConstructor):
    def __init__(self, **kwargs):
        self.agent_count = kwargs.get("agent_count", 2)


@dataclass
class Config:
    agent_count: int = 2
    reward: float = 1.0


class ReadsAfterCheck(Counting):
    def make_world(self, batch_dim, device, **kwargs):
        ScenarioUtils.check_kwargs_consumed(kwargs)
        return super().make_world(batch_dim, device, agents=kwargs.pop("agent_count", 2))


class ReadsWithoutConsuming(Counting):
    def make_world(self, batch_dim, device, **options):
        agent_count = options.get("agent_count", 2)
        ScenarioUtils.check_kwargs_consumed(options)
        return super().make_world(batch_dim, device, agents=agent_count)


class ForwardsAfterCheck(Counting):
    def make_world(self, batch_dim, device, **kwargs):
        ScenarioUtils.check_kwargs_consumed(kwargs)
        return super().make_world(batch_dim, device, agents=Config(**kwargs).agent_count)


class StoresKeywords(Counting):
    def make_world(self, batch_dim, device, **kwargs):
        self.settings = kwargs
        ScenarioUtils.check_kwargs_consumed(kwargs)
        return super().make_world(batch_dim, device, agents=self.get_agent_count())

    def get_agent_count(self):
        return self.settings.get("agent_count", 2)


CONFIGURABLE_SCENARIOS = [
    SizedByConstructor,
    ForwardsToParent,
    SkipsParentConstructor,
    ReadsAfterCheck,
    ReadsWithoutConsuming,
    ForwardsAfterCheck,
    StoresKeywords,
]


@pytest.mark.parametrize("scenario", CONFIGURABLE_SCENARIOS)
def test_option_reaches_the_scenario(scenario):
    tasks = [
        Task(scenario, agent_count=3),
        Task(partial(scenario, agent_count=3)),
        Task(partial(scenario, agent_count=1), agent_count=3, continuous_actions=False),
    ]
    assert [len(task.make(2).groups["agent"]) for task in tasks] == [3, 3, 3]


@pytest.mark.parametrize("scenario", CONFIGURABLE_SCENARIOS)
def test_misspelt_option_raises_usage_error(scenario):
    with pytest.raises(UsageError, match="agent_cuont"):
        Task(scenario, agent_count=3, agent_cuont=3).make()


def test_constructor_arguments_are_listed_and_required():
    assert "agent_count" in registry.get_option_names(ForwardsToParent)
    assert len(Task(partial(SizedByConstructor, 3)).make().groups["agent"]) == 3
    with pytest.raises(UsageError, match=r"missing a required argument: 'agent_count'.*--set"):
        Task(SizedByConstructor).make()
    with pytest.raises(UsageError, match=r"Task\(SizedByConstructor, name=value\)"):
        Task(lambda: SizedByConstructor(3)).make()


class ConfiguredReward(Counting):
    def make_world(self, batch_dim, device, config):
        self.config = config
        return super().make_world(batch_dim, device)

    def reward(self, agent):
        settings = self.config if isinstance(self.config, dict) else vars(self.config)
        return super().reward(agent) * settings["reward"]


class SetsDefault(ConfiguredReward):
    def make_world(self, batch_dim, device, config):
        config.setdefault("speed", 1.0)
        return super().make_world(batch_dim, device, config)


@pytest.mark.parametrize(
    ("scenario", "make_config"), [(ConfiguredReward, dict), (ConfiguredReward, Config), (SetsDefault, dict)]
)
def test_scenario_sees_changes_to_a_mutable_option(scenario, make_config):
    config = make_config(reward=1.0)
    env = Task(scenario, config=config).make(2)
    entries = config if isinstance(config, dict) else vars(config)
    entries["reward"] = 5.0
    assert (env.step(add_random_actions(env, env.reset()))["next", "agent", "reward"] == 5).all()


def test_option_that_make_world_modifies_is_copied_for_each_env():
    class ConsumesOption(Counting):
        def make_world(self, batch_dim, device, config):
            return super().make_world(batch_dim, device, agents=config.pop("agents", 1))

    task = Task(ConsumesOption, config={"agents": 3})
    assert [len(task.make().groups["agent"]) for _ in range(2)] == [3, 3]


def test_evaluation_does_not_change_a_mutable_option():
    class CountsSteps(ConfiguredReward):
        def post_step(self):
            self.config["steps"] += 1

    config = {"reward": 1.0, "steps": 0}
    marl.evaluate(Task(CountsSteps, max_steps=3, config=config), "random", episodes=2)
    assert config["steps"] == 0


class SetsTimeLimit(Counting):
    def make_world(self, batch_dim, device, limit):
        self.max_steps = limit
        self.symmetric = True
        return super().make_world(batch_dim, device)


@pytest.mark.parametrize(
    ("limit", "max_steps", "expected"),
    [(120, None, 120), (np.int64(7), None, 7), (torch.tensor(7.0), None, 7), (None, None, 100), (120, 5, 5)],
)
def test_max_steps_of_the_instance_is_the_time_limit(limit, max_steps, expected):
    env = Task(SetsTimeLimit, max_steps=max_steps, limit=limit).make(2)
    env.reset()
    truncated = [
        env.step(add_random_actions(env, env.observe()))["next", "truncated"][0].item() for _ in range(expected)
    ]
    assert env.max_steps == expected
    assert truncated.index(True) + 1 == expected
    assert env.symmetric


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.medium)])
def test_time_limit_follows_a_curriculum(compile, interpreted):
    class LengthensEpisodes(SetsTimeLimit):
        def reset_world_at(self, env_index=None):
            super().reset_world_at(env_index)
            if getattr(self, "has_stepped", False) and not env_index:
                self.max_steps += 1

        def post_step(self):
            super().post_step()
            self.has_stepped = True

    env = Task(LengthensEpisodes, limit=2).make(2, compile=compile)
    assert [data["next", "truncated"][0].item() for data in collect_random_steps(env, 9)] == [0, 1, 0, 0, 1, 0, 0, 0, 1]


def test_max_steps_per_env_needs_an_explicit_limit():
    with pytest.raises(UsageError, match=r"Task\(\.\.\., max_steps=N\)"):
        Task(SetsTimeLimit, limit=torch.tensor([3, 4])).make(2)
    assert Task(SetsTimeLimit, max_steps=4, limit=torch.tensor([3, 4])).make(2).max_steps == 4


class SendsMessage(Counting):
    def make_world(self, batch_dim, device, dynamics):
        super().make_world(batch_dim, device)
        world = World(batch_dim, device, dim_c=3)
        world.add_agent(Agent("agent_0", silent=False, dynamics=dynamics()))
        return world

    def observation(self, agent):
        return agent.state.c


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.medium)])
@pytest.mark.parametrize("dynamics", [Forward, HolonomicWithRotation])
def test_continuous_message_follows_any_number_of_physical_actions(dynamics, compile, interpreted):
    env = Task(SendsMessage, dynamics=dynamics).make(4, compile=compile)
    env.reset()
    for _ in range(3):
        data = env.step(add_random_actions(env, env.observe()))
        assert torch.equal(data["next", "agent", "observation"], data["agent", "action"][..., -3:])
    assert env.compiled == compile
