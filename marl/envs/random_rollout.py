"""Rollouts with uniformly random actions, from which properties of a task are inferred."""

from collections.abc import Iterator

import torch
from tensordict import TensorDictBase

from marl.envs.base import Env
from marl.rng import RandomStream


def generate_random_steps(
    env: Env, seed: int, reset_finished: bool, identical_actions: bool = False
) -> Iterator[TensorDictBase]:
    """Reset `env` and yield the entry `"next"` of each step. The global generators are left unchanged.

    Args:
        env: The env to step.
        seed: The seed of the actions.
        reset_finished: Whether to reset each env whose episode has ended. If False, the first such episode ends the
            iteration, unless `env.can_step_after_done`.
        identical_actions: Whether every env takes the actions of env 0.
    """
    action_stream = RandomStream(seed, env.device)
    data = env.reset()
    while True:
        with action_stream, torch.no_grad():
            for group in env.groups:
                spec = env.action_spec[group, "action"]
                data[group, "action"] = spec.rand(env.num_envs, mask=data.get((group, "action_mask")))
                if identical_actions:
                    data[group, "action"] = data[group, "action"][torch.zeros(env.num_envs, dtype=torch.int64)]
        next_data = env.step(data)["next"]
        yield next_data
        done = next_data["terminated"] | next_data["truncated"]
        if env.can_step_after_done and not reset_finished:
            data = env.observe()
        elif reset_finished or not done.any():
            data = env.reset(done)
        else:
            return
