"""Runs the code examples of the manual, with reduced budgets."""

import copy
import dataclasses
import functools
import glob
import importlib
import inspect
import os
import pkgutil
import re
import shlex
import socket
import sys
import types
from collections.abc import Mapping
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import marl
from marl.accelerate import compiler
from marl.cli import main
from marl.sweeps.job_group import JobGroup
from marl.sweeps.local_executor import run_in_processes
from marl.training.population.execution import train_members
from marl.training.population.process_fallback import train_in_processes

SKIPPED_LINES = {
    r"(python -m )?pip ": "installs packages",
    r"make\b|pytest\b": "would run the test suite recursively",
    r"python -m benchmarks|benchmarks/\w+\.sh": "is a long measurement",
    r"tensorboard ": "starts a server",
}
"""The only shell lines that are not run, and why."""
FILE_NAME = re.compile(r"# ([\w/]+\.(?:py|toml))\n")
"""A block that starts with such a comment is a file for the reader to save."""

MAX_FRAMES = 128
NUM_ENVS = 8
MAX_EPISODES = 4
MAX_STEPS = 5
MAX_LOOP_ITERATIONS = 12
MAX_SEEDS = 2
MAX_HYPERPARAMETERS = {
    "warmup_frames": 64,
    "rollout_frames": 64,
    "batch_size": 16,
    "epochs": 1,
    "updates_per_frame": 1 / 32,
    "buffer_size": 1000,
}


def parse_markdown(text):
    return MarkdownIt("commonmark").enable("table").parse(text)


def get_code_blocks(page):
    return [
        token for token in parse_markdown(page.read_text(encoding="utf-8")) if token.type in ("fence", "code_block")
    ]


def run_examples(page, monkeypatch):
    """Run a page's code blocks in order, in the working directory. Python blocks share one namespace."""
    module = types.ModuleType("sample")
    module.range = lambda *bounds: range(*bounds)[:MAX_LOOP_ITERATIONS]
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in get_code_blocks(page):
        line = block.map[0] + 1
        if file_match := FILE_NAME.match(block.content):
            assert file_match[1] in page.read_text(encoding="utf-8").split(block.content)[1], (
                f"Nothing uses {file_match[1]}."
            )
            Path(file_match[1]).parent.mkdir(exist_ok=True)
            Path(file_match[1]).write_text(block.content, encoding="utf-8")
        elif block.info == "python":
            # Padded, so that a traceback shows the page's own lines.
            exec(compile("\n" * line + block.content, page, "exec"), vars(module))
        elif block.info == "sh":
            for command in block.content.replace("\\\n", "").splitlines():
                run_command(command)
        else:
            assert block.info == "text", f"No rule covers the block at {page.name}:{line}."


def run_command(command):
    arguments = shlex.split(os.path.expandvars(command.removeprefix("exec ")), comments=True)
    if not arguments or any(re.match(pattern, command) for pattern in SKIPPED_LINES):
        return
    assert arguments[0] == "marl", f"No rule covers the line {command!r}."
    try:
        main([match for argument in arguments[1:] for match in sorted(glob.glob(argument)) or [argument]])  # noqa: PTH207
    except SystemExit as exit_error:
        assert not exit_error.code, f"{command!r} exits with {exit_error.code}."


def reduce_budgets(monkeypatch):
    """Reduce the budget of every call, in every module that refers to it, and block network connections."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(socket.socket, "connect", _make_failing_stub("reach the network"))
    monkeypatch.setattr(compiler, "compile_graph", _make_failing_stub("compile"))
    monkeypatch.setattr(marl.Task, "make", _override_arguments(marl.Task.make, _limit_episode_length))
    replacements = {run_in_processes: _run_jobs_in_process, marl.sweep: _override_arguments(marl.sweep, _disable_ray)}
    replacements[marl.train] = _override_arguments(marl.train, _limit_training)
    replacements[marl.train_population] = _override_arguments(marl.train_population, _limit_population)
    replacements[train_in_processes] = _train_members_in_process
    replacements[marl.check] = _override_arguments(marl.check, lambda arguments: {"compile": False})
    for function in (marl.evaluate, marl.crossplay, marl.exploit, marl.record, marl.report):
        replacements[function] = _override_arguments(
            function, lambda arguments: {"episodes": min(arguments["episodes"], MAX_EPISODES)}
        )
    names = [
        module_info.name
        for module_info in pkgutil.walk_packages(marl.__path__, "marl.")
        if module_info.name != "marl.__main__"
    ]
    for module in [marl, *map(importlib.import_module, names)]:
        for name, value in list(vars(module).items()):
            if inspect.isfunction(value) and value in replacements:
                monkeypatch.setattr(module, name, replacements[value])


def _override_arguments(function, get_overrides):
    """Wrap `function` so that `get_overrides(arguments)` replaces some of its arguments."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        call = inspect.signature(function).bind(*args, **kwargs)
        call.apply_defaults()
        call.arguments.update(get_overrides(call.arguments))
        return function(*call.args, **call.kwargs)

    return wrapper


def _limit_episode_length(arguments):
    task = copy.copy(arguments["self"])
    task.max_steps = MAX_STEPS
    return {"self": task, "compile": False}


def _limit_training(arguments):
    sizes = {
        "frames": MAX_FRAMES,
        "num_envs": NUM_ENVS,
        "log_frames": MAX_FRAMES // 2,
        "snapshot_frames": MAX_FRAMES // 2,
    }
    return sizes | {"algorithm": _limit_hyperparameters(arguments["algorithm"]), "compile": False, "device": "cpu"}


def _limit_hyperparameters(algorithm):
    if isinstance(algorithm, list):
        return list(map(_limit_hyperparameters, algorithm))
    if isinstance(algorithm, Mapping):
        return {group: _limit_hyperparameters(member) for group, member in algorithm.items()}
    if not isinstance(algorithm, marl.Algorithm):
        return algorithm
    sizes = {
        name: min(getattr(algorithm, name), limit)
        for name, limit in MAX_HYPERPARAMETERS.items()
        if hasattr(algorithm, name)
    }
    return dataclasses.replace(algorithm, **sizes)


def _disable_ray(arguments):
    """A sweep that asks for Ray is checked and not trained, so no cluster is started or joined."""
    return {"population_size": 1} if arguments["ray"] is None else {"ray": None, "gpus": 0, "dry_run": True}


def _run_jobs_in_process(groups, max_concurrent, threads, on_finished):
    """Train a sweep's first seeds in this process, where the budgets are reduced."""
    for job in (job for group in groups for job in group.jobs if job.seed < MAX_SEEDS):
        JobGroup([job]).train_runs(threads=1, memory_fraction=1, on_finished=on_finished)


def _train_members_in_process(members, profiles, fallback, observer):
    for member in members:
        train_members([member], observer)


def _limit_population(arguments):
    limits = _limit_training(arguments)
    population_limits = {name: limits.pop(name) for name in ("algorithm", "frames")}
    return population_limits | {"seeds": list(arguments["seeds"])[:MAX_SEEDS], "options": arguments["options"] | limits}


def _make_failing_stub(action):
    return lambda *_: pytest.fail(f"An example tried to {action}.")
