"""Hyperparameters and training runs that are small enough for tests."""

import torch

import marl
from marl.training.trainer import Trainer
from tests.support import toy_envs

SMALL_OFF_POLICY_SETTINGS = {
    "hidden": (32,),
    "batch_size": 32,
    "warmup_frames": 64,
    "updates_per_frame": 1 / 4,
    "buffer_size": 5000,
}
SMALL_PPO_SETTINGS = {"hidden": (32,), "batch_size": 64, "rollout_frames": 64, "lr": 5e-3}
SHORT_RUN_SETTINGS = {
    "hidden": (16,),
    "batch_size": 16,
    "warmup_frames": 16,
    "updates_per_frame": 1 / 4,
    "buffer_size": 100,
}
"""Off-policy hyperparameters with which a run of a few dozen frames makes updates."""
SHORT_TAG_TASK = marl.Task("vmas/simple_tag", num_adversaries=2, max_steps=7)


def train_short_run(task, algorithm=None, frames=80, **options):
    """Call `marl.train` quietly with four envs and no baseline evaluation. The default algorithm is MADDPG."""
    defaults = {"num_envs": 4, "progress": False, "log_frames": 28, "device": "cpu", "yardsticks": {}}
    return marl.train(task, algorithm or marl.MADDPG(**SHORT_RUN_SETTINGS), frames, **defaults | options)


def make_small_algorithm(algorithm_class, **settings):
    """Return a model-free algorithm with small networks and batches, overridden by `settings`."""
    defaults = SMALL_PPO_SETTINGS if issubclass(algorithm_class, marl.MAPPO) else SMALL_OFF_POLICY_SETTINGS
    return algorithm_class(**defaults | settings)


def make_filled_replay(env, steps=10, capacity=1000):
    """Return a replay buffer with `steps` steps of random actions in `env`."""
    replay = marl.Replay(env, capacity)
    for data in toy_envs.collect_random_steps(env, steps):
        replay.extend(data)
    return replay


def collect_batch(env, steps=10):
    """Return the transitions of `steps` steps of random actions in `env`, as one batch."""
    return make_filled_replay(env, steps)[:]


def run_trainer(task, algorithm, frames, compile=False, num_envs=8, compile_collection=False, **options):
    """Step a new `Trainer` with seed 0 until it has collected `frames` frames, and return it.

    `compile` applies only to the updates. Compiled collection consumes different random numbers than eager
    collection, so `compile_collection` selects it separately.
    """
    trainer = Trainer(task.make(num_envs), algorithm, seed=0, compile=compile, **options)
    trainer._compile_collection = compile_collection
    trainer.enable_counter_rng = lambda: None  # Compiled functions then get the random numbers of eager ones.
    with trainer.stream:
        while trainer.frames < frames:
            trainer.step()
    return trainer


def train_and_evaluate(task, algorithm, frames, num_envs=8):
    """Return the mean evaluation return of the group `"agent"` after `frames` frames of training."""
    policies = run_trainer(task, algorithm, frames, num_envs=num_envs).policies
    return marl.evaluate(task, policies, episodes=100).returns["agent"].mean().item()


def assert_compiled_updates_match_eager(task, algorithm, tolerance):
    """Assert that 96 frames with compiled updates and with eager updates give the same learner state."""
    eager_trainer = run_trainer(task, algorithm, frames=96, compile=False)
    compiled_trainer = run_trainer(task, algorithm, frames=96, compile=True)
    for group, learner in compiled_trainer.learners.items():
        assert all(update.compiled for update in learner.updates.values())
        assert learner.has_learned
        expected_state = eager_trainer.learners[group].state_dict()
        torch.testing.assert_close(learner.state_dict(), expected_state, atol=tolerance, rtol=tolerance)
