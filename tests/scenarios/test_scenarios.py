"""The rules, resets and scripted policies of `marl_scenarios`, tested in plain VMAS."""

import copy
import itertools

import pytest
import torch

from marl.accelerate.backends.torch_internals import TorchDispatchMode
from tests.support.scenario_rollouts import (
    NUM_ENVS,
    SCENARIO_NAMES,
    compute_frequency,
    get_groups,
    make_scenario,
    make_vmas_env,
    observe_group,
    run_episodes,
    select_actions,
)

SYMMETRIC_NAMES = ["capture_the_flag", "sumo"]


def observe_all_agents(env):
    """Return all observations, flattened to `[env, feature]`."""
    tensors = []
    for agents in get_groups(env).values():
        observation = observe_group(env, agents)
        tensors += observation.values() if isinstance(observation, dict) else [observation]
    return torch.cat([tensor.flatten(1) for tensor in tensors], dim=1)


@pytest.mark.parametrize(
    ("name", "options", "shapes"),
    [
        ("capture_the_flag", {}, {"red": (2, 21), "blue": (2, 21)}),
        ("capture_the_flag", {"n_agents": 1}, {"red": (1, 13), "blue": (1, 13)}),
        ("sumo", {}, {"red": (1, 9), "blue": (1, 9)}),
        ("sumo", {"n_agents": 3}, {"red": (3, 25), "blue": (3, 25)}),
        ("pursuit", {}, {"pursuer": (3, 30), "evader": (2, 30)}),
        ("pursuit", {"n_pursuers": 1, "n_evaders": 1, "n_obstacles": 0}, {"pursuer": (1, 9), "evader": (1, 9)}),
        ("speaker_listener", {}, {"speaker": (1, 3), "listener": (1, 11)}),
        ("speaker_listener", {"n_landmarks": 5}, {"speaker": (1, 5), "listener": (1, 17)}),
        ("reach", {}, {"agent": (1, 4)}),
        ("reach", {"n_agents": 3}, {"agent": (3, 8)}),
    ],
)
def test_options_set_observation_shapes_and_scripted_actions_are_valid(name, options, shapes):
    env = make_vmas_env(name, **options)
    assert list(get_groups(env)) == list(shapes)
    for group, agents in get_groups(env).items():
        observation = observe_group(env, agents)
        if isinstance(observation, dict):
            assert observation["observation"].shape == (NUM_ENVS, *shapes[group])
            smaller_batch = {key: value[:2] for key, value in observation.items()}
        else:
            assert observation.shape == (NUM_ENVS, *shapes[group])
            smaller_batch = observation[:2]
        expected_actions = env.scenario.scripted(group, observation)[:2]
        torch.testing.assert_close(env.scenario.scripted(group, smaller_batch), expected_actions)
    for _ in range(5):
        env.step(select_actions(env, scripted_groups=shapes))  # VMAS asserts the shapes and bounds of actions.
    with pytest.raises(ValueError, match="no group 'green'"):
        env.scenario.scripted("green", observation)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("capture_the_flag", "n_agents", 0),
        ("capture_the_flag", "shaping", -1.0),
        ("sumo", "n_agents", 1.5),
        ("sumo", "shaping", float("inf")),
        ("pursuit", "n_evaders", True),
        ("pursuit", "n_obstacles", 7),
        ("pursuit", "evader_speed", "fast"),
        ("speaker_listener", "n_landmarks", 1),
        ("reach", "goal_radius", float("nan")),
    ],
)
def test_invalid_option_value_raises_error_with_option_name(name, option, value):
    with pytest.raises(ValueError, match=f"{option} must be"):
        # An error inside `vmas.make_env` would leave the global generators in VMAS's state.
        make_scenario(name).make_world(2, "cpu", **{option: value})


@pytest.mark.parametrize("name", SCENARIO_NAMES)
def test_unknown_option_warns(name):
    with pytest.warns(UserWarning, match="n_agnets"):
        make_vmas_env(name, n_agnets=2)


@pytest.mark.parametrize("name", SCENARIO_NAMES)
def test_each_env_has_different_initial_state(name):
    assert len(observe_all_agents(make_vmas_env(name)).unique(dim=0)) == NUM_ENVS


@pytest.mark.parametrize("name", SCENARIO_NAMES)
def test_one_env_reset_leaves_other_envs_unchanged(name):
    env = make_vmas_env(name)
    is_other_env = torch.arange(NUM_ENVS) != 3
    for _ in range(5):
        env.step(select_actions(env, scripted_groups=get_groups(env)))
    reference = copy.deepcopy(env)
    env.reset_at(3)
    assert not torch.equal(observe_all_agents(env)[3], observe_all_agents(reference)[3])
    actions = select_actions(env)
    rewards = torch.stack(env.step(actions)[1], dim=1)
    expected_rewards = torch.stack(reference.step(actions)[1], dim=1)
    assert torch.equal(observe_all_agents(env)[is_other_env], observe_all_agents(reference)[is_other_env])
    assert torch.equal(rewards[is_other_env], expected_rewards[is_other_env])


