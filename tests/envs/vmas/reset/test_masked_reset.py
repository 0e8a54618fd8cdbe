"""A masked reset is equivalent to one-env resets of the masked envs, whichever method performs it."""

import pytest
import torch
from vmas.simulator.environment import Environment

from marl import Task
from tests.support.reset_scenarios import (
    SubclassedSpeakerListener,
    get_reset_rows,
    make_stepped_env,
    run_collection,
    run_random_steps,
)
from tests.support.toy_scenarios import Counting, add_random_actions

FIRST_OF_THREE_ENVS = torch.tensor([True, False, False])


# With two envs, the env axis has the same size as the axis of coordinates.
@pytest.mark.parametrize(
    ("name", "num_envs"),
    [
        ("dispersion", 2),
        *(
            pytest.param(name, 2, marks=pytest.mark.medium)
            for name in ("navigation", "balance", "buzz_wire", "ball_trajectory", "simple_speaker_listener")
        ),
        pytest.param("simple_speaker_listener", 3, marks=pytest.mark.medium),
        *(
            pytest.param(name, 3, marks=pytest.mark.slow)
            for name in ("navigation", "balance", "buzz_wire", "ball_trajectory", "dispersion")
        ),
    ],
)
def test_masked_reset_leaves_unmasked_envs_unchanged(name, num_envs):
    env = Task(f"vmas/{name}").make(num_envs, seed=1)
    reference = Task(f"vmas/{name}").make(num_envs, seed=1)
    data = env.reset()
    reference_data = reference.reset()
    mask = torch.arange(num_envs) == 0
    initial_observations = []
    for _ in range(4):
        actions = env.action_spec.rand(num_envs)
        actual = env.step(data.update(actions))["next"]
        expected = reference.step(reference_data.update(actions))["next"]
        assert (actual[~mask] == expected[~mask]).all()
        data = env.reset(mask)
        initial_observations.append(torch.cat([data[group, "observation"][0].flatten() for group in env.groups]))
    assert len(torch.stack(initial_observations).unique(dim=0)) == 4


@pytest.mark.medium
def test_masked_reset_reinitializes_reward_shaping_state():
    env = make_stepped_env(Task("vmas/navigation", shared_rew=False), num_envs=4)
    data = env.reset(torch.tensor([True, False, True, False]))
    next_agent_data = env.step(add_random_actions(env, data))["next", "agent"]
    goal_distance = data["agent", "observation"][..., 4:6].norm(dim=-1)
    next_goal_distance = next_agent_data["observation"][..., 4:6].norm(dim=-1)
    torch.testing.assert_close(next_agent_data["info", "pos_rew"], goal_distance - next_goal_distance)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("wind_flocking", marks=pytest.mark.medium),
        pytest.param("ball_passage", marks=pytest.mark.medium),
        pytest.param("joint_passage_size", marks=pytest.mark.slow),
        pytest.param("football", marks=pytest.mark.medium),
    ],
)
def test_verified_scenario_without_presampling_needs_no_one_env_reset(name, monkeypatch):
    env = Task(f"vmas/{name}").make(6, seed=1)
    reference = Task(f"vmas/{name}").make(6, seed=1)
    mask = torch.arange(6) < 4
    group = next(iter(env.groups))
    data = env.reset()
    reference.reset()
    monkeypatch.setattr(Environment, "_reset_at", None)
    for _ in range(3):
        actual = env.step(add_random_actions(env, data))["next", group, "reward"]
        expected = reference.step(data.exclude("next"))["next", group, "reward"]
        torch.testing.assert_close(actual[~mask], expected[~mask], atol=1e-4, rtol=1e-4)
        data = env.reset(mask)
        assert len(torch.stack([agent.state.pos[mask] for agent in env.world.agents], 1).unique(dim=0)) == 4
        assert not any(agent.state.vel[mask].any() for agent in env.world.agents)


class CountsEpisodes(Counting):
    def make_world(self, batch_dim, device):
        self.episode_counts = torch.zeros(batch_dim, 1)
        return super().make_world(batch_dim, device, lengths=(2, 3, 100))

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.episode_counts[get_reset_rows(env_index)] += 1

    def observation(self, agent):
        return self.episode_counts


