"""Helpers that the tests of algorithms share."""

import dataclasses
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.optim import lr_scheduler

import marl
from marl.training.offline import OfflineTrainer
from marl.training.trainer import Trainer
from tests.support import toy_envs


def format_case_id(value):
    """A pytest `ids` function that names classes, algorithms and tasks."""
    if isinstance(value, marl.Task):
        return value.name
    if isinstance(value, marl.Algorithm):
        return type(value).__name__
    return getattr(value, "__name__", None)


def make_slow_case(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class GoalTeamEnv(toy_envs.ToyEnv):
    """Three agents with goals, whose rewards depend on their actions, so that every hyperparameter has an effect."""

    def __init__(self, discrete=False, image=False):
        observation_spaces = dict(toy_envs.TaggedGoals.observation_space)
        if image:
            observation_spaces["image"] = spaces.Box(0, 255, (4, 4), np.uint8)
        action_space = spaces.Discrete(3) if discrete else toy_envs.NestedActions().actions
        super().__init__(spaces.Dict(observation_spaces), action_space, agents=3, length=3)

    def observe(self, agent):
        return {key: self.rng.integers(3, size=space.shape) for key, space in self.observations.items()}

    def reward(self, agent, action):
        return float(spaces.flatten(self.actions, action)[0] + self.rng.normal())

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -abs(achieved_goal - desired_goal).sum(-1)


@cache
def record_goal_team_dataset():
    return marl.record(GoalTeamEnv, "random", episodes=4)


def make_goal_team_trainer(algorithm, image=False):
    task = marl.Task(GoalTeamEnv, discrete=isinstance(algorithm, marl.QMIX), image=image)
    if algorithm.needs_dataset:
        return make_offline_trainer(task, algorithm, record_goal_team_dataset())
    return Trainer(task.make(2), algorithm, seed=0, compile=False)


def make_offline_trainer(task, teams, dataset, seed=0):
    return OfflineTrainer(task.make(compile=False), teams, seed=seed, compile=False, dataset=dataset, evaluate_fn=None)


def advance_trainer(trainer, frames):
    """Train until `trainer.frames` reaches `frames`, check that all weights are finite, and return `trainer`."""
    with trainer.stream:
        while trainer.frames < frames:
            trainer.step()
    trainer.check_weights()
    return trainer


@dataclasses.dataclass(frozen=True, kw_only=True)
class TorchOptimizerAlgorithm(marl.Algorithm):
    """A user-defined algorithm that regresses the policy's output to 1, with a `torch.optim` optimiser."""

    optimizer_name: str = "adam"

    def learner(self, env, group):
        return TorchOptimizerLearner(self.make_policy(env, group, marl.MLP((4,))), self.optimizer_name)

    def replay_frames(self, num_envs):
        return 100


class TorchOptimizerLearner(marl.Learner):
    def __init__(self, policy, optimizer_name):
        super().__init__(policy, target_policy=policy, watches=[], logged=["loss"])
        parameters = list(policy.parameters())
        if optimizer_name == "adam":
            optimizer = torch.optim.Adam(parameters, lr=0.1)
            self.scheduler = lr_scheduler.MultiStepLR(optimizer, milestones=[2, 7, 7])
        elif optimizer_name == "sgd":
            optimizer = torch.optim.SGD(parameters, lr=0.1)
            self.scheduler = lr_scheduler.CyclicLR(optimizer, base_lr=0.01, max_lr=0.1, step_size_up=3)
        else:
            optimizer = torch.optim.LBFGS(parameters, lr=0.1, max_iter=2)
            self.scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        # The checkpoint must find an optimiser inside nested containers.
        self.helpers = {"actor": [SimpleNamespace(optimizer=optimizer)]}

    def connect(self, replay, target_policies, compile, own):
        self.replay = replay

    def explore(self, data, frames):
        self.policy(data)

    def learn(self, before, after):
        optimizer = self.helpers["actor"][0].optimizer
        batch = self.replay.sample(8)

        def compute_loss():
            optimizer.zero_grad()
            loss = (self.policy.output(batch["agent"]) - 1).square().mean()
            loss.backward()
            return loss.detach()

        optimizer.step(compute_loss)
        self.scheduler.step()
