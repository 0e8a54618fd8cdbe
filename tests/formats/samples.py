"""The calls that write one sample of each kind of stored state, and that the tests repeat to resume them."""

import shutil
from typing import NamedTuple

import torch

import marl
from tests.formats import user_code

FRAMES = 48
SMALL_NETWORK = {"hidden": (4,), "batch_size": 4}
OFF_POLICY = SMALL_NETWORK | {"warmup_frames": 16, "updates_per_frame": 0.25, "buffer_size": 64}
ON_POLICY = SMALL_NETWORK | {"rollout_frames": 16, "epochs": 1}
RECURRENT = {"memory": 3, "window": 2}
SPREAD = marl.Task("vmas/simple_spread", max_steps=5, n_agents=2)
DISCRETE_SPREAD = marl.Task("vmas/simple_spread", max_steps=5, n_agents=2, continuous_actions=False)
TAG = marl.Task("vmas/simple_tag", max_steps=5, num_adversaries=1, num_landmarks=1)
POOL = {"self_play": marl.SelfPlay(pool_size=2, pool_frames=16)}
TRANSFORMER = {"batch_size": 4, "context": 2, "width": 4, "layers": 1, "warmup_updates": 1, "updates_per_frame": 0.25}


class RunSample(NamedTuple):
    task: marl.Task
    algorithm: marl.Algorithm
    train_options: dict


RUNS = {
    "self_play": RunSample(TAG, marl.MADDPG(**OFF_POLICY, noise="ou"), POOL | {"yardsticks": None}),
    "mirror_self_play": RunSample(marl.Task("marl/sumo", max_steps=5), marl.MAPPO(**ON_POLICY), POOL),
    "sac": RunSample(SPREAD, marl.MASAC(**OFF_POLICY, sde_steps=2), {}),
    "discrete_sac": RunSample(DISCRETE_SPREAD, marl.MASAC(**OFF_POLICY, share_parameters=False), {}),
    "qmix": RunSample(DISCRETE_SPREAD, marl.QMIX(**OFF_POLICY), {}),
    "recurrent_td3": RunSample(SPREAD, marl.MATD3(**OFF_POLICY, **RECURRENT), {}),
    "recurrent_ppo": RunSample(DISCRETE_SPREAD, marl.MAPPO(**ON_POLICY, **RECURRENT), {}),
    "priorities": RunSample(SPREAD, marl.MADDPG(**OFF_POLICY, prioritized=True, critic_layout="attention"), {}),
    "hindsight": RunSample(marl.Task("marl/reach", max_steps=5), marl.MADDPG(**OFF_POLICY, hindsight="future"), {}),
    "dreamer": RunSample(SPREAD, marl.Dreamer(**OFF_POLICY, memory=4, latent=2, window=2, horizon=2), {}),
    "decision_transformer": RunSample(SPREAD, marl.DecisionTransformer(**TRANSFORMER), {"log_episodes": 0}),
    "gymnasium": RunSample(marl.Task("gym/CartPole-v1", max_steps=5), marl.DQN(**OFF_POLICY), {}),
    "user_code": RunSample(
        marl.Task(user_code.Scenario, max_steps=5),
        marl.IDDPG(**OFF_POLICY, actor_network=user_code.make_network),
        {},
    ),
}
"""A release that changes a default must pass the old value here."""
STUDY = {
    "name": "sample",
    "seeds": [0, 1],
    "frames": FRAMES,
    "num_envs": 4,
    "log_frames": 16,
    "device": "cpu",
    "tasks": {"spread": {"source": "vmas/simple_spread", "max_steps": 5, "options": {"n_agents": 2}}},
    "methods": {"IPPO": {"settings": ON_POLICY}},
}


def train_sample(directory, name, frames=FRAMES):
    """Train or resume the run `RUNS[name]` in `directory / name`."""
    task, algorithm, options = RUNS[name]
    defaults = {"num_envs": 4, "log_frames": 16, "yardsticks": {}, "device": "cpu", "compile": False, "progress": False}
    if algorithm.needs_dataset:
        defaults["dataset"] = directory / "spread.safetensors"
    return marl.train(task, algorithm, frames, seed=1, out=directory / name, **defaults | options)


def load_sample(directory, name):
    return marl.load(directory / name, network=getattr(RUNS[name].algorithm, "actor_network", None))


def run_tournament(directory, **options):
    participants = {"trained": directory / "self_play", "random": "random"}
    return marl.crossplay(TAG, participants, episodes=4, out=directory / "tournament", progress=False, **options)


def run_sweep(directory, **changes):
    return marl.sweep(STUDY | changes, directory / "sweep", jobs=1, progress=False)


def compute_actions(run):
    """Return each policy's actions for three consecutive fixed observations, so that hidden states have an effect."""

    def make_observation(spec, step):
        if isinstance(spec, marl.specs.Composite):
            return {name: make_observation(spec[name], step + index) for index, name in enumerate(spec)}
        return (3 * torch.arange(spec.shape.numel()) + step).sin().view(spec.shape)

    actions = {}
    for group, policy in run.policies.items():
        policy.reset()
        steps = [policy.act(make_observation(policy.observation_spec, step)) for step in range(3)]
        actions[group] = torch.stack(steps).flatten().tolist()
    return actions


def describe_run(run):
    digests = {group: policy.digest() for group, policy in run.policies.items()}
    return {"actions": compute_actions(run), "digests": digests, "metrics": run.metrics}


def write_samples(directory):
    """Write the samples into `directory`, and return the values that every later release must reproduce."""
    marl.record(SPREAD, "random", episodes=4, out=directory / "spread.safetensors", compile=False)
    for name in RUNS:
        train_sample(directory, name)
    table = run_tournament(directory)
    run_sweep(directory)
    for pattern in (".lock", "*.png", "*.html", "*.log.txt", "snapshots"):
        for path in list(directory.rglob(pattern)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
    return {
        "runs": {name: describe_run(load_sample(directory, name)) for name in RUNS},
        "tournament": {role: estimate.mean.tolist() for role, estimate in table.returns.items()},
        "sweep": [describe_run(marl.load(path.parent)) for path in sorted(directory.glob("sweep/**/settings.json"))],
    }
