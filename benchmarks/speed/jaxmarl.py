"""JaxMARL's published IPPO workload on simple_spread, beside JaxMARL.

Both libraries train the same networks on the same amount of data, but each in its own simulator: JaxMARL reimplements
the original MPE, whose physics differs from that of VMAS.
"""

import json
import math
import subprocess
import sys
import tempfile
import time
from functools import partial

import marl
from benchmarks.speed.commands import make_cold_cache_environment
from benchmarks.speed.peers import run_peer, select_keys
from benchmarks.tables import format_number, format_speedup
from benchmarks.timing import measure_interleaved, measure_training_rate

WORKLOAD = {
    "rollout_steps": 128,
    "epochs": 4,
    "minibatches": 4,
    "hidden": (64, 64),
    "lr": 2.5e-4,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "clip": 0.2,
    "entropy_weight": 0.01,
    "max_grad_norm": 0.5,
}
DEFAULT_CASES = {"cpu": ["16x1", "16x10"], "cuda": ["16x1", "4096x1", "16x256", "4096x256"]}
"""Each is `ENVSxSEEDS`."""
INTERVAL_FRAMES = {"cpu": 100_000, "cuda": 10_000_000}
"""The approximate length of a timed interval, summed over the seeds."""
MAX_INTERVAL_ROLLOUTS = 50
INTERVAL_COUNT = 4


def make_training_arguments(num_envs):
    rollout_frames = WORKLOAD["rollout_steps"] * num_envs
    algorithm = marl.IPPO(
        **select_keys(WORKLOAD, "epochs", "hidden", "lr", "gamma", "gae_lambda", "clip"),
        **select_keys(WORKLOAD, "entropy_weight", "max_grad_norm"),
        rollout_frames=rollout_frames,
        batch_size=rollout_frames // WORKLOAD["minibatches"],
        activation="tanh",
        layer_norm=False,
    )
    task = marl.Task("vmas/simple_spread", continuous_actions=False, max_steps=25)
    return {"task": task, "algorithm": algorithm, "num_envs": num_envs}


def compare_with_jaxmarl(options):
    yield "Envs", "Seeds", "JaxMARL", "marl"
    for case in options.only or DEFAULT_CASES[options.device]:
        num_envs, seed_count = map(int, case.split("x"))
        rollout_frames = WORKLOAD["rollout_steps"] * num_envs
        rollouts = max(1, min(INTERVAL_FRAMES[options.device] // (rollout_frames * seed_count), MAX_INTERVAL_ROLLOUTS))
        workload = WORKLOAD | {"num_envs": num_envs, "seeds": seed_count, "rollouts": rollouts * INTERVAL_COUNT}
        measure_marl = partial(
            measure_training_rate,
            **make_training_arguments(num_envs),
            interval_frames=rollouts * rollout_frames,
            interval_count=INTERVAL_COUNT,
            seed_count=seed_count,
            device=options.device,
        )
        peer_rate, rate = measure_interleaved(
            [partial(measure_peer_rate, workload, options), measure_marl], options.rounds
        )
        yield f"{num_envs:,}", seed_count, format_number(peer_rate), format_speedup(rate, rate / peer_rate)


def measure_peer_rate(workload, options):
    if options.compile_only:
        return math.nan
    frames = workload["seeds"] * workload["num_envs"] * workload["rollout_steps"] * workload["rollouts"]
    return frames / run_peer("jaxmarl_ippo.py", workload, options)["seconds"]


def compare_start_with_jaxmarl(options):
    yield "Start of the run with 16 envs and one seed", "Seconds"
    workload = WORKLOAD | {"num_envs": 16, "seeds": 1, "rollouts": 2}
    peer_seconds = run_peer("jaxmarl_ippo.py", workload, options)["compile_seconds"]
    yield "JaxMARL: tracing and compiling", format_number(peer_seconds)
    with tempfile.TemporaryDirectory() as directory:
        for cache_state in ("cold", "warm"):
            command = [sys.executable, "-m", __name__, options.device]
            output = subprocess.check_output(command, env=make_cold_cache_environment(directory), text=True)
            seconds = json.loads(output.splitlines()[-1])
            yield f"marl: `train` for one rollout, {cache_state} cache", format_speedup(seconds, seconds / peer_seconds)


def time_first_rollout(device):
    """Return the seconds of a call of `marl.train` that makes the updates of one rollout."""
    arguments = make_training_arguments(num_envs=16)
    train = marl.train  # The attribute is imported lazily. JaxMARL's time excludes its imports too.
    start_time = time.perf_counter()
    train(**arguments, frames=arguments["algorithm"].rollout_frames, compile=True, device=device, progress=False)
    return time.perf_counter() - start_time


if __name__ == "__main__":
    print(json.dumps(time_first_rollout(device=sys.argv[1])))
