"""Wraps a Gymnasium environment as a single-agent PettingZoo one, so that one runner serves both libraries."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from pettingzoo import ParallelEnv

AGENT_NAME = "agent"


class SingleAgentWrapper(ParallelEnv):
    """A Gymnasium env as a `ParallelEnv` whose only agent is named `"agent"`."""

    def __init__(self, env: gymnasium.Env) -> None:
        self.env = env
        self.possible_agents = [AGENT_NAME]
        self.agents = [AGENT_NAME]

    def observation_space(self, agent: str) -> gymnasium.Space:
        return self.env.observation_space

    def action_space(self, agent: str) -> gymnasium.Space:
        return self.env.action_space

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return _key_by_agent(self.env.reset(seed=seed))

    def step(self, actions: dict[str, Any]) -> Any:
        return _key_by_agent(self.env.step(actions[AGENT_NAME]))

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class FirstSubEnvWrapper(gymnasium.Env):
    """The first env of a vector env. Every episode starts from a full reset, so no autoreset step reaches the data.

    Most vector envs have no masked reset, so each of marl's sub-envs wraps a separate vector env.
    """

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self._autoreset_mode = AutoresetMode(env.metadata.get("autoreset_mode", "NextStep"))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, infos = self.env.reset(seed=seed)
        return next(iterate(self.env.observation_space, observations)), _get_first_info(infos)

    def step(self, action: Any) -> Any:
        action_buffer: Any = create_empty_array(self.action_space, self.env.num_envs)
        actions = concatenate(self.action_space, [action] * self.env.num_envs, action_buffer)
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        observation = next(iterate(self.env.observation_space, observations))
        info = _get_first_info(infos)
        done = np.logical_or(terminated, truncated)
        if done[0] and "final_obs" in info:
            # With same-step autoreset, `observation` already belongs to the next episode.
            observation = info["final_obs"]
            info = info.get("final_info", {})
        elif self._autoreset_mode is AutoresetMode.DISABLED and done.any() and not done[0]:
            # The unused envs must be reset before the vector env can step again.
            self.env.reset(options={"reset_mask": done})
        return observation, rewards[0], terminated[0], truncated[0], info

    def render(self) -> Any:
        return next(iter(self.env.render() or ()), None)

    def close(self) -> None:
        self.env.close()


def _key_by_agent(results: Any) -> Any:
    """Wrap each result in a dict. Anything but a tuple or list is unchanged, for `check_parallel_results` to reject."""
    return [{AGENT_NAME: result} for result in results] if isinstance(results, tuple | list) else results


def _get_first_info(infos: dict[str, Any] | list[dict[str, Any]]) -> dict[str, Any]:
    """Return the first env's info. In a vector env's `infos`, `_name` is the mask of the envs that reported `name`."""
    if isinstance(infos, list | tuple):  # From the DictInfoToList wrapper.
        return infos[0]
    info = {}
    for name, value in infos.items():
        if str(name).startswith("_") or not infos.get(f"_{name}", [True])[0]:
            continue
        if isinstance(value, dict):
            info[name] = _get_first_info(value)
        else:
            info[name] = value[0] if np.ndim(value) else value
    return info
