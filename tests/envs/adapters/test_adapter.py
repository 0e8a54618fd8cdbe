"""`AdaptedEnv`: episode ends, agents that leave and join, action masks, infos and seeds."""

import random
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from pettingzoo.utils import BaseWrapper, parallel_to_aec

import marl
from marl.envs.task import Task
from marl.errors import UsageError
from tests.support.toy_envs import (
    CountingEnv,
    CountingGym,
    DeadAgents,
    GlobalRngEnv,
    LateArrival,
    MaskedActions,
    ToyEnv,
    collect_random_steps,
    set_random_actions,
)

# The workers of `AsyncVectorEnv` are forked, because with any other start method each would import torch.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def make_vector_source(mode, wrapped):
    def build_env(num_envs=3, **options):
        env = SyncVectorEnv([partial(CountingGym, **options)] * num_envs, autoreset_mode=mode)
        return VectorWrapper(env) if wrapped else env

    return build_env


COUNTING_SOURCES = {
    "parallel": CountingEnv,
    "aec": lambda **options: BaseWrapper(parallel_to_aec(CountingEnv(**options))),
    "gym": CountingGym,
    "async": lambda **options: AsyncVectorEnv([partial(CountingGym, **options)] * 2, context="fork"),
    **{
        f"{mode.value}-{wrapped}": make_vector_source(mode, wrapped)
        for mode in AutoresetMode
        for wrapped in (False, True)
    },
}


def stack_key(steps, *key):
    return torch.stack([data[key] for data in steps])


@pytest.mark.parametrize("ending", ["truncated", "terminated", "both"])
@pytest.mark.parametrize("source", COUNTING_SOURCES)
def test_episode_end_has_the_final_observation_and_no_autoreset_step(source, ending):
    with Task(COUNTING_SOURCES[source], ending=ending).make(3) as env:
        steps = collect_random_steps(env, 10)
    assert stack_key(steps, "agent", "observation")[:, 2, 0, 0].tolist() == [0, 1, 2, 3, 4] * 2
    assert stack_key(steps, "next", "agent", "observation")[:, 2, 0, 0].tolist() == [1, 2, 3, 4, 5] * 2
    assert (stack_key(steps, "next", "agent", "reward") == 1).all()
    assert stack_key(steps, "first")[:, 0].tolist() == [True, False, False, False, False] * 2
    for flag in ("terminated", "truncated"):
        assert stack_key(steps, "next", flag)[:, 1].tolist() == ([False] * 4 + [ending in (flag, "both")]) * 2


@pytest.mark.parametrize("source", COUNTING_SOURCES)
def test_masked_reset_leaves_other_envs_unchanged(source):
    with Task(COUNTING_SOURCES[source]).make(3) as env:
        collect_random_steps(env, 2)
        data = env.reset(torch.tensor([False, True, False]))
        assert data["agent", "observation"][:, 0, 0].tolist() == [2, 0, 2]
        assert env.step(set_random_actions(env, data))["next", "agent", "observation"][:, 0, 0].tolist() == [3, 1, 3]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_wrapped_vector_env_of_fixed_size_uses_only_its_first_env(mode):
    def build_env():
        return VectorWrapper(SyncVectorEnv([CountingGym, partial(CountingGym, length=2)], autoreset_mode=mode))

    with pytest.warns(UserWarning, match="num_envs parameter"):
        steps = collect_random_steps(Task(build_env).make(3), 10)
    assert stack_key(steps, "next", "agent", "observation")[:, 1, 0, 0].tolist() == [1, 2, 3, 4, 5] * 2
    assert stack_key(steps, "next", "agent", "info", "count")[:, 1, 0].tolist() == [1, 2, 3, 4, 5] * 2


def test_native_vector_env_has_no_autoreset_step():
    steps = collect_random_steps(Task(lambda num_envs: gymnasium.make_vec("CartPole-v1", num_envs)).make(3), 60)
    assert stack_key(steps, "next", "terminated").any()
    assert (stack_key(steps, "next", "agent", "reward") == 1).all()


def test_finished_env_stays_done_until_reset():
    env = Task(CountingEnv, length=1, ending="terminated").make(2)
    env.step(set_random_actions(env, env.reset()))
    next_data = env.step(set_random_actions(env, env.observe()))["next"]
    assert next_data["terminated"].all()
    assert not next_data["agent", "alive"].any()
    assert not next_data["agent", "reward"].any()


