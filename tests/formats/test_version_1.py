"""A run and a dataset of format version 1 must load, act and resume in every release. The samples never change."""

import dataclasses
import re
import shutil
from pathlib import Path

import pytest
import torch

import marl
from marl import UsageError, serialization
from marl.training.trainer import Trainer
from tests.formats.write import TAG_FRAMES, TAG_TASK, compute_ramp_actions, train_tag_run
from tests.support.paths import FORMAT_1_DIRECTORY
from tests.support.run_directories import edit_json, edit_tensors, get_digests_and_metrics, read_all_files
from tests.support.small_configs import SMALL_OFF_POLICY_SETTINGS
from tests.support.toy_scenarios import Duel

SAMPLE_CHECKPOINT = FORMAT_1_DIRECTORY / "run/checkpoint.safetensors"
SAMPLE_DATASET = FORMAT_1_DIRECTORY / "dataset.safetensors"
EXPECTED_ACTIONS = {"adversary": [0.163023, -0.064436, 0.144817, -0.054633], "agent": [0.033058, -0.009645]}
EXPECTED_DIGESTS = {"adversary": "ef3c053cdaa1a7d8", "agent": "15c47a19140aade9", "data": "652d102f5dc843ce"}
REPLAY_KEY = "replay/torch.float32"
"""The rows of the replay buffer. The last column is a flag that marks the end of an episode."""


@pytest.fixture
def sample_directory(tmp_path):
    """A copy of the sample run, whose path has spaces, glob characters and non-ASCII characters."""
    return shutil.copytree(FORMAT_1_DIRECTORY / "run", tmp_path / "déjà vu" / "a run [1]")


@pytest.fixture
def restored_states(monkeypatch):
    """The state of each trainer that resumes, before it takes a step."""
    states = []
    load_state_dict = Trainer.load_state_dict

    def load_and_record(trainer, state):
        is_exact = load_state_dict(trainer, state)
        replay_state = {f"replay/{key}": tensor.clone() for key, tensor in trainer.replay.state_dict().items()}
        states.append(super(Trainer, trainer).state_dict() | replay_state)
        return is_exact

    monkeypatch.setattr(Trainer, "load_state_dict", load_and_record)
    return states


def assert_learners_and_replay_restored(state, checkpoint_path):
    checkpoint, _ = serialization.read_tensors(checkpoint_path, "checkpoint")
    assert torch.equal(state[REPLAY_KEY][:, :-1], checkpoint[REPLAY_KEY][:, :-1])
    expected = {key: tensor for key, tensor in checkpoint.items() if key.startswith("group")}
    assert len(expected) > 50
    torch.testing.assert_close({key: state[key] for key in expected}, expected, atol=0, rtol=0)


def get_policy_digests(run):
    digests, _ = get_digests_and_metrics(run)
    return digests


def test_run_loads_and_acts(sample_directory):
    run = marl.load(sample_directory)
    expected_actions = {group: pytest.approx(values, abs=2e-6) for group, values in EXPECTED_ACTIONS.items()}
    assert compute_ramp_actions(run) == expected_actions
    assert [record["frames"] for record in run.metrics] == [32, 64, 72]
    assert list(run.snapshots()) == [64]
    assert repr(run) == f"<Run of vmas/simple_tag: adversary=MADDPG, agent=IPPO, 72 frames, in {sample_directory}>"
    assert marl.evaluate(run.task, run, episodes=2, compile=False).lengths.tolist() == [7, 7]


def test_policy_and_dataset_digests_are_unchanged():
    """`settings.json` refers to opponents and datasets by their digests."""
    policy_digests = get_policy_digests(marl.load(FORMAT_1_DIRECTORY / "run"))
    assert policy_digests | {"data": marl.Dataset.load(SAMPLE_DATASET).digest()} == EXPECTED_DIGESTS


@pytest.mark.medium
def test_run_resumes_and_can_be_renamed(sample_directory, restored_states):
    original_run = marl.load(sample_directory)
    train_tag_run(sample_directory, 100)
    assert_learners_and_replay_restored(restored_states[0], SAMPLE_CHECKPOINT)
    renamed_directory = sample_directory.rename(sample_directory.with_name("über  100% 'done'"))
    run = train_tag_run(renamed_directory, 128)
    assert [record["frames"] for record in run.metrics] == [32, 64, 96, 128]
    assert run.metrics[:2] == original_run.metrics[:2]
    assert list(marl.load(run.folder).snapshots()) == [64, 128]
    assert set(get_policy_digests(run).values()).isdisjoint(get_policy_digests(original_run).values())


