"""Maps the agents of a PettingZoo env to groups, slots and specs."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marl.envs.adapters.api_checks import AgentId, check_parallel_results
from marl.envs.adapters.gymnasium_wrapper import SingleAgentWrapper
from marl.envs.adapters.space_codecs import ACTION_MASK_KEY, Codec, CompositeCodec, SpaceMismatchError, make_codec
from marl.envs.adapters.wrappers import is_library_env
from marl.envs.groups import Grouping, group_agents
from marl.specs import Box, Composite, Key, MultiDiscrete, Spec

Arrays = dict[Key, np.ndarray]
"""NumPy arrays by their nested key in the `TensorDict`, each `[env, ...]`."""


class AgentGroup:
    """The codecs of agents with equal spaces. The keys that the codecs use are relative to the group.

    Args:
        name: The group's name.
        env: The env that provides the spaces.
        agents: The group's agents, in slot order.
        has_mask_in_info: Whether the agents' infos contain an action mask.
    """

    def __init__(self, name: str, env: ParallelEnv, agents: list[AgentId], has_mask_in_info: bool) -> None:
        self.name = name
        self.agents = agents
        self.action_codec = make_codec(env.action_space(agents[0]), ("action",), is_action=True)
        self.action_spec = self.action_codec.make_spec(len(agents))
        self.action_keys = [(name, "action", *key) for key, _ in self.action_spec.leaves()]

        discrete_leaves = [leaf for _, leaf in self.action_spec.leaves() if isinstance(leaf, MultiDiscrete)]
        offsets = [0, *accumulate(size for leaf in discrete_leaves for size in leaf.sizes)]
        self._mask_size = offsets[-1]
        # The range of each discrete action component within the flat action mask.
        self._component_slices = [slice(start, stop) for start, stop in pairwise(offsets)]

        space = env.observation_space(agents[0])
        has_discrete_actions = self._mask_size > 0
        self._has_mask_in_observation = (
            has_discrete_actions and isinstance(space, spaces.Dict) and ACTION_MASK_KEY in space.spaces
        )
        self._has_mask = self._has_mask_in_observation or (has_discrete_actions and has_mask_in_info)
        if self._has_mask_in_observation:
            self._observation_codec = _make_masked_observation_codec(space)
        else:
            self._observation_codec = make_codec(space, ("observation",))

    def make_observation_spec(self, has_alive_mask: bool) -> Composite:
        """Return the spec of the group's observation, and of its alive mask and action mask if it has them."""
        agent_count = len(self.agents)
        specs = {"observation": self._observation_codec.make_spec(agent_count)}
        if has_alive_mask:
            specs["alive"] = Box((agent_count,), low=0, high=1, dtype=torch.bool)
        if self._has_mask:
            specs[ACTION_MASK_KEY] = Box((agent_count, self._mask_size), low=0, high=1, dtype=torch.bool)
        return Composite(specs)

    def write_observation(
        self, observation: Any, info: Mapping[str, Any], is_alive: bool, arrays: Arrays, index: tuple[int, int]
    ) -> None:
        """Write one agent's observation and action mask into `arrays` at `index`, `(env, agent)`.

        A terminated agent keeps the default mask, which allows every action.
        """
        self._observation_codec.write(observation, arrays, index)
        mask = observation[ACTION_MASK_KEY] if self._has_mask_in_observation else info.get(ACTION_MASK_KEY)
        if mask is None or not is_alive or not self._mask_size:
            return
        if not self._has_mask:
            raise SpaceMismatchError(
                (ACTION_MASK_KEY,), "is in its info now, but was not at the first reset. Return it from reset() too"
            )
        is_valid = np.concatenate(self.action_codec.flatten_mask(mask)) != 0
        if len(is_valid) != self._mask_size:
            raise SpaceMismatchError(
                (ACTION_MASK_KEY,), f"has {len(is_valid)} entries, but there are {self._mask_size} discrete actions"
            )
        for component in self._component_slices:
            # If no action is valid, the component cannot matter, and an all-false mask would give NaN probabilities.
            if is_valid[component].any():
                arrays[ACTION_MASK_KEY,][index][component] = is_valid[component]


