"""Steps sub-envs sequentially. The same code runs in the main process and in each worker."""

import random
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from pettingzoo import ParallelEnv

from marl.envs.adapters.agent_mapping import Arrays, ParallelAgentMapping
from marl.envs.adapters.api_checks import AgentId, check_parallel_results
from marl.envs.adapters.env_factory import EnvFactory
from marl.envs.adapters.multi_agent_gymnasium import ALL_AGENTS
from marl.envs.adapters.space_codecs import SpaceMismatchError
from marl.envs.adapters.wrappers import is_library_env, iterate_layers
from marl.errors import UsageError
from marl.rng import MAX_SEED, RandomStream, derive_seed

SCALAR_TYPES = (float, int, np.floating, np.integer, np.bool_)
NO_RESET = -1
"""In the seeds of `reset`, marks a sub-env whose episode continues."""
LEAVING_KEY = "leaving"
"""`(group, LEAVING_KEY)` is a bool `[env, agent]` mask of the agents that took their last step, if there are any."""


@dataclass
class SubEnv:
    """One environment and the state of its current episode."""

    env: ParallelEnv
    index: int
    episode_seed: int = 0
    step_count: int = 0
    acting_agents: list[AgentId] = field(default_factory=list)
    """The agents that act on the next step. It is empty once the episode has ended."""
    terminated: bool = False
    truncated: bool = False

    def format_error_context(self, task_name: str) -> str:
        """Return the note that lets the user reproduce an exception."""
        position = f"on step {self.step_count:,} after" if self.step_count else "during"
        return f"This was in sub-env {self.index} of {task_name}, {position} reset(seed={self.episode_seed})."


class _ResultBuffer:
    """New arrays for the results of one `reset` or `step`, which are filled one sub-env (row) at a time."""

    def __init__(self, mapping: ParallelAgentMapping, defaults: Arrays) -> None:
        self._mapping = mapping
        self._row_count = len(next(iter(defaults.values())))
        self._group_arrays: dict[str, Arrays] = {name: {} for name in mapping.agent_names}
        self._global_arrays: Arrays = {}
        for key, array in defaults.items():
            if key[0] in self._group_arrays:
                self._group_arrays[key[0]][key[1:]] = array.copy()
            else:
                self._global_arrays[key] = array.copy()

    def write_observations(
        self, row: int, env: ParallelEnv, alive: dict[AgentId, bool], observations: Mapping, infos: Mapping
    ) -> None:
        """Write the global state, and the observation, action mask and alive flag of each agent in `alive`."""
        mapping = self._mapping
        agent = None
        try:
            if mapping.state_codec:
                mapping.state_codec.write(mapping.read_state(env, observations), self._global_arrays, (row, 0))
            for agent, is_alive in alive.items():
                if agent not in mapping.slots:
                    raise SpaceMismatchError(("agents",), "lists it, but possible_agents does not")
                group, slot = mapping.slots[agent]
                arrays = self._group_arrays[group.name]
                if agent in observations:
                    info = infos.get(agent) or {}
                    group.write_observation(
                        observations[agent], info, is_alive=is_alive, arrays=arrays, index=(row, slot)
                    )
                elif is_alive:
                    raise SpaceMismatchError(("observation",), "is missing")
                if mapping.has_alive_mask:
                    arrays["alive",][row, slot] = is_alive
        except SpaceMismatchError as error:
            raise error.with_context(mapping.task_name, agent) from None

    def write_rewards_and_infos(self, row: int, agents: Iterable[AgentId], rewards: Mapping, infos: Mapping) -> None:
        """Write the reward and the numeric scalar infos of each of `agents`."""
        for agent in agents:
            group, slot = self._mapping.slots[agent]
            arrays = self._group_arrays[group.name]
            try:
                arrays["reward",][row, slot] = rewards.get(agent, 0.0)
            except (TypeError, ValueError):
                error = SpaceMismatchError(("reward",), f"is {rewards[agent]!r}, not one number")
                raise error.with_context(self._mapping.task_name, agent) from None
            for name, value in (infos.get(agent) or {}).items():
                if isinstance(value, np.ndarray) and not value.ndim:
                    value = value.item()
                if isinstance(value, SCALAR_TYPES):
                    key = ("info", str(name))
                    if key not in arrays:
                        arrays[key] = np.full((self._row_count, len(group.agents)), np.nan, np.float32)
                    arrays[key][row, slot] = value

    def write_done_flags(self, row: int, sub_env: SubEnv) -> None:
        self._global_arrays["terminated",][row] = sub_env.terminated
        self._global_arrays["truncated",][row] = sub_env.truncated

    def mark_leaving(self, row: int, agents: Iterable[AgentId]) -> None:
        if not self._mapping.has_alive_mask:
            return
        for agent in agents:
            group, slot = self._mapping.slots[agent]
            arrays = self._group_arrays[group.name]
            leaving_mask = arrays.setdefault((LEAVING_KEY,), np.zeros_like(arrays["alive",]))
            leaving_mask[row, slot] = True

    def get_arrays(self) -> Arrays:
        """Return all arrays by their full key."""
        group_arrays = {
            (group, *key): array for group, arrays in self._group_arrays.items() for key, array in arrays.items()
        }
        return group_arrays | self._global_arrays


