"""How time and memory grow with the size of the workload. Each measurement runs in a fresh process.

`scaling` runs each operation at one size and at ten times that size. `agents_step` runs the simulator with more and
more agents. Its `--only` takes names from `AGENT_SCENARIOS`, and agent counts.
"""

import math
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import psutil
import torch
from vmas.scenarios import navigation

import marl
from benchmarks.speed.evaluation import TAG_TASK, make_untrained_policies, time_second_call
from benchmarks.speed.simulator import make_step_function, make_vmas_step_function
from benchmarks.tables import filter_names, format_number, format_speedup
from benchmarks.timing import get_log_timestamps, time_calls, time_interleaved
from marl.envs.task import AUTO_COMPILE_ENVS
from marl.training.runs.run_directory import RunDirectory
from marl.training.trainer import Trainer

LOG_FRAMES = 25_600


def make_filled_trainer(frames):
    env = TAG_TASK.make(1000, compile=False)
    transitions = env.step(env.reset().update(env.action_spec.rand(env.num_envs)))
    trainer = Trainer(env, marl.MADDPG(), seed=0, compile=False)
    for _ in range(frames // env.num_envs):
        trainer.replay.extend(transitions)
    return trainer


def time_sampling(frames):
    return time_interleaved(partial(make_filled_trainer(frames).replay.sample, 256))[0]


def time_checkpoint(frames):
    trainer = make_filled_trainer(frames)
    with tempfile.TemporaryDirectory() as directory:
        return time_calls(lambda: RunDirectory(Path(directory)).write_checkpoint(trainer.state_dict(), {}), 3)


def time_training_step(num_envs):
    """Use the fastest log interval, because a shared host is slow at times."""
    run = marl.train(
        TAG_TASK,
        marl.MADDPG(warmup_frames=0),
        frames=20 * LOG_FRAMES,
        log_frames=LOG_FRAMES,
        num_envs=num_envs,
        device="cpu",
        compile=True,
        yardsticks={},
        progress=False,
    )
    return min(end - start for start, end in pairwise(get_log_timestamps(run))) * num_envs / LOG_FRAMES


def time_evaluation(episodes):
    return time_second_call(partial(marl.evaluate, TAG_TASK, make_untrained_policies(), episodes=episodes))


def time_rendering(episodes):
    with tempfile.TemporaryDirectory() as directory:
        return time_calls(partial(marl.render, TAG_TASK, "random", out=Path(directory, "tag.gif"), episodes=episodes))


CASES = {
    "sample": ("frames in the replay buffer", 100_000, time_sampling),
    "checkpoint": ("frames in the replay buffer", 100_000, time_checkpoint),
    "train": ("envs", 256, time_training_step),
    "evaluate": ("episodes", 1_000, time_evaluation),
    "render": ("episodes", 1, time_rendering),
}


def measure_time_and_memory(timer, size):
    """Return the result of `timer`, and the megabytes by which it raises the peak resident memory."""
    initial_bytes = psutil.Process().memory_info().rss
    seconds = timer(size)
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - initial_bytes) / 1e6


def measure_in_new_process(timer, size):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_time_and_memory, timer, size).result()


def measure_scaling(options):
    yield "Operation", "Size", "ms", "MB"
    for name in filter_names(CASES, options):
        unit, small_size, timer = CASES[name]
        for size in (small_size, 10 * small_size):
            seconds, megabytes = measure_in_new_process(timer, size)
            yield name, f"{size:,} {unit}", format_number(seconds * 1e3), f"{megabytes:,.0f}"


class NavigationSubclass(navigation.Scenario):
    """Like any user's scenario, it needs a proof before its initial states are pre-sampled."""


AGENT_SCENARIOS = {
    "navigation": ("navigation", "vmas/navigation"),
    "subclass": ("navigation", NavigationSubclass),
    "simple_spread": ("simple_spread", "vmas/simple_spread"),
}
"""The name in VMAS and the source of the task. Only the first is measured by default."""
AGENT_COUNTS = (4, 16, 64, 128)


def time_agent_step(scenario, device, agent_count):
    """Return what `compile="auto"` compiles, and the seconds to the first step and masked reset and of one step."""
    vmas_name, source = AGENT_SCENARIOS[scenario]
    options = {"n_agents": agent_count}
    if vmas_name == "navigation":  # The agents would not fit in the default world, so its density is kept.
        options |= dict.fromkeys(("world_spawning_x", "world_spawning_y"), math.sqrt(agent_count / 4))
    start_time = time.perf_counter()
    env = marl.Task(source, **options).make(AUTO_COMPILE_ENVS, device=device)
    env.reset()
    step = make_step_function(env)
    time_calls(step)
    first_step_seconds = time.perf_counter() - start_time
    reset_seconds = time_calls(partial(env.reset, torch.arange(env.num_envs, device=device) % 2 == 0))
    vmas_step = make_vmas_step_function(vmas_name, env.num_envs, device, **options)
    time_calls(step)  # The first step runs eagerly, so this is the first call of a kernel.
    is_slow = agent_count > 16  # A step then takes too long for repetitions.
    step_seconds = map(time_calls, (vmas_step, step)) if is_slow else time_interleaved(vmas_step, step)
    compiled_parts = "step" if env.compiled else ", ".join(env.compiled_parts) or "no"
    return compiled_parts, first_step_seconds, reset_seconds, *step_seconds


def measure_agent_step(options):
    yield "Scenario", "Agents", "Compiled", "First step, s", "First masked reset, s", "VMAS step, ms", "Step, ms", "MB"
    selection = options.only or ()
    for scenario in [name for name in AGENT_SCENARIOS if name in selection] or ["navigation"]:
        for agent_count in [int(word) for word in selection if word.isdigit()] or AGENT_COUNTS:
            results, megabytes = measure_in_new_process(partial(time_agent_step, scenario, options.device), agent_count)
            compiled_parts, first_step_seconds, reset_seconds, vmas_seconds, step_seconds = results
            yield (
                scenario,
                agent_count,
                compiled_parts,
                *map(format_number, (first_step_seconds, reset_seconds, vmas_seconds * 1e3)),
                format_speedup(step_seconds * 1e3, vmas_seconds / step_seconds),
                f"{megabytes:,.0f}",
            )
