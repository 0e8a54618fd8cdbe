"""Small VMAS scenarios with known optimal policies and returns."""

import torch
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario


class Counting(BaseScenario):
    """The observation includes the step number, and each reward is 1.

    Env `i` terminates after `lengths[i % len(lengths)]` steps.
    """

    def make_world(self, batch_dim, device, agents=2, lengths=(10**6,), u_range=1.0):
        world = World(batch_dim, device)
        for index in range(agents):
            world.add_agent(Agent(f"agent_{index}", collide=False, u_range=u_range))
        self.count = torch.zeros(batch_dim, device=device)
        self.length = torch.tensor([lengths[i % len(lengths)] for i in range(batch_dim)], device=device)
        return world

    def reset_world_at(self, env_index=None):
        self.count[slice(None) if env_index is None else env_index] = 0
        for agent in self.world.agents:
            agent.set_pos(torch.rand((self.world.batch_dim, 2) if env_index is None else 2), env_index)

    def post_step(self):
        self.count = self.count + 1

    def observation(self, agent):
        return torch.cat([self.count[:, None], agent.state.pos], -1)

    def reward(self, agent):
        return torch.ones_like(self.count)

    def done(self):
        return self.count >= self.length


class ConstantObservation(Counting):
    """The observation is always zero, so a critic cannot infer the number of remaining steps."""

    def observation(self, agent):
        return torch.zeros_like(agent.state.pos)


class RandomEpisodeLength(Counting):
    """Each episode lasts 1 or 100 steps, with equal probability."""

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        lengths = torch.where(torch.rand(self.world.batch_dim) < 0.5, 1, 100)
        rows = slice(None) if env_index is None else env_index
        self.length[rows] = lengths[rows]


class OpposedRewards(ConstantObservation):
    """Agent 0 gets the sum of both agents' `action[0]`, and agent 1 its negative. Each observes only its index."""

    def observation(self, agent):
        return torch.full_like(agent.state.pos, self.world.agents.index(agent))

    def reward(self, agent):
        total = sum(other.action.u[:, 0] for other in self.world.agents)
        return total if agent is self.world.agents[0] else -total


class SharedReward(ConstantObservation):
    """The reward of both agents is the sum of their `action[0]`."""

    def reward(self, agent):
        return sum(other.action.u[:, 0] for other in self.world.agents)


class Duel(Counting):
    """Zero-sum, two steps long. Each agent's reward is its `action[0]` minus the other's, and the larger one wins."""

    symmetric = True

    def make_world(self, batch_dim, device):
        world = super().make_world(batch_dim, device, agents=0, lengths=(2,))
        for name in ("red_0", "blue_0"):
            world.add_agent(Agent(name, collide=False))
        return world

    def reward(self, agent):
        (other,) = (other for other in self.world.agents if other is not agent)
        return agent.action.u[:, 0] - other.action.u[:, 0]

    def info(self, agent):
        return {"outcome": self.reward(agent).sign()}

    def scripted(self, group, observation):
        return torch.full((*observation.shape[:2], 2), 0.5)


class NanReward(Counting):
    """The reward is NaN at the simulator's 30th step, counted across episodes."""

    def make_world(self, batch_dim, device):
        self.age = torch.zeros(batch_dim, device=device)
        return super().make_world(batch_dim, device)

    def post_step(self):
        self.age = self.age + 1

    def reward(self, agent):
        return torch.where(self.age == 30, torch.nan, 1.0)


class DelayedCue(Counting):
    """A memory task: each agent observes a random sign only at step 0.

    The return is 1 if `action[0]` equals that sign at step 6, the last. A policy without memory gets 0.5 on average.
    """

    def make_world(self, batch_dim, device, agents=2):
        self.signs = torch.ones(batch_dim, agents, device=device)
        return super().make_world(batch_dim, device, agents, lengths=(7,))

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        rows = slice(None) if env_index is None else env_index
        self.signs[rows] = torch.randn_like(self.signs[rows]).sign()

    def observation(self, agent):
        sign = self.signs[:, self.world.agents.index(agent)]
        return torch.stack([sign * (self.count == 0), (self.count == 6).float()], -1)

    def reward(self, agent):
        signed_action = agent.action.u[:, 0] * self.signs[:, self.world.agents.index(agent)]
        return torch.where(self.count == 7, (1 + signed_action) / 2, 0.0)


def add_random_actions(env, data):
    return data.update(env.action_spec.rand(env.num_envs))


def get_done_mask(data):
    return data["next", "terminated"] | data["next", "truncated"]
