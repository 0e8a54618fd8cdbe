"""Scenarios, networks and callbacks with state outside their instances, which runs in one process would share."""

import itertools

import numpy as np
import torch
from torch import nn

from tests.support.toy_scenarios import Counting

RESET_LOG = []
GENERATOR = np.random.default_rng(0)
LEVELS = itertools.cycle([1.0, 2.0])
BACKBONE = nn.Linear(3, 3)


class ClassCounter(Counting):
    """The reward is the number of steps that all instances have taken."""

    step_count = 0

    def post_step(self):
        ClassCounter.step_count += 1

    def reward(self, agent):
        return torch.full_like(self.count, ClassCounter.step_count)


class AliasedList(Counting):
    """Modifies a global list under another name, which only a trial run reveals."""

    def make_world(self, batch_dim, device, log=None):
        self.entries = RESET_LOG if log is None else log
        return super().make_world(batch_dim, device)

    def reset_world_at(self, env_index=None):
        self.entries.append(env_index)


class GlobalGenerator(Counting):
    def reset_world_at(self, env_index=None):
        if env_index is not None:
            self.count[env_index] = GENERATOR.random()


class GlobalIterator(Counting):
    def reset_world_at(self, env_index=None):
        if env_index is not None:
            self.count[env_index] = next(LEVELS)


class Curriculum(Counting):
    """Only reads its class attribute and its option."""

    level = 1.0

    def make_world(self, batch_dim, device, weights=(1.0,)):
        self.weights = weights
        return super().make_world(batch_dim, device)

    def reward(self, agent):
        return torch.full_like(self.count, self.level * self.weights[0])


def increase_level(row, policies):
    Curriculum.level += 1


class ClassCounterNetwork(nn.Linear):
    call_count = 0

    def __init__(self, inputs, outputs, agents):
        super().__init__(inputs, outputs)

    def forward(self, features):
        ClassCounterNetwork.call_count += 1
        return super().forward(features)


def make_network_with_backbone(inputs, outputs, agents):
    return nn.Sequential(BACKBONE, nn.Linear(inputs, outputs))
