"""`AdaptedEnv`: several instances (sub-envs) of a PettingZoo or Gymnasium environment as one `Env`."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from pettingzoo import ParallelEnv
from tensordict import TensorDictBase
from torch import Tensor

from marl.envs.adapters.agent_mapping import Arrays, ParallelAgentMapping
from marl.envs.adapters.env_factory import EnvFactory
from marl.envs.adapters.goal_functions import find_goal_function
from marl.envs.adapters.subprocess_vector import SubprocessVectorRunner, preload_worker_imports
from marl.envs.adapters.sync_vector import LEAVING_KEY, NO_RESET, SyncVectorRunner
from marl.envs.base import Env, GoalFunction, GroupedSpec, Leaves, check_observation_memory
from marl.envs.groups import Grouping
from marl.envs.interruption import allow_interruption
from marl.errors import UsageError
from marl.rng import RandomStream, derive_seed
from marl.specs import Key, Value, get_nested


class AdaptedEnv(Env):
    """A batch of PettingZoo or Gymnasium sub-envs.

    Each possible agent of a PettingZoo env has a fixed slot on its group's agent axis. In the input of a step, `alive`
    means that the agent acts. Under `"next"` it is false only once the agent has terminated, so that the value of a
    truncated agent is bootstrapped.

    Args:
        factory: Builds the sub-envs.
        num_envs: The number of sub-envs.
        seed: The seed from which each episode's seed is derived.
        device: The device of the returned tensors.
        groups: See `group_agents`.
        workers: The number of worker processes, or 0 to step the sub-envs in this process.
    """

    def __init__(
        self, factory: EnvFactory, *, num_envs: int, seed: int, device: torch.device, groups: Grouping, workers: int
    ) -> None:
        super().__init__(factory.name, num_envs, device)
        if workers:
            preload_worker_imports()
        with RandomStream(seed), factory.open_env(0) as probe_env:
            mapping = ParallelAgentMapping(factory.name, probe_env, grouping=groups, seed=derive_seed(seed))
            self.metadata = dict(getattr(probe_env, "metadata", {}))
            self.max_steps = factory.calibrate_time_limits(probe_env)
        check_observation_memory(self.name, mapping.observation_spec, num_envs=num_envs, device=device)
        self.groups = mapping.agent_names
        self.observation_spec = GroupedSpec(mapping.observation_spec, device)
        self.action_spec = GroupedSpec(mapping.action_spec, device)
        self._factory = factory
        self._mapping = mapping
        self._seed = seed
        self._seed_period = num_envs
        self._episode_counts = np.zeros(num_envs, np.int64)
        self._info_shapes: dict[Key, tuple[int, ...]] = {}
        self._observations_without_leavers: Arrays = {}
        self._goal_envs = ExitStack()

        make_runner = partial(SyncVectorRunner, factory, mapping, seed=seed)
        self._runner: SyncVectorRunner | SubprocessVectorRunner
        if workers:
            self._runner = SubprocessVectorRunner(
                self.name, make_runner, num_envs=num_envs, num_workers=min(workers, num_envs)
            )
        else:
            self._runner = make_runner(range(num_envs))

    def set_common_seed(self, seed: int, period: int) -> None:
        self._seed = seed
        self._seed_period = period
        self._episode_counts = np.zeros_like(self._episode_counts)

    def step(self, data: TensorDictBase) -> TensorDictBase:
        """Step all envs. A leaving agent's last observation is under `"next"`, and afterwards its slot is inactive."""
        data = super().step(data)
        if self._observations_without_leavers and self._observations is not None:
            self._observations.update(self._convert_to_tensors(self._observations_without_leavers))
        return data

    def _reset(self, mask: Tensor | None) -> Leaves:
        indices = range(self.num_envs) if mask is None else mask.nonzero().flatten().tolist()
        seeds = np.full(self.num_envs, NO_RESET, np.int64)
        for index in indices:
            seeds[index] = derive_seed(self._seed, index % self._seed_period, int(self._episode_counts[index]))
            self._episode_counts[index] += 1
        with allow_interruption():
            arrays = self._runner.reset(seeds)
        return self._convert_to_tensors(arrays)

    def _step(self, actions: dict[str, Value]) -> Leaves:
        action_arrays = {
            key: get_nested(actions[group.name], key[2:]).numpy(force=True)
            for group in self._mapping.groups
            for key in group.action_keys
        }
        with allow_interruption():
            arrays = self._runner.step(action_arrays)
        leaving_masks = {
            group: arrays.pop((group, LEAVING_KEY)) for group in self.groups if (group, LEAVING_KEY) in arrays
        }
        self._observations_without_leavers = self._clear_slots(arrays, leaving_masks) if leaving_masks else {}
        self._fill_missing_infos(arrays)
        return self._convert_to_tensors(arrays)

    def _clear_slots(self, arrays: Arrays, leaving_masks: dict[str, np.ndarray]) -> Arrays:
        """Return the observations of the groups in `leaving_masks`, `[env, agent]`, with those agents inactive."""
        observations = {}
        for key, inactive_value in self._mapping.inactive_values.items():
            if key[0] in leaving_masks:
                trailing_axes = [1] * (inactive_value.ndim - 1)
                is_leaving = leaving_masks[key[0]].reshape(self.num_envs, len(inactive_value), *trailing_axes)
                observations[key] = np.where(is_leaving, inactive_value, arrays[key])
        return observations

    def _fill_missing_infos(self, arrays: Arrays) -> None:
        """Add NaN for each info that only earlier steps reported, so that the set of keys changes rarely."""
        for key, array in arrays.items():
            if key[1:2] == ("info",) and key[0] in self.groups:
                self._info_shapes[key] = array.shape
        for key in self._info_shapes.keys() - arrays.keys():
            arrays[key] = np.full(self._info_shapes[key], np.nan, np.float32)

    def _convert_to_tensors(self, arrays: Arrays) -> Leaves:
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        if self.device.type == "cpu":
            return tensors
        return {key: tensor.to(self.device) for key, tensor in tensors.items()}

    @property
    def first_sub_env(self) -> ParallelEnv:
        """The sub-env at index 0."""
        if not isinstance(self._runner, SyncVectorRunner):
            raise UsageError(f"The sub-envs of {self.name} are in other processes. Use workers=0.")
        return self._runner.sub_envs[0].env

    def get_goal_functions(self) -> tuple[GoalFunction | None, GoalFunction | None]:
        # The functions get a separate instance, since the sub-envs may be in other processes.
        with RandomStream(0):
            env = self._goal_envs.enter_context(self._factory.open_env(0))
            observations, _ = env.reset(seed=0)
        observation = next(iter(observations.values()))
        compute_reward = find_goal_function(env, "compute_reward", observation)
        compute_terminated = find_goal_function(env, "compute_terminated", observation)
        return compute_reward, compute_terminated

    def state_dict(self) -> dict[str, Tensor]:
        """Return the number of episodes that each sub-env has started, which determines its next episode's seed."""
        return {"episodes": torch.tensor(self._episode_counts)}

    def get_rng_state(self) -> dict[str, Tensor]:
        return self.state_dict()

    def load_state_dict(self, state: dict[str, Tensor]) -> bool:
        """Restore the episode counts. Running episodes cannot be saved, so the next `reset` starts unused seeds."""
        saved_counts = state["episodes"].numpy(force=True)
        self._episode_counts[:] = saved_counts if len(saved_counts) == self.num_envs else saved_counts.max()
        return False

    def close(self) -> None:
        self._runner.close()
        self._goal_envs.close()
