"""`max_steps` counts the agent's steps, whatever time limits and frame skips an env contains."""

from functools import partial

import gymnasium
import pytest
from gymnasium import wrappers

from marl import Task
from tests.support.gymnasium_wrappers import make_async_vector_env, make_limited_env, make_wrapped_vector_env
from tests.support.toy_envs import CountingEnv, CountingGym

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def measure_episode_length(task, step_limit):
    with task.make() as env:
        data = env.reset()
        for step in range(1, step_limit + 1):
            next_data = env.step(data.update(env.action_spec.rand(1)))["next"]
            if next_data["truncated"] | next_data["terminated"]:
                return step, env.max_steps
    return None


class RandomSkip(gymnasium.Wrapper):
    def step(self, action):
        for _ in range(self.np_random.integers(1, 6)):
            result = self.env.step(action)
            if result[2] or result[3]:
                break
        return result


class RepeatsActions(CountingGym):
    """Applies each action for 4 frames, and counts its own limit in frames."""

    def __init__(self, max_steps=12):
        super().__init__(length=max_steps)

    def step(self, action):
        self.count += 3
        return super().step(action)


class SkippingParallelEnv(CountingEnv):
    def __init__(self, max_cycles=12):
        super().__init__(length=max_cycles)

    def step(self, actions):
        super().step(actions)
        return super().step(actions)


def skip_frames(env):
    return wrappers.MaxAndSkipObservation(env, 4)


TIME_LIMITED_SOURCES = {
    "frame_skip": lambda: skip_frames(make_limited_env()),
    "frame_skip_with_parameter": lambda max_episode_steps=24: skip_frames(make_limited_env(max_episode_steps)),
    "variable_frame_skip": lambda: RandomSkip(make_limited_env()),
    "internal_frame_skip": RepeatsActions,
    "parallel_frame_skip": SkippingParallelEnv,
    "plain_vector": lambda: gymnasium.vector.SyncVectorEnv([lambda: skip_frames(make_limited_env())]),
    "wrapped_sync_vector": partial(make_wrapped_vector_env, gymnasium.vector.SyncVectorEnv),
    "wrapped_async_vector": partial(make_wrapped_vector_env, make_async_vector_env),
}


@pytest.mark.parametrize("max_steps", [1, 40])
@pytest.mark.parametrize("source_name", TIME_LIMITED_SOURCES)
def test_max_steps_counts_the_steps_of_the_agent(source_name, max_steps):
    task = Task(TIME_LIMITED_SOURCES[source_name], max_steps=max_steps)
    assert measure_episode_length(task, step_limit=50) == (max_steps, max_steps)


def test_inner_limit_is_exactly_the_horizon_times_the_frame_skip():
    sources = [TIME_LIMITED_SOURCES["frame_skip"], lambda max_steps=6: skip_frames(make_limited_env(4 * max_steps))]
    for source in sources:
        with Task(source, max_steps=40).make() as env:
            assert env.first_sub_env.env.get_wrapper_attr("_max_episode_steps") == 160


def test_default_horizon_counts_the_steps_of_the_agent():
    assert measure_episode_length(Task(TIME_LIMITED_SOURCES["frame_skip"]), step_limit=50) == (6, 6)