def test_reset_that_increments_episode_counter_runs_once_per_episode():
    env = Task(CountsEpisodes).make(3)
    initial_counts = env.reset()["agent", "observation"][:, 0, 0]
    final_counts = run_random_steps(env, 12)["agent", "observation"][:, 0, 0]
    assert (final_counts - initial_counts).tolist() == [6, 4, 0]


class SamplesOncePerCall(Counting):
    def reset_world_at(self, env_index=None):
        self.world.agents[0].set_pos(torch.rand(2), env_index)


def test_sample_shared_in_full_reset_differs_between_masked_envs():
    env = make_stepped_env(Task(SamplesOncePerCall), num_envs=20)
    observations = env.reset(torch.arange(20) < 19)["agent", "observation"][:, 0]
    assert len(observations.unique(dim=0)) == 20


class CountsOneEnvResets(CountsEpisodes):
    def reset_world_at(self, env_index=None):
        if env_index is None:
            self.episode_counts.zero_()
        else:
            self.episode_counts[env_index] += 1


class ObservesPreviousLength(CountsEpisodes):
    def reset_world_at(self, env_index=None):
        rows = get_reset_rows(env_index)
        self.episode_counts[rows, 0] = torch.tensor(self.count.tolist())[rows]
        self.count[rows] = 0


@pytest.mark.parametrize("scenario", [CountsOneEnvResets, ObservesPreviousLength])
def test_one_env_reset_is_used_when_it_differs_from_full_reset(scenario):
    env = make_stepped_env(Task(scenario), num_envs=5)
    assert env.reset(torch.arange(5) < 4)["agent", "observation"][:, 0].flatten().tolist() == [1, 1, 1, 1, 0]


class CountsLongEpisodes(CountsEpisodes):
    def reset_world_at(self, env_index=None):
        if env_index is not None and self.count[env_index] >= 5:
            self.episode_counts[env_index] += 1
        Counting.reset_world_at(self, env_index)


def test_initial_state_cache_is_disabled_when_reset_reads_episode_state():
    env = Task(CountsLongEpisodes).make(3)
    data = env.reset()
    for _ in range(6):
        env.step(add_random_actions(env, data))
    assert env.reset(FIRST_OF_THREE_ENVS)["agent", "observation"][:, 0, 0].tolist() == [1, 0, 0]


class RareEventCurriculum(Counting):
    """An env's level rises after an episode that ends at the origin, which trial episodes would never show."""

    def make_world(self, batch_dim, device, rule, counts_episodes):
        self.rule = rule
        self.counts_episodes = counts_episodes
        self.level = torch.zeros(batch_dim)
        self.episode_counts = torch.zeros(batch_dim)
        self.distance = torch.zeros(batch_dim)
        return super().make_world(batch_dim, device)

    def reset_world_at(self, env_index=None):
        if env_index is None:
            self.level = torch.zeros_like(self.level)
        else:
            margin = 1e-3 - self.distance[env_index]
            self.level[env_index] += margin > 0 if self.rule == "compare" else 1e3 * margin.relu()
        if self.counts_episodes:
            self.episode_counts = self.episode_counts + 1
        super().reset_world_at(env_index)

    def post_step(self):
        self.distance = self.world.agents[0].state.pos.norm(dim=-1)


@pytest.mark.medium
@pytest.mark.parametrize("counts_episodes", [False, True])
@pytest.mark.parametrize("rule", ["compare", "clamp"])
def test_curriculum_that_depends_on_rare_event_advances(rule, counts_episodes):
    env = Task(RareEventCurriculum, rule=rule, counts_episodes=counts_episodes).make(3)
    data = env.reset()
    for _ in range(2):
        env.world.agents[0].set_pos(torch.zeros(3, 2), batch_index=None)
        env.step(data.set(("agent", "action"), torch.zeros(3, 2, 2)))
        data = env.reset(FIRST_OF_THREE_ENVS)
    assert env.scenario.level.tolist() == pytest.approx([2, 0, 0])


class StartsAtEnvIndex(Counting):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        rows = get_reset_rows(env_index)
        self.count[rows] = torch.arange(self.world.batch_dim).float()[rows]


