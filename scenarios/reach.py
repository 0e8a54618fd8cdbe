"""Goal reaching with a sparse reward, for hindsight experience replay."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from vmas.simulator.core import Agent, Landmark, Sphere, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.utils import Color, ScenarioUtils

from marl_scenarios import _common as common

SPAWN_EXTENT = 0.9
"""Keeps goals away from the walls, where an agent with a constant action would reach them."""
MIN_GOAL_DISTANCE = 0.6


class Scenario(BaseScenario):
    """Each agent must reach its own small, distant goal and stay there. Only the time limit ends an episode.

    The observation is a dict. `observation`: position and velocity (4), then the relative position of each other agent
    (2 each). `achieved_goal`: the agent's position (2). `desired_goal`: the position of its goal (2). No other entry
    depends on the goal, so hindsight replay can relabel it.

    Reward, for each agent: 0 within `goal_radius` of its goal and -1 elsewhere. An episode is a success if every agent
    is within `goal_radius` of its goal at the last step.

    Options: `n_agents` (1), `goal_radius` (0.05, from 0.01 to 0.5).
    """

    max_steps = 50

    def make_world(self, batch_dim: int, device: torch.device, **kwargs: Any) -> World:
        n_agents = common.check_integer("n_agents", kwargs.pop("n_agents", 1))
        goal_radius = kwargs.pop("goal_radius", 0.05)
        self.goal_radius = common.check_number("goal_radius", goal_radius, minimum=0.01, maximum=0.5)
        ScenarioUtils.check_kwargs_consumed(kwargs)

        world = World(batch_dim, device, x_semidim=1.0, y_semidim=1.0)
        self.goals: dict[str, Landmark] = {}
        for index in range(n_agents):
            agent = Agent(f"agent_{index}", Sphere(0.04), rotatable=False, u_multiplier=2)
            goal = Landmark(f"goal_{index}", Sphere(self.goal_radius), collide=False, color=Color.GREEN)
            self.goals[agent.name] = goal
            world.add_agent(agent)
            world.add_landmark(goal)
        return world

    def reset_world_at(self, env_index: int | None = None) -> None:
        for agent in self.world.agents:
            position = common.sample_uniform(self.world, env_index, low=-SPAWN_EXTENT, high=SPAWN_EXTENT, size=2)
            distance = common.sample_uniform(self.world, env_index, low=MIN_GOAL_DISTANCE, high=SPAWN_EXTENT)
            angle = common.sample_uniform(self.world, env_index, low=0.0, high=2 * math.pi)
            goal_position = position + common.polar_to_cartesian(distance, angle)
            # Wrapping around the edges keeps the goals uniformly distributed, and can only increase their distance.
            goal_position = (goal_position + SPAWN_EXTENT) % (2 * SPAWN_EXTENT) - SPAWN_EXTENT
            agent.set_pos(position, env_index)
            self.goals[agent.name].set_pos(goal_position, env_index)

    def compute_reward(self, achieved_goal: Tensor, desired_goal: Tensor, info: object = None) -> Tensor:
        """Return rewards `[...]` for `achieved_goal` and `desired_goal`, each `[..., 2]`. `info` is unused."""
        return torch.where((achieved_goal - desired_goal).norm(dim=-1) < self.goal_radius, 0.0, -1.0)

    def reward(self, agent: Agent) -> Tensor:
        return self.compute_reward(agent.state.pos, self.goals[agent.name].state.pos)

    def observation(self, agent: Agent) -> dict[str, Tensor]:
        offsets = [other.state.pos - agent.state.pos for other in self.world.agents if other is not agent]
        return {
            "observation": torch.cat([agent.state.pos, agent.state.vel, *offsets], dim=-1),
            "achieved_goal": agent.state.pos,
            "desired_goal": self.goals[agent.name].state.pos,
        }

    def info(self, agent: Agent) -> dict[str, Tensor]:
        rewards = self.compute_reward(
            achieved_goal=common.stack_positions(self.world.agents),
            desired_goal=common.stack_positions(self.world.landmarks),
        )
        return {"success": (rewards == 0).all(dim=-1)}

    def scripted(self, group: str, observation: Mapping[str, Tensor]) -> Tensor:
        """A proportional-derivative controller that moves each agent to its goal."""
        common.check_group(group, valid_groups=("agent",))
        goal_offset = observation["desired_goal"] - observation["achieved_goal"]
        velocity = observation["observation"][..., 2:4]
        return common.scale_to_action_bounds(10 * (goal_offset - 0.15 * velocity))
