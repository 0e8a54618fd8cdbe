"""A signal stops a run, and the same call or command resumes it."""

import signal
import subprocess
import sys
import time

import pytest

import marl
import marl.cli
from marl import serialization
from marl.training.trainer import Trainer
from tests.support.paths import SUPPORT_DIRECTORY
from tests.support.run_directories import get_digests_and_metrics
from tests.support.small_configs import train_short_run
from tests.support.toy_scenarios import Counting


@pytest.mark.parametrize(
    ("signal_number", "exception_type", "exception_arguments"),
    [(signal.SIGINT, KeyboardInterrupt, ()), (signal.SIGTERM, SystemExit, (143,))],
    ids=["SIGINT", "SIGTERM"],
)
def test_signal_is_deferred_until_checkpoint_is_saved(signal_number, exception_type, exception_arguments, tmp_path):
    previous_handler = signal.getsignal(signal_number)
    with pytest.raises(exception_type) as exception_info:
        train_short_run(Counting, out=tmp_path, callback=lambda *_: signal.raise_signal(signal_number))
    assert exception_info.value.args == exception_arguments
    assert signal.getsignal(signal_number) is previous_handler
    checkpoint, _ = serialization.read_tensors(tmp_path / "checkpoint.safetensors", "checkpoint")
    assert checkpoint["frames"] == marl.load(tmp_path).frames == 28


def make_train_arguments(run_directory):
    options = (
        "--set lengths=[3,5,7] --num-envs 4 --hidden 16 --batch-size 16 --warmup-frames 16 --buffer-size 500 "
        "--updates-per-frame 0.1 --log-frames 40 --compile false --device cpu"
    )
    task = f"{SUPPORT_DIRECTORY / 'toy_scenarios.py'}:Counting"
    return ["train", task, *options.split(), "--out", str(run_directory)]


@pytest.mark.medium
@pytest.mark.parametrize(("signal_number", "expected_exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_interrupted_command_sets_exit_code_and_resumes_exactly(
    signal_number, expected_exit_code, tmp_path, monkeypatch
):
    run_iteration = Trainer.run_iteration

    def run_and_raise_signal(trainer, max_steps):
        run_iteration(trainer, max_steps)
        if trainer.frames == 28:
            signal.raise_signal(signal_number)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(Trainer, "run_iteration", run_and_raise_signal)
        marl.cli.main([*make_train_arguments(tmp_path / "interrupted"), "--frames", "60"])
    assert exit_info.value.code == expected_exit_code
    assert marl.load(tmp_path / "interrupted").frames == 28
    for name in ("interrupted", "uninterrupted"):
        marl.cli.main([*make_train_arguments(tmp_path / name), "--frames", "60"])
    expected = get_digests_and_metrics(marl.load(tmp_path / "uninterrupted"))
    assert get_digests_and_metrics(marl.load(tmp_path / "interrupted")) == expected


def wait_for_line_count(path, line_count, timeout=120):
    deadline = time.monotonic() + timeout
    while not path.exists() or len(path.read_text().splitlines()) < line_count:
        assert time.monotonic() < deadline, f"{path} has fewer than {line_count} lines after {timeout} s."
        time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal_number", "expected_exit_code"),
    [
        pytest.param(signal.SIGINT, 130, id="SIGINT"),
        pytest.param(signal.SIGTERM, 143, id="SIGTERM"),
        pytest.param(signal.SIGKILL, -9, id="SIGKILL"),
    ],
)
def test_command_resumes_after_signal_from_another_process(signal_number, expected_exit_code, tmp_path):
    interrupted_directory = tmp_path / "interrupted"
    uninterrupted_directory = tmp_path / "uninterrupted"
    arguments = [*make_train_arguments(interrupted_directory), "--checkpoint-seconds", "0.2"]
    process = subprocess.Popen([sys.executable, "-m", "marl", *arguments], stderr=subprocess.DEVNULL)
    try:
        wait_for_line_count(interrupted_directory / "metrics.csv", 8)
        process.send_signal(signal_number)
        assert process.wait(120) == expected_exit_code
    finally:
        process.kill()
    frames = marl.load(interrupted_directory).frames
    if signal_number != signal.SIGKILL:
        checkpoint, _ = serialization.read_tensors(interrupted_directory / "checkpoint.safetensors", "checkpoint")
        assert checkpoint["frames"] == frames

    for directory in (interrupted_directory, uninterrupted_directory):
        marl.cli.main([*make_train_arguments(directory), "--frames", str(frames + 80)])
    expected = get_digests_and_metrics(marl.load(uninterrupted_directory))
    assert get_digests_and_metrics(marl.load(interrupted_directory)) == expected
