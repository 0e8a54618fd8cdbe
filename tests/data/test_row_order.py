"""Recovering episodes from the arrays of vector envs, and from arrays of mixed precision."""

import gymnasium
import numpy as np
import pytest
import torch

import marl
from marl import Dataset, UsageError
from tests.support.run_directories import edit_json
from tests.support.tiny_configs import make_tiny_algorithm


def simulate_vector_env(env_count=3, step_count=40, episode_length=10, observation_type="walk"):
    """Return arrays `[time, env, ...]`. The reward is the env's index plus 1."""
    generator = np.random.default_rng(0)
    shape = (step_count // episode_length, episode_length + 1, env_count, 2)
    states = {
        "walk": generator.normal(size=shape).cumsum(1) + 30 * generator.normal(size=(shape[0], 1, env_count, 2)),
        "noise": generator.random(shape),
        "grid": generator.integers(2, size=shape),
        "clock": np.broadcast_to(np.arange(shape[1])[:, None, None], shape),
    }[observation_type]
    timeouts = np.zeros((step_count, env_count), bool)
    timeouts[episode_length - 1 :: episode_length] = True
    return {
        "observations": states[:, :-1].reshape(step_count, env_count, 2),
        "next_observations": states[:, 1:].reshape(step_count, env_count, 2),
        "actions": generator.random((step_count, env_count, 1)),
        "rewards": np.tile(np.arange(env_count) + 1.0, (step_count, 1)),
        "terminals": np.zeros_like(timeouts),
        "timeouts": timeouts,
    }


def flatten_by_time(arrays):
    return {name: array.reshape(-1, *array.shape[2:]) for name, array in arrays.items()}


def flatten_by_env(arrays):
    return {name: array.swapaxes(0, 1).reshape(-1, *array.shape[2:]) for name, array in arrays.items()}


def omit_field(arrays, field):
    return {name: array for name, array in arrays.items() if name != field}


@pytest.mark.parametrize("observation_type", ["walk", "noise", "grid", "clock"])
@pytest.mark.parametrize("env_count", [2, 7, 64])
def test_time_major_rows_are_reordered_into_episodes(env_count, observation_type):
    arrays = simulate_vector_env(env_count, observation_type=observation_type)
    dataset = Dataset.load(flatten_by_time(arrays))
    assert dataset.returns["agent"].tolist() == [10 * (index + 1) for index in range(env_count) for _ in range(4)]
    assert dataset.digest() == Dataset.load(flatten_by_env(arrays)).digest()


def test_time_major_rows_need_neither_timeouts_nor_a_complete_last_step():
    arrays = omit_field(flatten_by_time(simulate_vector_env()), "timeouts")
    dataset = Dataset.load({name: array[:-1] for name, array in arrays.items()})
    assert dataset.lengths.tolist() == [10] * 11 + [9]


@pytest.mark.parametrize("flatten", [flatten_by_env, flatten_by_time])
@pytest.mark.parametrize("field", ["observations", "next_observations"])
@pytest.mark.parametrize(
    "round_array",
    [
        lambda array: array.astype(np.float16),
        lambda array: array.astype(np.float16).astype(np.float64),
        lambda array: torch.tensor(array).bfloat16(),
    ],
    ids=["float16", "upcast_float16", "bfloat16"],
)
def test_mixed_precision_does_not_split_episodes(round_array, field, flatten):
    arrays = omit_field(flatten(simulate_vector_env()), "timeouts")
    assert Dataset.load(arrays | {field: round_array(arrays[field])}).lengths.tolist() == [10] * 12


def test_shuffled_transitions_raise_usage_error_until_declared_independent():
    order = np.random.default_rng(1).permutation(120)
    arrays = {name: array[order] for name, array in flatten_by_env(simulate_vector_env()).items()}
    with pytest.raises(UsageError, match="timeouts = ~terminals"):
        Dataset.load(arrays)
    assert Dataset.load(arrays | {"timeouts": ~arrays["terminals"]}).episodes == 120


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (flatten_by_time, "most timeouts directly follow"),
        (lambda arrays: flatten_by_time(arrays | {"timeouts": arrays["terminals"]}), "those 3 rows later"),
        (lambda arrays: arrays, "arrays of a vector env"),
    ],
)
def test_time_major_rows_without_successors_raise_usage_error_with_a_working_fix(transform, message):
    arrays = omit_field(simulate_vector_env(), "next_observations")
    with pytest.raises(UsageError, match=rf"{message}.*swapaxes\(0, 1\)"):
        Dataset.load(transform(arrays))
    assert Dataset.load(flatten_by_env(arrays)).returns["agent"].tolist() == [9] * 4 + [18] * 4 + [27] * 4


@pytest.mark.parametrize("observation_type", ["walk", "noise", "grid", "clock"])
@pytest.mark.parametrize("episode_length", [2, 5, 50])
def test_episode_major_rows_without_successors_are_accepted(episode_length, observation_type):
    arrays = simulate_vector_env(step_count=200, episode_length=episode_length, observation_type=observation_type)
    assert Dataset.load(flatten_by_env(omit_field(arrays, "next_observations"))).episodes == 600 // episode_length


def collect_vector_env(env_id, autoreset_mode, step_count):
    """Return arrays `[time, env, ...]` from a Gymnasium vector env, with episodes of up to 30 steps."""
    envs = gymnasium.vector.SyncVectorEnv(
        [lambda: gymnasium.make(env_id, max_episode_steps=30)] * 3, autoreset_mode=autoreset_mode
    )
    envs.action_space.seed(0)
    observations, _ = envs.reset(seed=0)
    steps = []
    for _ in range(step_count):
        actions = envs.action_space.sample()
        steps.append((observations, actions, *envs.step(actions)[:4]))
        observations = steps[-1][2]
    names = ("observations", "actions", "next_observations", "rewards", "terminals", "timeouts")
    return dict(zip(names, map(np.stack, zip(*steps, strict=True)), strict=True))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "MountainCar-v0"])
def test_next_step_autoreset_rows_are_dropped(env_id, caplog):
    arrays = collect_vector_env(env_id, "NextStep", step_count=124)
    for flatten in (flatten_by_time, flatten_by_env):
        dataset = Dataset.load(flatten(arrays))
        assert len(dataset) == np.count_nonzero(arrays["rewards"])
        assert dataset.columns["next", "agent", "reward"].all()
    assert "next-step autoreset" in caplog.text


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_same_step_autoreset_rows_without_reward_are_kept(env_id):
    arrays = flatten_by_env(collect_vector_env(env_id, "SameStep", step_count=120))
    assert len(Dataset.load(arrays | {"rewards": np.zeros(360)})) == 360


@pytest.mark.medium
def test_first_release_run_on_time_major_arrays_resumes(tmp_path):
    arrays = flatten_by_time(collect_vector_env("Pendulum-v1", "NextStep", step_count=40))
    options = {"out": tmp_path, "log_episodes": 0, "compile": False, "progress": False}
    marl.train(
        "gym/Pendulum-v1",
        make_tiny_algorithm(marl.TD3BC),
        2,
        dataset=Dataset.load(arrays, infer_layout=False),
        **options,
    )
    edit_json(tmp_path / "settings.json", lambda settings: settings.pop("task_revision"))
    assert marl.train("gym/Pendulum-v1", make_tiny_algorithm(marl.TD3BC), 4, dataset=arrays, **options).frames == 4