@pytest.mark.parametrize("masks", [None, "observation", "info"])
def test_terminated_agents_become_inactive(masks):
    env = Task(DeadAgents, masks=masks).make(2)
    steps = collect_random_steps(env, 9)
    alive = stack_key(steps, "agent", "alive")[:, 1]
    assert alive.sum(0).tolist() == [2, 5, 9]
    assert stack_key(steps, "next", "agent", "alive")[:, 1].sum(0).tolist() == [1, 4, 8]
    assert stack_key(steps, "next", "agent", "reward")[:, 1].sum(0).flatten().tolist() == [2, 10, 27]
    assert stack_key(steps, "next", "terminated")[:, 1].tolist() == [False] * 8 + [True]
    assert not stack_key(steps, "next", "truncated").any()
    assert stack_key(steps, "next", "agent", "observation")[:, 1, 0, 0].tolist() == [1, 2] + [0] * 7
    assert not stack_key(steps, "agent", "observation")[:, 1][~alive].any()
    assert ("action_mask" in env.observation_spec["agent"]) == bool(masks)
    if masks:
        action_masks = stack_key(steps, "agent", "action_mask")[:, 1]
        assert action_masks[:, 2].tolist() == [[action != step % 3 for action in range(3)] for step in range(9)]
        assert action_masks[~alive].all()
        assert steps[1]["next", "agent", "action_mask"][:, 0].all()


def test_truncated_agent_is_alive_under_next_and_then_inactive():
    steps = collect_random_steps(Task(DeadAgents, masks="info", truncated=["agent_0", "agent_2"]).make(2), 10)
    assert stack_key(steps, "agent", "alive")[:9, 0].sum(0).tolist() == [2, 5, 9]
    assert stack_key(steps, "next", "agent", "alive")[:9, 0].sum(0).tolist() == [2, 4, 9]
    assert steps[1]["next", "agent", "observation"][0, 0] == 2
    assert steps[2]["agent", "observation"][0, 0] == 0
    assert steps[8]["next", "truncated"].all()
    assert not steps[8]["next", "terminated"].any()
    assert steps[9]["agent", "alive"].all()


def test_masked_reset_keeps_truncated_agents_of_other_envs_inactive():
    env = Task(DeadAgents, truncated=["agent_0"]).make(2)
    collect_random_steps(env, 2)
    assert env.reset(torch.tensor([True, False]))["agent", "alive"].tolist() == [[True] * 3, [False, True, True]]


def test_joining_agent_becomes_active_in_its_slot():
    steps = collect_random_steps(Task(LateArrival).make(2), 6)
    assert stack_key(steps, "agent", "alive")[:, 0].T.int().tolist() == [[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1]]
    assert stack_key(steps, "next", "agent", "reward")[:, 0].sum(0).flatten().tolist() == [4, 4]
    assert stack_key(steps, "next", "terminated")[:, 0].tolist() == [False] * 5 + [True]


def test_random_actions_respect_the_mask_and_step_does_not_enforce_it():
    env = Task(MaskedActions).make(4)
    assert (stack_key(collect_random_steps(env, 20), "agent", "action_mask").sum(-1) == 3).all()
    data = env.observe()
    data["agent", "action"] = data["agent", "action_mask"].int().argmin(-1)
    with pytest.raises(ValueError, match="invalid action"):
        env.step(data)


def test_mask_that_first_appears_after_reset_raises_usage_error():
    class LateMask(CountingEnv):
        def info(self, agent):
            return {"action_mask": [1, 0]} if self.steps else {}

    with pytest.raises(UsageError, match=r"agent_0.*action_mask.*first reset"):
        collect_random_steps(Task(LateMask).make(), 1)


@pytest.mark.parametrize("source", [CountingEnv, CountingGym])
def test_max_steps_truncates_the_episode(source):
    env = Task(source, max_steps=3).make(2)
    steps = collect_random_steps(env, 6)
    assert env.max_steps == 3
    assert Task(source).make().max_steps is None
    assert stack_key(steps, "next", "truncated")[:, 0].tolist() == [False, False, True] * 2
    assert not stack_key(steps, "next", "terminated").any()
    assert steps[2]["next", "agent"].get("alive", torch.tensor(True)).all()


