"""Masked resets from pre-sampled initial states: diversity, shared samples, invalidation and deep caches."""

import pytest
import torch

from marl import Task
from marl.envs.vmas.reset import initial_state_cache
from marl.envs.vmas.reset.masked_reset import MaskedResetter
from tests.support.reset_scenarios import make_stepped_env, run_collection
from tests.support.toy_scenarios import Counting, add_random_actions

DEEP_CACHE_DEPTH = 30


@pytest.fixture(autouse=True)
def require_presampling(monkeypatch):
    """Make the other two reset methods fail."""
    monkeypatch.setattr(MaskedResetter, "_run_one_env_resets", None)
    monkeypatch.setattr(MaskedResetter, "_reset_verified_scenario", None)


@pytest.fixture
def deep_cache(monkeypatch):
    """Use cache sizes like those on a GPU."""
    monkeypatch.setattr(initial_state_cache, "get_cache_sizes", lambda *_: (DEEP_CACHE_DEPTH, DEEP_CACHE_DEPTH // 2))


def recompute_observations(env):
    """Return the scenario's observations of the live simulator, as opposed to the cached ones."""
    return env._agent_mapping.observe(env._simulator)


def count_unique_rows(tensor):
    return len(tensor.unique(dim=0))


@pytest.mark.parametrize(
    "name",
    [
        "simple_speaker_listener",
        pytest.param("simple_reference", marks=pytest.mark.medium),
        pytest.param("simple_push", marks=pytest.mark.slow),
        pytest.param("simple_adversary", marks=pytest.mark.slow),
    ],
)
def test_masked_reset_keeps_goal_shared_by_batch(name):
    env = Task(f"vmas/{name}").make(4, seed=2)
    reference = Task(f"vmas/{name}").make(4, seed=2)
    data = env.reset()
    reference.reset()
    mask = torch.arange(4) < 2
    for _ in range(12):
        env.step(add_random_actions(env, data))
        reference.step(data)
        data = env.reset(mask)
        for key, observation in recompute_observations(env).items():
            assert torch.equal(data[key][mask], observation[mask])
            assert torch.equal(data[key][~mask], reference.observe()[key][~mask])


def test_envs_reset_together_get_different_entity_permutations():
    env = Task("vmas/ball_trajectory").make(64)
    env.reset()
    env.reset(torch.arange(64) > 0)
    first_x, second_x = (agent.state.pos[1:, 0] for agent in env.world.agents)
    assert 0.1 < (first_x < second_x).float().mean() < 0.9


@pytest.mark.parametrize("num_envs", [2, pytest.param(50, marks=pytest.mark.medium)])
def test_noise_shared_in_full_reset_is_sampled_per_env_in_masked_reset(num_envs):
    env = make_stepped_env(Task("vmas/give_way"), num_envs=num_envs)
    mask = torch.arange(num_envs) > 0
    agent = env.world.agents[1]
    offsets = []
    for _ in range(10):
        env.reset(mask)
        offsets.append(agent.state.pos[mask] - torch.tensor([2.0, 0.0]))
        torch.testing.assert_close(agent.shaping[mask], (agent.state.pos - agent.goal.state.pos)[mask].norm(dim=1))
    assert count_unique_rows(torch.cat(offsets)) == 10 * (num_envs - 1)
    assert 0.01 < torch.cat(offsets).abs().max() <= 0.02


@pytest.mark.medium
def test_initial_states_are_presampled_before_and_after_first_step():
    env = Task("vmas/navigation", n_agents=2).make(6)
    mask = torch.arange(6) < 3
    reset_results = [env.reset(), env.reset(mask)]
    env.step(add_random_actions(env, env.observe()))
    reset_results += [env.reset(mask), env.reset(mask)]
    assert count_unique_rows(torch.stack(reset_results)["agent", "observation"][:, mask].flatten(0, 1)) == 12


def test_change_to_scenario_attribute_invalidates_cache():
    env = Task("vmas/navigation", n_agents=1).make(3)
    env.reset()
    env.reset(torch.tensor([True, False, False]))
    env.scenario.world_spawning_x = 1e-3
    assert env.reset(torch.tensor([False, True, False]))["agent", "observation"][1, 0, 0].abs() <= 1e-3


class ConfiguredStart(Counting):
    def make_world(self, batch_dim, device, config):
        self.config = config
        return super().make_world(batch_dim, device, lengths=(1,))

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.world.agents[0].set_pos(torch.full((2,), self.config["start"]), env_index)

    def info(self, agent):
        return {"start": self.world.agents[0].state.pos[:, 0].round()}


@pytest.mark.medium
@pytest.mark.parametrize("compile", [False, True])
def test_change_to_option_in_callback_invalidates_cache(compile, interpreted):
    config = {"start": 0.0}

    def increase_start(*_):
        config["start"] += 6

    run = run_collection(Task(ConfiguredStart, config=config), frames=72, compile=compile, callback=increase_start)
    # The first of the six episodes in a log record had started before the callback.
    assert [record["agent/info/start"] for record in run.metrics] == [0, 5, 11]


def collect_initial_observations(env, reset_count=40):
    """Return `[reset, env - 1, agent, feature]` from masked resets of every env but the first."""
    mask = torch.arange(env.num_envs) > 0
    group = next(iter(env.groups))
    return torch.stack([env.reset(mask)[group, "observation"][mask] for _ in range(reset_count)])


@pytest.mark.medium
@pytest.mark.parametrize("name", ["navigation", "give_way", "simple_reference"])
def test_deep_cache_is_filled_by_oversized_simulator(name, deep_cache):
    env = make_stepped_env(Task(f"vmas/{name}"), num_envs=5)
    observations = collect_initial_observations(env)
    oversized_simulator = env._resetter.get_initial_state_cache()._oversized_simulator
    assert oversized_simulator.num_envs == (DEEP_CACHE_DEPTH - initial_state_cache.BASE_DEPTH) * 5
    assert count_unique_rows(observations.flatten(0, 1)) == 40 * 4
    torch.testing.assert_close(next(iter(recompute_observations(env).values()))[1:], observations[-1])


@pytest.mark.medium
def test_oversized_simulator_is_not_used_when_full_reset_shares_permutation(deep_cache):
    env = make_stepped_env(Task("vmas/ball_trajectory"))
    collect_initial_observations(env)
    assert env._resetter.get_initial_state_cache()._oversized_simulator is None
