"""`render` shows the episodes that it runs, and needs no display."""

import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from PIL import Image

import marl
from marl.cli import main
from marl.rendering import render
from marl.rendering.caption import Caption
from tests.support.rendering import BrightnessEnv
from tests.support.toy_envs import CountingEnv


def test_video_shows_each_episode_from_initial_to_terminal_state():
    video = marl.render(marl.Task(BrightnessEnv, length=3), "random", episodes=2, size=64, caption=False)
    assert [frame.getpixel((30, 20))[0] for frame in video] == [0, 20, 40, 60] * 2


def test_captions_show_the_returns_that_evaluate_reports(monkeypatch):
    captions = []

    def record_caption(caption, frame):
        captions.append(caption)
        return frame

    monkeypatch.setattr(Caption, "append_to_frame", record_caption)
    task = marl.Task("marl/sumo", max_steps=4)
    teams = {"red": "scripted", "blue": "random"}
    video = marl.render(task, teams, episodes=2, seed=3, size=64)
    expected_returns = marl.evaluate(task, teams, episodes=2, seed=3, num_envs=1).returns
    assert torch.equal(video.evaluation.returns["red"], expected_returns["red"])
    assert captions[5].progress == "episode 2 of 2, step 0"
    assert captions[5].returns == {"red": 0, "blue": 0}
    final_returns = {group: returns[1].item() for group, returns in expected_returns.items()}
    assert captions[-1].returns == pytest.approx(final_returns, abs=1e-6)
    assert captions[0].colors == {"red": (0.75, 0.25, 0.25), "blue": (0.25, 0.25, 0.75)}


def test_caption_truncates_long_names_and_ignores_markup():
    def draw_caption(group):
        caption = Caption(title="$^$", progress="step 1", returns={group: 1.0}, colors={})
        return np.asarray(caption.append_to_frame(Image.new("RGB", (400, 10))))

    short_name_pixels = draw_caption("a")
    long_name_pixels = draw_caption("$\\frac$ <b>\n" * 30)
    assert not np.array_equal(short_name_pixels, long_name_pixels)
    assert np.array_equal(short_name_pixels[:, 165:], long_name_pixels[:, 165:])


@pytest.mark.medium
@pytest.mark.parametrize(
    "task",
    [
        marl.Task("gym/CartPole-v1", max_steps=7, render_mode="human"),
        marl.Task(lambda: gymnasium.make("CartPole-v1"), max_steps=7),
        marl.Task(lambda num_envs, **options: gymnasium.make_vec("CartPole-v1", num_envs, **options), max_steps=7),
        marl.Task("pettingzoo/simple_spread", max_steps=7),
        marl.Task("marl/speaker_listener", max_steps=7),
    ],
    ids=["registered", "function", "vector", "pettingzoo", "communication"],
)
def test_render_shows_motion_and_leaves_global_state_unchanged(task):
    environment_variables = dict(os.environ)
    rng_state = torch.get_rng_state()
    source = task.source
    video = marl.render(task, "random", size=300)
    assert len(video) == 8
    above_caption = (0, 0, 300, 130)
    assert video[0].crop(above_caption) != video[-1].crop(above_caption)
    assert dict(os.environ) == environment_variables
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert task.source is source


def test_episode_without_time_limit_is_truncated(monkeypatch, caplog):
    monkeypatch.setattr(render, "DEFAULT_MAX_STEPS", 4)
    assert len(marl.render(marl.Task(BrightnessEnv, length=99), "random", episodes=2, size=64)) == 10
    assert "Set max_steps" in caplog.text


def test_env_without_rendering_raises_usage_error():
    with pytest.raises(marl.UsageError, match="CountingEnv did not render an image"):
        marl.render(CountingEnv, "random")


def test_too_many_frames_raise_usage_error():
    with pytest.raises(marl.UsageError, match="episodes=100 and max_steps=1000, the video could have 100,100 frames"):
        marl.render(marl.Task(BrightnessEnv, max_steps=1000), "random", episodes=100)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"out": "video.mp4"}, r"pip install .*\[video\]"),
        ({"out": "video.avi"}, r"'\.gif', '\.mp4'"),
        ({"episodes": 0}, "episodes must"),
        ({"fps": 0}, "fps must"),
        ({"size": 10}, "size must"),
    ],
)
def test_invalid_argument_raises_before_the_env_is_built(arguments, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(marl.UsageError, match=message):
        marl.render(lambda: pytest.fail("The env was built."), "random", **arguments)


@pytest.mark.medium
def test_render_command_writes_the_same_file_as_the_function(tmp_path, capsys):
    task = marl.Task("marl/sumo", max_steps=3)
    path = tmp_path / "command.gif"
    run = marl.train(task, marl.MADDPG(), frames=128, out=tmp_path / "run", progress=False)
    main(["render", str(run.folder), "--team", "blue=scripted", "--out", str(path), "--seed", "2"])
    assert capsys.readouterr().out.endswith(f"{path}\n")
    expected = marl.render(task, {"red": run, "blue": "scripted"}, out=tmp_path / "function.gif", seed=2)
    assert path.read_bytes() == expected.path.read_bytes()


HEADLESS_SCRIPT = """
import sys
sys.modules["pyglet"] = None
from marl.cli import main
for task in ("vmas/navigation", "gym/CartPole-v1"):
    main(["render", task, "--max-steps", "2"])
"""


@pytest.mark.slow
def test_render_command_needs_neither_display_nor_opengl(tmp_path):
    variables = {name: value for name, value in os.environ.items() if "DISPLAY" not in name and "SDL" not in name}
    command = [sys.executable, "-c", HEADLESS_SCRIPT]
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout == "video.gif\n" * 2
    with Image.open(tmp_path / "video.gif") as gif:
        assert gif.n_frames == 3