@pytest.mark.medium
@pytest.mark.parametrize("name", SCENARIO_NAMES)
def test_reset_is_independent_of_previous_episode(name):
    stepped_env = make_vmas_env(name)
    new_env = make_vmas_env(name)
    first_group = next(iter(get_groups(stepped_env)))
    for _ in range(40):
        stepped_env.step(select_actions(stepped_env, scripted_groups=[first_group]))
    for env in (stepped_env, new_env):
        env.seed(1)
        for index in range(NUM_ENVS):
            env.reset_at(index)
    assert torch.equal(observe_all_agents(stepped_env), observe_all_agents(new_env))
    actions = select_actions(stepped_env)
    torch.testing.assert_close(stepped_env.step(actions), new_env.step(actions), rtol=0, atol=0)


class ForbidHostReads(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags), func
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", SCENARIO_NAMES)
def test_step_hooks_never_read_tensor_into_python(name):
    env = make_vmas_env(name)
    env.step(select_actions(env))
    scenario = env.scenario
    with ForbidHostReads():
        scenario.pre_step()
        scenario.post_step()
        scenario.done()
        for hook, agent in itertools.product(["process_action", "reward", "observation", "info", "alive"], env.agents):
            if hasattr(scenario, hook):
                getattr(scenario, hook)(agent)


def copy_mirrored_state(source, destination):
    """Give each red or blue entity in `destination` the state of its counterpart in `source`, with x negated."""
    mirror = torch.tensor([-1.0, 1.0])
    other_color = {"red": "blue", "blue": "red"}
    destination_entities = {entity.name: entity for entity in destination.world.entities}
    for entity in source.world.entities:
        color, _, suffix = entity.name.partition("_")
        if color in other_color:
            counterpart = destination_entities[f"{other_color[color]}_{suffix}"]
            counterpart.set_pos(entity.state.pos * mirror, batch_index=None)
            counterpart.set_vel(entity.state.vel * mirror, batch_index=None)


@pytest.mark.parametrize(
    "n_agents", [pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.medium)]
)
@pytest.mark.parametrize("name", SYMMETRIC_NAMES)
def test_symmetric_scenario_is_zero_sum_and_invariant_to_swapping_teams(name, n_agents):
    env = make_vmas_env(name, 16, n_agents=n_agents)
    mirrored_env = make_vmas_env(name, 16, n_agents=n_agents)
    assert env.scenario.symmetric

    def swap_teams(values):
        return [*values[n_agents:], *values[:n_agents]]

    scripted_groups = ["red", "blue"] if name == "capture_the_flag" else ["red"]
    has_terminated = torch.zeros(16, dtype=torch.bool)
    for _ in range(60):
        # The state is copied at every step, because collisions amplify rounding errors.
        copy_mirrored_state(env, mirrored_env)
        actions = select_actions(env, scripted_groups)
        observations, rewards, terminated, _, infos = env.step(actions)
        mirrored_observations, mirrored_rewards, mirrored_terminated, _, mirrored_infos = mirrored_env.step(
            swap_teams(actions)
        )
        torch.testing.assert_close(swap_teams(mirrored_observations), observations)
        torch.testing.assert_close(swap_teams(mirrored_rewards), rewards)
        torch.testing.assert_close(swap_teams(mirrored_infos), infos)
        assert torch.equal(mirrored_terminated, terminated)
        assert torch.equal(torch.stack(rewards[:n_agents]), -torch.stack(rewards[n_agents:]))
        assert torch.equal(infos[0]["outcome"], -infos[-1]["outcome"])
        has_terminated |= terminated
    assert has_terminated.any()


@pytest.mark.medium
@pytest.mark.parametrize("name", SYMMETRIC_NAMES)
def test_reward_without_shaping_is_terminal_outcome(name):
    env = make_vmas_env(name, shaping=0)
    for _ in range(50):
        _, rewards, terminated, _, infos = env.step(select_actions(env, scripted_groups=["red"]))
        assert torch.equal(rewards[0], infos[0]["outcome"] * terminated)
    assert rewards[0].any()


@pytest.mark.medium
@pytest.mark.parametrize(
    ("name", "scripted_groups", "expected_result"),
    [
        ("capture_the_flag", ["red"], 1),
        ("capture_the_flag", ["blue"], -1),
        ("sumo", ["red"], 1),
        ("sumo", ["blue"], -1),
        ("pursuit", ["pursuer"], 1),
        ("pursuit", ["evader"], -1),
        ("speaker_listener", ["speaker", "listener"], 1),
        ("speaker_listener", [], 0),
        ("reach", ["agent"], 1),
        ("reach", [], 0),
    ],
)
def test_scripted_policy_outperforms_random_policy(name, scripted_groups, expected_result):
    results, _ = run_episodes(name, scripted_groups)
    assert compute_frequency(results, expected_result) >= 0.95


@pytest.mark.medium
@pytest.mark.parametrize("name", SYMMETRIC_NAMES)
def test_two_scripted_teams_are_balanced_and_rarely_tie(name):
    results, _ = run_episodes(name, scripted_groups=["red", "blue"])
    assert compute_frequency(results, 1) > 0.3
    assert compute_frequency(results, -1) > 0.3
    assert compute_frequency(results, 0) < 0.15


