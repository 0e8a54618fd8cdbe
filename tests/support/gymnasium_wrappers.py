"""Constructors of wrapped and vectorised Gymnasium test envs."""

from functools import partial

import gymnasium
from gymnasium import wrappers

from tests.support.toy_envs import CountingGym

# The workers are forked, because with any other start method each would import torch.
make_async_vector_env = partial(gymnasium.vector.AsyncVectorEnv, context="fork")


def make_limited_env(max_episode_steps=24):
    return wrappers.TimeLimit(CountingGym(length=10**6), max_episode_steps)


def make_wrapped_vector_env(vector_class, wrapper=wrappers.vector.RecordEpisodeStatistics):
    return wrapper(vector_class([make_limited_env]))
