"""The cost of learning with default hyperparameters, as the number of agents grows."""

import dataclasses

import torch

import marl
from benchmarks.speed.updates import measure_peak_allocation
from benchmarks.tables import filter_names, format_number
from benchmarks.timing import time_calls, time_interleaved
from marl.accelerate.malloc_tuning import retain_freed_memory
from marl.algorithms import ALGORITHMS
from marl.algorithms.automatic_defaults import resolve_defaults
from marl.data.replay_buffer import compute_transition_bytes

AGENT_COUNTS = (4, 16, 64, 128)
ALGORITHM_NAMES = ("maddpg", "masac", "mappo", "ippo", "qmix")
SCENARIO_OPTIONS = {"navigation": {"world_spawning_x": 4, "world_spawning_y": 4}, "simple_spread": {}}
"""An observation has 18 features in navigation, and 4 per agent plus 2 in simple_spread."""
GROUP = "agent"
NUM_ENVS = 16
STORED_FRAMES = 512
MAX_REPEATED_SECONDS = 0.1
"""A longer update is timed only once, after one warm-up call."""


def make_env(scenario, agent_count, device, is_discrete=False):
    options = SCENARIO_OPTIONS[scenario] | {"n_agents": agent_count, "continuous_actions": not is_discrete}
    return marl.Task(f"vmas/{scenario}", **options).make(NUM_ENVS, device=device, compile=False)


def make_random_replay(env):
    """Return a replay buffer of random values. An update's cost depends only on the specs, so `env` takes no step."""
    replay = marl.Replay(env, STORED_FRAMES)
    for _ in range(STORED_FRAMES // NUM_ENVS):
        data = env.observation_spec.rand(NUM_ENVS).update(env.action_spec.rand(NUM_ENVS))
        data["next"] = env.observation_spec.rand(NUM_ENVS)
        data["next", GROUP, "reward"] = torch.randn(NUM_ENVS, len(env.groups[GROUP]), 1, device=env.device)
        data["next", "terminated"] = torch.zeros(NUM_ENVS, dtype=torch.bool, device=env.device)
        data["next", "truncated"] = data["next", "terminated"]
        replay.extend(data)
    return replay


def make_update(algorithm, env, compile):
    """Return a function that makes one update. For PPO, that is one minibatch, without advantage estimation."""
    is_on_policy = isinstance(algorithm, marl.MAPPO)
    if is_on_policy:
        algorithm = dataclasses.replace(algorithm, rollout_frames=STORED_FRAMES, epochs=1)
    learner = algorithm.learner(env, GROUP)
    on_policy_mask = torch.ones(NUM_ENVS, dtype=torch.bool, device=env.device)
    learner.connect(make_random_replay(env), {}, compile, on_policy_mask)
    if is_on_policy:
        learner.learn(0, STORED_FRAMES)
    return learner.updates[True]


def time_update(algorithm, env, compile):
    """Return the milliseconds per update."""
    update = make_update(algorithm, env, compile)
    with retain_freed_memory():  # As during `marl.train`.
        update()
        seconds = time_calls(update)
        if seconds < MAX_REPEATED_SECONDS:
            (seconds,) = time_interleaved(update, rounds=3)
    return format_number(seconds * 1e3)


def measure_agent_scaling(options):
    """`--only` takes scenarios. Each cell would need its own build, so only one row is compiled."""
    yield "Scenario and quantity", *(f"{count} agents" for count in AGENT_COUNTS)
    for scenario in filter_names(SCENARIO_OPTIONS, options):
        envs = [make_env(scenario, count, options.device) for count in AGENT_COUNTS]
        discrete_envs = [make_env(scenario, count, options.device, is_discrete=True) for count in AGENT_COUNTS]
        if scenario == "navigation":
            cells = [time_update(marl.MADDPG(), env, compile=True) for env in envs]
            yield f"{scenario}: MADDPG update, compiled, ms", *cells
        for name in ALGORITHM_NAMES:
            algorithm = ALGORITHMS[name]()
            cells = [time_update(algorithm, env, compile=False) for env in (discrete_envs if name == "qmix" else envs)]
            yield f"{scenario}: {type(algorithm).__name__} update, eager, ms", *cells
        if options.device == "cpu":
            peaks = [measure_peak_allocation(make_update(marl.MADDPG(), env, compile=False)) for env in envs]
            yield f"{scenario}: peak of an eager MADDPG update, MB", *map(format_number, peaks)
        capacities = [resolve_defaults(marl.MADDPG(), env, GROUP).buffer_size for env in envs]
        yield f"{scenario}: default replay buffer, frames", *map(format_number, capacities)
        sizes = [capacity * compute_transition_bytes(env) / 1e9 for capacity, env in zip(capacities, envs, strict=True)]
        yield f"{scenario}: default replay buffer, GB", *map(format_number, sizes)
