"""`Replay.windows`."""

import torch

from marl import Task
from tests.support.small_configs import make_filled_replay
from tests.support.toy_scenarios import Counting, get_done_mask


def test_windows_are_consecutive_steps_of_one_episode_after_wraparound():
    replay = make_filled_replay(Task(Counting, lengths=(3, 5, 7, 11)).make(4), steps=30, capacity=42)
    windows = replay.windows(500, 4)
    step_counts = windows["agent", "observation"][..., 0, 0]
    is_valid = windows["step"] >= 0
    has_successor = is_valid[:, :-1]
    assert (step_counts.diff() == has_successor).all()
    transitions = windows[:, :-1][has_successor]
    successors = windows[:, 1:][has_successor]
    assert torch.equal(transitions["next", "agent", "observation"], successors["agent", "observation"])
    assert not get_done_mask(transitions).any()
    assert set(is_valid.sum(1).tolist()) == {1, 2, 3, 4}
