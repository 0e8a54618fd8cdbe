"""The traced step of each bundled scenario equals its eager step."""

import math

import pytest
import torch

from marl import Task
from marl.accelerate import compiler
from marl.accelerate.backends import cuda_graph
from marl.accelerate.pipeline import compile_cuda_kernel
from marl.envs.vmas import registry
from marl.envs.vmas.tracing import size_limits
from tests.support.tracing import PHYSICS_ONLY_SCENARIOS, assert_compiled_equals_eager, collect_rollout

REPRESENTATIVE_SCENARIOS = {
    "vmas/simple_reference",  # Communication, and a reset that selects entities.
    "vmas/reverse_transport",  # Substeps, and collisions with a hollow box.
    "vmas/discovery",  # Lidar, and respawning under a branch.
}


@pytest.mark.filterwarnings("ignore:Force limits")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.medium if name in REPRESENTATIVE_SCENARIOS else pytest.mark.slow)
        for name in registry.get_scenario_modules()
    ],
)
def test_traced_step_equals_eager_across_resets(name, interpreted, monkeypatch):
    if name == "vmas/pollock":  # Its 990 pairs of entities would take too long to compile, but not to interpret.
        monkeypatch.setattr(size_limits, "MANY_AGENT_COUNT", math.inf)
    env = assert_compiled_equals_eager(Task(name, max_steps=7), steps=15)
    if name != "vmas/het_mass":
        assert env.physics_compiled
        assert env.compiled == (name.split("/")[1] not in PHYSICS_ONLY_SCENARIOS)


@pytest.mark.medium
@pytest.mark.parametrize(
    "options",
    [
        {"continuous_actions": False},
        {"continuous_actions": False, "multidiscrete_actions": True, "respawn_at_catch": True, "bound": 0.3},
    ],
    ids=["discrete", "multidiscrete_with_respawning"],
)
def test_discrete_actions_and_random_operations_compile(options, interpreted):
    task = Task("vmas/simple_tag", num_adversaries=1, num_landmarks=0, **options)
    assert assert_compiled_equals_eager(task, steps=8).compiled


@pytest.mark.medium
def test_batch_wide_collision_test_equals_eager(interpreted):
    task = Task("vmas/navigation", n_agents=3, world_spawning_x=0.5, world_spawning_y=0.5)
    assert assert_compiled_equals_eager(task, steps=100, num_envs=1).compiled
    assert collect_rollout(task.make(1, seed=1), 100)["agent", "info", "agent_collisions"].any()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("marl/sumo", marks=pytest.mark.medium),
        pytest.param("vmas/navigation", marks=pytest.mark.slow),
        pytest.param("vmas/reverse_transport", marks=pytest.mark.slow),
    ],
)
def test_cpp_kernel_equals_eager(name):
    env = assert_compiled_equals_eager(Task(name, max_steps=8), steps=20, tolerance=2e-3, num_envs=37)
    assert env.compiled


class FakeCudaGraph(cuda_graph.CudaGraph):
    """Runs on a CPU. Like a CUDA graph, it writes the results of every call into the same tensors."""

    def _capture(self, run, device):
        self.result = run()

    def __call__(self):
        torch._foreach_copy_(self.result, self._run())


@pytest.mark.parametrize("uses_inductor", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_cuda_pipeline_equals_eager_on_cpu(uses_inductor, monkeypatch):
    def compile_as_for_cuda(graph, example_inputs):
        return cuda_graph.CudaGraphKernel(compile_cuda_kernel(graph, example_inputs), example_inputs)

    monkeypatch.setattr(cuda_graph, "CudaGraph", FakeCudaGraph)
    monkeypatch.setattr(compiler, "compile_pure_graph", compile_as_for_cuda)
    if not uses_inductor:
        monkeypatch.setattr(cuda_graph, "compile_module", lambda module, example_inputs: module)
    assert assert_compiled_equals_eager(Task("vmas/simple", max_steps=8), steps=20, tolerance=1e-5).compiled
