"""Task lookup by name, and the environments that PettingZoo and Gymnasium ship."""

import importlib.util
import subprocess
import sys

import gymnasium
import pettingzoo
import pytest
import torch

from marl.envs.task import Task, list_task_names
from marl.errors import UsageError
from marl.rng import derive_seed
from tests.support import toy_envs
from tests.support.toy_envs import CountingEnv, collect_random_steps

MPE_TASK_NAMES = [name for name in list_task_names() if name.startswith("pettingzoo/mpe/")]


def test_task_names_cover_every_library_and_exclude_turn_based_games():
    names = list_task_names()
    assert {"vmas/balance", "pettingzoo/mpe/simple_spread_v4", "gym/CartPole-v1"} <= set(names)
    assert not [name for name in names if "tictactoe" in name]


@pytest.mark.parametrize(
    "short_name", ["mpe/simple_spread_v4", "simple_spread_v4", "simple_spread-v4", "simple_spread"]
)
def test_short_name_resolves_to_the_full_name(short_name):
    assert Task(f"pettingzoo/{short_name}").name == "pettingzoo/mpe/simple_spread_v4"


def test_ambiguous_short_name_raises_usage_error(monkeypatch):
    spec = pettingzoo.EnvSpec("mine/simple_spread_v4", CountingEnv)
    monkeypatch.setitem(pettingzoo.parallel_registry, spec.id, spec)
    with pytest.raises(UsageError, match=r"ambiguous.*pettingzoo/mine/simple_spread_v4"):
        Task("pettingzoo/simple_spread_v4")


@pytest.mark.medium
@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("name", MPE_TASK_NAMES)
def test_adapted_mpe_env_matches_the_original(name, continuous):
    env = Task(name, continuous_actions=continuous, max_steps=4).make(2, seed=7)
    unwrapped_env = pettingzoo.make("parallel", name.removeprefix("pettingzoo/"), continuous_actions=continuous)
    unwrapped_env.reset(seed=derive_seed(7, 1, 0))
    slots = [(agent, group, slot) for group, agents in env.groups.items() for slot, agent in enumerate(agents)]
    for data in collect_random_steps(env, 4):
        actions = {agent: data[group, "action"][1, slot].numpy().copy() for agent, group, slot in slots}
        observations, rewards, *_ = unwrapped_env.step(actions)
        assert data["next", "state"][1, 0].tolist() == unwrapped_env.state().tolist()
        for agent, group, slot in slots:
            assert data["next", group, "observation"][1, slot].tolist() == observations[agent].tolist()
            assert data["next", group, "reward"][1, slot].item() == pytest.approx(rewards[agent], rel=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "horizon"),
    [
        ("pettingzoo/simple_v3", {}, 25),
        ("pettingzoo/simple_v3", {"max_steps": 40}, 40),
        ("pettingzoo/simple_v3", {"max_cycles": 30}, 30),
        ("pettingzoo/simple_v3", {"max_cycles": 6, "max_steps": 9}, 6),
        ("pettingzoo/rps_v2", {"max_steps": 20}, 20),
        ("pettingzoo/pursuit_v6", {"max_steps": 3}, 3),
        ("pettingzoo/knights_archers_zombies_v11", {"max_steps": 3}, 3),
        ("gym/Pendulum-v1", {}, 200),
        ("gym/Pendulum-v1", {"max_steps": 210}, 210),
    ],
)
@pytest.mark.medium
def test_max_steps_equals_the_actual_episode_length(name, options, horizon):
    with Task(name, **options).make() as env:
        truncated = torch.cat([data["next", "truncated"] for data in collect_random_steps(env, horizon)])
    assert env.max_steps == horizon
    assert truncated.tolist() == [False] * (horizon - 1) + [True]


def test_max_steps_is_passed_to_a_time_limit_parameter():
    steps = collect_random_steps(Task(lambda max_cycles=2: CountingEnv(length=max_cycles), max_steps=4).make(), 4)
    assert steps[-1]["next", "agent", "observation"][0, 0] == 4


def test_registered_time_limit_is_extended_under_a_frame_skip():
    task = Task(lambda: gymnasium.wrappers.MaxAndSkipObservation(gymnasium.make("Pendulum-v1"), 4), max_steps=8)
    assert [data["next", "truncated"].item() for data in collect_random_steps(task.make(), 8)] == [False] * 7 + [True]


SHARED_ENV = CountingEnv()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("pettingzoo/mpe/simple_spread_v3", {}, "Did you mean 'pettingzoo/mpe/simple_spread_v4'"),
        ("gym/Cartpole-v1", {}, "Did you mean 'gym/CartPole-v1'"),
        ("CartPole-v1", {}, "Did you mean 'gym/CartPole-v1'"),
        ("gym/no_such_module:Env-v0", {}, "needs the module 'no_such_module'"),
        ("pettingzoo/tictactoe_v3", {}, "turn-based"),
        ("pettingzoo/simple_spread_v4", {"local_ration": 1}, "no option 'local_ration'. Did you mean 'local_ratio'"),
        ("pettingzoo/pursuit_v6", {"n_evader": 1}, "Did you mean 'n_evaders'"),
        ("gym/Pendulum-v1", {"gg": 1}, "no option 'gg'. Did you mean 'g'"),
        (CountingEnv, {"lenght": 1}, "Did you mean 'length'"),
        (lambda size: CountingEnv(size), {}, "missing a required argument: 'size'"),
        (CountingEnv(), {}, "cannot be an instance"),
        (lambda: SHARED_ENV, {}, "same env each time"),
        (dict, {}, "must return a PettingZoo or Gymnasium env, not a dict"),
        (toy_envs.ToyEnv, {"agents": 0}, "no possible_agents"),
    ],
)
def test_invalid_source_or_option_raises_with_a_hint(source, options, message):
    with pytest.raises(UsageError, match=message):
        Task(source, **options).make(2)


def test_missing_package_error_has_the_install_command(monkeypatch):
    spec = pettingzoo.EnvSpec("sisl/uninstalled_v0", "no_such_module:env")
    monkeypatch.setitem(pettingzoo.parallel_registry, spec.id, spec)
    with pytest.raises(UsageError, match=r'no_such_module.*pip install "pettingzoo\[sisl\]"'):
        Task("pettingzoo/uninstalled_v0").make()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(pettingzoo, "aec_registry", {})
    monkeypatch.setattr(pettingzoo, "parallel_registry", {})
    with pytest.raises(UsageError, match=r"pip install .*\[mpe\]"):
        Task("pettingzoo/simple_spread_v4")


def test_from_json_rebuilds_only_registered_tasks():
    for task in (Task("pettingzoo/simple_tag_v4", max_steps=7, num_good=2), Task("gym/Pendulum")):
        assert repr(Task.from_json(task.to_json())) == repr(task)
    stored = Task(CountingEnv).to_json()
    for name in ("CountingEnv", "gym", "gym/this:Env-v0", f"{toy_envs.__file__}:CountingEnv"):
        with pytest.raises(UsageError, match="pass the task again"):
            Task.from_json(stored | {"name": name})
    assert "this" not in sys.modules


@pytest.mark.slow
def test_vmas_task_imports_neither_pettingzoo_nor_gymnasium():
    script = (
        "import sys; from marl.envs.task import Task; Task('vmas/balance').make().reset();"
        "print({'pettingzoo', 'gymnasium'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
