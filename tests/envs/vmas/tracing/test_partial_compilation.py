"""A step that a graph cannot represent runs eagerly around compiled physics, and the warning names its source line."""

import inspect
import itertools
import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from marl import Task
from marl.envs.vmas.tracing import control_flow
from tests.support.tracing import (
    LATE_STEP,
    AgeScenario,
    CollisionScenario,
    assert_compiled_equals_eager,
    compare_short_episodes,
    make_medium_cases,
    make_slow_cases,
)

pytestmark = pytest.mark.usefixtures("interpreted")
FILE_NAME = Path(__file__).name


class LateAppend(AgeScenario):
    def reward(self, agent):
        terms = [self.age]
        if (self.age > LATE_STEP).any():  # reported line
            terms.append(self.age)
        return sum(terms)


class LateBernoulliSample(AgeScenario):
    def reward(self, agent):
        if (self.age > LATE_STEP).any():
            self.bonus += torch.bernoulli(self.age * 0 + 0.5)  # reported line
        return self.bonus


class LateFilteredList(AgeScenario):
    def reward(self, agent):
        if len([age for age in self.age[:2] if age > LATE_STEP]):  # reported line
            self.bonus += 1
        return self.bonus


class LateListComparison(AgeScenario):
    def reward(self, agent):
        if [self.age[0]] <= [self.age[1] * 0 + LATE_STEP]:  # reported line
            self.bonus += 1
        return self.bonus


class ConvertsToNumpy(AgeScenario):
    def reward(self, agent):
        return torch.from_numpy(np.sqrt(self.age.numpy()))  # reported line


class ConvertsToList(AgeScenario):
    def reward(self, agent):
        return torch.tensor(list(self.age))  # reported line


class MaskedSum(AgeScenario):
    def reward(self, agent):
        return self.age + self.age[self.age > LATE_STEP].sum()  # reported line


class MaskedLength(AgeScenario):
    def reward(self, agent):
        return self.age + len(self.age[self.age > LATE_STEP])  # reported line


class ChecksSelectionType(AgeScenario):
    def reward(self, agent):
        return self.age * torch.is_tensor(self.age[self.age > LATE_STEP])  # reported line


class ArrayCounter(AgeScenario):
    def initialize_state(self):
        self.call_count = np.zeros(1)

    def reward(self, agent):
        self.call_count[0] += 1  # reported line
        return self.age * (self.call_count[0] > LATE_STEP)


class IteratorCounter(AgeScenario):
    def initialize_state(self):
        self.call_count = itertools.count()

    def reward(self, agent):
        return self.age * (next(self.call_count) > LATE_STEP)  # reported line


class GeneratorCounter(AgeScenario):
    def initialize_state(self):
        self.call_count = (number > LATE_STEP for number in range(10**9))

    def reward(self, agent):
        return self.age * next(self.call_count)  # reported line


class SamplesFromNumpy(AgeScenario):
    def reward(self, agent):
        return self.age * (np.random.rand() < 0.05)  # reported line


class SamplesFromPython(AgeScenario):
    def reward(self, agent):
        return self.age * (random.random() < 0.05)  # reported line


class SamplesFromGenerator(AgeScenario):
    def initialize_state(self):
        self.generator = np.random.default_rng(0)

    def reward(self, agent):
        return self.age * (self.generator.random() < 0.05)  # reported line


class ReadsClock(AgeScenario):
    def reward(self, agent):
        return self.age * (time.time() > 0)  # reported line


class WritesAliasedTensor(AgeScenario):
    def post_step(self):
        self.bonus += 1  # reported line
        self.alias = self.bonus

    def pre_step(self):
        self.age = getattr(self, "alias", self.age) * 2

    def reward(self, agent):
        return self.age


class SeedsTorch(AgeScenario):
    def reward(self, agent):
        torch.manual_seed(3)  # reported line
        return torch.rand_like(self.age)


