"""Every kind of state that format version 1 stored must load, act identically and resume. The samples never change."""

import json
import shutil

import pytest
import torch

import marl
from marl import serialization
from marl.training.offline import OfflineTrainer
from marl.training.trainer import Trainer
from tests.formats.samples import FRAMES, RUNS, describe_run, load_sample, run_sweep, run_tournament, train_sample
from tests.support.paths import FORMAT_1_DIRECTORY
from tests.support.run_directories import read_all_files

SAMPLE_DIRECTORY = FORMAT_1_DIRECTORY / "samples"
EXPECTED = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())


@pytest.fixture
def directory(tmp_path):
    """A writable copy of all samples."""
    return shutil.copytree(SAMPLE_DIRECTORY, tmp_path / "samples")


def assert_run_matches(run, expected):
    actual = describe_run(run)
    assert actual["digests"] == expected["digests"]
    assert actual["metrics"] == expected["metrics"]
    torch.testing.assert_close(actual["actions"], expected["actions"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", RUNS)
def test_run_loads_and_acts_identically(name):
    assert_run_matches(load_sample(SAMPLE_DIRECTORY, name), EXPECTED["runs"][name])


@pytest.mark.medium
@pytest.mark.parametrize("name", RUNS)
def test_run_resumes_with_every_saved_tensor(name, directory, monkeypatch):
    trainer_class = OfflineTrainer if RUNS[name].algorithm.needs_dataset else Trainer
    load_state_dict = trainer_class.load_state_dict
    restored = {}

    def load_and_copy(trainer, state):
        is_exact = load_state_dict(trainer, state)
        restored.update({key: tensor.clone() for key, tensor in trainer.state_dict().items()})
        return is_exact

    monkeypatch.setattr(trainer_class, "load_state_dict", load_and_copy)
    checkpoint, _ = serialization.read_tensors(SAMPLE_DIRECTORY / name / "checkpoint.safetensors", "checkpoint")
    run = train_sample(directory, name, FRAMES + 32)

    # With an incompatible simulator state, the running episodes restart, and the replay buffer marks them as ended.
    restartable_prefixes = ("env/", "log", "episodes/running", "replay/torch.")
    expected = {key: tensor for key, tensor in checkpoint.items() if not key.startswith(restartable_prefixes)}
    assert len(expected) > 20
    torch.testing.assert_close({key: restored[key] for key in expected}, expected, atol=0, rtol=0, equal_nan=True)
    replay_key = "replay/torch.float32"
    if replay_key in checkpoint:
        assert torch.equal(restored[replay_key][:-4], checkpoint[replay_key][:-4])  # All but the last row of each env.
    original = EXPECTED["runs"][name]
    assert run.frames == FRAMES + 32
    assert run.metrics[:3] == original["metrics"]
    assert all(policy.digest() != original["digests"][group] for group, policy in run.policies.items())


@pytest.mark.medium
def test_tournament_reuses_its_cached_results(directory):
    table = run_tournament(directory)
    assert table.reused == 4
    actual = {role: estimate.mean.tolist() for role, estimate in table.returns.items()}
    torch.testing.assert_close(actual, EXPECTED["tournament"])


@pytest.mark.medium
def test_finished_sweep_is_not_retrained_and_can_be_reported_and_extended(directory):
    run_directories = sorted(path.parent for path in directory.glob("sweep/**/settings.json"))
    policy_files = [read_all_files(path / "policies") for path in run_directories]
    run_sweep(directory)
    assert [read_all_files(path / "policies") for path in run_directories] == policy_files
    for path, expected in zip(run_directories, EXPECTED["sweep"], strict=True):
        assert_run_matches(marl.load(path), expected)
    assert "IPPO" in str(marl.report(directory / "sweep", episodes=2, progress=False))

    run_sweep(directory, frames=FRAMES + 16, seeds=[0])
    extended_run = marl.load(run_directories[0])
    assert extended_run.frames == FRAMES + 16
    assert extended_run.metrics[:3] == EXPECTED["sweep"][0]["metrics"]
