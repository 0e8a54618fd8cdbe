"""Wraps any task as a PettingZoo parallel environment, for use with other libraries."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict import TensorDictBase
from torch import Tensor

from marl.envs.task import Task, TaskLike, as_task
from marl.errors import UsageError
from marl.rng import derive_seed
from marl.specs import Composite, Discrete, Leaf, MultiDiscrete, Spec, Value, get_nested


def to_pettingzoo(task: TaskLike, seed: int = 0) -> ParallelEnv:
    """Return one env of `task` as a `pettingzoo.ParallelEnv`.

    Each agent's info holds its action mask, if it has one, in the form that Gymnasium's `Space.sample(mask)` takes.

    Args:
        task: A `Task`, or a source that `Task` accepts.
        seed: The seed of the env and of its action spaces. `reset(seed=...)` rebuilds the env with another seed.
    """
    return _PettingZooWrapper(as_task(task), seed)


class _PettingZooWrapper(ParallelEnv):
    def __init__(self, task: Task, seed: int) -> None:
        self._task = task
        self._env = task.make(num_envs=1, seed=seed, compile=False)
        self._slots = {
            agent: (group, index) for group, agents in self._env.groups.items() for index, agent in enumerate(agents)
        }
        self.metadata = {"name": self._env.name, "render_modes": []}
        self.render_mode = None
        self.possible_agents = list(self._slots)
        self.agents: list[str] = []
        self.observation_spaces = {}
        self.action_spaces = {}
        for agent, (group, index) in self._slots.items():
            self.observation_spaces[agent] = _convert_spec(self._env.observation_spec[group, "observation"], index)
            self.action_spaces[agent] = _convert_spec(self._env.action_spec[group, "action"], index)
        for index, space in enumerate(self.action_spaces.values()):
            space.seed(derive_seed(seed, index))
        if "state" in self._env.observation_spec:
            self.state_space = _convert_spec(self._env.observation_spec["state"], agent_index=0)

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        if seed is not None:
            self._env.close()
            self._env = self._task.make(num_envs=1, seed=seed, compile=False)
        data = self._env.reset()
        self.agents = self._get_alive_agents(data)
        observations = {agent: self._get_value(data, "observation", agent) for agent in self.agents}
        infos = {agent: self._get_info(data, agent) for agent in self.agents}
        return observations, infos

    def step(self, actions: dict[str, Any]) -> tuple[dict, dict, dict, dict, dict]:
        data = self._env.observe()
        if not self.agents:
            raise UsageError("The episode is over. Call reset().")
        self._write_actions(actions, data)
        next_data = self._env.step(data)["next"]

        episode_terminated = bool(next_data["terminated"])
        episode_truncated = bool(next_data["truncated"])
        # A truncated agent is still alive under "next", but not in the input of the next step.
        unterminated_agents = self._get_alive_agents(next_data)
        next_acting_agents = self._get_alive_agents(self._env.observe())
        agents = [agent for agent in self.possible_agents if agent in self.agents or agent in unterminated_agents]
        terminations = {agent: episode_terminated or agent not in unterminated_agents for agent in agents}
        truncations = {
            agent: episode_truncated or (agent in unterminated_agents and agent not in next_acting_agents)
            for agent in agents
        }
        self.agents = [agent for agent in agents if not (terminations[agent] or truncations[agent])]

        observations = {agent: self._get_value(next_data, "observation", agent) for agent in agents}
        rewards = {agent: self._get_value(next_data, "reward", agent).item() for agent in agents}
        infos = {agent: self._get_info(next_data, agent) for agent in agents}
        return observations, rewards, terminations, truncations, infos

    def state(self) -> Any:
        if "state" not in self._env.observation_spec:
            raise NotImplementedError(f"{self._env.name} has no global state.")
        return _convert_value(self._env.observe()["state"], agent_index=0)

    def close(self) -> None:
        self._env.close()

    def _write_actions(self, actions: dict[str, Any], data: TensorDictBase) -> None:
        """Write each group's action into `data`. An inactive agent gets the valid action nearest to zero."""
        for agent in self.agents:
            if agent not in actions:
                raise UsageError(f"step needs an action for agent {agent!r}.")
        for group, agents in self._env.groups.items():
            for key, leaf in self._env.action_spec[group, "action"].leaves():
                group_action = torch.zeros(leaf.shape).clamp(leaf.low, leaf.high).to(leaf.dtype)
                for index, agent in enumerate(agents):
                    if agent in self.agents:
                        group_action[index] = torch.tensor(np.array(get_nested(actions[agent], key)))
                data[group, "action", *key] = group_action[None]

    def _get_alive_agents(self, data: TensorDictBase) -> list[str]:
        return [
            agent
            for agent, (group, index) in self._slots.items()
            if "alive" not in data[group] or data[group, "alive"][0, index]
        ]

    def _get_value(self, data: TensorDictBase, key: str, agent: str) -> Any:
        group, index = self._slots[agent]
        return _convert_value(data[group, key], index)

    def _get_info(self, data: TensorDictBase, agent: str) -> dict[str, Any]:
        group, index = self._slots[agent]
        entries = _convert_value(data[group].get("info", {}), index)
        # A scalar NaN marks an entry that the env did not report on this step.
        info = {name: value for name, value in entries.items() if np.ndim(value) or not np.isnan(value)}
        if "action_mask" in data[group]:
            action_spec = self._env.action_spec[group, "action"]
            info["action_mask"] = _convert_mask(action_spec, data[group, "action_mask"][0, index])
        return info


def _convert_spec(spec: Spec, agent_index: int) -> spaces.Space:
    """Return the Gymnasium space of one agent of a group."""
    if isinstance(spec, Composite):
        return spaces.Dict({name: _convert_spec(part, agent_index) for name, part in spec.parts.items()})
    if isinstance(spec, Discrete):
        return spaces.Discrete(spec.n)
    if isinstance(spec, MultiDiscrete):
        return spaces.MultiDiscrete(spec.sizes)
    assert isinstance(spec, Leaf)
    low = spec.low[agent_index].to(spec.dtype).numpy()
    high = spec.high[agent_index].to(spec.dtype).numpy()
    return spaces.Box(low, high, dtype=low.dtype)


def _convert_value(value: Value, agent_index: int) -> Any:
    """Return one agent's entry of `value`, `[1, agent, ...]`, as a NumPy array or a nested dict of them."""
    if isinstance(value, Tensor):
        return value.numpy()[0, agent_index].copy()
    return {name: _convert_value(child, agent_index) for name, child in value.items()}


def _convert_mask(spec: Spec, mask: Tensor | None) -> dict | tuple | np.ndarray | None:
    """Convert one agent's flat action mask to the form that Gymnasium's `Space.sample(mask)` takes."""
    if isinstance(spec, Composite):
        masks = spec.split_mask(mask)
        return {name: _convert_mask(part, masks[name]) for name, part in spec.parts.items()}
    if mask is None or not isinstance(spec, MultiDiscrete):
        return None
    component_masks = tuple(component.to(torch.int8).numpy() for component in mask.split(spec.sizes))
    return component_masks[0] if isinstance(spec, Discrete) else component_masks
