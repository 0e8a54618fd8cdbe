"""The duration of one gradient update."""

import dataclasses
from itertools import accumulate

import torch

import marl
from benchmarks.tables import format_number
from benchmarks.timing import compute_median_interval, get_log_timestamps, time_interleaved
from marl.algorithms import ALGORITHMS
from marl.training.trainer import Trainer

DEFAULT_ALGORITHMS = ["maddpg", "masac", "mappo", "qmix"]
LARGE_NETWORKS = {"hidden": (256, 256), "batch_size": 1024}
NUM_ENVS = 256
LOG_ROW_COUNT = 5


def time_update(algorithm, updates_per_row, device, compile):
    """Return the seconds per update of a `marl.train` run that does little except update."""
    is_discrete = isinstance(algorithm, marl.QMIX)
    task = marl.Task("vmas/navigation", n_agents=3, shared_rew=False, continuous_actions=not is_discrete)
    data_source = {"num_envs": NUM_ENVS}
    if isinstance(algorithm, marl.MAPPO):
        log_frames = algorithm.rollout_frames
        minibatch_count = algorithm.rollout_frames // algorithm.batch_size
        algorithm = dataclasses.replace(algorithm, epochs=4 * updates_per_row // minibatch_count)
        updates_per_row = algorithm.epochs * minibatch_count
    elif algorithm.needs_dataset:
        log_frames = updates_per_row
        data_source = {"dataset": marl.record(task, "random", episodes=16), "log_episodes": 0}
    else:
        log_frames = NUM_ENVS
        algorithm = dataclasses.replace(algorithm, updates_per_frame=updates_per_row / NUM_ENVS, warmup_frames=0)
    run = marl.train(
        task,
        algorithm,
        frames=LOG_ROW_COUNT * log_frames,
        log_frames=log_frames,
        device=device,
        compile=compile,
        progress=False,
        **data_source,
    )
    return compute_median_interval(get_log_timestamps(run)[1:]) / updates_per_row


def measure_updates(options):
    """`--only` takes the names of any algorithms."""
    yield "Algorithm", "Networks", "Eager, ms", "Compiled, ms", "Speedup"
    # Timestamps have a resolution of 10 ms, so faster updates need more updates per row.
    cases = [(ALGORITHMS[name](), "default", 30, 240) for name in options.only or DEFAULT_ALGORITHMS]
    if not options.only:
        cases.append((marl.MADDPG(**LARGE_NETWORKS), "large", 12, 12))
    for algorithm, label, eager_count, compiled_count in cases:
        eager = time_update(algorithm, eager_count, device=options.device, compile=False) * 1e3
        compiled = time_update(algorithm, compiled_count, device=options.device, compile=True) * 1e3
        yield type(algorithm).__name__, label, format_number(eager), format_number(compiled), f"{eager / compiled:.1f}x"


def make_learner(agent_count, critic_layout, compile):
    """Without collisions, an observation has 6 features for any number of agents."""
    task = marl.Task("vmas/navigation", n_agents=agent_count, collisions=False, world_spawning_x=3, world_spawning_y=3)
    algorithm = marl.MADDPG(critic_layout=critic_layout, warmup_frames=256, buffer_size=1024)
    trainer = Trainer(task.make(64, compile=False), algorithm, seed=0, compile=compile)
    for _ in range(6):
        trainer.step()
    return trainer.learners["agent"]


def measure_peak_allocation(function):
    """Return the most megabytes that torch's allocator holds for `function` at one time."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]")) / 1e6


def measure_critic_layouts(options):
    """MADDPG's update on a CPU under each critic layout, as the number of agents grows."""
    yield "Layout", "Agents", "Critic parameters", "Compiled update, ms", "Peak of an eager update, MB"
    for layout in options.only or ("rows", "deep_sets", "attention"):
        for agent_count in (4, 16, 64):
            learner = make_learner(agent_count, layout, compile=False)
            parameter_count = sum(parameter.numel() for parameter in learner.loss.critic.parameters())
            peak = measure_peak_allocation(learner.updates[True])
            learner = make_learner(agent_count, layout, compile=True)
            (seconds,) = time_interleaved(learner.updates[True])
            yield layout, agent_count, f"{parameter_count:,}", format_number(seconds * 1e3), f"{peak:.0f}"
