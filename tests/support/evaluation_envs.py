"""Small tasks whose evaluation statistics are known."""

import random

import numpy as np
import torch
from gymnasium import spaces

import marl
from tests.support.toy_envs import ToyEnv
from tests.support.toy_scenarios import Counting


class RockPaperScissors(ToyEnv):
    """One simultaneous move. With `shared`, both agents get red's reward."""

    def __init__(self, shared=False):
        super().__init__(actions=spaces.Discrete(3))
        self.possible_agents = ["red_0", "blue_0"]
        self.shared = shared

    def step(self, actions):
        self.red_reward = float((int(actions["red_0"]) - int(actions["blue_0"]) + 1) % 3 - 1)
        return super().step(actions)

    def reward(self, agent, action):
        return self.red_reward if self.shared or agent == "red_0" else -self.red_reward


class Bidding(ToyEnv):
    """One step. Red's reward is `advantage + noise + its bid - blue's bid`, and blue's is the negative."""

    def __init__(self, advantage=0.0, has_outcome=False):
        super().__init__(spaces.Box(-1, 1, (1,)), spaces.Box(-3, 3, (1,)))
        self.possible_agents = ["red_0", "blue_0"]
        self.advantage = advantage
        self.has_outcome = has_outcome
        self.red_reward = 0.0

    def step(self, actions):
        self.red_reward = self.advantage + self.rng.uniform(-1, 1) + float(actions["red_0"][0] - actions["blue_0"][0])
        return super().step(actions)

    def reward(self, agent, action):
        return self.red_reward if agent == "red_0" else -self.red_reward

    def info(self, agent):
        return {"outcome": np.sign(self.reward(agent, None))} if self.has_outcome and self.steps else {}


class SharedNoise(Counting):
    """Two steps, whose return is one standard normal sample for the entire batch. `source` selects its origin.

    With `source="per_env"` each env has its own sample. A second agent, in its own group, gets the negative.
    """

    def make_world(self, batch_dim, device, source):
        self.source = source
        self.generator = np.random.default_rng(0)
        self.noise = torch.randn(()) if source == "construction" else 0.0
        world = super().make_world(batch_dim, device, agents=2, lengths=(2,))
        world.agents[1]._name = "rival_0"
        return world

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        samplers = {
            "python": lambda: random.gauss(0, 1),
            "torch": lambda: torch.randn(()),
            "private_generator": lambda: float(self.generator.normal()),
            "per_env": lambda: torch.randn(self.world.batch_dim),
        }
        if self.source in samplers:
            self.noise = samplers[self.source]()

    def pre_step(self):
        if self.source == "step":
            self.noise = torch.randn(())

    def reward(self, agent):
        reward = (self.count == 2) * self.noise
        return reward if agent is self.world.agents[0] else -reward


def create_bidder(bid):
    return lambda observation: torch.full_like(observation, bid)


def create_pure_strategy(move):
    return lambda observation: torch.full(observation.shape[:2], move)


def create_untrained_run(task, algorithm, seed=0, **options):
    """Return a run of 8 frames, which is too few for an update."""
    return marl.train(task, algorithm, 8, seed, num_envs=8, progress=False, **{"yardsticks": {}} | options)


def make_uniform(policy):
    """Zero the weights, so that all discrete actions are equally likely and the mode is action 0."""
    for parameter in policy.parameters():
        parameter.data.zero_()
    return policy
