"""Captures the frames of a video: from the geometry of a VMAS world, or from the `render()` of other environments."""

import copy
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from marl.envs.base import Env
from marl.envs.task import Task
from marl.envs.vmas import registry
from marl.rendering.geometry import Color, EntityGeometry, extract_geometry, get_entity_color
from marl.rendering.rasterizer import rasterize_episodes
from marl.rendering.video import CompressedFrame

log = logging.getLogger("marl")
DEFAULT_FPS = 20


class FrameCapture(ABC):
    """Captures the frames of an env with `num_envs=1`.

    Args:
        env: The env.
        size: The longer side of a frame, in pixels.
    """

    def __init__(self, env: Env, size: int) -> None:
        self.env: Any = env
        self.size = size
        self.fps: float = DEFAULT_FPS

    @abstractmethod
    def capture_frame(self, is_episode_start: bool) -> None:
        """Capture the env's current state."""

    @abstractmethod
    def iterate_frames(self) -> Iterator[Image.Image]:
        """Return one image for each call of `capture_frame`. All have the same shape."""

    def get_group_colors(self) -> dict[str, Color]:
        """Return the current colour of each group whose agents all have the same one."""
        return {}


class _GeometryCapture(FrameCapture):
    """Stores VMAS geometry and rasterizes it afterwards, when the extent of each episode is known."""

    def __init__(self, env: Env, size: int) -> None:
        super().__init__(env, size)
        self._episodes: list[list[list[EntityGeometry]]] = []

    def capture_frame(self, is_episode_start: bool) -> None:
        if is_episode_start:
            self._episodes.append([])
        self._episodes[-1].append(extract_geometry(self.env.world))

    def iterate_frames(self) -> Iterator[Image.Image]:
        world = self.env.world
        semidims = np.array([float(world.x_semidim or np.inf), float(world.y_semidim or np.inf)])
        return rasterize_episodes(self._episodes, semidims, self.size)

    def get_group_colors(self) -> dict[str, Color]:
        agent_colors = {agent.name: get_entity_color(agent) for agent in self.env.world.agents}
        return {
            group: agent_colors[agent_names[0]]
            for group, agent_names in self.env.groups.items()
            if len({agent_colors[name] for name in agent_names}) == 1
        }


class _PixelCapture(FrameCapture):
    """Stores the images that a PettingZoo or Gymnasium env renders."""

    def __init__(self, env: Env, size: int) -> None:
        from marl.envs.adapters.rendering import get_frame_rate

        super().__init__(env, size)
        self.fps = get_frame_rate(self.env.first_sub_env) or DEFAULT_FPS
        self._frames: list[CompressedFrame] = []
        self._frame_size: tuple[int, int] | None = None
        self._is_all_black = True

    def capture_frame(self, is_episode_start: bool) -> None:
        from marl.envs.adapters.rendering import render_frame

        image = Image.fromarray(render_frame(self.env.first_sub_env, self.env.name))
        self._is_all_black = self._is_all_black and image.getbbox() is None
        longer_side = max(image.size)
        if self._frame_size is None:
            width, height = (math.ceil(side * self.size / longer_side) for side in image.size)
            self._frame_size = (width, height)
        # A small image is usually a grid of cells, whose edges should stay sharp.
        resampling = Image.Resampling.NEAREST if 2 * longer_side <= self.size else Image.Resampling.HAMMING
        self._frames.append(CompressedFrame(ImageOps.pad(image, self._frame_size, resampling)))

    def iterate_frames(self) -> Iterator[Image.Image]:
        if self._is_all_black:
            log.warning(
                "Every frame of %s is black. Check its render(), and unset SDL_VIDEODRIVER if it is 'dummy'.",
                self.env.name,
            )
        return (frame.decompress() for frame in self._frames)


@contextmanager
def open_frame_capture(task: Task, seed: int, size: int) -> Iterator[FrameCapture]:
    """Make one env of `task`, yield its `FrameCapture`, and close the env afterwards."""
    if registry.is_scenario(task.source):
        with task.make(1, seed, compile=False) as env:
            yield _GeometryCapture(env, size)
        return
    # This module is imported lazily, so that VMAS tasks never import PettingZoo or Gymnasium.
    from marl.envs.adapters.rendering import use_headless_drivers, wrap_with_render_mode

    task = copy.copy(task)
    task.source = wrap_with_render_mode(task.source)
    with use_headless_drivers(), task.make(1, seed) as env:
        yield _PixelCapture(env, size)
