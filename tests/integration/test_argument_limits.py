"""Invalid and excessive arguments raise `UsageError` before anything is built or written."""

import itertools
import math

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import marl
from marl import Task, UsageError
from tests.support import toy_envs
from tests.support.faulty_envs import FaultyGymEnv, FaultyScenario

INVALID_NUMBERS = [-1, math.nan, math.inf, True, "8", [8], 10**40]
INVALID_COUNTS = [*INVALID_NUMBERS, 0, 2.5]
INVALID_SEEDS = [*INVALID_NUMBERS, 2.5, 2**32]
INVALID_ENV_ARGUMENTS = {
    "num_envs": [*INVALID_COUNTS, 2**20 + 1],
    "seed": INVALID_SEEDS,
    "device": ["gpu", 2.5],
    "compile": ["yes", 2, None],
}
INVALID_WORKERS = {"workers": [*INVALID_NUMBERS, 2.5, 257]}
INVALID_EPISODES = {"episodes": [*INVALID_COUNTS, 10**7 + 1]}
INVALID_TRAINING_ARGUMENTS = {
    "frames": [*INVALID_NUMBERS, 0, 10**15 + 1],
    "log_frames": [*INVALID_COUNTS, 10**15 + 1],
    "snapshot_frames": [*INVALID_COUNTS, 10**15 + 1],
    "checkpoint_seconds": INVALID_NUMBERS,
    "random_share": [*INVALID_NUMBERS, 0.6],
    "out": [3, True],
}
# Each function, and the invalid values of each of its parameters.
CALLS = {
    "Task": (
        lambda task, out, **arguments: Task(task.source, **arguments),
        {"max_steps": [*INVALID_COUNTS, 10**7 + 1], "groups": [3, "red", {"red": "red_0"}, {1: ["red_0"]}]},
    ),
    "make": (lambda task, out, **arguments: task.make(**arguments), INVALID_ENV_ARGUMENTS | INVALID_WORKERS),
    "train": (
        lambda task, path, **arguments: marl.train(task, marl.MADDPG(), **{"frames": 8, "out": path} | arguments),
        INVALID_ENV_ARGUMENTS | INVALID_WORKERS | INVALID_TRAINING_ARGUMENTS,
    ),
    "evaluate": (
        lambda task, out, **arguments: marl.evaluate(task, "random", **arguments),
        INVALID_ENV_ARGUMENTS | INVALID_EPISODES,
    ),
    "record": (
        lambda task, out, **arguments: marl.record(task, "random", out=out, **arguments),
        INVALID_ENV_ARGUMENTS | INVALID_EPISODES,
    ),
    "check": (
        lambda task, out, **arguments: marl.check(task, **arguments),
        {"episodes": [*INVALID_COUNTS, 10**5 + 1], "seed": INVALID_SEEDS},
    ),
}


class SmallBatchOnly(FaultyScenario):
    def make_world(self, batch_dim, device):
        assert batch_dim < 64  # A small probe env may be built before the arguments are checked.
        return super().make_world(batch_dim, device)


@pytest.mark.parametrize(
    ("call", "parameter"), [(call, parameter) for call, (_, values) in CALLS.items() for parameter in values]
)
@pytest.mark.medium
def test_invalid_argument_raises_with_the_parameter_name(call, parameter, tmp_path):
    function, values = CALLS[call]
    tasks = itertools.cycle([Task(FaultyGymEnv), Task(SmallBatchOnly)])
    for value, task in zip(values[parameter], tasks, strict=False):
        with pytest.raises(UsageError, match=parameter):
            function(task, tmp_path / "out.safetensors", **{parameter: value})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "option"),
    [("vmas/navigation", "n_agents"), ("vmas/simple_tag", "num_landmarks"), ("pettingzoo/simple_spread", "N")],
)
def test_invalid_count_option_of_a_library_task_raises_usage_error(name, option):
    for value in [*INVALID_NUMBERS, 2.5, 1_001, 10**9]:
        with pytest.raises(UsageError, match=f"option {option} of .* at most 1,000"):
            Task(name, **{option: value})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vmas/road_traffic", {"map_file_path": "map"}),
        ("gym/CartPole-v1", {"more": [{"env_id": "module:Name"}]}),
        ("vmas/navigation", {"n_agents": 10**9}),
        ("pettingzoo/sisl/pursuit", {"x_size": 10**9}),
    ],
)
def test_stored_option_with_a_file_module_or_huge_size_is_not_loaded(name, options):
    with pytest.raises(UsageError, match="pass the task again"):
        Task.from_json({"name": name, "max_steps": None, "groups": None, "options": options})


def test_nan_option_of_a_library_task_raises_usage_error():
    with pytest.raises(UsageError, match="package_mass of vmas/balance is NaN"):
        Task("vmas/balance", package_mass=math.nan)


def test_options_of_a_user_env_are_not_limited():
    assert Task(FaultyGymEnv, n_steps=10**9).options == {"n_steps": 10**9}


@pytest.mark.parametrize("name", ["", "a\nb", "\x1b[2J"])
def test_unprintable_group_name_raises_usage_error(name):
    with pytest.raises(UsageError, match="cannot be named"):
        Task(FaultyGymEnv, groups={name: ["agent"]}).make()


def test_adapted_env_has_a_lower_num_envs_limit():
    with pytest.raises(UsageError, match="at most 16,384"):
        Task(FaultyGymEnv).make(16_385)


@pytest.mark.parametrize(
    ("option", "make_space", "message"),
    [
        ("actions", lambda: spaces.Discrete(10**12), "more than 1,048,576 discrete values"),
        ("observations", lambda: spaces.MultiDiscrete([2**62] * 4), "more than 1,048,576 discrete values"),
        ("observations", lambda: spaces.Box(0, 255, (17, 1024, 1024), np.uint8), "more than 16,777,216 elements"),
    ],
)
def test_oversized_space_raises_usage_error(option, make_space, message):
    with pytest.raises(UsageError, match=message):
        Task(toy_envs.ToyEnv, **{option: make_space()}).make()


@pytest.mark.parametrize(
    "call",
    [
        lambda: Task(toy_envs.ImageObservations, shape=(64, 64, 3)).make(1_000),
        lambda: Task(SmallBatchOnly).make(2**20, compile=False),
        lambda: marl.train(FaultyScenario, marl.MADDPG(), 8, num_envs=4, self_play=marl.SelfPlay(pool_size=10_000)),
    ],
    ids=["images", "scenario", "pool"],
)
@pytest.mark.medium
def test_allocation_above_available_memory_raises_usage_error(call, monkeypatch):
    low_memory = psutil.virtual_memory()._replace(available=5e7)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: low_memory)
    with pytest.raises(UsageError, match=r"(A batch|A pool) .* GB free\. (Lower|Decrease) .*num_envs"):
        call()
