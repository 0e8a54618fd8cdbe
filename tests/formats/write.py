"""Writes the samples of the current format version, and prints the values that `test_version_1.py` expects of them.

Run `python -m tests.formats.write` once for each new format version. The samples of a released version are never
written again.
"""

import json
import shutil
from pathlib import Path

import torch

import marl
from marl import serialization
from tests.formats.samples import write_samples

TAG_TASK = marl.Task("vmas/simple_tag", max_steps=7, num_adversaries=2, num_landmarks=1)
TAG_FRAMES = 72


def train_tag_run(directory, frames, **changes):
    """Train MADDPG against IPPO. A release that changes a default that this relies on must pass the old value here."""
    algorithms = {
        "adversary": marl.MADDPG(hidden=(8,), batch_size=8, warmup_frames=16, updates_per_frame=0.25, buffer_size=200),
        "agent": marl.IPPO(hidden=(8,), batch_size=16, rollout_frames=32),
    }
    options = {
        "num_envs": 4,
        "log_frames": 32,
        "snapshot_frames": 64,
        "yardsticks": {},
        "compile": False,
        "progress": False,
    }
    return marl.train(TAG_TASK, algorithms, frames, seed=1, out=directory, device="cpu", **options | changes)


def compute_ramp_actions(run):
    """Return each policy's flattened actions for an observation that rises linearly from -1 to 1."""
    actions = {}
    for group, policy in run.policies.items():
        shape = policy.observation_spec.shape
        observation = torch.linspace(-1, 1, shape.numel()).view(shape)
        actions[group] = policy.act(observation).flatten().tolist()
    return actions


def main():
    directory = Path(__file__).with_name(str(serialization.FORMAT_VERSION))
    shutil.rmtree(directory, ignore_errors=True)
    run = train_tag_run(directory / "run", TAG_FRAMES)
    for name in (".lock", "curves.png"):
        (directory / "run" / name).unlink(missing_ok=True)
    dataset = marl.record(TAG_TASK, run, episodes=3, out=directory / "dataset.safetensors", noise=0.3, compile=False)
    expected = write_samples(directory / "samples")
    (directory / "expected.json").write_text(json.dumps(expected) + "\n")
    actions = {group: [round(value, 6) for value in values] for group, values in compute_ramp_actions(run).items()}
    digests = {group: policy.digest() for group, policy in run.policies.items()} | {"data": dataset.digest()}
    print("EXPECTED_ACTIONS =", actions)
    print("EXPECTED_DIGESTS =", digests)


if __name__ == "__main__":
    main()