@pytest.mark.medium
def test_dataset_loads_and_trains_an_offline_algorithm(tmp_path):
    path = shutil.copy(SAMPLE_DATASET, tmp_path / "jeu é.safetensors")
    dataset = marl.Dataset.load(path)
    assert dataset.groups == ["adversary", "agent"]
    assert dataset.lengths.tolist() == [7, 7, 7]
    algorithm = marl.TD3BC(hidden=(8,), batch_size=8)
    run = marl.train(TAG_TASK, algorithm, frames=4, dataset=path, log_episodes=0, compile=False, progress=False)
    assert "agent/critic_loss" in run.metrics[-1]


def test_samples_are_small_and_hold_no_absolute_path():
    contents = read_all_files(FORMAT_1_DIRECTORY).values()
    assert sum(map(len, contents)) < 3_000_000
    assert not any(re.search(rb"/(home|tmp|work|root|Users|usr)/|\.py\b", content) for content in contents)


@pytest.mark.medium
def test_resume_uses_defaults_for_missing_settings_and_ignores_library_versions(sample_directory):
    def imitate_older_release(settings):
        settings["versions"] = dict.fromkeys(settings["versions"], "0.0.1")
        del settings["self_play"]
        del settings["teams"]["agent"]["gamma"]
        del settings["teams"]["adversary"]["actor_network"]

    settings_path = sample_directory / "settings.json"
    edit_json(settings_path, imitate_older_release)
    assert train_tag_run(sample_directory, TAG_FRAMES + 4).frames == TAG_FRAMES + 4
    edit_json(settings_path, lambda settings: settings["teams"]["agent"].pop("hidden"))
    with pytest.raises(UsageError, match=r"teams\.agent\.hidden was \[\d+, .*\] and is now \[8\]"):
        train_tag_run(sample_directory, TAG_FRAMES + 8)


@dataclasses.dataclass(frozen=True, kw_only=True)
class UserAlgorithm(marl.IDDPG):
    extra_sizes: tuple[int, ...] = (1, 2)


@pytest.mark.medium
def test_resume_uses_defaults_for_self_play_and_user_algorithm_but_not_for_task_options(tmp_path):
    def train_duel(**changes):
        algorithm = UserAlgorithm(**SMALL_OFF_POLICY_SETTINGS, **changes)
        return marl.train(Duel, algorithm, 4, out=tmp_path, num_envs=4, self_play=True, yardsticks={}, progress=False)

    def remove_default_settings(settings):
        settings["self_play"].clear()
        del settings["teams"]["red"]["extra_sizes"]

    train_duel()
    edit_json(tmp_path / "settings.json", remove_default_settings)
    assert train_duel().frames == 4
    with pytest.raises(UsageError, match=r"teams\.red\.extra_sizes was \[1, 2\] and is now \[3\]"):
        train_duel(extra_sizes=(3,))
    edit_json(tmp_path / "settings.json", lambda settings: settings["task"]["options"].update(bound=None))
    with pytest.raises(UsageError, match=r"task\.options\.bound was None and is now 'unset'"):
        train_duel()


def remove_keys(state, prefix):
    for key in [key for key in state if key.startswith(prefix)]:
        del state[key]


SIMULATOR_STATE_EDITS = {
    "other Python state": lambda state, _: state["env/step/python"].add_(1),
    "missing observations": lambda state, _: remove_keys(state, "env/seen"),
    "missing simulator state": lambda state, _: remove_keys(state, "env/"),
    "other initial state cache": lambda state, _: state.update({"env/starts/numbers": torch.ones(9)}),
}


@pytest.mark.medium
@pytest.mark.parametrize("edit", SIMULATOR_STATE_EDITS.values(), ids=SIMULATOR_STATE_EDITS)
def test_incompatible_simulator_state_restarts_only_the_running_episodes(
    edit, sample_directory, restored_states, capsys
):
    edit_tensors(sample_directory / "checkpoint.safetensors", "checkpoint", edit)
    assert train_tag_run(sample_directory, 128, progress=True).frames == 128
    assert " ".join(capsys.readouterr().err.split()).count("at 72 frames, with new episodes") == 1
    assert_learners_and_replay_restored(restored_states[0], SAMPLE_CHECKPOINT)
    assert restored_states[0][REPLAY_KEY][-4:, -1].all(), "The interrupted episodes must be marked as ended."


@pytest.mark.medium
def test_run_resumes_compiled_and_then_eagerly(sample_directory, restored_states, interpreted):
    for frames, compile in ((84, True), (96, False)):
        checkpoint_copy = shutil.copy(sample_directory / "checkpoint.safetensors", sample_directory.parent)
        assert train_tag_run(sample_directory, frames, compile=compile).frames == frames
        assert_learners_and_replay_restored(restored_states[-1], Path(checkpoint_copy))
