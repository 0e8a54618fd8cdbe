"""Inspection of an environment's stack of wrappers."""

import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from pettingzoo import ParallelEnv

LIBRARY_MODULE_PATTERN = re.compile(
    r"mpe2\.(?!_)|gymnasium\.(envs\.|wrappers\.common)|marl\.envs\.adapters\.|pettingzoo\.(butterfly|classic|sisl)\."
    r"|pettingzoo\.utils\.(conversions|wrappers\.(order_enforcing|assert_out_of_bounds|clip_out_of_bounds))"
)


def iterate_layers(env: Any) -> Iterator[Any]:
    """Yield `env` and each env that it wraps, outermost first. A `SyncVectorEnv` is followed by its first env."""
    visited_ids = set()
    while hasattr(env, "__dict__") and id(env) not in visited_ids:
        visited_ids.add(id(env))
        yield env
        attributes = vars(env)
        env = env.envs[0] if isinstance(env, SyncVectorEnv) else attributes.get("aec_env", attributes.get("env"))


def is_library_env(env: ParallelEnv) -> bool:
    """Return whether `env` and its wrappers are all library classes that are known not to use a global generator."""
    return all(LIBRARY_MODULE_PATTERN.match(type(layer).__module__) for layer in iterate_layers(env))


def replace_async_vector_env(env: Any) -> None:
    """Move the envs of a wrapped `AsyncVectorEnv` into this process, where their wrappers can be inspected."""
    for layer in iterate_layers(env):
        inner: Any = vars(layer).get("env")
        if type(inner) is AsyncVectorEnv:
            observation_mode: Any = inner.observation_mode
            with closing(inner):
                layer.env = SyncVectorEnv(
                    inner.env_fns, observation_mode=observation_mode, autoreset_mode=inner.autoreset_mode
                )
