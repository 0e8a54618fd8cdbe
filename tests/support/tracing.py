"""Base scenarios for tests of the tracer, and comparisons of compiled with eager execution."""

from unittest import mock

import pytest
import torch
from vmas.simulator.core import Agent, Landmark, Sphere, World
from vmas.simulator.scenario import BaseScenario

from marl import Task
from marl.envs.vmas.tracing.step_compiler import StepCompiler
from tests.support.toy_scenarios import Counting, add_random_actions, get_done_mask

LATE_STEP = 20
"""A step that tracing does not reach, so a branch that is first taken after it is not taken in the trace."""
PHYSICS_ONLY_SCENARIOS = {"football", "road_traffic"}
"""The VMAS scenarios whose step does not compile as a whole."""
LARGE_SCENARIOS = {"joint_passage", "joint_passage_size", "pollock", "waterfall", "road_traffic", "passage"}
"""The VMAS scenarios with the largest graphs."""


def collect_rollout(env, steps):
    """Return the `"next"` entries of steps with random actions. From step 5 on, single envs are also reset early."""
    torch.manual_seed(0)
    env_indices = torch.arange(env.num_envs, device=env.device)
    data = env.reset()
    results = []
    for step in range(steps):
        results.append(env.step(add_random_actions(env, data))["next"])
        data = env.reset(get_done_mask(data) | (env_indices == step % 17 - 5))
    return torch.stack(results)


def assert_compiled_equals_eager(task, steps=LATE_STEP + 8, tolerance=0.0, num_envs=4, device="cpu"):
    """Compare rollouts of `task` with `compile=True` and with `compile=False`, and return the env of the first."""
    expected = collect_rollout(task.make(num_envs, 1, device, compile=False), steps)
    env = task.make(num_envs, 1, device, compile=True)
    actual = collect_rollout(env, steps)
    for key, value in expected.items(include_nested=True, leaves_only=True):
        torch.testing.assert_close(
            actual[key], value, atol=tolerance, rtol=tolerance, msg=lambda message, key=key: f"{key}: {message}"
        )
    return env


def compare_short_episodes(scenario, tolerance=0.0):
    """Call `assert_compiled_equals_eager` for a `CollisionScenario`, with 12 episodes in each of two envs."""
    return assert_compiled_equals_eager(Task(scenario, max_steps=2), steps=24, tolerance=tolerance, num_envs=2)


def assert_compiles_without_guard_failures(scenario):
    """Call `compare_short_episodes`, and check that at most one step, normally the first, runs eagerly."""
    with mock.patch.object(
        StepCompiler, "record_attempt", autospec=True, side_effect=StepCompiler.record_attempt
    ) as spy:
        assert compare_short_episodes(scenario).compiled
    failure_reasons = [call.args[1] for call in spy.call_args_list]
    assert failure_reasons.count(None) >= 23, failure_reasons


def make_medium_cases(*values):
    return [pytest.param(value, marks=pytest.mark.medium) for value in values]


def make_slow_cases(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


class AgeScenario(Counting):
    """`age` counts the steps since construction, across resets. Subclasses add state in `initialize_state`."""

    def make_world(self, batch_dim, device):
        self.age = torch.zeros(batch_dim)
        self.bonus = torch.zeros(batch_dim)
        self.initialize_state()
        return super().make_world(batch_dim, device)

    def initialize_state(self):
        pass

    def pre_step(self):
        self.age = self.age + 1


class CollisionScenario(BaseScenario):
    """Two agents and an obstacle. In `compare_short_episodes`, `world.collides` is true about half of the time."""

    def make_world(self, batch_dim, device):
        world = World(batch_dim, device, x_semidim=1.0, y_semidim=1.0)
        for index in range(2):
            world.add_agent(Agent(f"agent_{index}", shape=Sphere(0.3)))
        self.obstacle = Landmark("obstacle", shape=Sphere(0.3))
        world.add_landmark(self.obstacle)
        self.total = torch.zeros(batch_dim)
        self.count = 0
        self.weight = 1.0
        return world

    def reset_world_at(self, env_index=None):
        for entity in self.world.entities:
            entity.set_pos(torch.rand((self.world.batch_dim, 2) if env_index is None else 2) * 2 - 1, env_index)

    def observation(self, agent):
        return torch.cat([agent.state.pos, self.obstacle.state.pos], -1)

    def reward(self, agent):
        return agent.state.pos[:, 0] * self.weight

    def get_other_entities(self, agent):
        return [entity for entity in self.world.entities if entity is not agent]
