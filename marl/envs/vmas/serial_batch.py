"""Batches of a scenario that is not vectorised, and therefore works only with `num_envs=1`."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import cast

import torch
from torch import Tensor

from marl.envs.base import Env, Leaves
from marl.envs.random_rollout import generate_random_steps
from marl.envs.vmas.adapter import VmasEnv
from marl.rng import derive_seed
from marl.specs import Value

PROBE_ENV_COUNT = 3
PROBE_STEP_COUNT = 2


def requires_single_env(make_env: Callable[[int], Env]) -> bool:
    """Return whether random steps fail with several envs and succeed with one. `make_env` takes `num_envs`."""
    return not _can_step(make_env, num_envs=PROBE_ENV_COUNT) and _can_step(make_env, num_envs=1)


def _can_step(make_env: Callable[[int], Env], num_envs: int) -> bool:
    try:
        with make_env(num_envs) as env:
            list(islice(generate_random_steps(env, seed=0, reset_finished=False), PROBE_STEP_COUNT))
    except Exception:  # If the batch size is not the cause, the env that the caller builds raises the error again.
        return False
    return True


class SerialEnv(Env):
    """Presents several VMAS envs as one batch, and steps them one after another.

    Args:
        envs: Envs of the same task, each with `num_envs=1`.
    """

    why_not_compiled = "the scenario works only with num_envs=1"
    can_step_after_done = True

    def __init__(self, envs: Sequence[Env]) -> None:
        first_env = cast(VmasEnv, envs[0])
        super().__init__(first_env.name, len(envs), first_env.device)
        self._envs = envs
        self.scenario = first_env.scenario
        self.groups = first_env.groups
        self.observation_spec = first_env.observation_spec
        self.action_spec = first_env.action_spec
        self.max_steps = first_env.max_steps
        self.symmetric = first_env.symmetric

    def set_common_seed(self, seed: int, period: int) -> None:
        for index, env in enumerate(self._envs):
            env.set_common_seed(derive_seed(seed, index % period), period=1)

    def scripted(self, group: str) -> Callable[[Value], Value]:
        return self._envs[0].scripted(group)

    def _reset(self, mask: Tensor | None) -> Leaves:
        reset_flags = [True] * self.num_envs if mask is None else mask.tolist()
        observations = []
        for env, should_reset in zip(self._envs, reset_flags, strict=True):
            data = env.reset() if should_reset else env.observe()
            observations.append(self._select_observations(data))
        return _concatenate_envs(observations)

    def _step(self, actions: dict[str, Value]) -> Leaves:
        results = []
        for index, env in enumerate(self._envs):
            data = env.observe()
            for group, action in actions.items():
                data[group, "action"] = action[index : index + 1]
            items = env.step(data)["next"].items(include_nested=True, leaves_only=True)
            results.append({(key,) if isinstance(key, str) else key: value for key, value in items})
        return _concatenate_envs(results)


def _concatenate_envs(results: Sequence[Leaves]) -> Leaves:
    """Concatenate along the env axis. An info entry that only some of the envs report is omitted."""
    common_keys = [key for key in results[0] if all(key in result for result in results)]
    return {key: torch.cat([result[key] for result in results]) for key in common_keys}
