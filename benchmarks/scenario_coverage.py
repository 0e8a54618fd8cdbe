"""Reports how much of each VMAS scenario compiles, and whether the result differs from unmodified VMAS.

python benchmarks/scenario_coverage.py FILE.py:NAME [FILE.py:NAME ...] [--interpret]

A scenario counts if unmodified VMAS can step it and reset single envs, with its default options. Each file is executed.
"""

import argparse
import contextlib
import importlib.util
import io
import logging
import sys
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import vmas
from vmas.simulator.scenario import BaseScenario

import marl
from marl.accelerate import compiler
from marl.training.collector import CompiledCollector

EPISODE_LENGTH = 12
STEP_COUNT = 3 * EPISODE_LENGTH


@dataclass
class Coverage:
    step_compiles: bool = False
    collection_compiles: bool = False
    differs: bool = False
    crashes: bool = False
    reason: str = ""


def load_scenario(argument: str, index: int) -> type[BaseScenario]:
    path, _, name = argument.rpartition(":")
    spec = importlib.util.spec_from_file_location(f"scenario_{index}", path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return getattr(module, name)


def check_runs_in_vmas(scenario: type[BaseScenario], num_envs: int) -> None:
    """Raise unless VMAS alone can do what a training loop needs."""
    env = vmas.make_env(scenario(), num_envs, seed=0)
    for step in range(EPISODE_LENGTH):
        _, rewards, _, _ = env.step(env.get_random_actions())
        if any(reward.numel() != num_envs for reward in rewards):
            raise ValueError("a reward is not one number per env")
        env.reset_at(step % num_envs)


def collect_rollout(env: marl.Env) -> list:
    """Step with seeded random actions. Besides finished episodes, one env is reset at most steps."""
    torch.manual_seed(0)
    data = env.reset()
    steps = []
    for step in range(STEP_COUNT):
        next_data = env.step(data.update(env.action_spec.rand(env.num_envs)))["next"]
        steps.append(next_data.clone())
        interrupted = torch.arange(env.num_envs) == step % EPISODE_LENGTH - 3
        data = env.reset(next_data["terminated"] | next_data["truncated"] | interrupted)
    return steps


def find_difference(actual: list, expected: list, tolerance: float) -> str | None:
    for step, (actual_data, expected_data) in enumerate(zip(actual, expected, strict=True)):
        for key, value in expected_data.items(True, True):
            if not torch.allclose(actual_data[key], value, rtol=tolerance, atol=tolerance, equal_nan=True):
                return f"{key} differs at step {step}"
    return None


def count_compiled_collections(task: marl.Task, num_envs: int) -> int:
    """Train briefly, and count the steps that ran as one compiled collection graph."""
    count = 0
    original = CompiledCollector.__call__

    def count_call(collector: CompiledCollector) -> bool:
        nonlocal count
        collected = original(collector)
        count += bool(collected and collector.function.compiled)
        return collected

    CompiledCollector.__call__ = count_call
    try:
        marl.train(task, marl.IPPO(), STEP_COUNT * num_envs, num_envs=num_envs, compile=True, progress=False)
    finally:
        CompiledCollector.__call__ = original
    return count


def measure_coverage(scenario: type[BaseScenario], num_envs: int, tolerance: float) -> Coverage:
    coverage = Coverage()
    try:
        task = marl.Task(scenario, max_steps=EPISODE_LENGTH)
        expected = collect_rollout(task.make(num_envs, seed=1, compile=False))
        env = task.make(num_envs, seed=1, compile=True)
        difference = find_difference(collect_rollout(env), expected, tolerance)
        coverage.step_compiles = env.compiled
        coverage.differs = difference is not None
        coverage.reason = difference or env.why_not_compiled or ""
        coverage.collection_compiles = count_compiled_collections(task, num_envs) > 0.75 * STEP_COUNT
    except Exception as error:
        traceback.print_exc()
        coverage.crashes = True
        coverage.reason = repr(error)
    return coverage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="+", metavar="FILE.py:NAME")
    parser.add_argument("--interpret", action="store_true", help="run the traced graphs without the C++ compiler")
    parser.add_argument("--num-envs", type=int, default=6)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("marl").setLevel(logging.ERROR)
    if arguments.interpret:
        compiler.compile_graph = lambda graph, *_, **__: torch.no_grad()(lambda inputs: graph(*inputs))

    results = []
    for index, argument in enumerate(arguments.scenarios):
        with contextlib.redirect_stdout(io.StringIO()):
            try:
                scenario = load_scenario(argument, index)
                check_runs_in_vmas(scenario, arguments.num_envs)
            except Exception as error:
                summary = f"excluded, since it fails in unmodified VMAS: {error!r:.120}"
            else:
                results.append(measure_coverage(scenario, arguments.num_envs, 0.0 if arguments.interpret else 2e-3))
                summary = ", ".join(f"{name}={value}" for name, value in vars(results[-1]).items() if value != "")
        print(f"{Path(argument).name}: {summary}", flush=True)
    for name in ("step_compiles", "collection_compiles", "differs", "crashes"):
        print(f"{name}: {sum(getattr(result, name) for result in results)} of {len(results)}")


if __name__ == "__main__":
    main()
