"""Pursuit and evasion among obstacles, in which caught evaders become inactive."""

import math
from typing import Any

import torch
from torch import Tensor
from vmas.simulator.core import Agent, Landmark, Sphere, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.utils import Color, ScenarioUtils

from marl_scenarios import _common as common

CATCH_RANGE = 0.12
INACTIVE_COORDINATE = 1.15
"""The x and y of a caught evader, which is outside a corner of the arena."""
INACTIVE_DISTANCE = 10.0
"""Replaces the distance to a caught evader. It exceeds every distance within the arena."""


class Scenario(BaseScenario):
    """Pursuers win by touching every evader before the time limit. Otherwise the evaders, which are faster, win.

    Observation: position and velocity (4); relative position of each obstacle (2 each); relative position, velocity
    and a 1 for each other agent, pursuers first (5 each). A caught evader appears as five zeros, and its own
    observation is all zeros.

    Reward: for each catch, 1 for every pursuer and -1 for that evader. Each agent also gets `shaping` times the change
    in the distance to its nearest opponent, negated for a pursuer.

    Options: `n_pursuers` (3), `n_evaders` (2), `n_obstacles` (3, at most 6), `evader_speed` as a multiple of the
    pursuers' speed (1.3), `shaping` (1.0).
    """

    def make_world(self, batch_dim: int, device: torch.device, **kwargs: Any) -> World:
        n_pursuers = common.check_integer("n_pursuers", kwargs.pop("n_pursuers", 3))
        n_evaders = common.check_integer("n_evaders", kwargs.pop("n_evaders", 2))
        self.n_obstacles = common.check_integer("n_obstacles", kwargs.pop("n_obstacles", 3), minimum=0, maximum=6)
        evader_speed = common.check_number("evader_speed", kwargs.pop("evader_speed", 1.3), minimum=0.1, maximum=2.0)
        self.shaping = common.check_number("shaping", kwargs.pop("shaping", 1.0))
        ScenarioUtils.check_kwargs_consumed(kwargs)

        world = World(batch_dim, device, substeps=2, collision_force=400, x_semidim=1.0, y_semidim=1.0)
        self.pursuers = [make_agent(f"pursuer_{index}", speed=1.0, color=Color.RED) for index in range(n_pursuers)]
        self.evaders = [
            make_agent(f"evader_{index}", speed=evader_speed, color=Color.GREEN) for index in range(n_evaders)
        ]
        for agent in self.pursuers + self.evaders:
            world.add_agent(agent)
        for index in range(self.n_obstacles):
            world.add_landmark(Landmark(f"obstacle_{index}", Sphere(0.15)))
        self.caught = torch.zeros(batch_dim, n_evaders, dtype=torch.bool, device=device)
        self.rewards = torch.zeros(batch_dim, n_pursuers + n_evaders, device=device)
        return world

    def reset_world_at(self, env_index: int | None = None) -> None:
        # Pursuers, obstacles and evaders start in disjoint rings, so no rejection sampling is needed against overlaps.
        rings = ((self.pursuers, 0.1, 0.25), (self.world.landmarks, 0.47, 0.63), (self.evaders, 0.85, 1.0))
        for entities, inner_radius, outer_radius in rings:
            rotation = common.sample_uniform(self.world, env_index, low=0.0, high=2 * math.pi)
            for index, entity in enumerate(entities):
                radius = common.sample_uniform(self.world, env_index, low=inner_radius, high=outer_radius)
                angle = rotation + 2 * math.pi * index / len(entities)
                entity.set_pos(common.polar_to_cartesian(radius, angle), env_index)
        self.caught[common.get_reset_slice(env_index)] = False
        self.rewards[common.get_reset_slice(env_index)] = 0.0

    def pre_step(self) -> None:
        self.rewards = -self.compute_potentials(self.compute_distances())

    def post_step(self) -> None:
        # `caught` is updated last. Both potentials must use the same evaders, or a catch would be penalized.
        distances = self.compute_distances()
        is_newly_caught = distances.amin(dim=1) < CATCH_RANGE
        pursuer_rewards = is_newly_caught.float().sum(dim=-1, keepdim=True).expand(-1, len(self.pursuers))
        shaping_rewards = self.rewards + self.compute_potentials(distances)
        self.rewards = shaping_rewards + torch.cat([pursuer_rewards, -is_newly_caught.float()], dim=-1)
        self.caught = self.caught | is_newly_caught
        for evader, is_caught in zip(self.evaders, self.caught.split(1, dim=1), strict=True):
            evader.set_pos(torch.where(is_caught, INACTIVE_COORDINATE, evader.state.pos), batch_index=None)
            evader.set_vel(torch.where(is_caught, 0.0, evader.state.vel), batch_index=None)

    def compute_distances(self) -> Tensor:
        """Return `[env, pursuer, evader]`. It is constant for a caught evader, whose reward is therefore zero."""
        is_caught = self.caught.unsqueeze(1)
        return torch.where(is_caught, INACTIVE_DISTANCE, common.compute_pairwise_distances(self.pursuers, self.evaders))

    def compute_potentials(self, distances: Tensor) -> Tensor:
        """Return the shaping potential of each agent, `[env, agent]`, for the result of `compute_distances`."""
        return self.shaping * torch.cat([-distances.amin(dim=2), distances.amin(dim=1)], dim=-1)

    def alive(self, agent: Agent) -> Tensor:
        if agent in self.evaders:
            return ~self.caught[:, self.evaders.index(agent)]
        return torch.ones_like(self.caught[:, 0])

    def reward(self, agent: Agent) -> Tensor:
        return self.rewards[:, self.world.agents.index(agent)]

    def observation(self, agent: Agent) -> Tensor:
        features = [agent.state.pos, agent.state.vel]
        features += [obstacle.state.pos - agent.state.pos for obstacle in self.world.landmarks]
        for other in self.world.agents:
            if other is not agent:
                is_alive = self.alive(other).float().unsqueeze(-1)
                features += [is_alive * (other.state.pos - agent.state.pos), other.state.vel, is_alive]
        return torch.where(self.alive(agent).unsqueeze(-1), torch.cat(features, dim=-1), 0.0)

    def done(self) -> Tensor:
        return self.caught.all(dim=-1)

    def info(self, agent: Agent) -> dict[str, Tensor]:
        pursuer_outcome = torch.where(self.done(), 1.0, -1.0)
        return {"outcome": pursuer_outcome if agent in self.pursuers else -pursuer_outcome}

    def scripted(self, group: str, observation: Tensor) -> Tensor:
        """Pursuers intercept the nearest evader and keep apart. Evaders move away from pursuers and walls."""
        common.check_group(group, valid_groups=("pursuer", "evader"))
        position = observation[..., 0:2]
        agents_start = 4 + 2 * self.n_obstacles
        obstacle_offsets = observation[..., 4:agents_start].unflatten(-1, (self.n_obstacles, 2))
        obstacle_force = 3 * common.compute_repulsion(obstacle_offsets, max_distance=0.35)
        other_agents = observation[..., agents_start:].unflatten(-1, (-1, 5))
        if group == "evader":
            escape_force = common.compute_repulsion(other_agents[..., : len(self.pursuers), :2], max_distance=0.8)
            return common.scale_to_action_bounds(10 * (2 * escape_force + obstacle_force - position**3))

        teammates, evaders = other_agents.split([len(self.pursuers) - 1, len(self.evaders)], dim=-2)
        evader_distances = torch.where(evaders[..., 4] > 0, evaders[..., :2].norm(dim=-1), INACTIVE_DISTANCE)
        target = common.select_by_min_cost(evaders, evader_distances)
        target_offset = target[..., :2]
        target_velocity = target[..., 2:4]
        intercept_offset = target_offset + target_offset.norm(dim=-1, keepdim=True) * target_velocity
        chase_force = common.scale_to_action_bounds(10 * intercept_offset)
        separation_force = common.compute_repulsion(teammates[..., :2], max_distance=0.5)
        return common.scale_to_action_bounds(10 * (chase_force + obstacle_force + separation_force))


def make_agent(name: str, speed: float, color: Color) -> Agent:
    # VMAS cannot disable a collision in one env, as a caught evader would need, so agents collide only with obstacles.
    return Agent(
        name,
        Sphere(CATCH_RANGE / 2),
        rotatable=False,
        u_multiplier=1.5 * speed,
        color=color,
        collision_filter=is_obstacle,
    )


# Agents hold this function, so its name and bytecode are part of the digest of the simulator in a checkpoint.
def is_obstacle(entity: Agent | Landmark) -> bool:
    return isinstance(entity, Landmark)
