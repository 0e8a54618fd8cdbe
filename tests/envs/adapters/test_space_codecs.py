"""The conversion of each type of Gymnasium space, for observations, actions and action masks."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from marl import specs
from marl.envs.task import Task
from marl.errors import UsageError
from tests.support.toy_envs import (
    FailingEnv,
    ImageObservations,
    NestedActions,
    ToyEnv,
    XorObservations,
    collect_random_steps,
)


def make_constant_env(space, value, info=None, **options):
    class ConstantEnv(ToyEnv):
        def observe(self, agent):
            return value

        def info(self, agent):
            return info or {}

    return Task(lambda: ConstantEnv(space, **options)).make(3)


@pytest.mark.parametrize(
    ("space", "value", "spec", "expected_value"),
    [
        (spaces.Box(-9, 9, (1, 2), np.float64), [[1, 2]], specs.Box((2, 1, 2), -9, 9), [[1, 2]]),
        (spaces.Box(0, 9, (), np.int32), 4, specs.Box((2, 1), 0, 9), [4]),
        (spaces.Box(0, 255, (1, 2), np.uint8), [[7, 255]], specs.Box((2, 1, 2), 0, 255, torch.uint8), [[7, 255]]),
        (spaces.Box(0, np.finfo(np.float32).max, (1,)), [3], specs.Box((2, 1), 0), [3]),
        (spaces.Discrete(5, start=-2), -1, specs.Discrete(2, 5), 1),
        (spaces.MultiDiscrete([[2], [5]], start=[[1], [0]]), [[2], [3]], specs.MultiDiscrete(2, [2, 5]), [1, 3]),
        (spaces.MultiBinary((1, 2)), [[0, 1]], specs.Box((2, 1, 2), 0, 1), [[0, 1]]),
    ],
)
def test_observation_space_converts_to_spec_and_tensor(space, value, spec, expected_value):
    env = make_constant_env(space, value)
    observation = env.reset()["agent", "observation"]
    assert env.observation_spec["agent", "observation"] == spec
    assert observation.dtype == spec.dtype
    assert observation[2, 1].tolist() == expected_value


def test_nested_observations_keep_every_key():
    space = spaces.Dict(b=spaces.Tuple((spaces.Discrete(3), spaces.Box(0, 9, (1,)))), a=spaces.Discrete(7))
    observation = make_constant_env(space, {"a": 5, "b": (2, [8.0])}).reset()["agent", "observation"]
    assert observation.batch_size == (3, 2)
    assert {key: value[0, 0].item() for key, value in observation.items(include_nested=True, leaves_only=True)} == {
        "a": 5,
        ("b", "0"): 2,
        ("b", "1"): 8,
    }


def test_inactive_agent_has_the_valid_observation_nearest_to_zero():
    env = make_constant_env(spaces.Box(2, 9, (1,)), [5.0])
    env.step(env.reset().set(("agent", "action"), torch.zeros(3, 2, dtype=torch.int64)))
    assert (env.observe()["agent", "observation"] == 2).all()


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-0.1, 0.1, (2, 3), np.float64),
        spaces.Box(-1, 1, ()),
        spaces.Box(-2, 3, (2,), np.int32),
        spaces.Box(0, 255, (1,), np.uint8),
        spaces.Discrete(3, start=-5),
        spaces.MultiDiscrete([[2, 3], [5, 7]], start=[[1, 0], [-9, 4]]),
        spaces.MultiBinary((2, 3)),
        spaces.Tuple([spaces.Discrete(1, start=index) for index in range(12)]),
        NestedActions().actions,
    ],
    ids=str,
)
def test_decoded_actions_are_within_their_space(space):
    class RewardsValidActions(ToyEnv):
        def reward(self, agent, action):
            return float(space.contains(action))

    env = Task(lambda: RewardsValidActions(actions=space)).make(3)
    assert all(data["next", "agent", "reward"].all() for data in collect_random_steps(env, 5))
    data = env.reset()
    for key, leaf in env.action_spec.leaves():
        data[key] = leaf.high.to(leaf.dtype).expand(3, *leaf.shape)
    assert env.step(data)["next", "agent", "reward"].all()


def test_each_agent_receives_a_copy_of_its_action():
    class ModifiesAction(ToyEnv):
        def reward(self, agent, action):
            reward = float(action[0])
            action[0] = -1
            return reward

    env = Task(lambda: ModifiesAction(actions=spaces.Box(0, 9, (1,)))).make(3)
    data = env.step(env.reset().set(("agent", "action"), torch.arange(6.0).view(3, 2, 1)))
    assert (
        data["next", "agent", "reward"].flatten().tolist() == data["agent", "action"].flatten().tolist() == [*range(6)]
    )


@pytest.mark.parametrize(
    ("actions", "mask", "expected_mask"),
    [
        (spaces.MultiDiscrete([2, 3]), (np.array([0, 1]), np.array([1, 0, 1])), [0, 1, 1, 0, 1]),
        (spaces.MultiDiscrete([2, 3]), [0, 0, 1, 0, 0], [1, 1, 1, 0, 0]),
        (spaces.MultiBinary(3), np.array([0, 1, 2]), [1, 0, 0, 1, 1, 1]),
        (NestedActions().actions, {"move": None, "signal": ([0, 1, 0], None)}, [0, 1, 0, 1, 1, 1, 1]),
        (NestedActions().actions, np.array([0, 1, 0, 1, 0, 0, 1]), [0, 1, 0, 1, 0, 0, 1]),
    ],
)
def test_action_mask_is_flattened_over_the_discrete_components(actions, mask, expected_mask):
    env = make_constant_env(spaces.Discrete(2), 0, {"action_mask": mask}, actions=actions)
    assert env.reset()["agent", "action_mask"][1, 1].int().tolist() == expected_mask


def test_observation_keeps_every_key_except_the_action_mask():
    space = spaces.Dict(observation=spaces.Discrete(3), goal=spaces.Discrete(3), action_mask=spaces.MultiBinary(2))
    data = make_constant_env(space, {"observation": 1, "goal": 2, "action_mask": [0, 1]}).reset()["agent"]
    assert set(data["observation"].keys()) == {"observation", "goal"}
    assert data["action_mask"][0, 0].tolist() == [False, True]


@pytest.mark.parametrize(
    ("space", "value", "options", "message"),
    [
        (spaces.Dict(note=spaces.Text(5)), {}, {}, r"'observation\.note' has the space Text"),
        (spaces.Dict(), {}, {}, "'observation' has the space Dict"),
        (spaces.Discrete(2), 0, {"actions": spaces.Box(0, 999, (1,), np.int64)}, "'action' is an integer Box"),
        (spaces.Dict(a=spaces.Discrete(2)), {"a": 0, "b": 1}, {}, r"'observation\.b' is not in the space"),
        (spaces.Dict(a=spaces.Discrete(2)), {}, {}, r"'observation\.a' is missing"),
        (spaces.Box(0, 1, (3,)), [0.5], {}, r"'observation' has shape \[1\]"),
        (spaces.Box(0, 1, ()), None, {}, "'observation' is a NoneType"),
        (spaces.Box(0, 255, (1,), np.uint8), [300], {}, "'observation' holds 300"),
        (spaces.Discrete(2), np.nan, {}, "'observation' holds nan"),
        (spaces.Discrete(2), 0, {"info": {"action_mask": [1, 1, 1]}}, "'action_mask' has 3 entries"),
    ],
)
def test_unsupported_space_or_value_raises_with_agent_and_key(space, value, options, message):
    with pytest.raises(UsageError, match=f"agent 'agent_0': {message}"):
        make_constant_env(space, value, **options).reset()


def test_wrong_shape_during_an_episode_raises_with_agent_and_key():
    with pytest.raises(UsageError, match=r"agent 'agent_1': 'observation\.position' has shape \[3\]"):
        collect_random_steps(Task(FailingEnv, position=(0, 0, 0)).make(2), 3)


@pytest.mark.parametrize(
    ("source", "optimal_policy"),
    [
        (XorObservations, lambda observation: observation["left"][..., 0].long() ^ observation["right", "bit"]),
        (ImageObservations, lambda observation: observation[..., 0, -1, 0].long() // 255),
    ],
)
def test_converted_observation_determines_the_optimal_action(source, optimal_policy):
    env = Task(source).make(16)
    data = env.reset()
    data["agent", "action"] = optimal_policy(data["agent", "observation"])
    assert data["agent", "action"].unique().tolist() == [0, 1]
    assert env.step(data)["next", "agent", "reward"].all()


@pytest.mark.parametrize(
    ("space", "action", "message"),
    [
        (spaces.Discrete(3), 3, "must hold integers from 0 to 2"),
        (spaces.Discrete(3), -1, "must hold integers from 0 to 2"),
        (spaces.Discrete(3), 0.5, "must hold integers from 0 to 2"),
        (spaces.Box(0, 1, (1,)), [np.nan], "holds NaN"),
    ],
)
def test_invalid_action_raises_before_it_reaches_the_env(space, action, message):
    env = Task(ToyEnv, actions=space, agents=1).make()
    with pytest.raises(UsageError, match=f"group 'agent': 'action' {message}"):
        env.step(env.reset().set(("agent", "action"), torch.tensor([[action]])))
