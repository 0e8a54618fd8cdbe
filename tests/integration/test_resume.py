"""A run that is stopped and resumed equals an uninterrupted one, for every algorithm family and stateful feature."""

import dataclasses
import json

import pytest
import torch

import marl
from marl import ISAC, MADDPG, MAPPO, MASAC, MATD3, QMIX, TD3, TD3BC, DecisionTransformer, Dreamer, SelfPlay, Task
from marl.serialization import read_tensors
from tests.support.algorithm_cases import TorchOptimizerAlgorithm
from tests.support.run_directories import get_digests_and_metrics
from tests.support.tiny_configs import make_tiny_algorithm
from tests.support.toy_scenarios import Counting, DelayedCue, Duel

pytestmark = pytest.mark.usefixtures("interpreted")

TAG = Task("vmas/simple_tag", num_adversaries=2, max_steps=5)
DUEL = Task(Duel)
DISCRETE_DUEL = Task(Duel, continuous_actions=False)
UNEVEN_EPISODES = Task(Counting, lengths=(3, 5, 7, 11))


@dataclasses.dataclass
class Case:
    """The arguments of `marl.train`. `teams` and `options` may be functions, if they are expensive to create.

    With four environments, the default stops after step 7, which is within an episode, a rollout and a log interval.
    """

    task: Task
    teams: object
    options: object = dataclasses.field(default_factory=dict)
    stop_frames: tuple[int, ...] = (28,)
    total_frames: int = 52
    is_exact: bool = True


def make_off_policy(algorithm_class, **overrides):
    """The replay buffer wraps around both before and after the stop."""
    defaults = {"warmup_frames": 8, "updates_per_frame": 1 / 4, "buffer_size": 24}
    return make_tiny_algorithm(algorithm_class, **defaults | overrides)


def make_ppo(**overrides):
    return make_tiny_algorithm(MAPPO, rollout_frames=16, batch_size=8, epochs=2, **overrides)


def record_dataset(task):
    return marl.record(task, "random", episodes=4)


def make_transformer_opponent_teams():
    algorithm = make_tiny_algorithm(DecisionTransformer, context=3)
    run = marl.train(TAG, algorithm, 2, dataset=record_dataset(TAG), log_episodes=0, progress=False)
    return {"adversary": make_off_policy(MADDPG), "agent": run}


