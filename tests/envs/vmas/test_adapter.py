"""`VmasEnv`: specs, equivalence to plain VMAS, random streams, scripted policies and error messages."""

import random

import numpy as np
import pytest
import torch
import vmas
from vmas.simulator.core import Agent

import marl
from marl import Task, UsageError
from marl.envs.groups import group_agents
from tests.support.toy_scenarios import Counting, Duel, add_random_actions, get_done_mask


def test_groups_specs_and_batch_sizes():
    env = Task("vmas/simple_tag", max_steps=100, num_adversaries=2).make(5, seed=0, compile=False)
    assert env.groups == {"adversary": ["adversary_0", "adversary_1"], "agent": ["agent_0"]}
    assert not env.compiled
    action_spec = env.action_spec["adversary", "action"]
    assert action_spec.shape == (2, 2)
    assert action_spec.low.tolist() == [[-1, -1]] * 2
    assert action_spec.high.tolist() == [[1, 1]] * 2
    assert env.observation_spec["agent", "observation"].shape == (1, 12)

    data = env.step(add_random_actions(env, env.reset()))
    assert data.batch_size == (5,)
    assert data["adversary"].batch_size == data["next", "adversary"].batch_size == (5, 2)
    assert data["next", "adversary", "reward"].shape == (5, 2, 1)
    assert data["next", "terminated"].shape == data["next", "truncated"].shape == (5,)


def test_step_accepts_tensordict_with_only_actions():
    env = Task(Counting).make(3)
    env.reset()
    assert env.step(env.action_spec.rand(3))["next", "agent", "reward"].shape == (3, 2, 1)


def test_action_specs_have_scenario_bounds():
    def get_action_spec(name, group="agent", **options):
        return Task(f"vmas/{name}", **options).make().action_spec[group, "action"]

    assert get_action_spec("give_way").high.unique().tolist() == [0.5]
    assert get_action_spec("simple_speaker_listener", group="speaker").low.tolist() == [[-1, -1, 0, 0, 0]]
    assert get_action_spec("simple", continuous_actions=False).n == 9
    assert get_action_spec("simple_reference", continuous_actions=False, multidiscrete_actions=True).sizes == [3, 3, 10]


def test_rollout_equals_plain_vmas_with_same_seed():
    env = Task("vmas/balance").make(5, seed=3)
    reference = vmas.make_env("balance", 5, seed=3)
    data = env.reset()
    assert torch.equal(data["agent", "observation"], torch.stack(reference.reset(), 1))
    for _ in range(3):
        data = env.step(add_random_actions(env, data))
        observations, rewards, _, _ = reference.step(list(data["agent", "action"].unbind(1)))
        assert torch.equal(data["next", "agent", "observation"], torch.stack(observations, 1))
        assert torch.equal(data["next", "agent", "reward"].squeeze(-1), torch.stack(rewards, 1))


def test_envs_finish_independently_and_step_returns_terminal_observation():
    env = Task(Counting, max_steps=9, lengths=(3, 5, 7, 11)).make(4)
    data = env.reset()
    episode_ends = []
    for _ in range(10):
        next_data = env.step(add_random_actions(env, data))["next"]
        done = get_done_mask(data)
        for index in done.nonzero().flatten().tolist():
            observed_step = next_data["agent", "observation"][index, 0, 0].item()
            episode_ends.append((index, observed_step, next_data["terminated"][index].item()))
        data = env.reset(done)
        assert torch.equal(data["first"], done)
        assert torch.equal(data["agent", "observation"][~done], next_data["agent", "observation"][~done])
        assert (data["agent", "observation"][done, :, 0] == 0).all()
    assert sorted(episode_ends) == [*[(0, 3, True)] * 3, *[(1, 5, True)] * 2, (2, 7, True), (3, 9, False)]


def test_env_random_stream_is_isolated_from_global_generators_and_other_envs():
    def seed_global_generators():
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)

    def sample_global_generators():
        return torch.rand(()).item(), np.random.rand(), random.random()

    seed_global_generators()
    expected_samples = sample_global_generators()
    reference = Task("vmas/het_mass").make(2, seed=1)
    seed_global_generators()
    env = Task("vmas/het_mass").make(2, seed=1)
    Task("vmas/simple").make(2, seed=2).reset()
    assert (env.reset() == reference.reset()).all()
    assert env.world.agents[0].mass == reference.world.agents[0].mass
    assert sample_global_generators() == expected_samples


