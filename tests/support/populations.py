"""Small populations for tests."""

import marl

SPREAD_TASK = marl.Task("vmas/simple_spread", n_agents=2, max_steps=5)
FRAMES = 48
OFF_POLICY_SETTINGS = {
    "hidden": (8,),
    "batch_size": 8,
    "warmup_frames": 16,
    "updates_per_frame": 1 / 8,
    "buffer_size": 200,
}
PPO_SETTINGS = {"hidden": (8,), "batch_size": 8, "rollout_frames": 16, "epochs": 1}
TRAIN_OPTIONS = {"num_envs": 4, "log_frames": 16, "device": "cpu", "yardsticks": {}}


def make_maddpg(**settings):
    return marl.MADDPG(**OFF_POLICY_SETTINGS | settings)


def get_digests(run):
    return {group: policy.digest() for group, policy in run.policies.items()}


def get_untimed_rows(run):
    return [{name: value for name, value in row.items() if name != "seconds"} for row in run.metrics]


def assert_runs_identical(actual, expected):
    assert actual.error is None
    assert get_digests(actual) == get_digests(expected)
    assert get_untimed_rows(actual) == get_untimed_rows(expected)
