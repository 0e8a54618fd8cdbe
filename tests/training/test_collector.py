"""The compiled collection step stores the same transitions as the eager one, and rarely reads tensors back."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import marl
from marl import DivergedError, Task
from marl.accelerate import compiler
from marl.accelerate.guards.state_snapshot import StateSnapshot
from marl.envs.vmas.reset import initial_state_cache
from marl.training.trainer import Trainer
from tests.support.small_configs import make_small_algorithm, run_trainer, train_short_run
from tests.support.toy_scenarios import ConstantObservation, Counting, Duel, NanReward

pytestmark = pytest.mark.usefixtures("interpreted")

REAL_COMPILE_GRAPH = compiler.compile_graph
UNEQUAL_LENGTHS_TASK = Task(Counting, lengths=(1, 3, 5, 7), max_steps=6)
RANDOM_ACTIONS = make_small_algorithm(marl.MADDPG, warmup_frames=10**6)


@pytest.fixture
def skip_reset_analysis():
    """Override the fixture in `conftest.py`, because a compiled step needs pre-sampled initial states."""


def run_compiled_trainer(task, teams, frames, **options):
    trainer = run_trainer(task, teams, frames, compile_collection=True, **options)
    assert trainer._collector.function.compiled
    return trainer


def test_envs_reset_independently_to_distinct_initial_states():
    trainer = run_compiled_trainer(UNEQUAL_LENGTHS_TASK, RANDOM_ACTIONS, frames=4 * 42, num_envs=4)
    transitions = trainer.replay[:].reshape(42, 4)
    step_indices = transitions["agent", "observation"][..., 0, 0]
    episode_lengths = torch.tensor([1, 3, 5, 6])
    assert torch.equal(step_indices, (torch.arange(42)[:, None] % episode_lengths).float())
    assert torch.equal(transitions["next", "agent", "observation"][..., 0, 0], step_indices + 1)
    assert torch.equal(transitions["next", "terminated"], step_indices + 1 == torch.tensor([1, 3, 5, 7]))
    assert torch.equal(transitions["next", "truncated"], step_indices == 5)
    initial_positions = transitions["agent", "observation"][step_indices == 0][:, 0, 1:]
    assert len(initial_positions.unique(dim=0)) == len(initial_positions)
    row = trainer.get_metrics()
    assert row["episodes"] == 42 + 14 + 8 + 7
    assert row["length"] == pytest.approx(3.75)


@pytest.mark.medium
@pytest.mark.parametrize(
    "task",
    [
        pytest.param(Task("vmas/simple", max_steps=4), id="simple"),
        pytest.param(Task("vmas/navigation", max_steps=4), id="navigation", marks=pytest.mark.slow),
        pytest.param(Task("vmas/simple_tag", max_steps=4), id="simple_tag", marks=pytest.mark.slow),
        pytest.param(Task("vmas/ball_trajectory", max_steps=4), id="ball_trajectory", marks=pytest.mark.slow),
    ],
)
def test_transitions_equal_those_of_eager_vmas(task):
    trainer = run_compiled_trainer(task, RANDOM_ACTIONS, frames=6, num_envs=3)
    eager_env = task.make(3)
    for _ in range(7):
        assert eager_env.load_state_dict({key: value.clone() for key, value in trainer.env.state_dict().items()})
        for key, observation in eager_env._agent_mapping.observe(eager_env._simulator).items():
            torch.testing.assert_close(trainer.env.observe()[key], observation)
        with trainer.stream:
            trainer.step()
        transitions = trainer.replay[-3:]
        expected = eager_env.step(eager_env.observe().update(transitions.select(*eager_env.action_spec)))
        for key, value in transitions.items(include_nested=True, leaves_only=True):
            assert torch.equal(value, expected[key]), key
        if not transitions["next", "truncated"].any():
            expected_tensors = StateSnapshot(eager_env._simulator).get_tensors()
            torch.testing.assert_close(StateSnapshot(trainer.env._simulator).get_tensors(), expected_tensors)


def assert_trainers_equal(actual, expected):
    torch.testing.assert_close(actual.replay[:].to_dict(), expected.replay[:].to_dict())
    torch.testing.assert_close(actual.learners["agent"].state_dict(), expected.learners["agent"].state_dict())
    assert actual.get_metrics() == pytest.approx(expected.get_metrics())


# The observations of these tasks do not depend on the initial states, which compiled collection samples in advance.
CONSTANT_TASK = Task(ConstantObservation, lengths=(3, 5))
DISCRETE_TASK = Task(ConstantObservation, lengths=(3, 5), continuous_actions=False)
WARMUP_FRAMES = 32
OFF_POLICY_CASES = {
    "maddpg": (CONSTANT_TASK, marl.MADDPG, {"noise": "ou", "annealing_frames": 64}),
    "recurrent_masac": (CONSTANT_TASK, marl.MASAC, {"memory": 4, "window": 2, "freeze_at": 56}),
    "qmix": (DISCRETE_TASK, marl.QMIX, {}),
}


@pytest.fixture(params=OFF_POLICY_CASES)
def off_policy_case(request):
    task, algorithm_class, settings = OFF_POLICY_CASES[request.param]
    return task, make_small_algorithm(algorithm_class, warmup_frames=WARMUP_FRAMES, **settings)


@pytest.mark.medium
def test_off_policy_collection_equals_eager_except_for_discarded_warmup_samples(off_policy_case, monkeypatch):
    """A compiled step cannot branch on the frame count, so it samples a warm-up action even after the warm-up.

    It discards that action, but the random stream then differs from that of an eager run. Nothing else differs.
    """
    task, algorithm = off_policy_case
    compiled_trainer = run_compiled_trainer(task, algorithm, frames=72)
    assert compiled_trainer.learners["agent"].has_learned

    # The runs are identical up to and including the first step after the warm-up, which makes the first extra sample.
    eager_trainer = run_trainer(task, algorithm, frames=WARMUP_FRAMES + 8)
    shared_transitions = compiled_trainer.replay[: WARMUP_FRAMES + 8]
    torch.testing.assert_close(shared_transitions.to_dict(), eager_trainer.replay[:].to_dict())

    # Given the frame count as a tensor, eager collection makes the same extra samples, and the runs stay identical.
    select_actions = Trainer._select_actions
    monkeypatch.setattr(
        Trainer, "_select_actions", lambda trainer, data, frames: select_actions(trainer, data, torch.tensor(frames))
    )
    assert_trainers_equal(compiled_trainer, run_trainer(task, algorithm, frames=72))


@pytest.mark.medium
def test_on_policy_collection_equals_eager():
    algorithm = make_small_algorithm(marl.MAPPO, memory=4, window=2)
    compiled_trainer = run_compiled_trainer(CONSTANT_TASK, algorithm, frames=96)
    assert compiled_trainer.learners["agent"].has_learned
    assert_trainers_equal(compiled_trainer, run_trainer(CONSTANT_TASK, algorithm, frames=96))


@pytest.mark.medium
def test_warmup_actions_are_random_until_warmup_frames():
    algorithm = make_small_algorithm(marl.MADDPG, warmup_frames=40, sigma_init=0, sigma_end=0, updates_per_frame=1e-9)
    actions = run_compiled_trainer(Task(Counting), algorithm, frames=80).replay[:]["agent", "action"]
    std_by_step = actions.reshape(10, -1).std(1)
    assert (std_by_step > 0.3).tolist() == [True] * 5 + [False] * 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [
        pytest.param(Task(Counting, agents=1, lengths=(3, 5), max_steps=4), id="counting"),
        pytest.param(Task("vmas/simple_tag", num_adversaries=1, max_steps=4), id="simple_tag"),
    ],
)
def test_cpp_collection_step_equals_interpreted_graph(task, monkeypatch):
    algorithm = make_small_algorithm(marl.MAPPO, rollout_frames=400)
    # Otherwise the update functions, which this test never calls, would be compiled too.
    monkeypatch.setattr(Trainer, "_get_static_functions", lambda trainer: [])
    expected = run_compiled_trainer(task, algorithm, frames=160).replay[:]
    monkeypatch.setattr(compiler, "compile_graph", REAL_COMPILE_GRAPH)
    actual = run_compiled_trainer(task, algorithm, frames=160).replay[:]
    torch.testing.assert_close(actual.to_dict(), expected.to_dict(), atol=2e-3, rtol=2e-3)


class HostReadCounter(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    METHOD_NAMES = ("item", "tolist", "numpy", "nonzero", "equal", "__bool__", "__int__", "__float__", "__index__")
    read_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.read_count += func.__name__ in self.METHOD_NAMES
        return func(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        pytest.param(make_small_algorithm(marl.MADDPG, prioritized=True, updates_per_frame=1 / 32), id="maddpg"),
        pytest.param(make_small_algorithm(marl.MAPPO, epochs=1), id="mappo"),
    ],
)
def test_one_step_in_300_reads_tensors_with_gpu_sized_initial_state_cache(algorithm, monkeypatch):
    gpu_cache_sizes = initial_state_cache.get_cache_sizes(torch.device("cuda"), 4)
    monkeypatch.setattr(initial_state_cache, "get_cache_sizes", lambda *_, **__: gpu_cache_sizes)
    trainer = run_compiled_trainer(UNEQUAL_LENGTHS_TASK, algorithm, frames=80, num_envs=4)
    steps_with_reads = []
    for step in range(300):
        with HostReadCounter() as counter:
            trainer.step()
        if counter.read_count:
            steps_with_reads.append(step)
    assert len(steps_with_reads) == 1


@pytest.mark.medium
def test_nan_reward_error_names_its_step():
    with pytest.raises(DivergedError, match="NaN or infinite reward at step 30 "):
        run_compiled_trainer(Task(NanReward), RANDOM_ACTIONS, frames=800)


class AssertsInReward(Counting):
    def reward(self, agent):
        assert (self.count < 9).all()
        return self.count


@pytest.mark.medium
def test_failed_scenario_assertion_is_raised_at_its_step():
    trainer = run_compiled_trainer(Task(AssertsInReward), RANDOM_ACTIONS, frames=8 * 8)
    with pytest.raises(AssertionError):
        trainer.step()


REWARD_BONUS = 0
REWARD_WEIGHT = torch.tensor(1.0)
INITIAL_COUNT = 0.0


class ReadsGlobals(Counting):
    def reward(self, agent):
        return torch.ones_like(self.count) * REWARD_WEIGHT + REWARD_BONUS

    def reset_world_at(self, env_index=None):
        self.count[slice(None) if env_index is None else env_index] = INITIAL_COUNT


@pytest.mark.medium
def test_global_in_reset_takes_effect_after_log_row(monkeypatch):
    trainer = run_compiled_trainer(Task(ReadsGlobals, lengths=(1,)), RANDOM_ACTIONS, frames=24)
    monkeypatch.setitem(globals(), "INITIAL_COUNT", 5.0)
    trainer.clear_metrics()
    trainer.step()
    assert trainer.env.observe()["agent", "observation"][..., 0].unique().tolist() == [5]


@pytest.mark.medium
@pytest.mark.parametrize(
    ("name", "value", "expected_reward"), [("REWARD_BONUS", 2, 3), ("REWARD_WEIGHT", torch.tensor(5.0), 5)]
)
def test_global_in_reward_takes_effect_after_log_row(name, value, expected_reward, monkeypatch):
    trainer = run_compiled_trainer(Task(ReadsGlobals), RANDOM_ACTIONS, frames=24)
    monkeypatch.setitem(globals(), name, value)
    trainer.clear_metrics()
    trainer.step()
    assert trainer.replay[-16:]["next", "agent", "reward"].flatten().tolist() == [1] * 16 + [expected_reward] * 16


class LinearNetwork(torch.nn.Linear):
    def __init__(self, inputs, outputs, agents):
        super().__init__(inputs, outputs)


@pytest.mark.medium
def test_collection_compiles_with_user_defined_network():
    teams = {"red": RANDOM_ACTIONS, "blue": make_small_algorithm(marl.MAPPO, actor_network=LinearNetwork)}
    run_compiled_trainer(Task(Duel), teams, frames=40)


class ReportsInfo(Counting):
    def info(self, agent):
        sparse_value = torch.where(self.count == 2, 7.0, torch.nan)
        return {"count": self.count, "sparse": sparse_value, "position": agent.state.pos}


@pytest.mark.medium
@pytest.mark.parametrize("compile", [False, True])
def test_scalar_info_is_logged_as_mean_over_steps(compile):
    run = train_short_run(ReportsInfo, RANDOM_ACTIONS, frames=16, num_envs=2, log_frames=8, compile=compile)
    info_columns = [{name: value for name, value in row.items() if "/info/" in name} for row in run.metrics]
    assert info_columns == [{"agent/info/count": 2.5, "agent/info/sparse": 7}, {"agent/info/count": 6.5}]