@pytest.mark.parametrize(
    ("agents", "expected_sizes"),
    [
        (["agent0", "agent1", "agent12"], {"agent": 3}),
        (["0", "1"], {"agent": 2}),
        (["red-0", "red-1", "blue.0", "blue #1"], {"red": 2, "blue": 2}),
        (["uav[0]", "uav[1]", "boat(0)"], {"uav": 2, "boat": 1}),
        (["team1_0", "team1_1", "team2_0"], {"team1": 2, "team2": 1}),
        (["state1", "state2"], {"state1": 1, "state2": 1}),
    ],
)
def test_agents_are_grouped_by_name_without_index(agents, expected_sizes):
    groups = group_agents(dict.fromkeys(agents))
    assert {name: len(members) for name, members in groups.items()} == expected_sizes


class MixedActionRanges(Counting):
    def make_world(self, batch_dim, device):
        world = super().make_world(batch_dim, device)
        world.add_agent(Agent("agent_2", u_range=2.0))
        return world


def test_agents_with_different_spaces_are_in_separate_groups():
    assert Task(MixedActionRanges).make().groups == {"agent_0": ["agent_0", "agent_1"], "agent_2": ["agent_2"]}
    with pytest.raises(UsageError, match="different spaces"):
        Task(MixedActionRanges, groups={"all": ["agent_0", "agent_1", "agent_2"]}).make()


def test_explicit_grouping_maps_observations_to_groups():
    grouping = {"b": ["agent_1"], "a": ["agent_0"]}
    env = Task(Counting, groups=grouping).make()
    assert env.groups == grouping
    assert torch.equal(env.reset()["b", "observation"][0, 0, 1:], env.world.agents[1].state.pos[0])


class IgnoresUnknownOptions(Counting):
    def make_world(self, batch_dim, device, **kwargs):
        return super().make_world(batch_dim, device, agents=kwargs.get("n_agents", 2))


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (
            lambda: Task("vmas/navigation", n_agent=3).make(),
            "vmas/navigation has no option 'n_agent'. Did you mean 'n_agents'",
        ),
        (lambda: Task("vmas/football", n_blue=3).make(), "no option 'n_blue'"),
        (lambda: Task(IgnoresUnknownOptions, n_agent=3).make(), "Did you mean 'n_agents'"),
        (lambda: Task(Counting, agent=3).make(), "Did you mean 'agents'"),
        (lambda: Task("vmas/balanse"), "Did you mean 'vmas/balance'"),
        (lambda: Task("vmas/balance", n_agents=1).make(), "rejects the options"),
        (lambda: Task("vmas/balance", max_steps=0), "max_steps must be"),
        (lambda: Task("vmas/balance").make(0), "num_envs must be"),
        (lambda: Task("vmas/balance").make(device="gpu"), "no device 'gpu'"),
        (lambda: Task("missing.py:Scenario"), "no file"),
        (lambda: Task(Counting()), "cannot be an instance"),
        (lambda: Task(Duel, continuous_actions=False).make().scripted("red"), "continuous_actions=True"),
        (lambda: Task(Duel, groups={"all": ["red_0", "blue_0"]}).make().scripted("all"), "Remove groups="),
    ],
)
def test_invalid_task_raises_usage_error(make_env, message):
    with pytest.raises(UsageError, match=message):
        make_env()


def test_invalid_action_or_mask_raises_usage_error():
    env = Task(Counting).make(3)
    data = env.reset()
    with pytest.raises(UsageError, match="needs an action for group 'agent'"):
        env.step(data)
    with pytest.raises(UsageError, match=r"must have shape \[3, 2, 2\]"):
        env.step(data.set(("agent", "action"), torch.zeros(3, 2, 1)))
    with pytest.raises(UsageError, match="holds 2, outside -1 to 1"):
        env.step(data.set(("agent", "action"), torch.full((3, 2, 2), 2.0)))
    with pytest.raises(UsageError, match="bool mask"):
        env.reset(torch.tensor([0, 1, 2]))


@pytest.mark.medium
def test_vmas_heuristic_policy_is_used_as_scripted_team():
    task = Task("vmas/balance", max_steps=60)
    random_return = marl.evaluate(task, "random", episodes=50).returns["agent"].mean()
    scripted_return = marl.evaluate(task, "scripted", episodes=50).returns["agent"].mean()
    assert scripted_return > random_return + 10


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.medium)])
def test_inference_mode_does_not_change_rollout(compile, interpreted):
    def run_rollout():
        env = Task(Counting, lengths=(2, 3)).make(np.int64(2), seed=np.int64(1), compile=compile)
        data = env.reset()
        for _ in range(5):
            data = env.step(data.set(("agent", "action"), torch.ones(2, 2, 2)))
            data = env.reset(get_done_mask(data))
        return data

    with torch.inference_mode():
        actual = run_rollout()
    assert (actual == run_rollout()).all()
