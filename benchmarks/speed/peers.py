"""Training throughput, compared with other libraries on the same hyperparameters.

Each peer is a script in benchmarks/peers. It receives a workload as JSON, and prints the time at which each iteration
ended. The peers need other versions of marl's dependencies, so uv gives each script its own environment.
"""

import json
import math
import subprocess
import sys
from functools import partial
from pathlib import Path

import marl
from benchmarks.tables import format_number, format_speedup
from benchmarks.timing import compute_median_interval, get_log_timestamps, measure_interleaved, measure_training_rate

PEER_DIRECTORY = Path(__file__).parents[1] / "peers"
MAX_STEPS = 100
HIDDEN = (256, 256)

MADDPG_COMMON = {
    "iterations": 4,
    "marl_iterations": 4,
    "tau": 0.005,
    "buffer_size": 1_000_000,
    "sigma_init": 0.9,
    "sigma_end": 0.1,
}
MADDPG_WORKLOADS = {
    "simple_tag": {
        "scenario_options": {"num_adversaries": 2},
        "num_envs": 10,
        "marl_iterations": 40,  # Enough to include baseline evaluations.
        "updates": 100,
        "batch_size": 128,
        "share_parameters": True,
        "lr": 3e-4,
        "gamma": 0.99,
        "max_grad_norm": 1.0,
    },
    "navigation": {
        "scenario_options": {"n_agents": 4},
        "num_envs": 60,
        "updates": 100,
        "batch_size": 256,
        "share_parameters": True,
        "lr": 3e-4,
        "gamma": 0.9,
        "max_grad_norm": 5.0,
    },
    "balance": {
        "scenario_options": {"n_agents": 3},
        "num_envs": 60,
        "updates": 50,
        "batch_size": 1024,
        "share_parameters": False,
        "lr": 5e-5,
        "gamma": 0.9,
        "max_grad_norm": 40.0,
    },
}
MAPPO_COMMON = {"n_agents": 4, "lr": 5e-5, "gamma": 0.9, "gae_lambda": 0.9, "clip": 0.2, "max_grad_norm": 5}
MAPPO_WORKLOADS = {
    "default": {"num_envs": 10, "frames": 6_000, "batch_size": 400, "epochs": 45, "iterations": 3},
    "large_batch": {"num_envs": 600, "frames": 60_000, "batch_size": 4096, "epochs": 45, "iterations": 1},
}
TD3_WORKLOAD = {
    "frames": 500,
    "iterations": 5,
    "warmup_frames": 100,
    "batch_size": 256,
    "lr": 1e-3,
    "tau": 0.005,
    "gamma": 0.99,
    "sigma": 0.1,
}


def select_keys(workload, *keys):
    return {key: workload[key] for key in keys}


def run_peer(script, workload, options):
    """Return the JSON value that the peer prints last."""
    interpreter = [options.peer_python] if options.peer_python else [sys.executable, "-m", "uv", "run", "--quiet"]
    output = subprocess.check_output([*interpreter, PEER_DIRECTORY / script, json.dumps(workload)], text=True)
    return json.loads(output.splitlines()[-1])


def measure_peer(script, workload, options):
    """Return the peer's frames per second in its median iteration."""
    if options.compile_only:
        return math.nan
    workload = workload | {"hidden": HIDDEN, "max_steps": MAX_STEPS, "device": options.device}
    return workload["frames"] / compute_median_interval(run_peer(script, workload, options))


def train_workload(task, algorithm, workload, device):
    """Return the elapsed seconds at the end of each iteration."""
    run = marl.train(
        task,
        algorithm,
        frames=workload["iterations"] * workload["frames"],
        num_envs=workload.get("num_envs", 1),
        log_frames=workload["frames"],
        device=device,
        compile=True,
        yardsticks={},
        progress=False,
    )
    return get_log_timestamps(run)


def make_maddpg_workload(scenario):
    workload = MADDPG_COMMON | MADDPG_WORKLOADS[scenario]
    return workload | {"scenario": scenario, "frames": workload["num_envs"] * MAX_STEPS}


