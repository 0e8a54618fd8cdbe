"""A typical user's scenario, with a curriculum in its one-env reset and data-dependent branches in its reward."""

import torch
from vmas.simulator.core import Agent, Sphere, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.utils import Color


class Scenario(BaseScenario):
    def make_world(self, batch_dim, device, **kwargs):
        self.episodes_per_level = kwargs.pop("episodes_per_level", 100)
        self.episode_count = 0
        self.level = 0
        world = World(batch_dim, device, x_semidim=1.0, y_semidim=1.0)
        self.chasers = [Agent(f"chaser_{index}", Sphere(0.1), color=Color.RED) for index in range(2)]
        self.evader = Agent("evader_0", Sphere(0.05), color=Color.GREEN)
        for agent in [*self.chasers, self.evader]:
            world.add_agent(agent)
        self.episode_level = torch.zeros(batch_dim, device=device)
        return world

    def reset_world_at(self, env_index=None):
        if env_index is not None:
            self.episode_count += 1
            if self.episode_count % self.episodes_per_level == 0:
                self.level += 1
            self.episode_level[env_index] = self.level
        spawn_extent = min(1.0, 0.3 + 0.1 * self.level)
        shape = (self.world.batch_dim if env_index is None else 1, 2)
        for agent in self.world.agents:
            agent.set_pos(torch.empty(shape, device=self.world.device).uniform_(-spawn_extent, spawn_extent), env_index)

    def reward(self, agent):
        reward = torch.zeros(self.world.batch_dim, device=self.world.device)
        for chaser in self.chasers:
            distance = self.world.get_distance(chaser, self.evader)
            reward -= 0.1 * distance
            if self.world.collides(chaser, self.evader):
                reward[distance <= 0] += 1.0
        return -reward if agent is self.evader else reward

    def observation(self, agent):
        offsets = [other.state.pos - agent.state.pos for other in self.world.agents if other is not agent]
        return torch.cat([agent.state.pos, agent.state.vel, *offsets], dim=-1)

    def info(self, agent):
        return {"level": self.episode_level}
