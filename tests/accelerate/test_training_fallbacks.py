"""Training when a user's network or the C++ compiler prevents compilation."""

import pytest

import marl
from marl.accelerate.backends.cpu import code_generation
from tests.support.small_configs import run_trainer
from tests.support.user_networks import OFF_POLICY_SETTINGS, SPREAD_TASK, TRAIN_OPTIONS, CountingNetwork

pytestmark = pytest.mark.medium


def test_compiler_failure_raises_only_when_compiling_was_required(monkeypatch, tmp_path, caplog):
    def raise_compiler_error(*args, **kwargs):
        raise RuntimeError("out of registers")

    monkeypatch.setenv("MARL_CACHE", str(tmp_path))
    monkeypatch.setattr(code_generation, "generate_code", raise_compiler_error)
    task = marl.Task("vmas/simple", max_steps=5)
    algorithm = marl.IDDPG(**OFF_POLICY_SETTINGS)
    for call in (
        lambda: task.make(2, compile=True),
        lambda: marl.train(task, algorithm, frames=32, compile=True, **TRAIN_OPTIONS),
        lambda: marl.evaluate(task, "random", episodes=2, compile=True),
    ):
        with pytest.raises(marl.UsageError, match=r"compile is True.*out of registers"):
            call()
    assert not task.make(256).compiled
    assert "out of registers" in caplog.text


def test_guard_snapshot_includes_user_state_but_not_the_monitor(interpreted):
    algorithm = marl.MATD3(critic_network=CountingNetwork, **OFF_POLICY_SETTINGS)
    learner = run_trainer(SPREAD_TASK, algorithm, frames=64, compile=True).learners["agent"]
    paths = learner.updates[True]._monitor.take_snapshot(unfiltered=True).python_values
    assert any(path.endswith("call_count") for path in paths)
    assert not any("_monitor" in path for path in paths)
