"""Every bundled scenario, every MPE task and a sample of the other registered tasks trains with default options."""

import math

import pytest

import marl
from marl.envs.task import list_task_names

ALGORITHM = marl.MADDPG(hidden=(8,), batch_size=4, warmup_frames=4, updates_per_frame=0.5, buffer_size=50)
COMPLETE_PREFIXES = ("vmas/", "marl/", "pettingzoo/mpe/")
SAMPLED_TASKS = ("knights_archers_zombies", "sisl/pursuit", "gym/Pendulum-v1", "gym/CartPole-v1", "gym/FrozenLake-v1")
DEFAULT_TIER_TASKS = {
    "vmas/balance",  # Boxes and lines.
    "vmas/navigation",  # Lidar.
    "vmas/buzz_wire",  # Joints.
    "vmas/give_way",  # A velocity controller.
    "vmas/drone",  # Non-holonomic dynamics.
    "vmas/het_mass",  # A reset that is not verified.
    "vmas/flocking",  # An agent that the scenario controls.
    "vmas/simple_crypto",  # Several groups, and messages.
    "pettingzoo/mpe/simple_spread_v3",  # One group.
    "pettingzoo/mpe/simple_speaker_listener_v4",  # Groups with different spaces.
}
"""The VMAS and MPE tasks in `make test`, one for each feature. The others are marked slow."""


def select_tier(name):
    is_slow = name.startswith(("vmas/", "pettingzoo/mpe/")) and name not in DEFAULT_TIER_TASKS
    return pytest.mark.slow if is_slow else pytest.mark.medium


def generate_cases():
    for name in list_task_names():
        if name.startswith(COMPLETE_PREFIXES) or any(fragment in name for fragment in SAMPLED_TASKS):
            yield pytest.param(name, {}, marks=select_tier(name), id=name)
        if name.startswith("pettingzoo/mpe/"):
            tier = pytest.mark.medium if "simple_world_comm" in name else pytest.mark.slow
            yield pytest.param(name, {"continuous_actions": True}, marks=tier, id=f"{name}-continuous")
    for name in ("vmas/simple_world_comm", "marl/speaker_listener"):
        yield pytest.param(name, {"continuous_actions": False}, marks=pytest.mark.medium, id=f"{name}-discrete")
    multidiscrete = {"continuous_actions": False, "multidiscrete_actions": True}
    yield pytest.param("vmas/simple_reference", multidiscrete, marks=pytest.mark.medium, id="multidiscrete")
    yield pytest.param("vmas/football", {"dict_obs": True}, marks=pytest.mark.slow, id="dict_observations")


@pytest.mark.filterwarnings("ignore:Force limits")
@pytest.mark.parametrize(("name", "options"), list(generate_cases()))
def test_task_trains_with_finite_metrics(name, options):
    task = marl.Task(name, max_steps=4, **options)
    run = marl.train(task, ALGORITHM, frames=18, num_envs=2, yardsticks={}, progress=False)
    (record,) = run.metrics
    assert record["episodes"] >= 4
    for group in run.policies:
        assert math.isfinite(record[f"{group}/return"])
        assert math.isfinite(record[f"{group}/actor_loss"])
