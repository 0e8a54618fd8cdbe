"""Compiled collection on `InPlaceStep` and `BufferedStep` equals eager collection, whichever reset a scenario gets."""

import random

import pytest
import torch
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario

import marl
from marl import DivergedError, Task, serialization
from marl.envs.vmas.reset import initial_state_cache
from marl.envs.vmas.static_env import BufferedStep
from marl.training.trainer import Trainer
from tests.support.reset_scenarios import COLLECTION_ONLY, LevelCurriculum, get_reset_rows, make_stepped_env
from tests.support.small_configs import make_small_algorithm, run_trainer
from tests.support.toy_scenarios import Counting, get_done_mask

pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.medium]


def test_collection_with_one_env_reset_stays_compiled_and_equals_eager():
    algorithm = make_small_algorithm(marl.MAPPO, rollout_frames=10**3, memory=2, window=2)
    eager = run_trainer(Task(LevelCurriculum), algorithm, frames=100, num_envs=4)
    compiled = run_trainer(Task(LevelCurriculum), algorithm, frames=100, num_envs=4, compile_collection=True)
    assert compiled.env.scenario.stage == "hard"
    assert compiled._collector.function.compiled
    assert isinstance(compiled._collector._static_env, BufferedStep)
    for key in [("agent", "observation"), ("next", "agent", "reward"), ("next", "terminated")]:
        assert torch.equal(compiled.replay[:][key], eager.replay[:][key])
    assert compiled.get_metrics() == eager.get_metrics()


