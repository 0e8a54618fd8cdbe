"""Sub-envs in worker processes give the same results, and no failure leaves a hung or orphaned process."""

import contextlib
import gc
import multiprocessing
import os
import signal
import time

import psutil
import pytest
import torch
from tensordict import assert_close

from marl.envs.adapters.subprocess_vector import WorkerError
from marl.envs.task import Task
from marl.errors import UsageError
from tests.support import toy_envs
from tests.support.toy_envs import (
    CountingEnv,
    DeadAgents,
    FailingEnv,
    GlobalRngEnv,
    NestedActions,
    collect_random_steps,
)

pytestmark = pytest.mark.medium


def assert_workers_give_identical_results(task, workers):
    def collect_steps(worker_count):
        torch.manual_seed(0)
        with task.make(5, seed=3, workers=worker_count) as env:
            return collect_random_steps(env, 12)

    for expected, actual in zip(collect_steps(0), collect_steps(workers), strict=True):
        assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    "task",
    [
        Task(GlobalRngEnv),
        Task(DeadAgents, masks="info", truncated=["agent_1"]),
        Task(NestedActions),
        Task("gym/CartPole-v1", max_steps=10),
        Task("pettingzoo/simple_tag_v4", max_steps=5),
    ],
    ids=lambda task: task.name,
)
def test_workers_give_the_same_results_as_the_main_process(task):
    assert_workers_give_identical_results(task, 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"failure": "raise"}, WorkerError, r"(?s)toy_envs.py.*in reward.*KeyError: 'injected failure'"),
        ({"failure": "die"}, WorkerError, "Worker 0 of FailingEnv died .signal 9"),
        ({"position": (0,)}, UsageError, "agent 'agent_1': 'observation.position' has shape"),
    ],
)
def test_step_failure_is_reported_and_stops_every_worker(options, error, message):
    env = Task(FailingEnv, **options).make(4, workers=2)
    with pytest.raises(error, match=message):
        collect_random_steps(env, 3)
    assert not multiprocessing.active_children()
    with pytest.raises(UsageError, match="have stopped"):
        env.reset()


def test_constructor_failure_in_a_worker_is_reported():
    parent_pid = os.getpid()
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        Task(lambda: CountingEnv(1 / (os.getpid() == parent_pid))).make(2, workers=2)
    assert not multiprocessing.active_children()


def test_workers_ignore_signals_and_exit_when_the_env_is_collected():
    env = Task(CountingEnv).make(2, workers=8)
    assert len(multiprocessing.active_children()) == 2
    for worker in multiprocessing.active_children():
        os.kill(worker.pid, signal.SIGINT)
        os.kill(worker.pid, signal.SIGTERM)
    assert collect_random_steps(env, 5)[-1]["next", "truncated"].all()
    del env
    gc.collect()
    assert not multiprocessing.active_children()


def test_fork_server_preload_is_set_before_the_constructor_can_start_the_server(monkeypatch):
    def make_env():
        assert "marl.envs.adapters.subprocess_vector" in preloaded_modules
        raise NotImplementedError

    preloaded_modules = []
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda: "forkserver")
    monkeypatch.setattr(multiprocessing, "set_forkserver_preload", preloaded_modules.extend)
    with pytest.raises(NotImplementedError):
        Task(make_env).make(workers=1)


def test_vmas_task_with_workers_raises_usage_error():
    with pytest.raises(UsageError, match="workers=0"):
        Task("vmas/balance").make(4, workers=2)


@pytest.mark.parametrize("start_method", ["forkserver", pytest.param("spawn", marks=pytest.mark.slow)])
def test_task_from_a_file_runs_in_a_worker_that_has_not_imported_it(start_method, monkeypatch):
    monkeypatch.setattr(multiprocessing, "Process", multiprocessing.get_context(start_method).Process)
    assert_workers_give_identical_results(Task(f"{toy_envs.__file__}:DeadAgents"), workers=1)


UNCLOSED_ENVS = []


def run_parent_of_workers(start_method, step_count, marker_path):
    """Take `step_count` steps in two workers, which hang on step 3, and return without closing the env."""
    multiprocessing.set_start_method(start_method, force=True)
    env = Task(FailingEnv, failure="hang", marker_path=marker_path).make(2, workers=2)
    UNCLOSED_ENVS.append(env)
    collect_random_steps(env, step_count)


@contextlib.contextmanager
def start_parent_of_workers(start_method, step_count, marker_path=None):
    Task(CountingEnv).make(workers=1).close()  # Starts the fork server with torch imported.
    parent = multiprocessing.Process(target=run_parent_of_workers, args=(start_method, step_count, marker_path))
    parent.start()
    try:
        yield parent
    finally:
        parent.kill()
        parent.join()


def wait_until(condition, timeout_seconds):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("start_method", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_unclosed_env_does_not_block_process_exit(start_method):
    with start_parent_of_workers(start_method, step_count=2) as parent:
        parent.join(timeout=120)
        assert parent.exitcode == 0


@pytest.mark.parametrize("start_method", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_busy_workers_exit_when_their_parent_is_killed(start_method, tmp_path):
    marker_path = tmp_path / "hanging"
    with start_parent_of_workers(start_method, step_count=3, marker_path=marker_path) as parent:
        wait_until(marker_path.exists, timeout_seconds=120)
        descendants = psutil.Process(parent.pid).children(recursive=True)
    assert len(descendants) >= 2
    wait_until(lambda: not any(map(is_running, descendants)), timeout_seconds=10)
