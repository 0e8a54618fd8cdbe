"""Ctrl-C and SIGTERM save and end a run whose environment hangs."""

import multiprocessing
import os
import signal
import time

import pytest

import marl
from marl.envs import interruption
from tests.support.small_configs import make_small_algorithm
from tests.support.toy_envs import CountingGym

pytestmark = pytest.mark.medium


class HangingEnv(CountingGym):
    """On its 10th step, sends signals to the training process and then does not return."""

    def __init__(self, trainer_pid, signal_numbers):
        super().__init__()
        self.trainer_pid = trainer_pid
        self.signal_numbers = signal_numbers
        self.step_count = 0

    def step(self, action):
        self.step_count += 1
        if self.step_count == 10:
            for signal_number in self.signal_numbers:
                os.kill(self.trainer_pid, signal_number)
                time.sleep(0.05)
            time.sleep(60)
        return super().step(action)


@pytest.mark.parametrize(
    ("workers", "signal_numbers", "timeout_seconds", "expected_exception"),
    [
        (1, [signal.SIGTERM], 0.2, SystemExit),
        (0, [signal.SIGINT], 0.2, KeyboardInterrupt),
        (0, [signal.SIGINT, signal.SIGINT], 60, KeyboardInterrupt),
    ],
)
def test_signal_saves_a_run_whose_env_hangs(
    workers, signal_numbers, timeout_seconds, expected_exception, tmp_path, monkeypatch
):
    monkeypatch.setattr(interruption, "TIMEOUT_SECONDS", timeout_seconds)
    task = marl.Task(HangingEnv, trainer_pid=os.getpid(), signal_numbers=signal_numbers)
    with pytest.raises(expected_exception):
        marl.train(
            task, make_small_algorithm(marl.PPO), frames=100, out=tmp_path, num_envs=2, workers=workers, progress=False
        )
    assert marl.load(tmp_path).frames == 18
    assert not multiprocessing.active_children()
