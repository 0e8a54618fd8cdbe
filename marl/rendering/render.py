"""Renders evaluation episodes as a video."""

import logging
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase

from marl.envs.task import TaskLike
from marl.errors import UsageError
from marl.rendering.caption import Caption
from marl.rendering.frame_capture import FrameCapture, open_frame_capture
from marl.rendering.video import MAX_FPS, Video, check_video_path
from marl.rng import RandomStream, SeedStream, derive_evaluation_seed, derive_seed
from marl.training.actors import Teams
from marl.training.evaluation import evaluate_actors, make_actors
from marl.training.task_preparation import prepare_evaluation_task
from marl.validation import check_number

log = logging.getLogger("marl")
DEFAULT_SIZE = 560
MAX_EPISODES = 100
DEFAULT_MAX_STEPS = 2_000
"""The step at which an episode is truncated if its task has no time limit."""
MAX_FRAMES = 50_000
MAX_PIXELS = 4_000_000_000
"""The limit for one video. Writing a GIF needs one byte of memory for each pixel."""


def render(
    task: TaskLike,
    teams: Teams,
    out: str | Path | None = None,
    episodes: int = 1,
    seed: int = 0,
    *,
    deterministic: bool | None = None,
    fps: float | None = None,
    size: int = DEFAULT_SIZE,
    caption: bool = True,
    overwrite: bool = False,
) -> Video:
    """Render the episodes that `evaluate` runs with the same `seed` and `num_envs=1`. No display is needed.

    Args:
        task: A `Task`, or anything that `Task` accepts.
        teams: The policy source for all groups, or `{group: policy source}`, as in `evaluate`.
        out: A `.gif` or `.mp4` file to save the video to.
        episodes: The number of consecutive episodes.
        seed: Seeds the initial states and any random actions.
        deterministic: As in `evaluate`. The video's `evaluation.action_mode` reports the result.
        fps: Frames per second, with one frame per step. The default is the environment's `render_fps`, or 20.
        size: The longer side of a frame in pixels, excluding the caption.
        caption: Whether to show the step and each group's cumulative reward below each frame.
        overwrite: As in `Video.save`.

    Returns:
        The video, which a notebook displays inline.

    Raises:
        UsageError: If an argument is invalid, the video could be too large, or the environment renders no image.
    """
    check_number("episodes", episodes, low=1, high=MAX_EPISODES, integer=True)
    check_number("size", size, low=64, high=4096, integer=True)
    if fps is not None:
        check_number("fps", fps, low=0.1, high=MAX_FPS)
    path = None if out is None else check_video_path(out, overwrite)
    task = prepare_evaluation_task(task, teams)
    with (
        open_frame_capture(task, derive_evaluation_seed(seed), size) as capture,
        RandomStream(derive_seed(seed, SeedStream.ROLLOUT)),
    ):
        _check_frame_count(episodes, capture.env.max_steps or DEFAULT_MAX_STEPS, size)
        actors = make_actors(task, teams, capture.env, deterministic=deterministic)
        capturing_env: Any = _CapturingEnv(capture, episodes)
        evaluation = evaluate_actors(capturing_env, actors, episodes)
    frames = capture.iterate_frames()
    if caption:
        frames = map(Caption.append_to_frame, capturing_env.captions, frames)
    video = Video(frames, fps or min(capture.fps, MAX_FPS), evaluation)
    if path is not None:
        video.save(path, overwrite)
    return video


def _check_frame_count(episodes: int, max_steps: int, size: int) -> None:
    frame_count = episodes * (max_steps + 1)
    max_frame_count = min(MAX_FRAMES, MAX_PIXELS // size**2)
    if frame_count > max_frame_count:
        raise UsageError(
            f"With episodes={episodes} and max_steps={max_steps}, the video could have {frame_count:,} frames, but the "
            f"limit at size={size} is {max_frame_count:,}. Decrease episodes, max_steps or size."
        )


class _CapturingEnv:
    """An env wrapper that captures a frame and a caption at each step. An actor would not see terminal states."""

    def __init__(self, capture: FrameCapture, episode_count: int) -> None:
        self.captions: list[Caption] = []
        self._capture = capture
        self._env = capture.env
        self._episode_count = episode_count
        self._episode_number = 0
        self._step_count = 0
        self._returns: dict[str, float] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, data: TensorDictBase) -> TensorDictBase:
        if data["first"].item():
            self._episode_number += 1
            self._step_count = 0
            self._returns = dict.fromkeys(self._env.groups, 0.0)
            self._capture_frame()
        next_data = self._env.step(data)["next"]
        self._step_count += 1
        self._returns = {
            group: total + next_data[group, "reward"].mean().item() for group, total in self._returns.items()
        }
        self._capture_frame()
        if self._env.max_steps is None and self._step_count == DEFAULT_MAX_STEPS:
            message = "%s has no time limit, so the episode is truncated at step %d. Set max_steps."
            log.warning(message, self._env.name, self._step_count)
            next_data["truncated"] = next_data["truncated"] | True
        return data

    def _capture_frame(self) -> None:
        self._capture.capture_frame(is_episode_start=self._step_count == 0)
        progress = f"step {self._step_count}"
        if self._episode_count > 1:
            progress = f"episode {self._episode_number} of {self._episode_count}, {progress}"
        colors = self._capture.get_group_colors()
        self.captions.append(Caption(title=self._env.name, progress=progress, returns=self._returns, colors=colors))
