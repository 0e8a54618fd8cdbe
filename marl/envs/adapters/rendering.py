"""Renders a PettingZoo or Gymnasium environment to an RGB array, without a display."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from gymnasium.error import DependencyNotInstalled
from pettingzoo import ParallelEnv

from marl.envs.adapters.wrappers import iterate_layers
from marl.errors import UsageError

RENDER_MODE = "rgb_array"
# Some envs, such as those of highway-env, render nothing under the "dummy" video driver.
HEADLESS_VARIABLES = {"SDL_VIDEODRIVER": "offscreen", "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}


def wrap_with_render_mode(factory: Callable[..., Any]) -> Callable[..., Any]:
    """Return a constructor like `factory` that sets `render_mode`: as a keyword if possible, else as an attribute."""
    accepts_render_mode = False
    with suppress(TypeError, ValueError):
        inspect.signature(factory).bind_partial(render_mode=RENDER_MODE)
        accepts_render_mode = True

    def build_env(**options: Any) -> Any:
        if accepts_render_mode:
            try:
                return factory(**options | {"render_mode": RENDER_MODE})
            except TypeError as error:  # `factory` may forward **kwargs to a class without this parameter.
                if "render_mode" not in str(error):
                    raise
        env = factory(**options)
        for layer in iterate_layers(env):
            with suppress(AttributeError):  # In a wrapper, it is a read-only property of the wrapped env.
                layer.render_mode = RENDER_MODE
        return env

    # `EnvFactory` reads the signature, which `inspect` takes from `__wrapped__`.
    build_env.__wrapped__ = factory  # type: ignore[attr-defined]
    return build_env


@contextmanager
def use_headless_drivers() -> Iterator[None]:
    """Make pygame use no screen and no sound card within the block, unless the user has selected its drivers."""
    added_variables = {name: value for name, value in HEADLESS_VARIABLES.items() if name not in os.environ}
    os.environ.update(added_variables)
    try:
        yield
    finally:
        for name in added_variables:
            os.environ.pop(name, None)


def render_frame(env: ParallelEnv, task_name: str) -> np.ndarray:
    """Return the current image of `env`, as uint8 `[height, width, 3]`."""
    try:
        pixels = np.asarray(env.render())
    except NotImplementedError:
        pixels = np.empty(0)
    except (ImportError, DependencyNotInstalled) as error:
        raise UsageError(f"{task_name} needs a package for rendering, so install it: {error}") from error
    if pixels.ndim != 3 or pixels.shape[2] not in (3, 4) or pixels.dtype.kind not in "iu":
        raise UsageError(
            f"{task_name} did not render an image. With render_mode={RENDER_MODE!r}, its render() must return a uint8 "
            "array [height, width, 3]."
        )
    return pixels[..., :3].astype(np.uint8)


def get_frame_rate(env: ParallelEnv) -> float | None:
    """Return the outermost `metadata["render_fps"]` of `env`, or None."""
    frame_rates = (getattr(layer, "metadata", {}).get("render_fps") for layer in iterate_layers(env))
    return next(filter(None, frame_rates), None)
