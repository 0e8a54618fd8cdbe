"""`marl export`."""

import pytest
import torch

import marl
from marl.cli import main
from tests.support.run_directories import run_failing_command
from tests.support.tiny_configs import make_tiny_algorithm
from tests.support.toy_envs import MaskedActions

pytestmark = pytest.mark.medium
TRAIN_OPTIONS = {"num_envs": 2, "yardsticks": {}, "progress": False, "device": "cpu"}


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_exported(path):
    return torch.export.load(path).module()


def test_exports_every_group_or_the_selected_one(capsys):
    run = marl.train("marl/speaker_listener", make_tiny_algorithm(marl.MADDPG), frames=8, out="run", **TRAIN_OPTIONS)
    main(["export", "run"])
    assert "team-speaker.pt2\n  takes observation: float32 [batch, 1, 3]\n" in capsys.readouterr().out
    main(["export", "run", "--group", "listener", "--out", "selected.pt2"])
    policy = run.policies["listener"]
    observation = policy.observation_spec.rand(3)
    for path in ("team-listener.pt2", "selected.pt2"):
        assert torch.equal(load_exported(path)(observation), policy.act(observation))
    _, message = run_failing_command(capsys, "export", "run", "--group", "listner")
    assert "Did you mean 'listener'?" in message


def test_policy_of_masked_task_takes_mask_by_default(capsys):
    run = marl.train(
        MaskedActions, make_tiny_algorithm(marl.IPPO), frames=4, out="run", snapshot_frames=4, **TRAIN_OPTIONS
    )
    ((group, policy),) = run.policies.items()
    observation = policy.observation_spec.rand(4)
    mask = torch.eye(4, dtype=torch.bool)[:, None].expand(-1, observation.shape[1], -1)
    main(["export", f"run/snapshots/4/{group}.safetensors", "--out", "command.pt2"])
    assert "takes mask: bool" in capsys.readouterr().out
    for path in ("command.pt2", marl.export(policy, "function.pt2")):
        assert torch.equal(load_exported(path)(observation, mask), mask.int().argmax(-1))
    main(["export", "run", "--no-mask", "--out", "unmasked.pt2"])
    assert torch.equal(load_exported("unmasked.pt2")(observation), policy.act(observation))
