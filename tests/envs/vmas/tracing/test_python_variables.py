"""Python values that change become inputs and outputs of the graph."""

import math
import random
from unittest import mock

import numpy as np
import pytest
import torch
from vmas.simulator.core import Box
from vmas.simulator.utils import Color

from marl import IPPO, Task, train
from marl.accelerate import compiler
from marl.training.collector import CompiledCollector
from tests.support.toy_scenarios import add_random_actions
from tests.support.tracing import (
    LATE_STEP,
    AgeScenario,
    CollisionScenario,
    assert_compiled_equals_eager,
    assert_compiles_without_guard_failures,
    collect_rollout,
    compare_short_episodes,
    make_medium_cases,
)

pytestmark = pytest.mark.usefixtures("interpreted")
GLOBAL_CALL_COUNT = 0


class PythonCounter(AgeScenario):
    def initialize_state(self):
        self.call_count = 0

    def reward(self, agent):
        self.call_count += 1
        return self.age * (self.call_count > LATE_STEP)


class ClosureCounter(AgeScenario):
    def initialize_state(self):
        calls = 0

        def is_late():
            nonlocal calls
            calls += 1
            return calls > LATE_STEP

        self.is_late = is_late

    def reward(self, agent):
        return self.age * self.is_late()


class NumberSampledAtReset(AgeScenario):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.level = random.random()

    def reward(self, agent):
        return self.age * self.level


@pytest.mark.parametrize("scenario", [PythonCounter, *make_medium_cases(ClosureCounter, NumberSampledAtReset)])
def test_changing_number_compiles_and_equals_eager(scenario):
    assert assert_compiled_equals_eager(Task(scenario)).compiled


class GlobalCounter(AgeScenario):
    def reward(self, agent):
        global GLOBAL_CALL_COUNT
        GLOBAL_CALL_COUNT += 1
        return self.age * (GLOBAL_CALL_COUNT > 10**9)


class ClassCounter(AgeScenario):
    call_count = 0

    def reward(self, agent):
        type(self).call_count += 1
        return self.age * (self.call_count > 10**9)


@pytest.mark.medium
@pytest.mark.parametrize("scenario", [GlobalCounter, ClassCounter])
def test_compiled_step_updates_globals_and_class_attributes(scenario):
    env = Task(scenario).make(2, compile=True)
    collect_rollout(env, 2)
    initial_count = GLOBAL_CALL_COUNT + ClassCounter.call_count
    collect_rollout(env, 3)
    assert env.compiled
    assert GLOBAL_CALL_COUNT + ClassCounter.call_count - initial_count == 3 * len(env.world.agents)


class LateLevelChange(AgeScenario):
    def initialize_state(self):
        self.reset_count = 0
        self.level = 1

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.reset_count += 1
        self.level = 1 + (self.reset_count > LATE_STEP)

    def reward(self, agent):
        return self.age * self.level


class LateMassChange(PythonCounter):
    def pre_step(self):
        self.world.agents[0].mass = 1.0 + (self.call_count > LATE_STEP)


@pytest.mark.medium
@pytest.mark.parametrize("scenario", [LateLevelChange, LateMassChange])
def test_number_that_first_changes_after_tracing_equals_eager(scenario):
    assert assert_compiled_equals_eager(Task(scenario, max_steps=2), steps=2 * LATE_STEP).compiled


class StepCounter(CollisionScenario):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        if env_index is None:
            self.count = 0

    def post_step(self):
        self.count += 1
        if self.count % 5 == 0:
            self.total = self.total + math.sqrt(self.count)

    def reward(self, agent):
        return self.total * min(1.0, self.count / 10) + torch.tensor([self.count, 1.0]).sum() + np.exp(-self.count)

    def done(self):
        return torch.full((self.world.batch_dim,), self.count == 7)


class RingBuffer(CollisionScenario):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.count = 0 if env_index is None else self.count
        self.history = getattr(self, "history", torch.zeros(self.world.batch_dim, 3, 2))

    def reward(self, agent):
        self.count += 1
        self.history[:, self.count % 3] = agent.state.pos
        return self.history[:, self.count % 3 - 1, 0] * 2


@pytest.mark.medium
@pytest.mark.parametrize("scenario", [StepCounter, RingBuffer])
def test_step_counter_compiles_and_equals_eager(scenario, caplog):
    assert_compiles_without_guard_failures(scenario)
    assert not caplog.messages


class PhysicsCurriculum(CollisionScenario):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.count += 1
        self.weight *= 0.9
        self.obstacle._shape = Box(0.2 + 0.01 * self.count, 0.3)
        for agent in self.world.agents:
            agent.mass = 1 + 0.1 * self.count
            agent.shape._radius = 0.3 * self.weight


class NoiseCurriculum(CollisionScenario):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.weight *= 0.9

    def observation(self, agent):
        if self.weight > 0:
            return agent.state.pos + torch.randn_like(agent.state.pos) * self.weight
        return agent.state.pos


@pytest.mark.medium
@pytest.mark.parametrize("scenario", [PhysicsCurriculum, NoiseCurriculum])
def test_numbers_that_every_reset_changes_compile_once(scenario):
    with mock.patch.object(compiler, "compile_graph", wraps=compiler.compile_graph) as compile_graph:
        assert compare_short_episodes(scenario, tolerance=1e-6).compiled
    assert compile_graph.call_count == 1


class SetsColors(CollisionScenario):
    def post_step(self):
        first, second = self.world.agents
        if first.state.pos[0, 0] > 0:
            first.color = (1.0, 0.0, 0.0)
        else:
            first.color = (0, 1, 0)
        second.color = Color.RED if first.state.pos[1, 0] > 0 else Color.GREEN
        if second.state.pos[0, 1] > 0:
            self.obstacle.color = torch.tensor([0.0, 0.5, 1.0]) * second.state.pos[0, 1]


def collect_colors(env):
    """Return the colour of each entity after each of 12 steps."""
    torch.manual_seed(0)
    colors = []
    for _ in range(12):
        env.step(add_random_actions(env, env.reset()))
        colors.append([tuple(map(float, entity.color)) for entity in env.world.entities])
    return colors


@pytest.mark.medium
def test_colors_assigned_under_branches_equal_eager():
    expected = collect_colors(Task(SetsColors).make(2, seed=1, compile=False))
    env = Task(SetsColors).make(2, seed=1, compile=True)
    assert collect_colors(env) == expected
    assert env.compiled
    for entity_colors in zip(*expected, strict=True):
        assert len(set(entity_colors)) > 1


class CounterAndCurriculum(SetsColors):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.weight *= 0.5

    def post_step(self):
        super().post_step()
        self.count += 1

    def reward(self, agent):
        return self.total + self.count + self.weight


def train_and_get_returns(compile):
    task = Task(CounterAndCurriculum, max_steps=4)
    run = train(task, IPPO(), frames=24, num_envs=2, compile=compile, log_frames=8, progress=False)
    return [record["agent/return"] for record in run.metrics]


@pytest.mark.medium
def test_compiled_collector_advances_counters_and_curricula(monkeypatch):
    step_successes = []
    finish_steps = CompiledCollector.finish_steps

    def finish_and_record(collector, step_count):
        step_successes.append(finish_steps(collector, step_count))
        return step_successes[-1]

    monkeypatch.setattr(CompiledCollector, "finish_steps", finish_and_record)
    assert train_and_get_returns(compile=True) == pytest.approx(train_and_get_returns(compile=False))
    assert sum(step_successes) >= 10
