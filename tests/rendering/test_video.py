"""GIF and MP4 files hold every frame, with a pause at the end of each episode."""

import base64
import io

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence

import marl
from tests.support.rendering import BrightnessEnv


@pytest.fixture(scope="module")
def video():
    """Two episodes of four frames each, with an odd width and height."""
    return marl.render(marl.Task(BrightnessEnv, length=3), "random", episodes=2, fps=10, size=101, caption=False)


def test_gif_has_every_frame_and_pauses_after_each_episode(video, tmp_path):
    with Image.open(video.save(tmp_path / "new_directory" / "video.gif")) as gif:
        brightness_and_duration = [
            (frame.convert("L").getpixel((0, 0)), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)
        ]
    assert brightness_and_duration == [(0, 100), (20, 100), (40, 100), (60, 900)] * 2
    assert base64.b64encode(video.path.read_bytes()).decode() in video._repr_html_()


def test_gif_stores_only_changed_pixels_and_preserves_colors(tmp_path):
    video = marl.render(marl.Task("marl/pursuit", max_steps=8), "scripted", out=tmp_path / "video.gif", size=200)
    with Image.open(video.path) as gif:
        decoded_frames = [np.asarray(frame.convert("RGB"), int) for frame in ImageSequence.Iterator(gif)]
    assert abs(np.stack(decoded_frames) - np.stack(list(video))).max() < 32
    single_frame_file = io.BytesIO()
    video[0].save(single_frame_file, "GIF")
    assert video.path.stat().st_size < 0.7 * len(video) * single_frame_file.tell()


@pytest.mark.medium
def test_mp4_is_padded_to_even_size_and_lasts_as_long_as_the_gif(video, tmp_path):
    metadata, *frames = imageio_ffmpeg.read_frames(video.save(tmp_path / "video.mp4"))
    assert metadata["size"] == (102, 62)
    assert metadata["fps"] == 10
    assert len(frames) == 24
    assert frames[3][0] == pytest.approx(60, abs=3)
    assert list(tmp_path.iterdir()) == [video.path]