class ReadsEnvironmentVariable(AgeScenario):
    def reward(self, agent):
        return self.age * float(os.environ.get("LEVEL", 1))  # reported line


def find_reported_line(scenario):
    source_lines, first_line = inspect.getsourcelines(scenario)
    return first_line + next(index for index, text in enumerate(source_lines) if "# reported line" in text)


@pytest.mark.parametrize(
    "scenario",
    [
        MaskedSum,
        *make_medium_cases(
            LateAppend,
            LateBernoulliSample,
            LateFilteredList,
            ConvertsToNumpy,
            ChecksSelectionType,
            ArrayCounter,
            GeneratorCounter,
            SamplesFromNumpy,
            ReadsClock,
            WritesAliasedTensor,
            SeedsTorch,
            ReadsEnvironmentVariable,
        ),
        *make_slow_cases(
            LateListComparison, ConvertsToList, MaskedLength, IteratorCounter, SamplesFromPython, SamplesFromGenerator
        ),
    ],
)
def test_unsupported_operation_falls_back_and_reports_its_line(scenario, caplog):
    env = assert_compiled_equals_eager(Task(scenario))
    assert not env.compiled
    assert env.physics_compiled
    (message,) = caplog.messages
    assert f"{FILE_NAME}:{find_reported_line(scenario)} " in message
    assert "\n" not in message


class WritesThroughAlias(CollisionScenario):
    def reward(self, agent):
        value = torch.zeros(self.world.batch_dim)
        if self.world.collides(agent, self.obstacle):
            value = self.total
        value += 1
        return self.total


class KeepsAlias(CollisionScenario):
    def post_step(self):
        if self.world.collides(self.world.agents[0], self.obstacle):
            self.total = self.obstacle.state.pos[:, 0]


class ChoosesNone(CollisionScenario):
    def reward(self, agent):
        distance = None
        if self.world.collides(agent, self.obstacle):
            distance = self.world.get_distance(agent, self.obstacle)
        return self.total if distance is None else distance


class ChoosesEntity(CollisionScenario):
    def reward(self, agent):
        target = self.obstacle if self.world.collides(agent, self.obstacle) else agent
        return target.state.pos[:, 0]


class AddsToSet(CollisionScenario):
    def reward(self, agent):
        collisions = set()
        if self.world.collides(agent, self.obstacle):
            collisions.add("obstacle")
        return self.total + len(collisions)


class LoopsUntilSmall(CollisionScenario):
    def reward(self, agent):
        value = agent.state.pos[:, 0]
        while True:
            if value.abs().max() < 0.1:
                return value
            value = value / 2


class IndexesByCounter(CollisionScenario):
    def reward(self, agent):
        self.count += 1
        return self.total + [1, 2, 3][self.count % 3]


class CatchesDivisionByZero(CollisionScenario):
    def reward(self, agent):
        self.count += 1
        try:
            return self.total + 1 / (self.count // 20)
        except ZeroDivisionError:
            return self.total


class GrowsTensor(CollisionScenario):
    def observation(self, agent):
        return torch.zeros(self.world.batch_dim, 1)

    def post_step(self):
        self.total = torch.cat([self.total, self.total[:1]])


@pytest.mark.parametrize(
    "scenario",
    [
        *make_medium_cases(WritesThroughAlias, ChoosesNone, LoopsUntilSmall, IndexesByCounter, GrowsTensor),
        *make_slow_cases(KeepsAlias, ChoosesEntity, AddsToSet, CatchesDivisionByZero),
    ],
)
def test_unsupported_control_flow_falls_back_and_reports_the_scenario_file(scenario, monkeypatch):
    monkeypatch.setattr(control_flow, "MAX_SUSPENDED_PATHS", 4)
    env = compare_short_episodes(scenario)
    assert not env.compiled
    assert env.physics_compiled
    assert env.why_not_compiled.startswith(f"{FILE_NAME}:")