MEDIUM_CASES = {
    "td3_with_ou_noise_and_dreamer": Case(
        DUEL, {"red": make_off_policy(MATD3, noise="ou"), "blue": make_off_policy(Dreamer, updates_per_frame=1 / 8)}
    ),
    "recurrent_ppo_and_sac_with_gsde_and_priorities": Case(
        DUEL, {"red": make_ppo(memory=4), "blue": make_off_policy(MASAC, sde_steps=4, prioritized=True)}
    ),
    "recurrent_qmix_and_frozen_discrete_sac": Case(
        DISCRETE_DUEL, {"red": make_off_policy(QMIX, memory=4), "blue": make_off_policy(ISAC, freeze_at=20)}
    ),
    "hindsight": Case(Task("marl/reach", max_steps=5), make_off_policy(TD3, hindsight="future")),
    "self_play": Case(DUEL, make_off_policy(MADDPG), options={"self_play": SelfPlay(pool_frames=12, pool_size=3)}),
    "offline_td3bc_and_transformer": Case(
        DUEL,
        {"red": make_tiny_algorithm(TD3BC), "blue": make_tiny_algorithm(DecisionTransformer, dropout=0.1)},
        options=lambda: {"dataset": record_dataset(DUEL), "log_frames": 4, "log_episodes": 2},
        stop_frames=(5,),
        total_frames=8,
    ),
    "torch_adam": Case(UNEVEN_EPISODES, TorchOptimizerAlgorithm(optimizer_name="adam"), stop_frames=(16,)),
    "compiled_recurrent_collector": Case(
        Task(DelayedCue), make_off_policy(MADDPG, memory=4), options={"compile": True}, stop_frames=(36,)
    ),
}
SLOW_CASES = {
    "dreamer_with_uneven_episodes": Case(UNEVEN_EPISODES, make_off_policy(Dreamer, updates_per_frame=1 / 8)),
    "ppo_and_recurrent_ddpg": Case(
        TAG, {"adversary": make_ppo(), "agent": make_off_policy(MADDPG, memory=4, window=3, freeze_at=44)}
    ),
    "asymmetric_self_play_with_baselines": Case(
        TAG,
        make_off_policy(MADDPG),
        options={"self_play": SelfPlay(pool_frames=48, pool_size=3), "yardsticks": None, "log_frames": 120},
        stop_frames=(132,),
        total_frames=240,
    ),
    "transformer_opponent": Case(TAG, make_transformer_opponent_teams),
    "torch_sgd": Case(UNEVEN_EPISODES, TorchOptimizerAlgorithm(optimizer_name="sgd")),
    "torch_lbfgs": Case(UNEVEN_EPISODES, TorchOptimizerAlgorithm(optimizer_name="lbfgs")),
    "random_scenario_step": Case(Task("vmas/give_way", obs_noise=0.1, max_steps=5), make_off_policy(MADDPG)),
    # This scenario's goal is a Python object, which a checkpoint may not restore, so its episodes may restart.
    "python_scenario_state": Case(Task("vmas/simple_adversary", max_steps=5), make_off_policy(MADDPG), is_exact=False),
    "compiled_on_policy_collector": Case(
        DUEL, {"red": make_ppo(), "blue": "random"}, options={"compile": True}, stop_frames=(4, 28)
    ),
    "compiled_early_termination": Case(
        Task("vmas/navigation", agent_radius=0.5, world_spawning_x=0.6, n_agents=1),
        make_off_policy(MADDPG),
        options={"compile": True},
        stop_frames=(60,),
        total_frames=160,
    ),
}


def read_checkpoint_state(directory):
    """Return the checkpoint's tensors, except two kinds that may differ.

    The log holds wall-clock times, and `env/scenario` may also hold a restored attribute that never changed.
    """
    tensors, _ = read_tensors(directory / "checkpoint.safetensors", "checkpoint")
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(("log", "env/scenario/"))}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=name, marks=marks)
        for cases, marks in [(MEDIUM_CASES, pytest.mark.medium), (SLOW_CASES, pytest.mark.slow)]
        for name, case in cases.items()
    ],
)
def test_resumed_run_equals_uninterrupted_run(case, tmp_path):
    teams = case.teams() if callable(case.teams) else case.teams
    options = {"num_envs": 4, "log_frames": 24, "yardsticks": {}, "compile": False, "device": "cpu", "progress": False}
    options |= case.options() if callable(case.options) else case.options

    uninterrupted = marl.train(case.task, teams, case.total_frames, out=tmp_path / "uninterrupted", **options)
    for frames in (*case.stop_frames, case.total_frames):
        resumed = marl.train(case.task, teams, frames, out=tmp_path / "resumed", **options)

    assert resumed.frames == case.total_frames
    assert get_digests_and_metrics(marl.load(resumed.folder)) == get_digests_and_metrics(resumed)
    if not case.is_exact:
        return
    assert get_digests_and_metrics(resumed) == get_digests_and_metrics(uninterrupted)
    actual_state = read_checkpoint_state(resumed.folder)
    expected_state = read_checkpoint_state(uninterrupted.folder)
    torch.testing.assert_close(actual_state, expected_state, rtol=0, atol=0, equal_nan=True)
    if "self_play" in options:
        league = json.loads((resumed.folder / "league.json").read_text())
        assert league == json.loads((uninterrupted.folder / "league.json").read_text())
        assert all(sum(snapshot["games"] for snapshot in pool) for pool in league["pools"].values())
