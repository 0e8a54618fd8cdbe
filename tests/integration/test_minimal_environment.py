"""Runs with no compiler and with no terminal."""

import os
import subprocess
import sys

import pytest

import marl
from marl import Task, UsageError
from marl.training import evaluation
from tests.support.paths import REPOSITORY_ROOT
from tests.support.small_configs import make_small_algorithm
from tests.support.toy_envs import CountingGym
from tests.support.toy_scenarios import Counting

CALLS = {
    "make": lambda compile, out: Task(Counting).make(256, compile=compile),
    "train": lambda compile, out: marl.train(
        Counting, make_small_algorithm(marl.MADDPG), 72, out=out, num_envs=8, compile=compile, progress=False
    ),
    "evaluate": lambda compile, out: marl.evaluate(Task(Counting, 2), "random", compile=compile),
    "record": lambda compile, out: marl.record(Task(Counting, 2), "random", out=out, compile=compile),
}


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.medium
def test_without_a_compiler_true_raises_and_auto_warns_once(call, tmp_path, monkeypatch, caplog, no_compiler):
    monkeypatch.setattr("marl.training.arguments.AUTO_COMPILE_FRAMES", 1)
    monkeypatch.setattr(evaluation, "AUTO_COMPILE_EPISODES", 1)
    with pytest.raises(UsageError, match=r"no C\+\+ compiler was found .install no-such-compiler"):
        CALLS[call](True, tmp_path / "out.safetensors")
    assert not list(tmp_path.iterdir())
    CALLS[call]("auto", tmp_path / "out.safetensors")
    (message,) = caplog.messages
    assert "uncompiled: no C++ compiler" in message


def test_adapted_env_needs_no_compiler(caplog, no_compiler):
    assert marl.evaluate(CountingGym, "random", 1, compile=True).lengths.tolist() == [5]
    assert not caplog.messages


def test_check_reports_a_missing_compiler(no_compiler):
    report = marl.check(Task(Counting, 2), 1)
    assert report.ok
    assert "compiled: no, no C++ compiler" in repr(report)


@pytest.mark.slow
def test_training_works_with_closed_stdin_broken_stderr_and_ascii_locale(tmp_path):
    script = f"""
import os
import marl
from tests.support import toy_envs
os.close(0)
task = marl.Task(toy_envs.CountingGym, groups={{"\\xe9quipe": ["agent"]}})
algorithm = marl.MADDPG(hidden=(4,), batch_size=4, warmup_frames=4, buffer_size=64)
run = marl.train(task, algorithm, 16, num_envs=2, workers=1, out={str(tmp_path)!r}, log_frames=4)
print(marl.evaluate(toy_envs.CountingGym, run.policies["\\xe9quipe"], 2))
"""
    reader, writer = os.pipe()
    os.close(reader)
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    with os.fdopen(writer, "wb") as broken_pipe:
        process = subprocess.run(
            [sys.executable, "-c", script],
            cwd=REPOSITORY_ROOT,
            env=ascii_locale,
            stdout=subprocess.PIPE,
            stderr=broken_pipe,
            timeout=120,
        )
    assert process.returncode == 0
    assert process.stdout.splitlines()[-1] == b"agent: return 5.00 (standard error 0.00)"
    assert (tmp_path / "curves.png").exists()


def test_evaluation_repr_is_a_readable_summary():
    assert repr(marl.evaluate(CountingGym, "random", 1)).splitlines() == [
        "1 episode of 5.0 steps on average; 0% terminated",
        "agent: return 5.00",
    ]
