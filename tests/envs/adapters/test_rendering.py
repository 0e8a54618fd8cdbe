"""Rendering PettingZoo and Gymnasium envs without a display."""

import os

import numpy as np
import pytest

import marl
from tests.support.toy_envs import CountingGym


class BlankUnderDummyDriver(CountingGym):
    def render(self):
        return np.full((8, 8, 3), 0 if os.environ["SDL_VIDEODRIVER"] == "dummy" else 200, np.uint8)


@pytest.mark.medium
def test_default_video_driver_renders_and_the_dummy_driver_warns(monkeypatch, caplog):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    marl.render(BlankUnderDummyDriver, "random", size=64, caption=False)
    assert "unset SDL_VIDEODRIVER" in caplog.text
    monkeypatch.delenv("SDL_VIDEODRIVER")
    video = marl.render(BlankUnderDummyDriver, "random", size=64, caption=False)
    assert np.asarray(video[-1].convert("L")).max() == 200
