"""Wraps the NumPy goal functions of a goal-conditioned env for tensors, for hindsight experience replay."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from pettingzoo import ParallelEnv
from torch import Tensor

from marl.envs.adapters.wrappers import iterate_layers
from marl.envs.base import GoalFunction


def find_goal_function(env: ParallelEnv, method_name: str, observation: Any) -> GoalFunction | None:
    """Return a goal method of `env` as a function of tensors, or None if it is not implemented.

    The replay buffer does not store infos, so the method receives empty ones.

    Args:
        env: The method of its outermost layer that defines one is used.
        method_name: `"compute_reward"` or `"compute_terminated"`.
        observation: An observation of `env`, whose goals are used to test whether the method is implemented.
    """
    owners = (layer for layer in iterate_layers(env) if hasattr(type(layer), method_name) or method_name in vars(layer))
    owner = next(owners, None)
    if owner is None:
        return None
    method = getattr(owner, method_name)
    if _is_stub(method, observation):
        return None
    is_vectorized = True

    def call_method(achieved_goal: Tensor, desired_goal: Tensor) -> Tensor:
        nonlocal is_vectorized
        achieved_rows = achieved_goal.flatten(0, 1).numpy(force=True)
        desired_rows = desired_goal.flatten(0, 1).numpy(force=True)
        results = _call_on_batch(method, achieved_rows, desired_rows) if is_vectorized else None
        if results is None:
            is_vectorized = False
            goal_pairs = zip(achieved_rows, desired_rows, strict=True)
            results = np.array([method(achieved, desired, {}) for achieved, desired in goal_pairs])
        return torch.tensor(results, dtype=torch.float32, device=achieved_goal.device).view(achieved_goal.shape[:2])

    return call_method


def _call_on_batch(method: Callable[..., Any], achieved: np.ndarray, desired: np.ndarray) -> np.ndarray | None:
    """Return one result per goal, or None if `method` takes no batch, like Gymnasium-Robotics' `compute_terminated`."""
    with suppress(AttributeError, IndexError, TypeError, ValueError):
        results = np.asarray(method(achieved, desired, np.full(len(achieved), {})))
        if results.size == len(achieved):
            return results
    return None


def _is_stub(method: Callable[..., Any], observation: Any) -> bool:
    """Return whether `method` is a base class's placeholder, which raises `NotImplementedError` or returns None."""
    try:
        return method(observation["achieved_goal"], observation["desired_goal"], {}) is None
    except NotImplementedError:
        return True
    except Exception:  # Hindsight replay calls the function too, and reports the exception.
        return False
