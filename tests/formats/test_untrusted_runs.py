"""A run directory from another person cannot execute code, exhaust memory or reach files outside itself."""

import os
import shutil
import sys

import pytest

import marl
from marl import Policy, UsageError, atomic_io
from tests.support.run_directories import edit_json, edit_tensors, read_all_files, run_failing_command
from tests.support.saved_run import CHECKPOINT_FILE, DATASET_FILE, POLICY_FILE, READERS, RESUMED_FRAMES, train_run
from tests.support.small_configs import make_small_algorithm
from tests.support.toy_scenarios import Duel

pytestmark = pytest.mark.medium
OUTSIDE_MESSAGE = "resolves outside the directory"


def make_box_json(*shape):
    return {"box": shape, "low": 0, "high": 1, "dtype": "float32"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observation": make_box_json(1, 10**12)}, "at most 67,108,864"),
        (
            {"observation": {"composite": {str(index): make_box_json(1, 10**7) for index in range(1000)}}},
            "far larger policy",
        ),
        ({"action": {"discrete": 10**12, "agents": 1}}, "at most 16,777,216"),
        ({"action": make_box_json(10**6, 2)}, "number of agents"),
        ({"mlp": {"hidden": [16_384] * 3}}, "the limit is"),
        ({"mlp": {"hidden": [10_000] * 2}}, "far larger policy"),
        ({"mlp": {"hidden": [1] * 100_000}}, "far larger policy|hidden"),
        ({"mlp": {"hidden": [10**12]}}, "hidden"),
        ({"memory": 10**12}, "memory"),
        ({"class": "DreamerPolicy", "widths": [10**9, 10**9]}, "the limit is"),
        (
            {"class": "TransformerPolicy", "transformer": {"context": 9, "width": 4096, "layers": 64, "heads": 1}},
            "limit",
        ),
        ({"class": "untrusted.Policy"}, "class must be one of"),
        ({"mlp": None, "network": "untrusted.Network"}, "your own network"),
        ({"mlp": {"activation": "untrusted.function"}}, "activation must be one of"),
    ],
)
def test_policy_header_cannot_exhaust_memory_or_name_code(changes, message, run_directory):
    edit_tensors(run_directory / POLICY_FILE, "policy", lambda _, header: header.update(changes))
    with pytest.raises(UsageError, match=rf"agent\.safetensors.*({message})"):
        Policy.load(run_directory / POLICY_FILE)


@pytest.mark.parametrize("file_name", ["settings.json", "metrics.csv", DATASET_FILE])
def test_oversized_file_is_not_read(file_name, run_directory):
    os.truncate(run_directory / file_name, 2**40)  # The file is sparse, so it uses no disk space.
    with pytest.raises(UsageError, match=rf"{file_name}.* (the limit|GB free)"):
        READERS[file_name](run_directory)
    (run_directory / file_name).unlink()


@pytest.mark.parametrize(
    "task_name",
    ["untrusted.py:Name", "vmas/../untrusted.py:Name", "gym/untrusted:Id-v0", "pettingzoo/untrusted", "marl/untrusted"],
)
def test_stored_task_name_imports_no_code(task_name, run_directory, monkeypatch, capsys):
    (run_directory / "untrusted.py").write_text("open('executed', 'w')")
    monkeypatch.chdir(run_directory)
    monkeypatch.syspath_prepend(run_directory)
    settings_path = run_directory / "settings.json"
    edit_json(settings_path, lambda settings: settings["task"].update(name=task_name))
    commands = [["evaluate"], ["render"], ["record", "--out", "new.safetensors"], ["crossplay", "random"]]
    for command, *arguments in commands:
        exit_code, message = run_failing_command(capsys, command, run_directory, *arguments)
        assert exit_code == 2
        assert str(settings_path) in message
    assert not (run_directory / "executed").exists()
    assert "untrusted" not in sys.modules


def test_group_name_is_escaped_in_paths_and_csv(tmp_path):
    task = marl.Task(Duel, groups={"../../up": ["red_0"], "=1+1": ["blue_0"]})
    directory = tmp_path / "a/b/run"
    algorithm = make_small_algorithm(marl.IDDPG)
    run = marl.train(task, algorithm, 8, out=directory, num_envs=4, snapshot_frames=8, yardsticks={}, progress=False)
    assert all(path.is_relative_to(directory) for path in read_all_files(tmp_path))
    assert ",=" not in (directory / "metrics.csv").read_text()
    loaded_run = marl.load(directory)
    assert loaded_run.metrics == run.metrics
    assert list(loaded_run.policies) == ["../../up", "=1+1"]


@pytest.mark.parametrize("is_dangling", [False, True])
@pytest.mark.parametrize(
    "name",
    [".lock", "settings.json", "metrics.csv", CHECKPOINT_FILE, "policies", POLICY_FILE, "snapshots", "snapshots/8"],
)
def test_symlink_to_outside_raises_usage_error(name, is_dangling, run_directory, tmp_path):
    outside_path = shutil.move(run_directory / name, tmp_path / "outside")
    missing_path = tmp_path / "missing"
    (run_directory / name).symlink_to(missing_path if is_dangling else outside_path)
    files_before = read_all_files(tmp_path)
    readers = [train_run] if name in (".lock", CHECKPOINT_FILE) else [train_run, marl.load]
    for read_run in readers:
        with pytest.raises(UsageError, match=f"{name} {OUTSIDE_MESSAGE}"):
            read_run(run_directory)
    assert read_all_files(tmp_path) == files_before
    assert not missing_path.exists()


def test_symlink_to_outside_is_detected_behind_internal_symlink(run_directory, tmp_path):
    moved_snapshot = shutil.move(run_directory / "snapshots/8", run_directory / "moved")
    (run_directory / "snapshots/8").symlink_to(moved_snapshot)
    (moved_snapshot / "cycle").symlink_to(run_directory / "snapshots")
    assert list(marl.load(run_directory).snapshots()) == [8]

    policy_path = moved_snapshot / "agent.safetensors"
    policy_path.symlink_to(shutil.move(policy_path, tmp_path))
    with pytest.raises(UsageError, match=rf"8/agent\.safetensors {OUTSIDE_MESSAGE}"):
        marl.load(run_directory)


@pytest.mark.parametrize("logger", ["tensorboard", "wandb"])
def test_logger_does_not_follow_symlink(logger, run_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    outside_directory = tmp_path / "outside"
    outside_directory.mkdir()
    (run_directory / logger).symlink_to(outside_directory)
    with pytest.raises(UsageError, match=f"{logger} {OUTSIDE_MESSAGE}"):
        train_run(run_directory, loggers=logger)
    assert not list(outside_directory.iterdir())


def test_symlinks_at_write_only_paths_do_not_modify_their_targets(run_directory, tmp_path):
    outside_directory = tmp_path / "outside"
    outside_directory.mkdir()
    outside_file = outside_directory / "file"
    outside_file.write_text("unchanged")
    (run_directory / "curves.png").unlink()
    for name in ("curves.png", f"{atomic_io.TEMPORARY_PREFIX}metrics.csv", "my notes"):
        (run_directory / name).symlink_to(outside_file)
    (run_directory / f"{atomic_io.TEMPORARY_PREFIX}directory").symlink_to(outside_directory)
    run_symlink = tmp_path / "latest"
    run_symlink.symlink_to(run_directory)
    assert train_run(run_symlink).frames == RESUMED_FRAMES
    assert read_all_files(outside_directory) == {outside_file: b"unchanged"}