class ParallelAgentMapping:
    """The groups, agent slots and specs of a PettingZoo parallel env.

    Args:
        task_name: The task's name, for error messages.
        env: A probe env, which is reset to see whether its infos contain action masks.
        grouping: See `group_agents`.
        seed: The seed of that reset.
    """

    def __init__(self, task_name: str, env: ParallelEnv, grouping: Grouping, seed: int) -> None:
        self.task_name = task_name
        self.has_alive_mask = not isinstance(env, SingleAgentWrapper)
        agents_by_name = {str(agent): agent for agent in env.possible_agents}
        spaces_by_name = {
            name: (env.observation_space(agent), env.action_space(agent)) for name, agent in agents_by_name.items()
        }
        self.agent_names = group_agents(spaces_by_name, grouping)

        _, infos = check_parallel_results(env.reset(seed=seed), "reset", task_name)
        agents_with_masks = {agent for agent in env.agents if ACTION_MASK_KEY in infos.get(agent, ())}
        self.groups: list[AgentGroup] = []
        for group_name, names in self.agent_names.items():
            agents = [agents_by_name[name] for name in names]
            # A group whose agents all join later is assumed to have masks if the other agents do.
            representatives = [agent for agent in agents if agent in env.agents] or env.agents
            has_mask_in_info = any(agent in agents_with_masks for agent in representatives)
            try:
                self.groups.append(AgentGroup(group_name, env, agents=agents, has_mask_in_info=has_mask_in_info))
            except SpaceMismatchError as error:
                raise error.with_context(task_name, names[0]) from None
        self.slots = {agent: (group, slot) for group in self.groups for slot, agent in enumerate(group.agents)}
        self.state_codec = self._make_state_codec(env)
        self._is_mpe = is_library_env(env) and type(env.unwrapped).__module__.startswith("mpe2.")

        specs: dict[str, Spec] = {group.name: group.make_observation_spec(self.has_alive_mask) for group in self.groups}
        if self.state_codec:
            specs["state"] = self.state_codec.make_spec(1)
        self.observation_spec = Composite(specs)
        self.action_spec = Composite({group.name: Composite({"action": group.action_spec}) for group in self.groups})

        self.inactive_values: Arrays = {}
        """The `[agent, ...]` data of inactive agents: the valid observation nearest to zero, and an all-true mask."""
        for key, leaf in self.observation_spec.leaves():
            fill_value = 1.0 if key[1:] == (ACTION_MASK_KEY,) else 0.0
            value = torch.full(leaf.shape, fill_value).clamp(leaf.low, leaf.high)
            self.inactive_values[key] = value.to(leaf.dtype).numpy()

    def read_state(self, env: ParallelEnv, observations: Mapping[AgentId, Any]) -> Any:
        """Return the global state of `env`, whose current observations are `observations`."""
        if self._is_mpe:
            # mpe2's state is the concatenation of all observations, which `state()` would compute again.
            return np.concatenate([observations[agent] for agent in env.possible_agents])
        return env.state()

    def _make_state_codec(self, env: ParallelEnv) -> Codec | None:
        space = getattr(env, "state_space", None)
        if space is None:
            return None
        try:
            env.state()
            return make_codec(space, ("state",))
        except NotImplementedError:
            return None
        except SpaceMismatchError as error:
            raise error.with_context(self.task_name, None) from None


class _InnerObservationCodec(CompositeCodec):
    """Stores PettingZoo's conventional `{"observation": ..., "action_mask": ...}` as its `"observation"` alone."""

    def __init__(self, space: spaces.Dict) -> None:
        super().__init__(space, key=(), is_action=False, excluded_name=ACTION_MASK_KEY)
        self.key = ("observation",)

    def make_spec(self, agent_count: int) -> Spec:
        return self.parts["observation"].make_spec(agent_count)


def _make_masked_observation_codec(space: spaces.Dict) -> Codec:
    """Return the codec of an observation without its action mask. A mask that is the only entry stays in it."""
    if space.spaces.keys() == {"observation", ACTION_MASK_KEY}:
        return _InnerObservationCodec(space)
    excluded_name = ACTION_MASK_KEY if len(space) > 1 else None
    return CompositeCodec(space, key=("observation",), is_action=False, excluded_name=excluded_name)