def test_initial_state_may_depend_on_env_index():
    env = make_stepped_env(Task(StartsAtEnvIndex), num_envs=5)
    for _ in range(40):
        assert env.reset(torch.arange(5) > 0)["agent", "observation"][1:, 0, 0].tolist() == [1, 2, 3, 4]


class ShufflesAgents(Counting):
    def make_world(self, batch_dim, device):
        return super().make_world(batch_dim, device, agents=3)

    def reset_world_at(self, env_index=None):
        self.order = [self.world.agents[index] for index in torch.randperm(3).tolist()]
        for index, agent in enumerate(self.order):
            agent.set_pos(torch.full((2,), float(index)), env_index)


def test_reset_that_shuffles_entities_leaves_unmasked_envs_unchanged():
    env = Task(ShufflesAgents).make(3)
    expected = env.reset()["agent", "observation"][1:]
    for _ in range(6):
        assert torch.equal(env.reset(FIRST_OF_THREE_ENVS)["agent", "observation"][1:], expected)
        assert torch.equal(torch.stack([agent.state.pos for agent in env.world.agents], 1)[1:], expected[..., 1:])


class SharedWind(Counting):
    """The full reset samples one wind for all envs, which the one-env reset keeps."""

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        if env_index is None:
            self.wind = torch.rand(1, 1).repeat(self.world.batch_dim, 1)

    def observation(self, agent):
        return self.wind


def test_masked_reset_keeps_shared_sample_of_latest_full_reset():
    env = Task(SharedWind).make(4)
    for _ in range(3):
        wind = env.reset()["agent", "observation"]
        assert torch.equal(env.reset(torch.arange(4) < 2)["agent", "observation"], wind)


@pytest.mark.medium
def test_inherited_goal_reset_samples_new_goal_when_all_envs_finish():
    env = make_stepped_env(Task(SubclassedSpeakerListener, max_steps=1))
    goals = {tuple(run_random_steps(env, 1)["speaker", "observation"][0, 0].tolist()) for _ in range(15)}
    assert len(goals) == 3


class SharedGoal(Counting):
    """Only the full reset samples `goal`. With `has_curriculum`, only the one-env reset increments `level`."""

    def make_world(self, batch_dim, device, has_curriculum=False):
        self.has_curriculum = has_curriculum
        return super().make_world(batch_dim, device, agents=1)

    def reset_world_at(self, env_index=None):
        if env_index is None:
            self.goal = torch.rand(()).item()
            self.level = 0
        elif self.has_curriculum:
            self.level += 1
        env_count = self.world.batch_dim if env_index is None else 1
        self.world.agents[0].set_pos(torch.rand(2).expand(env_count, 2), env_index)

    def reward(self, agent):
        return agent.state.pos[:, 0] - self.goal

    def observation(self, agent):
        return agent.state.pos


@pytest.mark.parametrize(("has_curriculum", "goal_count", "level"), [(False, 4, 0), (True, 1, 12)])
def test_full_reset_resamples_shared_goal_unless_it_would_restart_curriculum(has_curriculum, goal_count, level):
    env = Task(SharedGoal, has_curriculum=has_curriculum).make(3)
    env.reset()
    goals = set()
    for _ in range(4):
        env.step(env.action_spec.rand(3))
        observations = env.reset(torch.ones(3, dtype=torch.bool))["agent", "observation"]
        goals.add(env.scenario.goal)
        assert len(observations.unique(dim=0)) == 3
    assert len(goals) == goal_count
    assert env.scenario.level == level
    assert ("runs only once" if has_curriculum else "also runs when all envs finish") in env.describe_reset()


class BrokenOneEnvReset(Counting):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.world.agents[0].set_vel(torch.zeros(self.world.batch_dim, 2), env_index)


@pytest.mark.medium
@pytest.mark.parametrize("compile", [False, True])
def test_broken_one_env_reset_raises_only_if_episode_lengths_differ(compile, interpreted, caplog):
    run = run_collection(Task(BrokenOneEnvReset, max_steps=3), frames=48, compile=compile)
    assert [record["length"] for record in run.metrics] == [3, 3]
    assert sum("one-env reset raises RuntimeError" in message for message in caplog.messages) == 1
    with pytest.raises(RuntimeError, match="expand"):
        run_collection(Task(BrokenOneEnvReset, lengths=(2, 3)), frames=48, compile=compile)
