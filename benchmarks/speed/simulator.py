"""The compiled step and the masked reset, compared with unmodified VMAS.

`--only` takes any VMAS scenario names, or `all` for the 30 main and MPE scenarios.
"""

import itertools
import statistics
from functools import partial

import torch
import vmas

import marl
from benchmarks.tables import format_number, format_speedup
from benchmarks.timing import time_calls, time_interleaved
from marl.accelerate.guards.state_snapshot import StateSnapshot

DEFAULT_SCENARIOS = ["balance", "navigation", "simple_tag", "football"]
DEFAULT_NUM_ENVS = 600
MAX_NUM_ENVS = {"road_traffic": 600}
"""road_traffic initialises its envs in a Python loop, which takes many minutes for larger batches."""
TOLERANCE = 1e-3


def get_scenario_names(options):
    if options.only == ["all"]:
        return sorted(vmas.scenarios + vmas.mpe_scenarios)
    return options.only or DEFAULT_SCENARIOS


def make_step_function(env):
    actions = itertools.cycle([env.action_spec.rand(env.num_envs) for _ in range(8)])
    return lambda: env.step(next(actions))


def make_vmas_step_function(name, num_envs, device, **options):
    env = vmas.make_env(name, num_envs=num_envs, device=device, seed=0, terminated_truncated=True, **options)
    actions = itertools.cycle([env.get_random_actions() for _ in range(8)])
    return lambda: env.step(next(actions))


def time_masked_reset(name, device):
    """Return the mean seconds to reset half of the envs, including the sampling of their initial states."""
    env = marl.Task(f"vmas/{name}").make(DEFAULT_NUM_ENVS, device=device, compile=False)
    env.reset()
    make_step_function(env)()
    mask = torch.arange(env.num_envs, device=env.device) % 2 == 0
    env.reset(mask)
    return time_calls(partial(env.reset, mask), call_count=1 if name in MAX_NUM_ENVS else 16)


def measure_step(options):
    sizes = options.num_envs
    yield "Scenario", "Compiled", *(f"Step, {size:,} envs" for size in sizes), f"Reset, {DEFAULT_NUM_ENVS} envs"
    speedups = {size: [] for size in sizes}
    for name in get_scenario_names(options):
        cells = []
        scopes = set()
        for num_envs in sizes:
            if num_envs > MAX_NUM_ENVS.get(name, num_envs):
                cells.append("")
                continue
            env = marl.Task(f"vmas/{name}").make(num_envs, device=options.device, compile=True)
            env.reset()
            vmas_step = make_vmas_step_function(name, num_envs, options.device)
            vmas_seconds, seconds = time_interleaved(vmas_step, make_step_function(env))
            speedups[num_envs].append(vmas_seconds / seconds)
            scopes.add("step" if env.compiled else "physics" if env.physics_compiled else "no")
            cells.append(format_speedup(seconds * 1e3, vmas_seconds / seconds))
        reset_seconds = time_masked_reset(name, options.device)
        yield name, " or ".join(sorted(scopes)), *cells, format_number(reset_seconds * 1e3)
    yield "Geometric mean", "", *(f"{statistics.geometric_mean(values):.1f}x" for values in speedups.values()), ""


def copy_simulator_state(source_env, target_env):
    target = StateSnapshot(target_env._simulator)
    for path, tensor in StateSnapshot(source_env._simulator).get_tensors().items():
        if not torch.equal(target.get_tensor(path), tensor):
            target.overwrite_tensor(path, tensor)


def count_mismatches(name, device):
    """Return how many output values were compared, and how many differ between the compiled and the eager step.

    Both envs start each step from the eager env's state, because rounding errors would otherwise compound. A value at
    a threshold, such as a lidar ray that grazes a wall, can still differ.
    """
    num_envs = 10 if name in MAX_NUM_ENVS else DEFAULT_NUM_ENVS
    task = marl.Task(f"vmas/{name}")
    compiled_env = task.make(num_envs, seed=1, device=device, compile=True)
    eager_env = task.make(num_envs, seed=1, device=device, compile=False)
    compiled_env.reset()
    eager_env.reset()
    value_count = 0
    mismatch_count = 0
    for step in range(eager_env.max_steps + 20):
        actions = eager_env.action_spec.rand(num_envs)
        actual = compiled_env.step(actions.clone())["next"]
        expected = eager_env.step(actions.clone())["next"]
        for key, value in expected.items(include_nested=True, leaves_only=True):
            is_close = actual[key].double().isclose(value.double(), rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
            value_count += is_close.numel()
            mismatch_count += int((~is_close).sum())
        copy_simulator_state(eager_env, compiled_env)
        mask = expected["terminated"] | expected["truncated"] | (torch.arange(num_envs, device=device) == step % 50)
        compiled_env.reset(mask)
        eager_env.reset(mask)
    assert compiled_env.physics_compiled, name
    return value_count, mismatch_count


def measure_agreement(options):
    yield "Scenarios", "Values compared", f"Values that differ by more than {TOLERANCE}"
    counts = [count_mismatches(name, options.device) for name in get_scenario_names(options)]
    yield len(counts), *(f"{sum(column):,}" for column in zip(*counts, strict=True))
