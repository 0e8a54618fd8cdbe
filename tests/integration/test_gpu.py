"""Run with ``pytest -m gpu`` on a machine with CUDA."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.cuda import CUDAGraph

import marl
from marl import Task
from marl.accelerate import StaticFunction, call_sequence
from marl.algorithms import ALGORITHMS
from marl.envs.vmas import registry
from marl.training.trainer import Trainer
from tests.support.my_tag_workflow import check_workflow
from tests.support.tiny_configs import make_tiny_algorithm
from tests.support.toy_scenarios import Counting, get_done_mask
from tests.support.tracing import LARGE_SCENARIOS, PHYSICS_ONLY_SCENARIOS, assert_compiled_equals_eager

pytestmark = pytest.mark.gpu
NAVIGATION = marl.Task("vmas/navigation", n_agents=3, shared_rew=False)
SMALL = {"hidden": (16,), "warmup_frames": 64}
# In unmodified VMAS it keeps its steering limit on the CPU, and fails on a GPU.
CPU_ONLY = {"kinematic_bicycle"}


class DropoutNetwork(torch.nn.Module):
    def __init__(self, inputs, outputs, agents):
        super().__init__()
        self.hidden = torch.nn.Linear(inputs, 16)
        self.output = torch.nn.Linear(16, outputs)

    def forward(self, features):
        return self.output(torch.nn.functional.dropout(self.hidden(features).tanh(), 0.1, self.training))


def get_warnings(caplog):
    return [record.message for record in caplog.records if record.name == "marl"]


# The slowest tests come first, so that parallel workers finish together.
def test_user_scenario_file_trains_compiled_resumes_and_renders(tmp_path, monkeypatch):
    check_workflow(tmp_path, "cuda", monkeypatch)


@pytest.mark.parametrize(
    ("task", "algorithm"),
    [
        (NAVIGATION, marl.MADDPG(**SMALL, actor_network=DropoutNetwork, critic_network=DropoutNetwork)),
        (NAVIGATION, marl.MASAC(**SMALL, prioritized=True, critic_layout="attention")),
        (NAVIGATION, marl.MAPPO(hidden=(16,), rollout_frames=128, memory=8, window=2)),
        (NAVIGATION, marl.Dreamer(hidden=(16,), warmup_frames=128, window=2, horizon=2)),
        (marl.Task("marl/reach", continuous_actions=False), marl.QMIX(**SMALL, hindsight="future")),
    ],
)
def test_update_compiles_to_cuda_graph(task, algorithm):
    trainer = Trainer(task.make(64, device="cuda"), algorithm, seed=0, compile=True)
    trainer._compile_collection = False
    for _ in range(5):
        trainer.step()
    trainer.check_weights()
    assert all(update.compiled for update in trainer.learners["agent"].updates.values())


def test_compiled_collection_has_no_host_synchronization():
    trainer = Trainer(NAVIGATION.make(64, device="cuda"), marl.MADDPG(**SMALL), seed=0, compile=True)
    for _ in range(5):
        trainer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(100):
            trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer._collector.function.compiled
    assert trainer.get_metrics()["episodes"] >= 64
    actions = trainer.replay[-128:]["agent", "action"]
    assert not torch.equal(actions[:64], actions[64:])


def test_recurring_iteration_is_one_graph_replay(monkeypatch):
    algorithm = marl.MAPPO(hidden=(16,), rollout_frames=256, batch_size=128)
    trainers = [Trainer(NAVIGATION.make(64, device="cuda"), algorithm, seed=0, compile=True) for _ in range(2)]
    monkeypatch.setattr(call_sequence, "RUNS_BEFORE_CAPTURE", 1)
    replay = mock.create_autospec(CUDAGraph.replay, side_effect=CUDAGraph.replay)
    monkeypatch.setattr(CUDAGraph, "replay", replay)
    replay_counts = []
    for trainer, max_steps in zip(trainers, (1, 4), strict=True):
        with trainer.stream:
            while trainer.frames < 64 * 21:
                replay.reset_mock()
                trainer.run_iteration(max_steps if trainer.frames else 1)
        replay_counts.append(replay.call_count)
    assert replay_counts == [1, 1]
    torch.testing.assert_close(*(trainer.learners["agent"].state_dict() for trainer in trainers), atol=0, rtol=0)


@pytest.mark.parametrize(
    "algorithm",
    [marl.MADDPG(**SMALL, buffer_size=100_000), marl.MAPPO(hidden=(16,), rollout_frames=256)],
    ids=["maddpg", "mappo"],
)
def test_population_members_are_independent(algorithm, caplog):
    options = {"frames": 64 * 24, "num_envs": 64, "device": "cuda", "compile": True, "progress": False}
    populations = [marl.train_population(NAVIGATION, algorithm, seeds=[0, seed], **options) for seed in (1, 2)]
    first, second = ([run.policies["agent"].digest() for run in runs] for runs in populations)
    assert not get_warnings(caplog)
    assert first[0] == second[0]
    assert first[1] != second[1]


def test_maddpg_learns_navigation():
    run = marl.train(NAVIGATION, marl.MADDPG(), 300_000, device="cuda", progress=False)
    assert marl.evaluate(NAVIGATION, run).terminated.float().mean() > 0.9


def test_cuda_graph_resamples_on_replay_and_capture_has_no_side_effect():
    calls = torch.zeros((), device="cuda")
    sample = torch.zeros(5, device="cuda")
    function = StaticFunction(lambda: (calls.add_(1), sample.copy_(torch.rand_like(sample))), "A test")
    samples = torch.stack([(function(), sample.clone())[1] for _ in range(3)])
    assert (function.compiled, calls.item(), len(samples.unique())) == (True, 3, 15)


@pytest.mark.parametrize("task", [NAVIGATION, Task("vmas/discovery", n_agents=2, n_targets=2, agents_per_target=1)])
def test_compiled_step_matches_eager(task, caplog):
    compiled_env, eager_env = (task.make(64, device="cuda", compile=compile) for compile in (True, False))
    data = compiled_env.reset()
    eager_data = eager_env.reset()
    for step in range(10):
        actions = compiled_env.action_spec.rand(64)
        results = compiled_env.step(data.update(actions))["next"], eager_env.step(eager_data.update(actions))["next"]
        torch.testing.assert_close(*(result.to_dict() for result in results), atol=2e-3, rtol=2e-3)
        mask = get_done_mask(eager_data) | (torch.arange(64, device="cuda") == step)
        data = compiled_env.reset(mask)
        eager_data = eager_env.reset(mask)
    assert compiled_env.compiled
    assert not get_warnings(caplog)


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")])
def test_checkpoint_resumes_on_other_device(devices, tmp_path):
    for frames, device in zip((6400, 12_800), devices, strict=True):
        assert marl.train(NAVIGATION, marl.MADDPG(), frames, out=tmp_path, device=device).frames == frames


@pytest.mark.filterwarnings("ignore:Force limits")
@pytest.mark.parametrize(
    "name", [n for n in registry.get_scenario_modules() if n.split("/")[1] not in LARGE_SCENARIOS | CPU_ONLY]
)
def test_traced_step_matches_eager(name, interpreted):
    env = assert_compiled_equals_eager(Task(name, max_steps=3), steps=7, device="cuda", tolerance=1e-6)
    assert env.compiled == (name.split("/")[1] not in PHYSICS_ONLY_SCENARIOS)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_algorithm_trains_traced_and_resumes_on_cpu(name, interpreted, tmp_path, caplog):
    algorithm_class = ALGORITHMS[name]
    task = Task(Counting, agents=1, lengths=(3,), continuous_actions=not issubclass(algorithm_class, marl.QMIX))
    source = (
        {"dataset": marl.record(task, "random", 2, device="cuda")} if algorithm_class.needs_dataset else {"num_envs": 2}
    )
    train = partial(
        marl.train,
        task,
        make_tiny_algorithm(algorithm_class),
        out=tmp_path,
        compile=True,
        yardsticks={},
        progress=False,
        **source,
    )
    first = train(12, device="cuda")
    resumed = train(16, device="cpu")
    assert not get_warnings(caplog)
    assert first.policies["agent"].digest() != resumed.policies["agent"].digest()
    assert marl.evaluate(task, resumed, 2, device="cuda").lengths.tolist() == [3, 3]
