"""Killed processes, full disks, read-only directories, and two processes in one run directory."""

import errno
import itertools
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import marl
import marl.cli
from marl import UsageError, atomic_io
from marl.training import loop
from marl.training.runs.run_directory import LOCK_FILE
from tests.support.crash_injection import write_placeholder_curves
from tests.support.paths import REPOSITORY_ROOT
from tests.support.run_directories import get_digests_and_metrics, read_all_files, run_failing_command
from tests.support.small_configs import make_small_algorithm, train_short_run
from tests.support.toy_scenarios import Duel

NOBODY_USER_ID = 65534
HOLD_LOCK_SCRIPT = "import sys, filelock\nwith filelock.FileLock(sys.argv[1]): print(flush=True); sys.stdin.read()"


def train_self_play(out, frames, **options):
    algorithm = make_small_algorithm(marl.IDDPG, warmup_frames=8, buffer_size=100)
    return train_short_run(
        Duel, algorithm, frames=frames, out=out, self_play=True, log_frames=8, snapshot_frames=16, **options
    )


def make_train_arguments(run_directory, frames):
    command = "train vmas/simple --algo iddpg --hidden 8 --buffer-size 100 --num-envs 2 --quiet --yardsticks"
    return [*command.split(), "--frames", str(frames), "--out", str(run_directory)]


@pytest.mark.medium
@pytest.mark.parametrize("kill_count", [12, pytest.param(100, marks=pytest.mark.slow)])
def test_runs_killed_at_random_times_equal_uninterrupted_run(kill_count, tmp_path):
    command = [sys.executable, "-m", "tests.support.crash_injection", tmp_path, str(kill_count)]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, stdout=subprocess.PIPE, timeout=60 * kill_count, check=True)
    counts = json.loads(process.stdout)
    assert counts["kills"] == kill_count
    assert counts["during_checkpoint"] >= 3


def make_failing_fsync(successful_call_count):
    call_indices = itertools.count()

    def fsync(file_descriptor):
        if next(call_indices) >= successful_call_count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return fsync


@pytest.mark.medium
@pytest.mark.parametrize("write_stride", [4, pytest.param(1, marks=pytest.mark.slow)])
def test_run_resumes_exactly_after_disk_fills_at_any_write(write_stride, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "plot_curves", write_placeholder_curves)
    expected = get_digests_and_metrics(train_self_play(None, frames=16))
    failed_file_names = set()
    for successful_write_count in itertools.count(step=write_stride):
        directory = tmp_path / str(successful_write_count)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, "fsync", make_failing_fsync(successful_write_count))
                train_self_play(directory, frames=16)
            break
        except OSError as error:
            message = str(error)
        assert f"Could not write {directory}" in message
        assert "No space left" in message
        failed_file_names.add(Path(message.partition(": ")[0]).name)
        assert not list(directory.rglob(f"{atomic_io.TEMPORARY_PREFIX}*"))
        assert get_digests_and_metrics(train_self_play(directory, frames=16)) == expected
        assert get_digests_and_metrics(marl.load(directory)) == expected
    assert len(failed_file_names) >= 3
    if write_stride == 1:
        expected_names = {"settings.json", "checkpoint.safetensors", "metrics.csv", "league.json", "curves.png"}
        assert expected_names < failed_file_names


@contextmanager
def limit_file_size(directory):
    """Yield the expected error text, while no file may exceed 10 kB."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, hard_limit))
    try:
        yield "File too large"
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


@contextmanager
def make_read_only(directory):
    """Yield the expected error text. Permissions do not apply to root, which therefore runs as `nobody`."""
    user_id = os.geteuid()
    modes = {path: path.stat().st_mode for path in [directory, *directory.rglob("*")]}
    for path in modes:
        path.chmod(0o555)
    try:
        os.seteuid(user_id or NOBODY_USER_ID)
        yield "Permission denied"
    finally:
        os.seteuid(user_id)
        for path, mode in modes.items():
            path.chmod(mode)


@pytest.mark.medium
@pytest.mark.parametrize("prevent_writes", [limit_file_size, make_read_only])
def test_failed_write_keeps_previous_checkpoint(prevent_writes, capsys):
    with tempfile.TemporaryDirectory() as directory_name:  # Other users cannot enter pytest's `tmp_path`.
        directory = Path(directory_name)
        marl.cli.main(make_train_arguments(directory, frames=8))
        expected_files = read_all_files(directory)
        with prevent_writes(directory) as expected_reason:
            exit_code, message = run_failing_command(capsys, *make_train_arguments(directory, frames=16))
            assert marl.load(directory).frames == 8
        assert exit_code == 1
        assert f"Could not write {directory}" in message
        assert expected_reason in message
        assert read_all_files(directory) == expected_files
        marl.cli.main(make_train_arguments(directory, frames=16))
        assert marl.load(directory).frames == 16


def test_error_names_directory_that_cannot_be_created(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"Could not write .*file/run: Not a directory"):
        train_self_play(tmp_path / "file/run", frames=8)


@pytest.mark.medium
def test_directory_locked_by_another_process_is_left_unchanged(tmp_path):
    train_self_play(tmp_path, frames=8)
    shutil.copytree(tmp_path / "policies", tmp_path / f"{atomic_io.TEMPORARY_PREFIX}a1b2_c3d")
    command = [sys.executable, "-c", HOLD_LOCK_SCRIPT, tmp_path / LOCK_FILE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline(), "The other process did not acquire the lock."
        expected_files = read_all_files(tmp_path)
        with pytest.raises(UsageError, match=f"Another process is training in {tmp_path}"):
            train_self_play(tmp_path, frames=16)
        assert read_all_files(tmp_path) == expected_files
    assert train_self_play(tmp_path, frames=16).frames == 16


@pytest.mark.medium
def test_second_call_during_training_raises_and_does_not_affect_run(tmp_path):
    def train_in_same_directory(row, policies):
        expected_files = read_all_files(tmp_path)
        with pytest.raises(UsageError, match="Another process is training"):
            train_self_play(tmp_path, frames=64)
        assert read_all_files(tmp_path) == expected_files

    run = train_self_play(tmp_path, frames=16, callback=train_in_same_directory)
    assert get_digests_and_metrics(run) == get_digests_and_metrics(train_self_play(None, frames=16))


def test_concurrent_atomic_writes_use_separate_temporary_files(tmp_path):
    path = tmp_path / "shared"
    with atomic_io.atomic_write(path) as temporary_path:
        temporary_path.write_text("finishes last")
        atomic_io.write_text(path, "finishes first")
    assert read_all_files(tmp_path) == {path: b"finishes last"}
