"""Scenarios and helpers for the tests of VMAS resets, static envs and simulator checkpoints."""

import torch
from vmas.scenarios.mpe.simple_speaker_listener import Scenario as SpeakerListener

import marl
from tests.support.small_configs import make_small_algorithm
from tests.support.toy_scenarios import Counting, add_random_actions, get_done_mask

COLLECTION_ONLY = make_small_algorithm(marl.IPPO, rollout_frames=10**4, hidden=(4,))
"""Its first rollout is longer than any run in these tests, so it never updates."""


def get_reset_rows(env_index):
    """Return the index of the env axis that `reset_world_at(env_index)` resets."""
    return slice(None) if env_index is None else env_index


def run_random_steps(env, step_count):
    """Take random steps, each followed by the masked reset of the finished envs, and return the last observations."""
    data = env.observe()
    for _ in range(step_count):
        data = env.reset(get_done_mask(env.step(add_random_actions(env, data))))
    return data


def make_stepped_env(task, step_count=1, num_envs=5, **make_options):
    """Return an env of `task` after a full reset and `step_count` random steps."""
    env = task.make(num_envs, **make_options)
    env.reset()
    run_random_steps(env, step_count)
    return env


def run_collection(task, frames, **options):
    """Run `marl.train` without updates. Each log record covers six steps of four envs."""
    defaults = {"num_envs": 4, "log_frames": 24, "progress": False, "compile": False, "device": "cpu"}
    return marl.train(task, COLLECTION_ONLY, frames, **defaults | options)


class SubclassedSpeakerListener(SpeakerListener):
    """Inherits a reset that samples one goal for the whole batch. As a subclass, it is not a verified scenario."""


class LevelCurriculum(Counting):
    """Each one-env reset increments the Python int `level`, which agents observe. The reward doubles from level 12."""

    def make_world(self, batch_dim, device):
        self.level = 0
        self.stage = "easy"
        self.start_level = torch.zeros(batch_dim)
        return super().make_world(batch_dim, device, lengths=(2, 3, 5))

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.level = 0 if env_index is None else self.level + 1
        self.stage = "hard" if self.level >= 12 else "easy"
        self.start_level[get_reset_rows(env_index)] = self.level

    def observation(self, agent):
        return torch.stack([self.count, self.start_level], -1)

    def reward(self, agent):
        return self.count * (2 if self.stage == "hard" else 1)
