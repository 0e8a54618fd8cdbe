"""The scenario and network of the sample run ``user_code``. Stored runs depend on this source, so do not edit it."""

import torch
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario

make_network = lambda inputs, outputs, agents: torch.nn.Linear(inputs, outputs * 1)  # noqa: E731


class Scenario(BaseScenario):
    def make_world(self, batch_dim, device, **kwargs):
        self.reset_count = torch.zeros(batch_dim, device=device)
        world = World(batch_dim, device)
        world.add_agent(Agent("agent_0"))
        return world

    def reset_world_at(self, env_index=None):
        self.reset_count[slice(None) if env_index is None else env_index] += 1
        row_count = self.world.batch_dim if env_index is None else 1
        self.world.agents[0].set_pos(torch.rand(row_count, 2, device=self.world.device), env_index)

    def reward(self, agent):
        return -agent.state.pos.norm(dim=-1)

    def observation(self, agent):
        return torch.cat([agent.state.pos, self.reset_count[:, None]], dim=-1)
