"""User-defined networks, and a small task and hyperparameters to train them with."""

import random

import numpy as np
import torch
from torch import nn

import marl

SPREAD_TASK = marl.Task("vmas/simple_spread", max_steps=5, n_agents=2)
OFF_POLICY_SETTINGS = {"hidden": (4,), "batch_size": 8, "warmup_frames": 8, "updates_per_frame": 1 / 8}
PPO_SETTINGS = {"hidden": (4,), "batch_size": 8, "rollout_frames": 16, "epochs": 1}
TRAIN_OPTIONS = {"num_envs": 8, "progress": False, "device": "cpu"}


class StatelessNetwork(nn.Module):
    """Has a constant plain attribute, and creates another in its first call."""

    def __init__(self, inputs, outputs, agents):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.scale = 0.5

    def forward(self, features):
        if not hasattr(self, "offset"):
            self.offset = torch.ones(())
        return self.linear(features) * self.scale + self.offset


class CountingNetwork(StatelessNetwork):
    """Changes a Python integer in each call."""

    call_count = 0

    def forward(self, features):
        self.call_count += 1
        return self.linear(features) * min(1.0, self.call_count / 50)


class MixingNetwork(StatelessNetwork):
    """Each agent's output depends on all agents' inputs."""

    def forward(self, features):
        return self.linear((features + features.mean(1, keepdim=True)).tanh())


class ProjectingNetwork(StatelessNetwork):
    """Has random tensors, arrays and scalars outside its `state_dict`."""

    def __init__(self, inputs, outputs, agents):
        super().__init__(inputs, outputs, agents)
        self.projection = torch.randn(inputs, inputs)
        self.running_mean = torch.zeros(inputs)
        self.permutation = np.random.permutation(inputs)
        self.nested = {"offsets": [torch.randn(inputs)], "gains": (1, random.random())}
        self.register_buffer("bias", torch.randn(inputs), persistent=False)

    def forward(self, features):
        features = (features[..., self.permutation] + self.nested["offsets"][0]) * self.nested["gains"][1] + self.bias
        if self.training:
            self.running_mean.lerp_(features.detach().mean((0, 1)), 0.5)
        self.last_output = self.linear((features - self.running_mean) @ self.projection)
        return self.last_output
