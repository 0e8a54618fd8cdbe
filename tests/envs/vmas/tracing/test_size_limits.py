"""With many agents, the step's graph is batched, and a step that is too large is not compiled."""

import math

import pytest
import torch

from marl import IPPO, Task, train_population
from marl.envs.vmas.tracing import size_limits
from tests.support.tracing import assert_compiled_equals_eager


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [
        Task("vmas/navigation", max_steps=7, n_agents=8),
        Task("vmas/simple_spread", max_steps=7, n_agents=8, continuous_actions=False),
        Task("vmas/discovery", max_steps=7, n_agents=8, n_targets=2),
    ],
    ids=lambda task: task.name,
)
def test_batched_step_equals_eager(task, interpreted):
    env = assert_compiled_equals_eager(task, steps=12)
    assert env.compiled
    graph = env._compiler.guarded_step.trace.graph.graph
    norms = graph.find_nodes(op="call_function", target=torch.ops.aten.linalg_vector_norm.default)
    assert len(norms) < math.comb(8, 2)


@pytest.mark.slow
def test_population_vectorizes_batched_step(interpreted, monkeypatch, caplog):
    monkeypatch.setattr(size_limits, "MANY_AGENT_COUNT", 3)
    task = Task("vmas/simple_spread", max_steps=4)
    train_population(
        task, IPPO(rollout_frames=16, epochs=1), 16, seeds=range(2), num_envs=2, compile=True, progress=False
    )
    assert not caplog.text


@pytest.mark.parametrize(
    ("limit_name", "expected"),
    [("MAX_EAGER_OPERATIONS", "more than 10 tensor operations"), ("MAX_GRAPH_NODES", "more than 10 would take")],
)
def test_step_above_limit_runs_uncompiled(limit_name, expected, interpreted, monkeypatch, caplog):
    monkeypatch.setattr(size_limits, "MANY_AGENT_COUNT", 1)
    monkeypatch.setattr(size_limits, limit_name, 10)
    env = assert_compiled_equals_eager(Task("vmas/simple"), steps=2)
    assert not env.physics_compiled
    assert expected in env.why_not_compiled
    assert f"vmas/simple runs uncompiled: {env.why_not_compiled}" in caplog.text