def set_positions_in_first_env(env, **positions):
    for entity in env.world.entities:
        if entity.name in positions:
            entity.set_pos(torch.tensor(positions[entity.name]), batch_index=0)


def step_with_zero_actions(env):
    return env.step([torch.zeros(env.num_envs, 2) for _ in env.agents])


def test_tagged_carrier_is_moved_to_back_wall_and_drops_flag():
    env = make_vmas_env("capture_the_flag", n_agents=1)
    set_positions_in_first_env(env, red_0=[0.5, 0.2], blue_0=[0.58, 0.2], blue_flag=[0.55, 0.2])
    _, rewards, terminated, _, infos = step_with_zero_actions(env)
    red, blue = env.agents
    assert red.state.pos[0].tolist() == pytest.approx([-1.0, 0.2])
    assert blue.state.pos[0].tolist() == pytest.approx([0.58, 0.2])
    assert env.scenario.flags[-1].state.pos[0].tolist() == pytest.approx([0.5, 0.2])
    # Red's capture distance grew from 0.05 + 0.55 to 1.5 + 0.5.
    assert rewards[0][0].item() == pytest.approx(0.6 - 2.0, abs=1e-5)
    assert not terminated.any()
    assert infos[0]["outcome"].tolist() == [1, 0, 0, 0, 0, 0, 0]  # Red would win at the time limit.


def test_caught_evader_becomes_inactive_until_reset():
    env = make_vmas_env("pursuit", n_pursuers=1, n_obstacles=0)
    pursuer, first_evader, second_evader = env.agents
    set_positions_in_first_env(env, pursuer_0=[0.0, 0.0], evader_0=[0.1, 0.0], evader_1=[-0.8, 0.0])
    _, rewards, terminated, _, _ = step_with_zero_actions(env)
    assert [reward[0].item() for reward in rewards] == pytest.approx([1, -1, 0])
    assert env.scenario.alive(first_evader).tolist() == [False] + [True] * 6
    assert env.scenario.alive(pursuer).all()
    assert env.scenario.alive(second_evader).all()
    assert not terminated.any()

    inactive_position = first_evader.state.pos[0].clone()
    for _ in range(3):
        observations, rewards, _, _, infos = env.step(select_actions(env))
        assert rewards[1][0] == 0
        assert torch.equal(first_evader.state.pos[0], inactive_position)
        # Its own observation is zero, and so are the entries for it in those of the other two agents.
        assert not observations[1][0].any()
        assert not observations[0][0, 4:9].any()
        assert not observations[2][0, 9:14].any()
        assert [info["outcome"][0] for info in infos] == [-1, 1, 1]

    set_positions_in_first_env(env, evader_1=pursuer.state.pos[0].tolist())
    _, _, terminated, _, infos = step_with_zero_actions(env)
    assert terminated.tolist() == [True] + [False] * 6
    assert [info["outcome"][0] for info in infos] == [1, -1, -1]
    env.reset_at(0)
    assert env.scenario.alive(first_evader).all()
    assert not env.scenario.done().any()


def test_speaker_observes_independent_goals_and_listener_observes_message():
    env = make_vmas_env("speaker_listener", 300)
    goal_colors, listener_observation = env.reset()
    assert (goal_colors.sum(dim=0) > 70).all()
    assert not listener_observation[:, -3:].any()
    assert {env.reset_at(0)[0][0].argmax().item() for _ in range(30)} == {0, 1, 2}

    message = torch.linspace(0, 1, 900).view(300, 3)
    speaker_action = torch.cat([torch.ones(300, 2), message], dim=-1)
    (goal_colors, listener_observation), rewards, *_ = env.step([speaker_action, torch.zeros(300, 2)])
    assert torch.equal(listener_observation[:, -3:], message)
    goal_offsets = listener_observation[:, 2:8].view(300, 3, 2)[goal_colors.bool()]
    torch.testing.assert_close(rewards, [-goal_offsets.norm(dim=-1)] * 2)


def test_reach_rewards_can_be_recomputed_from_goals():
    env = make_vmas_env("reach", n_agents=2)
    compute_reward = env.scenario.compute_reward
    observation = observe_group(env, env.agents)
    assert (observation["achieved_goal"] - observation["desired_goal"]).norm(dim=-1).min() >= 0.6
    reward_values = set()
    for _ in range(40):
        _, agent_rewards, terminated, _, infos = env.step(select_actions(env, scripted_groups=["agent"]))
        observation = observe_group(env, env.agents)
        rewards = torch.stack(agent_rewards, dim=1)
        assert torch.equal(compute_reward(observation["achieved_goal"], observation["desired_goal"]), rewards)
        assert torch.equal(infos[0]["success"], (rewards == 0).all(dim=1))
        assert not terminated.any()
        reward_values |= set(rewards.flatten().tolist())
    assert reward_values == {-1, 0}
    assert compute_reward(torch.zeros(2), torch.tensor([[0.03, 0.03], [0.04, 0.04]])).tolist() == [0, -1]