class SyncVectorRunner:
    """Resets and steps sub-envs in a loop. The results of each depend only on its own seeds and actions.

    Args:
        factory: Builds the sub-envs.
        mapping: The groups and codecs of the task.
        indices: The indices of this runner's sub-envs within the batch.
        seed: With its index, seeds the global generators during the construction of each sub-env.
    """

    def __init__(self, factory: EnvFactory, mapping: ParallelAgentMapping, indices: range, seed: int) -> None:
        self._mapping = mapping
        self._max_steps = factory.max_steps
        self.sub_envs: list[SubEnv] = []
        stream = RandomStream(seed)
        with stream, ExitStack() as open_envs:
            for index in indices:
                _seed_global_generators(derive_seed(seed, index))
                env = open_envs.enter_context(factory.open_env(index))
                self.sub_envs.append(SubEnv(env, index))
            if len({id(_get_innermost_env(sub_env.env)) for sub_env in self.sub_envs}) < len(indices):
                raise UsageError(f"{factory.name} returns the same env each time. Build a new one inside the function.")
            self._open_envs = open_envs.pop_all()
        self._may_use_global_rng = not all(is_library_env(sub_env.env) for sub_env in self.sub_envs)
        self._rng_context: AbstractContextManager[Any] = stream if self._may_use_global_rng else nullcontext()

        row_count = len(indices)
        self._reset_defaults = {
            key: np.repeat(value[None], row_count, axis=0) for key, value in mapping.inactive_values.items()
        }
        self._step_defaults: Arrays = {
            **self._reset_defaults,
            ("terminated",): np.zeros(row_count, bool),
            ("truncated",): np.zeros(row_count, bool),
        }
        for group in mapping.groups:
            self._step_defaults[group.name, "reward"] = np.zeros((row_count, len(group.agents), 1), np.float32)

    def reset(self, seeds: np.ndarray) -> Arrays:
        """Reset each sub-env whose entry in `seeds`, `[env]`, is not `NO_RESET`. Other rows hold default values."""
        buffer = _ResultBuffer(self._mapping, self._reset_defaults)
        with self._rng_context:
            for row, (sub_env, seed) in enumerate(zip(self.sub_envs, seeds.tolist(), strict=True)):
                if seed == NO_RESET:
                    continue
                try:
                    self._reset_sub_env(sub_env, seed, buffer=buffer, row=row)
                except Exception as error:
                    error.add_note(sub_env.format_error_context(self._mapping.task_name))
                    raise
        return buffer.get_arrays()

    def step(self, actions: Arrays) -> Arrays:
        """Step each running sub-env. A finished one repeats its done flags, with no live agent and no reward."""
        decoded_actions = {}
        for group in self._mapping.groups:
            try:
                decoded_actions[group] = group.action_codec.decode(actions[key] for key in group.action_keys)
            except SpaceMismatchError as error:
                raise UsageError(f"{self._mapping.task_name}, group {group.name!r}: {error}.") from None
        buffer = _ResultBuffer(self._mapping, self._step_defaults)
        with self._rng_context:
            for row, sub_env in enumerate(self.sub_envs):
                if sub_env.acting_agents:
                    agent_actions = {}
                    for agent in sub_env.acting_agents:
                        group, slot = self._mapping.slots[agent]
                        agent_actions[agent] = decoded_actions[group][row * len(group.agents) + slot]
                    try:
                        self._step_sub_env(sub_env, agent_actions, buffer=buffer, row=row)
                    except Exception as error:
                        error.add_note(sub_env.format_error_context(self._mapping.task_name))
                        raise
                if not sub_env.acting_agents:
                    buffer.write_done_flags(row, sub_env)
        return buffer.get_arrays()

    def close(self) -> None:
        self._open_envs.close()

    def _reset_sub_env(self, sub_env: SubEnv, seed: int, buffer: _ResultBuffer, row: int) -> None:
        sub_env.episode_seed = seed
        sub_env.step_count = 0
        sub_env.terminated = False
        sub_env.truncated = False
        if self._may_use_global_rng:
            _seed_global_generators(seed)
        observations, infos = check_parallel_results(sub_env.env.reset(seed=seed), "reset", self._mapping.task_name)
        sub_env.acting_agents = list(sub_env.env.agents)
        if not sub_env.acting_agents:
            raise UsageError(
                f"{self._mapping.task_name} has no agents after a reset, so its episode has no steps. "
                "Make reset() fill env.agents, and resample the initial state if it is terminal."
            )
        alive = dict.fromkeys(sub_env.acting_agents, True)
        buffer.write_observations(row, sub_env.env, alive=alive, observations=observations, infos=infos)

    def _step_sub_env(self, sub_env: SubEnv, actions: dict[AgentId, Any], buffer: _ResultBuffer, row: int) -> None:
        sub_env.step_count += 1
        if self._may_use_global_rng:
            # Reseeding is many times cheaper than swapping in a `RandomStream` for each sub-env.
            _seed_global_generators((sub_env.episode_seed + sub_env.step_count) % MAX_SEED)
        results = check_parallel_results(sub_env.env.step(actions), "step", self._mapping.task_name)
        observations, rewards, terminations, truncations, infos = results

        acting_agents = sub_env.acting_agents
        if terminations.get(ALL_AGENTS) or truncations.get(ALL_AGENTS):
            unflagged = [agent for agent in acting_agents if not (terminations.get(agent) or truncations.get(agent))]
            terminations = {**terminations, **dict.fromkeys(unflagged, terminations.get(ALL_AGENTS))}
            truncations = {**truncations, **dict.fromkeys(unflagged, truncations.get(ALL_AGENTS))}
        remaining_agents = [
            agent for agent in sub_env.env.agents if not (terminations.get(agent) or truncations.get(agent))
        ]
        # An agent that was only truncated is still alive. One that left `env.agents` without a flag has terminated.
        alive = {agent: bool(truncations.get(agent)) and not terminations.get(agent) for agent in acting_agents}
        alive.update(dict.fromkeys(remaining_agents, True))
        buffer.write_observations(row, sub_env.env, alive=alive, observations=observations, infos=infos)
        buffer.write_rewards_and_infos(row, agents=alive, rewards=rewards, infos=infos)

        reached_time_limit = sub_env.step_count == self._max_steps
        sub_env.acting_agents = [] if reached_time_limit else remaining_agents
        if len(sub_env.acting_agents) < len(alive):
            buffer.mark_leaving(row, alive.keys() - sub_env.acting_agents)
        if not sub_env.acting_agents:
            sub_env.terminated = not any(alive.values())
            sub_env.truncated = reached_time_limit or any(truncations.get(agent) for agent in alive)


def _seed_global_generators(seed: int) -> None:
    np.random.seed(seed)
    random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _get_innermost_env(env: ParallelEnv) -> object:
    return [layer for layer in iterate_layers(env) if hasattr(layer, "unwrapped")][-1]