class ChangingPythonNumbers(Counting):
    """The step reads a Python counter, a mass that each reset samples, and a weight that changes after 15 resets."""

    def make_world(self, batch_dim, device):
        self.step_count = 0
        self.episode_count = 0
        self.weight = 1.0
        return super().make_world(batch_dim, device, lengths=(2, 3, 5))

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.step_count = 0
        self.episode_count += 1
        self.weight = 1.5 ** (self.episode_count // 15)
        self.world.agents[0].mass = random.uniform(1, 2)

    def post_step(self):
        super().post_step()
        self.step_count += 1

    def reward(self, agent):
        return self.count * self.weight + self.step_count


class FixedEnvCount(Counting):
    def make_world(self, batch_dim, device, env_count):
        assert batch_dim == env_count
        return super().make_world(batch_dim, device, lengths=(3,))


@pytest.mark.parametrize(
    ("task", "num_envs"),
    [
        (Task(ChangingPythonNumbers), 4),
        (Task(FixedEnvCount, env_count=1), 1),
        pytest.param(Task(FixedEnvCount, env_count=4), 4, marks=pytest.mark.slow),
        (Task("vmas/simple_speaker_listener", max_steps=3), 4),
    ],
    ids=["python_numbers", "only_one_env", "only_four_envs", "shared_goal"],
)
def test_every_step_after_the_first_is_compiled_and_equals_eager(task, num_envs, monkeypatch):
    # With the cache of an eager env, the initial states are the same too.
    monkeypatch.setattr(initial_state_cache, "get_training_cache_sizes", lambda *_: (initial_state_cache.BASE_DEPTH, 1))
    step_count = 30
    trainer = run_trainer(task, COLLECTION_ONLY, frames=num_envs, num_envs=num_envs, compile_collection=True)
    monkeypatch.setattr(trainer, "_collect_eagerly", None)
    for _ in range(step_count - 1):
        trainer.step()
    eager_env = make_stepped_env(task, step_count=0, num_envs=num_envs)
    for transition in trainer.replay[:].reshape(step_count, num_envs):
        expected = eager_env.step(eager_env.observe().update(transition.select(*eager_env.action_spec)))
        for key, value in transition.items(include_nested=True, leaves_only=True):
            torch.testing.assert_close(value, expected[key])
        eager_env.reset(get_done_mask(expected))


class GuardedTensorWeight(LevelCurriculum):
    """The step reads a tensor into Python, and the reset at level 12 changes that tensor."""

    def make_world(self, batch_dim, device):
        self.weight = torch.tensor(1.0)
        return super().make_world(batch_dim, device)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        if self.level == 12:
            self.weight += 1

    def reward(self, agent):
        return self.count * self.weight.item()


def test_step_whose_guard_fails_is_repeated_eagerly():
    eager = run_trainer(Task(GuardedTensorWeight), COLLECTION_ONLY, frames=100, num_envs=4)
    compiled = run_trainer(Task(GuardedTensorWeight), COLLECTION_ONLY, frames=100, num_envs=4, compile_collection=True)
    assert torch.equal(compiled.replay[:]["next", "agent", "reward"], eager.replay[:]["next", "agent", "reward"])
    assert compiled.get_metrics() == eager.get_metrics()
    assert compiled._collector.function.compiled


class CountsWinsInDone(BaseScenario):
    """The step increments the Python int `win_count`, and the reset reads it."""

    def make_world(self, batch_dim, device):
        self.win_count = 0
        self.age = torch.zeros(batch_dim)
        self.start_win_count = torch.zeros(batch_dim)
        world = World(batch_dim, device)
        world.add_agent(Agent("agent_0"))
        return world

    def reset_world_at(self, env_index=None):
        self.age[get_reset_rows(env_index)] = 0
        self.start_win_count[get_reset_rows(env_index)] = self.win_count // 20

    def done(self):
        self.age += 1
        is_done = self.age >= 2
        if is_done.any():
            self.win_count += is_done.sum().item()
        return is_done

    def reward(self, agent):
        return agent.state.pos[:, 0]

    def observation(self, agent):
        return self.start_win_count[:, None]


def test_reset_in_compiled_collection_reads_python_value_from_same_step():
    eager = run_trainer(Task(CountsWinsInDone), COLLECTION_ONLY, frames=160)
    compiled = run_trainer(Task(CountsWinsInDone), COLLECTION_ONLY, frames=160, compile=True, compile_collection=True)
    expected = eager.replay[:]["agent", "observation"]
    assert compiled._collector.function.compiled
    assert expected.max() >= 3
    assert torch.equal(compiled.replay[:]["agent", "observation"], expected)


class FailsAtStep12(Counting):
    def make_world(self, batch_dim, device, failure):
        self.failure = failure
        self.age = torch.zeros(batch_dim)
        return super().make_world(batch_dim, device, lengths=(3,))

    def post_step(self):
        super().post_step()
        self.age = self.age + 1

    def reward(self, agent):
        if self.failure == "assertion":
            assert (self.age != 12).all()
        return torch.where(self.age == 12, torch.nan, self.age)


@pytest.mark.parametrize(
    ("failure", "has_gpu_cache_sizes", "compile_resumed_run"),
    [("assertion", False, False), ("nan", True, True), pytest.param("nan", False, True, marks=pytest.mark.slow)],
)
def test_error_in_compiled_collection_saves_resumable_checkpoint(
    failure, has_gpu_cache_sizes, compile_resumed_run, tmp_path, monkeypatch
):
    if has_gpu_cache_sizes:
        monkeypatch.setattr(initial_state_cache, "get_cache_sizes", lambda *_: (20, 10))
    task = Task(FailsAtStep12, failure=failure)
    algorithm = make_small_algorithm(marl.IDDPG, warmup_frames=8, batch_size=8, hidden=(4,))
    options = {"num_envs": 4, "compile": True, "progress": False, "out": tmp_path, "device": "cpu"}
    with pytest.raises((AssertionError, DivergedError)):
        marl.train(task, algorithm, frames=100, **options)
    state, _ = serialization.read_tensors(tmp_path / "checkpoint.safetensors", "checkpoint")
    assert state["frames"] >= 44
    assert state["replay/torch.float32"].isfinite().all()
    assert marl.train(task, algorithm, frames=100, **options | {"compile": compile_resumed_run}).frames == 100


def test_trainer_and_check_report_reset_method():
    messages = []
    trainer = Trainer(Task(LevelCurriculum).make(4), COLLECTION_ONLY, 0, compile=True)
    trainer.print_message = messages.append
    for _ in range(4):
        trainer.step()
    assert len(messages) == 2
    assert messages[0].startswith("Reset: the scenario's own one-env reset, because reset_scenarios.py:")
    assert messages[1].startswith("Compiled: the collection step")
    report = marl.check(LevelCurriculum, compile=False)
    assert "reset: the scenario's own one-env reset" in repr(report)


class PrintsInReward(Counting):
    def reward(self, agent):
        print(end="")
        return self.count


def test_check_reports_compiled_parts_and_line_that_prevents_full_compilation():
    text = repr(marl.check(Task(PrintsInReward, max_steps=3), episodes=2))
    assert "compiled: no, test_static_env.py:" in text
    assert "compiled parts: physics, observations" in text
