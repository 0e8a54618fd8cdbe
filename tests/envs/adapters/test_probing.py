"""The detection of wrappers with running statistics."""

from functools import partial

import gymnasium
import pytest
from gymnasium import wrappers

from marl import Task, UsageError
from tests.support.gymnasium_wrappers import make_async_vector_env, make_wrapped_vector_env
from tests.support.toy_envs import CountingGym, collect_random_steps

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.mark.parametrize(
    "source",
    [
        lambda: wrappers.NormalizeObservation(CountingGym()),
        lambda: wrappers.ClipReward(wrappers.NormalizeReward(CountingGym()), -1, 1),
        partial(make_wrapped_vector_env, gymnasium.vector.SyncVectorEnv, wrappers.vector.NormalizeObservation),
        lambda: wrappers.vector.DictInfoToList(
            make_async_vector_env([lambda: wrappers.NormalizeObservation(CountingGym())])
        ),
    ],
)
def test_wrapper_with_running_statistics_raises_usage_error(source):
    with pytest.raises(UsageError, match=r"uses Normalize\w+, .*Remove that wrapper"):
        Task(source).make()


def test_wrapper_with_fixed_statistics_is_accepted():
    def make_env():
        env = wrappers.NormalizeObservation(CountingGym())
        env.obs_rms.mean += 2
        env.update_running_mean = False
        return env

    observations = [data["agent", "observation"].item() for data in collect_random_steps(Task(make_env).make(), 3)]
    assert observations == pytest.approx([-2, -1, 0])
