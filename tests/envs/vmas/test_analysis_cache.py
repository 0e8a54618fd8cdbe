"""The envs of one task share a step trace and a reset plan only where the guards hold."""

import pickle
from unittest import mock

import pytest
import torch

from marl import Task
from marl.envs.vmas.reset import sampling_plan
from marl.envs.vmas.tracing.simulator_tracer import SimulatorTracer
from tests.support.tracing import CollisionScenario, collect_rollout

pytestmark = pytest.mark.medium


class StepCounter(CollisionScenario):
    def reward(self, agent):
        self.count += 1
        return agent.state.pos[:, 0] * self.count


class SeededNumber(CollisionScenario):
    def make_world(self, batch_dim, device):
        world = super().make_world(batch_dim, device)
        self.weight = torch.rand(()).item()
        return world


class SeededGuardedTensor(CollisionScenario):
    def make_world(self, batch_dim, device):
        self.weights = torch.rand(2)
        return super().make_world(batch_dim, device)

    def reward(self, agent):
        return agent.state.pos[:, 0] * self.weights.tolist()[0]


@pytest.mark.parametrize(
    ("scenario", "expected_trace_count"), [(StepCounter, 1), (SeededNumber, 2), (SeededGuardedTensor, 2)]
)
def test_second_env_reuses_trace_only_if_guards_hold(scenario, expected_trace_count, interpreted):
    task = Task(scenario)
    with mock.patch.object(SimulatorTracer, "__init__", autospec=True, side_effect=SimulatorTracer.__init__) as spy:
        envs = [task.make(3, seed, compile=True) for seed in range(2)]
    assert spy.call_count == expected_trace_count
    for seed, env in enumerate(envs):
        expected = collect_rollout(Task(scenario).make(3, seed, compile=False), steps=4)
        assert (collect_rollout(env, steps=4) == expected).all()
        assert env.compiled


@pytest.mark.parametrize(("scenario", "expected_proof_count"), [(CollisionScenario, 1), (SeededNumber, 2)])
def test_second_env_reuses_proof_only_for_equal_python_values(scenario, expected_proof_count):
    task = Task(scenario, max_steps=2)
    with mock.patch.object(
        sampling_plan, "prove_resets_equivalent", wraps=sampling_plan.prove_resets_equivalent
    ) as spy:
        collect_rollout(task.make(3, seed=0), steps=3)
        env = task.make(3, seed=1)
        actual = collect_rollout(env, steps=3)
    assert spy.call_count == expected_proof_count
    assert env.describe_reset().startswith("pre-sampled")
    unpickled_task = pickle.loads(pickle.dumps(task))
    assert not unpickled_task._analysis_cache
    assert (actual == collect_rollout(unpickled_task.make(3, seed=1), steps=3)).all()