def measure_maddpg(workload, device, critic_layout):
    """Return frames per second, with the default logging and baseline evaluation."""
    algorithm = marl.MADDPG(
        **select_keys(workload, "gamma", "lr", "tau", "batch_size", "buffer_size", "max_grad_norm"),
        **select_keys(workload, "share_parameters", "sigma_init", "sigma_end"),
        n_step=1,
        updates_per_frame=workload["updates"] / workload["frames"],
        warmup_frames=0,
        hidden=HIDDEN,
        activation="tanh",
        layer_norm=False,
        critic_scope="group",
        critic_layout=critic_layout,
        annealing_frames=workload["iterations"] * workload["frames"] // 2,
    )
    task = marl.Task(f"vmas/{workload['scenario']}", max_steps=MAX_STEPS, **workload["scenario_options"])
    return measure_training_rate(
        task,
        algorithm,
        interval_frames=workload["frames"],
        interval_count=workload["marl_iterations"],
        num_envs=workload["num_envs"],
        device=device,
    )


def compare_with_torchrl(options):
    yield "Workload", "TorchRL", "TorchRL, compiled loss", "marl, same critic", "marl, default critic"
    for scenario in options.only or ["simple_tag", "navigation"]:
        workload = make_maddpg_workload(scenario)
        measurements = [
            partial(measure_peer, "torchrl_maddpg.py", workload | {"compile": compile}, options)
            for compile in (False, True)
        ]
        # With parameter sharing TorchRL evaluates one critic per group. Without it, one per agent, as "rows" does.
        layouts = ("joint", "rows") if workload["share_parameters"] else ("rows",)
        measurements += [partial(measure_maddpg, workload, options.device, layout) for layout in layouts]
        eager_rate, compiled_rate, *rates = measure_interleaved(measurements, options.rounds)
        cells = [format_speedup(rate, rate / max(eager_rate, compiled_rate)) for rate in rates]
        yield scenario, format_number(eager_rate), format_number(compiled_rate), cells[0], cells[-1]


def measure_mappo(workload, device, critic_layout):
    """Return frames per second in the median iteration. The first includes marl's start-up with a warm cache."""
    task = marl.Task("vmas/balance", max_steps=MAX_STEPS, n_agents=workload["n_agents"])
    make_algorithm = partial(
        marl.MAPPO,
        **select_keys(workload, "gamma", "lr", "gae_lambda", "clip", "max_grad_norm", "batch_size"),
        entropy_weight=0,
        rollout_frames=workload["frames"],
        hidden=HIDDEN,
        activation="tanh",
        layer_norm=False,
        critic_layout=critic_layout,
    )
    train_workload(task, make_algorithm(epochs=1), workload | {"iterations": 1}, device)  # Fills the compile cache.
    timestamps = train_workload(task, make_algorithm(epochs=workload["epochs"]), workload, device)
    return workload["frames"] / compute_median_interval([0, *timestamps])


def compare_with_benchmarl(options):
    yield "Workload", "BenchMARL", "marl, same critic", "marl, default critic"
    for name in options.only or ["default"]:
        workload = MAPPO_COMMON | MAPPO_WORKLOADS[name]
        measurements = [partial(measure_peer, "benchmarl_mappo.py", workload, options)]
        measurements += [partial(measure_mappo, workload, options.device, layout) for layout in ("joint", "rows")]
        peer_rate, *rates = measure_interleaved(measurements, options.rounds)
        yield name, format_number(peer_rate), *(format_speedup(rate, rate / peer_rate) for rate in rates)


def measure_td3(workload, device):
    """Return steps per second. The first iteration, which includes the warm-up, is left out."""
    algorithm = marl.TD3(
        **select_keys(workload, "gamma", "lr", "tau", "batch_size", "warmup_frames"),
        n_step=1,
        hidden=HIDDEN,
        layer_norm=False,
        sigma_init=workload["sigma"],
        sigma_end=workload["sigma"],
    )
    return workload["frames"] / compute_median_interval(train_workload("gym/Pendulum-v1", algorithm, workload, device))


def compare_with_sb3(options):
    yield "Library", "Steps per second", "marl's speedup"
    peer_modules = {"Stable-Baselines3": "stable_baselines3", "SBX": "sbx"}
    measurements = [partial(measure_td3, TD3_WORKLOAD, options.device)]
    for module in peer_modules.values():
        measurements.append(partial(measure_peer, "sb3_td3.py", TD3_WORKLOAD | {"module": module}, options))
    rate, *peer_rates = measure_interleaved(measurements, options.rounds)
    yield "marl", format_number(rate), ""
    for name, peer_rate in zip(peer_modules, peer_rates, strict=True):
        yield name, format_number(peer_rate), f"{rate / peer_rate:.1f}x"