def test_numeric_infos_are_nan_where_they_are_missing():
    class SporadicInfo(CountingEnv):
        def info(self, agent):
            return {"won": True, "gap": np.array(0.5), "text": "a"} if (agent, self.steps) == ("agent_1", 2) else {}

    steps = collect_random_steps(Task(SporadicInfo).make(3), 3)
    assert "info" not in steps[0]["next", "agent"]
    info = steps[1]["next", "agent", "info"]
    assert {name: value[2].nan_to_num(-1).tolist() for name, value in info.items()} == {
        "won": [-1, 1],
        "gap": [-1, 0.5],
    }
    assert steps[2]["next", "agent", "info", "won"].isnan().all()


def test_next_state_is_read_before_the_reset():
    class Stateful(CountingEnv):
        state_space = gymnasium.spaces.Box(0, 50, (3,))

        def state(self):
            return np.full(3, 10.0 * self.steps)

    steps = collect_random_steps(Task(Stateful).make(2), 6)
    assert steps[0]["state"].shape == (2, 1, 3)
    assert stack_key(steps, "next", "state")[:, 0, 0, 0].tolist() == [10, 20, 30, 40, 50, 10]
    assert steps[5]["state"].sum() == 0


def test_agents_are_grouped_by_space_or_explicitly():
    class DifferentSpaces(ToyEnv):
        def action_space(self, agent):
            return gymnasium.spaces.Discrete(3 if agent == "agent_1" else 2)

    assert Task(DifferentSpaces, agents=3).make().groups == {"agent_0": ["agent_0", "agent_2"], "agent_1": ["agent_1"]}
    steps = collect_random_steps(Task(DeadAgents, groups={"a": ["agent_2", "agent_0"], "b": ["agent_1"]}).make(), 1)
    assert steps[0]["next", "a", "reward"].flatten().tolist() == [3, 1]


def test_global_generators_are_seeded_and_restored():
    def collect_observations(seed):
        env = Task(GlobalRngEnv).make(3, seed)
        data = env.reset()
        data["agent", "action"] = torch.zeros(3, 2, dtype=torch.int64)
        return torch.cat([data["agent", "observation"], env.step(data)["next", "agent", "observation"]])[..., :3]

    def get_global_rng_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    initial_states = get_global_rng_states()
    observations = collect_observations(0)
    other_observations = collect_observations(1)
    assert get_global_rng_states() == initial_states
    assert torch.equal(observations, collect_observations(0))
    assert len(torch.cat([observations, other_observations])[..., 0].unique()) == 24


@pytest.mark.parametrize("num_envs", [2, 3])
def test_resumed_env_uses_new_episode_seeds(num_envs):
    task = Task("gym/CartPole-v1")
    env = task.make(2)
    initial_observations = [env.reset()["agent", "observation"] for _ in range(3)]
    resumed = task.make(num_envs)
    assert resumed.load_state_dict(env.state_dict()) is False
    resumed_observations = resumed.reset()["agent", "observation"]
    assert len(torch.cat([*initial_observations, resumed_observations]).unique(dim=0)) == 6 + num_envs
    assert torch.equal(resumed_observations[:2], env.reset()["agent", "observation"])


@pytest.mark.parametrize("autoreset_mode", gymnasium.vector.AutoresetMode)
def test_vector_env_with_a_list_of_infos_reports_the_first_info(autoreset_mode):
    def make_env():
        vector_env = gymnasium.vector.SyncVectorEnv([CountingGym], autoreset_mode=autoreset_mode)
        return gymnasium.wrappers.vector.DictInfoToList(vector_env)

    steps = collect_random_steps(Task(make_env).make(2), 6)
    assert [data["next", "agent", "info", "count"][0].item() for data in steps] == [1, 2, 3, 4, 5, 1]
    assert [data["next", "agent", "observation"][0].item() for data in steps] == [1, 2, 3, 4, 5, 1]


def test_integer_agent_ids_form_one_group():
    class Numbered(CountingEnv):
        def __init__(self):
            super().__init__()
            self.possible_agents = [0, 1]

    env = Task(Numbered).make()
    assert env.groups == {"agent": ["0", "1"]}
    assert collect_random_steps(env, 1)[0]["next", "agent", "reward"].flatten().tolist() == [1, 1]


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_all_agents_flag_ends_a_pettingzoo_episode(ending):
    class FlagsAllAgents(CountingEnv):
        def step(self, actions):
            observations, rewards, *_, infos = super().step(actions)
            flags = ({"__all__": self.steps == 3 and name == ending} for name in ("terminated", "truncated"))
            return observations, rewards, *flags, infos

    dataset = marl.record(FlagsAllAgents, "random", episodes=1)
    assert dataset.columns["next", ending].tolist() == [False, False, True]
