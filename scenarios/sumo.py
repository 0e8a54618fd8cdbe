"""Sumo in a shrinking ring: zero-sum and mirror-symmetric."""

import math
from typing import Any

import torch
from torch import Tensor
from vmas.simulator.core import Agent, Landmark, Sphere, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.utils import Color, ScenarioUtils

from marl_scenarios import _common as common

AGENT_RADIUS = 0.15
FINAL_RING_RADIUS = 0.1
"""Too small for two agents, so every episode terminates by the time limit."""
RING_MARKER_COUNT = 12


class Scenario(BaseScenario):
    """Red and blue push each other. A team loses as soon as the centre of one of its agents leaves the ring.

    Observations and actions are in the team's coordinate frame. Blue's is red's with x negated.

    Observation: position and velocity (4); relative position and velocity of each teammate, then of each opponent
    (4 each); the ring's radius (1).

    Reward, shared within a team and negated for the other: 1 for a win, plus `shaping` times the change in the
    potential. The potential is the opponents' mean distance from the centre, minus the team's own.

    Options: `n_agents` in each team (1), `shaping` (1.0).
    """

    symmetric = True
    max_steps = 100

    def make_world(self, batch_dim: int, device: torch.device, **kwargs: Any) -> World:
        self.n_agents = common.check_integer("n_agents", kwargs.pop("n_agents", 1))
        self.shaping = common.check_number("shaping", kwargs.pop("shaping", 1.0))
        ScenarioUtils.check_kwargs_consumed(kwargs)

        # The initial radius of the ring, which keeps the area per agent constant. Checkpoints store this name.
        self.first_radius = math.sqrt(self.n_agents)
        half_size = self.first_radius + 2 * AGENT_RADIUS
        world = World(batch_dim, device, substeps=2, collision_force=250, x_semidim=half_size, y_semidim=half_size)
        self.red: list[Agent] = []
        self.blue: list[Agent] = []
        for name, team, color in (("red", self.red, Color.RED), ("blue", self.blue, Color.BLUE)):
            for index in range(self.n_agents):
                agent = Agent(f"{name}_{index}", Sphere(AGENT_RADIUS), rotatable=False, u_multiplier=2, color=color)
                team.append(agent)
                world.add_agent(agent)
        # A VMAS shape has one size for all envs, so the ring is rendered as landmarks on its circumference.
        for index in range(RING_MARKER_COUNT):
            world.add_landmark(Landmark(f"post_{index}", Sphere(0.015), collide=False, color=Color.BLACK))
        self.ring_radius = torch.zeros(batch_dim, 1, device=device)
        self.red_reward = torch.zeros(batch_dim, device=device)
        return world

    def reset_world_at(self, env_index: int | None = None) -> None:
        for team in (self.red, self.blue):
            for index, agent in enumerate(team):
                jitter = common.sample_uniform(self.world, env_index, low=0.25, high=0.75)
                arc_fraction = (index + jitter) / self.n_agents
                radius = self.first_radius * common.sample_uniform(self.world, env_index, low=0.58, high=0.62)
                position = common.polar_to_cartesian(radius, angle=math.pi * (0.5 + arc_fraction))
                agent.set_pos(common.mirror_vectors(position, common.get_team_sign(agent)), env_index)
        self.ring_radius[common.get_reset_slice(env_index)] = self.first_radius
        self.red_reward[common.get_reset_slice(env_index)] = 0.0
        self.update_ring_markers()

    def update_ring_markers(self) -> None:
        for index, marker in enumerate(self.world.landmarks):
            angle = torch.full_like(self.ring_radius, 2 * math.pi * index / RING_MARKER_COUNT)
            marker.set_pos(common.polar_to_cartesian(self.ring_radius, angle), batch_index=None)

    def process_action(self, agent: Agent) -> None:
        agent.action.u = common.mirror_vectors(agent.action.u, common.get_team_sign(agent))

    def pre_step(self) -> None:
        self.red_reward = -self.compute_red_potential()

    def post_step(self) -> None:
        self.ring_radius = self.ring_radius - (self.first_radius - FINAL_RING_RADIUS) / self.max_steps
        self.update_ring_markers()
        self.red_reward = self.red_reward + self.compute_red_potential() + self.compute_red_outcome()

    def compute_red_potential(self) -> Tensor:
        return self.shaping * (compute_centre_distances(self.blue) - compute_centre_distances(self.red)).mean(dim=-1)

    def compute_red_outcome(self) -> Tensor:
        """Return `[env]`: +1 if red has won, -1 if it has lost, and 0 while the episode continues.

        If both teams leave the ring in the same step, the one that is farther from the centre loses.
        """
        margin = compute_centre_distances(self.blue).amax(dim=-1) - compute_centre_distances(self.red).amax(dim=-1)
        return torch.where(self.done(), margin.sign(), 0.0)

    def reward(self, agent: Agent) -> Tensor:
        return common.get_team_sign(agent) * self.red_reward

    def observation(self, agent: Agent) -> Tensor:
        return torch.cat([common.observe_agents(agent, red=self.red, blue=self.blue), self.ring_radius], dim=-1)

    def done(self) -> Tensor:
        return (compute_centre_distances(self.red + self.blue) > self.ring_radius).any(dim=-1)

    def info(self, agent: Agent) -> dict[str, Tensor]:
        return {"outcome": common.get_team_sign(agent) * self.compute_red_outcome()}

    def scripted(self, group: str, observation: Tensor) -> Tensor:
        """Move to the centre. Attack the nearest opponent while it is farther out and the agent can stop in time."""
        common.check_group(group, valid_groups=("red", "blue"))
        position = observation[..., 0:2]
        velocity = observation[..., 2:4]
        ring_radius = observation[..., -1:]
        opponents = observation[..., 4 * self.n_agents : -1].unflatten(-1, (self.n_agents, 4))
        nearest_opponent = common.select_by_min_cost(opponents, costs=opponents[..., :2].norm(dim=-1))
        opponent_offset, opponent_velocity = nearest_opponent.split(2, dim=-1)

        stopping_radius = (position + 0.4 * velocity).norm(dim=-1, keepdim=True)
        can_stop = stopping_radius < ring_radius - 0.05
        is_nearer_centre = position.norm(dim=-1, keepdim=True) < (position + opponent_offset).norm(dim=-1, keepdim=True)
        attack_force = 10 * (opponent_offset + 0.2 * (opponent_velocity - velocity))
        retreat_force = -10 * (position + 0.2 * velocity)
        return common.scale_to_action_bounds(torch.where(is_nearer_centre & can_stop, attack_force, retreat_force))


def compute_centre_distances(agents: list[Agent]) -> Tensor:
    """Return the distance of each agent from the centre of the ring, `[env, agent]`."""
    return common.stack_positions(agents).norm(dim=-1)
