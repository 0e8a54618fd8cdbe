"""Random steps in a temporary env, to detect properties that cannot be read from its attributes."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

from marl.envs.adapters.api_checks import AgentId, check_parallel_results
from marl.envs.adapters.space_codecs import ACTION_MASK_KEY
from marl.envs.adapters.wrappers import iterate_layers
from marl.errors import UsageError

STATISTICS_ATTRIBUTES = ("mean", "var", "count")


def iterate_random_steps(env: ParallelEnv, task_name: str) -> Iterator[dict[AgentId, float]]:
    """Run one episode with seeded, valid random actions, and yield the rewards of each step except the last."""
    observations, infos = check_parallel_results(env.reset(seed=0), "reset", task_name)
    spaces = {agent: copy.deepcopy(env.action_space(agent)) for agent in env.possible_agents}
    for space in spaces.values():
        space.seed(0)
    while True:
        actions = {agent: _sample_action(spaces[agent], observations[agent], infos.get(agent)) for agent in env.agents}
        results = check_parallel_results(env.step(actions), "step", task_name)
        observations, rewards, terminated, truncated, infos = results
        if all(terminated.get(agent) or truncated.get(agent) for agent in env.agents):
            return
        yield rewards


def _sample_action(space: Any, observation: Any, info: Any) -> Any:
    for container in (observation, info):
        if isinstance(container, dict) and ACTION_MASK_KEY in container:
            mask = container[ACTION_MASK_KEY]
            return space.sample(mask if isinstance(mask, tuple | dict) else np.asarray(mask, np.int8))
    return space.sample()


def check_running_statistics(env: ParallelEnv, task_name: str) -> None:
    """Raise `UsageError` if a wrapper updates a running mean and variance, as `NormalizeObservation` does.

    Each sub-env would have separate statistics, which restart in every evaluation and are not saved with a policy.
    """
    trackers = [
        (layer, value, copy.deepcopy(value.count))
        for layer in iterate_layers(env)
        for value in vars(layer).values()
        if all(name in getattr(value, "__dict__", ()) for name in STATISTICS_ATTRIBUTES)
    ]
    if not trackers:
        return
    next(iterate_random_steps(env, task_name), None)
    for layer, statistics, initial_count in trackers:
        if np.any(statistics.count != initial_count):
            raise UsageError(
                f"{task_name} uses {type(layer).__name__}, whose running statistics would restart in each sub-env "
                "and in each evaluation, and would not be saved with the policy. Remove that wrapper: marl "
                "normalises observations and value targets itself, and saves the statistics. To use fixed statistics "
                "instead, set them and stop their updates (update_running_mean = False in Gymnasium)."
            )
