"""Saving and loading a simulator: exact resumption, edited source code, and recovery after an error."""

import random
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from vmas.simulator.core import Sphere

from marl import Task
from tests.support.reset_scenarios import (
    LevelCurriculum,
    SubclassedSpeakerListener,
    get_reset_rows,
    make_stepped_env,
    run_collection,
    run_random_steps,
)
from tests.support.toy_scenarios import Counting, add_random_actions


@dataclass
class Stage:
    index: int
    weights: list


class VariedPythonState(LevelCurriculum):
    """Its reset changes a class attribute, a generator, a deque, an array, a dataclass and an entity's properties."""

    total_resets = 0

    def make_world(self, batch_dim, device):
        self.generator = np.random.default_rng(0)
        self.recent_samples = deque(maxlen=3)
        self.reset_counts = np.zeros(batch_dim)
        self.current_stage = Stage(0, [])
        return super().make_world(batch_dim, device)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        if env_index is not None:
            VariedPythonState.total_resets += 1
            self.recent_samples.append(self.generator.random())
            self.reset_counts[env_index] += 1
            self.current_stage = Stage(self.current_stage.index + 1, list(self.recent_samples))
            self.world.agents[0].mass = random.uniform(1, 2)
            self.world.agents[0]._shape = Sphere(0.01 * self.level)
            checksum = self.reset_counts[env_index] + sum(self.current_stage.weights) + self.total_resets
            self.start_level[env_index] += checksum

    def info(self, agent):
        return {"level": self.start_level + agent.state.pos[:, 0] + agent.shape.radius}


@pytest.mark.medium
@pytest.mark.parametrize("scenario", [VariedPythonState, SubclassedSpeakerListener])
def test_resumed_run_continues_python_state_exactly(scenario, tmp_path, monkeypatch):
    def collect_metrics(frames, **options):
        monkeypatch.setattr(VariedPythonState, "total_resets", 0)  # As in a new process.
        run = run_collection(Task(scenario, max_steps=4), frames, yardsticks={}, **options)
        return [record | {"seconds": 0} for record in run.metrics]

    expected = collect_metrics(96)
    collect_metrics(36, out=tmp_path)
    assert collect_metrics(96, out=tmp_path) == expected


def test_edited_constants_take_effect_while_curriculum_continues():
    def make_env(constant):
        class Scenario(LevelCurriculum):
            scale = constant

            def make_world(self, batch_dim, device):
                self.bonus = torch.full((batch_dim,), constant)
                world = super().make_world(batch_dim, device)
                world.agents[0].action._u_multiplier = constant
                return world

        return Task(Scenario).make(4)

    original = make_env(1.0)
    original.reset()
    run_random_steps(original, 7)
    edited = make_env(3.0)
    edited.source_edited = True
    assert not edited.load_state_dict(original.state_dict())
    edited.reset()
    assert edited.scenario.level == original.scenario.level + 4
    assert edited.scenario.scale == 3
    assert edited.scenario.bonus.tolist() == [3] * 4
    assert edited.world.agents[0].action.u_multiplier_tensor.tolist() == [3, 3]


class FailsAtLevel6(LevelCurriculum):
    def make_world(self, batch_dim, device, is_permanent):
        self.is_permanent = is_permanent
        return super().make_world(batch_dim, device)

    def post_step(self):
        super().post_step()
        if self.level == 6 or (self.is_permanent and self.level > 6):
            raise KeyError("no such level")


@pytest.mark.parametrize(("is_permanent", "expected_level"), [(False, 10), (True, 4)])
def test_curriculum_continues_after_error_unless_it_fails_again(is_permanent, expected_level, caplog):
    task = Task(FailsAtLevel6, is_permanent=is_permanent)
    failed = make_stepped_env(task, step_count=0, num_envs=4)
    with pytest.raises(KeyError):
        run_random_steps(failed, 20)
    resumed = task.make(4)
    assert not resumed.load_state_dict(failed.get_state_without_episodes())
    resumed.reset()
    assert resumed.scenario.level == expected_level
    assert ("fails again" in caplog.text) == is_permanent


class CountsThroughView(Counting):
    """The step increments the view `steps`, and the reset clears its base tensor."""

    def make_world(self, batch_dim, device):
        self.counters = torch.zeros(batch_dim, 2)
        self.steps = self.counters[:, 0]
        return super().make_world(batch_dim, device, agents=1)

    def reset_world_at(self, env_index=None):
        self.counters[get_reset_rows(env_index)] = 0

    def post_step(self):
        self.steps += 1

    def reward(self, agent):
        return self.steps


class SharesTensorWithAgent(CountsThroughView):
    def reset_world_at(self, env_index=None):
        if env_index is None:
            self.steps = torch.zeros(self.world.batch_dim)
            self.world.agents[0].steps = self.steps
        else:
            self.steps[env_index] = 0

    def reward(self, agent):
        return agent.steps


class ResetsThroughDataAttribute(CountsThroughView):
    def reset_world_at(self, env_index=None):
        self.counters.data[get_reset_rows(env_index)] = 0


@pytest.mark.parametrize(
    ("scenario", "compile"),
    [
        (CountsThroughView, False),
        pytest.param(SharesTensorWithAgent, False, marks=pytest.mark.medium),
        pytest.param(ResetsThroughDataAttribute, False, marks=pytest.mark.medium),
        pytest.param(CountsThroughView, True, marks=pytest.mark.medium),
        pytest.param(SharesTensorWithAgent, True, marks=pytest.mark.slow),
        pytest.param(ResetsThroughDataAttribute, True, marks=pytest.mark.slow),
    ],
)
def test_aliased_tensors_stay_aliased_after_reset_and_load(scenario, compile, interpreted):
    def collect_third_rewards(env):
        for _ in range(3):
            data = env.step(add_random_actions(env, env.observe()))
        return data["next", "agent", "reward"].flatten().tolist()

    original = Task(scenario).make(3, compile=compile)
    resumed = Task(scenario).make(3, compile=compile)
    original.reset()
    collect_third_rewards(original)
    original.reset(torch.tensor([True, False, False]))
    assert resumed.load_state_dict({name: tensor.clone() for name, tensor in original.state_dict().items()})
    for env in (original, resumed):
        assert collect_third_rewards(env) == [3, 6, 6]
        env.reset()
        assert collect_third_rewards(env) == [3, 3, 3]
