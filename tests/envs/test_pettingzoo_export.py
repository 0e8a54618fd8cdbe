"""`to_pettingzoo`: tasks as PettingZoo environments."""

import pytest
from pettingzoo.test import parallel_api_test, parallel_seed_test

from marl.envs.pettingzoo_export import to_pettingzoo
from marl.envs.task import Task, list_task_names
from marl.errors import UsageError
from tests.support.toy_envs import (
    DeadAgents,
    ImageObservations,
    LateArrival,
    NestedActions,
    XorObservations,
    collect_random_steps,
)

TASKS = [
    Task("vmas/simple_tag", max_steps=5),
    Task("vmas/simple_speaker_listener", max_steps=5, continuous_actions=False),
    Task("vmas/balance", max_steps=5, continuous_actions=False, multidiscrete_actions=True),
    *(Task(name, max_steps=5) for name in list_task_names() if name.startswith("marl/")),
    Task("pettingzoo/simple_spread_v4", max_steps=5),
    Task("gym/FrozenLake-v1"),
    Task(DeadAgents, truncated=["agent_1"]),
    *map(Task, (LateArrival, XorObservations, ImageObservations)),
]


@pytest.mark.filterwarnings("error::UserWarning:pettingzoo")
@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
@pytest.mark.medium
def test_exported_env_passes_the_pettingzoo_api_and_seed_tests(task):
    parallel_api_test(to_pettingzoo(task), num_cycles=12)
    parallel_seed_test(lambda: to_pettingzoo(task), num_cycles=12)
    env = to_pettingzoo(task)
    observations, _ = env.reset()
    assert observations
    assert all(env.observation_space(agent).contains(observation) for agent, observation in observations.items())


def test_exported_env_steps_like_the_task():
    task = Task("vmas/simple_tag", max_steps=3)
    marl_env = task.make(1, seed=5)
    pettingzoo_env = to_pettingzoo(task)
    pettingzoo_env.reset(seed=5)
    slots = {agent: (group, slot) for group, agents in marl_env.groups.items() for slot, agent in enumerate(agents)}
    for data in collect_random_steps(marl_env, 3):
        actions = {agent: data[group, "action"][0, slot].numpy() for agent, (group, slot) in slots.items()}
        observations, rewards, terminated, truncated, _ = pettingzoo_env.step(actions)
        for agent, (group, slot) in slots.items():
            assert observations[agent].tolist() == data["next", group, "observation"][0, slot].tolist()
            assert rewards[agent] == data["next", group, "reward"][0, slot].item()
    assert all(truncated.values())
    assert not any(terminated.values())
    assert not pettingzoo_env.agents
    with pytest.raises(UsageError, match="episode is over"):
        pettingzoo_env.step({})


def test_agent_departures_and_action_masks_survive_a_round_trip():
    env = Task(lambda: to_pettingzoo(Task(DeadAgents, masks="observation", truncated=["agent_1"]))).make(2)
    steps = collect_random_steps(env, 9)
    assert sum(data["next", "agent", "reward"][0, :, 0] for data in steps).tolist() == [2, 10, 27]
    assert sum(data["next", "agent", "alive"][0].int() for data in steps).tolist() == [1, 5, 8]


def test_nested_actions_reach_the_env():
    env = to_pettingzoo(NestedActions)
    observations, _ = env.reset()
    bits = {agent: int(observation[0]) for agent, observation in observations.items()}
    optimal_actions = {
        agent: {"move": [bit - 0.5] * 2, "signal": {"0": bit, "1": [bit] * 2}} for agent, bit in bits.items()
    }
    assert env.step(optimal_actions)[1] == {"agent_0": 3, "agent_1": 3}


def test_global_state_is_exported():
    mpe_env = to_pettingzoo("pettingzoo/simple_spread_v4")
    mpe_env.reset()
    assert mpe_env.state_space.contains(mpe_env.state())
