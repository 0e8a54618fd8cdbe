"""Whether an exported policy takes an action mask, when its file does not record that."""

import shutil

import pytest
import torch

import marl
from marl.cli import main
from marl.specs import Box, Discrete
from marl.training.policy_export import resolve_mask_input
from tests.support.run_directories import edit_tensors, run_failing_command
from tests.support.tiny_configs import make_tiny_algorithm
from tests.support.toy_envs import MaskedActions
from tests.support.user_networks import StatelessNetwork

pytestmark = pytest.mark.medium
POLICY_PATH = "policies/agent.safetensors"


def write_first_release_run(task, run_directory, **hyperparameters):
    """Train a run, and remove the key that policy files of marl 0.1.0 lack."""
    algorithm = make_tiny_algorithm(marl.IPPO, **hyperparameters)
    marl.train(
        task, algorithm, frames=4, out=run_directory, num_envs=2, snapshot_frames=4, yardsticks={}, progress=False
    )
    for path in run_directory.rglob("agent.safetensors"):
        edit_tensors(path, "policy", lambda _, header: header.pop("has_action_mask"))
    return run_directory


@pytest.fixture(scope="module")
def masked_run_directory(tmp_path_factory):
    return write_first_release_run("gym/Taxi", tmp_path_factory.mktemp("taxi"))


def test_loaded_policy_is_exported_with_the_mask_of_its_task(masked_run_directory, tmp_path):
    policy = marl.load(masked_run_directory).policies["agent"]
    exported = torch.export.load(marl.export(policy, tmp_path / "team.pt2")).module()
    mask = torch.eye(6, dtype=torch.bool)[:, None]
    assert exported(policy.observation_spec.rand(6), mask).flatten().tolist() == list(range(6))


@pytest.mark.parametrize("source", [".", "snapshots/4/agent.safetensors"])
def test_command_finds_the_mask_for_run_and_snapshot_file(source, masked_run_directory, tmp_path, capsys):
    main(["export", str(masked_run_directory / source), "--out", str(tmp_path / "team.pt2")])
    assert "takes mask: bool [batch, 1, 6]" in capsys.readouterr().out


def test_unmasked_task_needs_no_mask_even_with_user_network(tmp_path):
    write_first_release_run("gym/CartPole-v1", tmp_path, actor_network=StatelessNetwork)
    assert resolve_mask_input(marl.Policy.load(tmp_path / POLICY_PATH, StatelessNetwork), mask=None) is False


def test_file_outside_a_run_requires_explicit_mask(masked_run_directory, tmp_path):
    policy_path = shutil.copy(masked_run_directory / POLICY_PATH, tmp_path)
    with pytest.raises(marl.UsageError, match=r"does not record whether its task has action masks.*mask=True"):
        marl.export(policy_path, tmp_path / "team.pt2")
    assert not (tmp_path / "team.pt2").exists()
    for mask in (True, False):
        assert resolve_mask_input(marl.Policy.load(policy_path), mask) is mask


def test_run_on_user_task_requires_explicit_mask(tmp_path, capsys):
    run_directory = write_first_release_run(MaskedActions, tmp_path / "run")
    exit_code, message = run_failing_command(capsys, "export", run_directory, "--out", tmp_path / "team.pt2")
    assert exit_code == 2
    assert "--mask" in message
    assert not (tmp_path / "team.pt2").exists()


def test_constructed_policy_defaults_to_no_mask_with_a_warning(caplog):
    assert resolve_mask_input(marl.Policy("agent", Box((2, 3)), Discrete(2, 5)), mask=None) is False
    assert "exported without a mask" in caplog.text
