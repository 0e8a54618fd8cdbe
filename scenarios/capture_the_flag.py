"""Capture the flag, N against N: zero-sum and mirror-symmetric."""

from typing import Any

import torch
from torch import Tensor
from vmas.simulator.core import Agent, Landmark, Sphere, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.utils import Color, ScenarioUtils

from marl_scenarios import _common as common
from marl_scenarios._common import BLUE, RED

HALF_LENGTH = 1.0
HALF_WIDTH = 0.6
FLAG_DEPTH = 0.8
"""The initial distance of each flag from the centre line."""
HOME_FORCE_SCALE = 0.6
"""Scales an agent's force in its own half. At equal speeds one defender stops any attacker, so good policies tie."""
TAG_RANGE = 0.1
GRAB_RANGE = 0.2
"""It exceeds the distance moved in a step, so that a carrier keeps the flag. It also exceeds `TAG_RANGE`, so that a
defender cannot protect the flag by standing on it."""


class Scenario(BaseScenario):
    """Carry the other team's flag over the centre line. At the time limit, the team that brought it nearer wins.

    An attacker that touches a defender in the defender's half is tagged: it is moved to its own back wall, and the
    flag stays where it was dropped. Agents are slower in their own half.

    Observations and actions are in the team's coordinate frame, in which its own half is x < 0. Blue's frame is red's
    with x negated.

    Observation: position and velocity (4); relative position and velocity of each teammate, then of each opponent
    (4 each); relative positions of the opponents' flag and of the team's own (2 each); whether this agent is within
    `GRAB_RANGE` of the opponents' flag (1).

    Reward, shared within a team and negated for the other: 1 for a capture, plus `shaping` times the change in the
    potential. The potential is the distance that the opponents must still cover for a capture, minus the team's own.

    Options: `n_agents` in each team (2), `shaping` (1.0).
    """

    symmetric = True

    def make_world(self, batch_dim: int, device: torch.device, **kwargs: Any) -> World:
        self.n_agents = common.check_integer("n_agents", kwargs.pop("n_agents", 2))
        self.shaping = common.check_number("shaping", kwargs.pop("shaping", 1.0))
        ScenarioUtils.check_kwargs_consumed(kwargs)

        world = World(batch_dim, device, x_semidim=HALF_LENGTH, y_semidim=HALF_WIDTH)
        # Both are keyed by the team's sign, so `-sign` is the opponent.
        self.teams: dict[int, list[Agent]] = {RED: [], BLUE: []}
        self.flags: dict[int, Landmark] = {}
        shape = Sphere(TAG_RANGE / 2)
        for sign, name, color in ((RED, "red", Color.RED), (BLUE, "blue", Color.BLUE)):
            self.flags[sign] = Landmark(f"{name}_flag", Sphere(0.035), collide=False, color=color)
            world.add_landmark(self.flags[sign])
            for index in range(self.n_agents):
                agent = Agent(f"{name}_{index}", shape, rotatable=False, collide=False, u_multiplier=2, color=color)
                self.teams[sign].append(agent)
                world.add_agent(agent)
        self.red_reward = torch.zeros(batch_dim, device=device)
        return world

    def reset_world_at(self, env_index: int | None = None) -> None:
        for sign, team in self.teams.items():
            for entity in (self.flags[sign], *team):
                min_depth, max_depth = (0.5, 0.7) if entity in team else (FLAG_DEPTH, FLAG_DEPTH)
                x = -sign * common.sample_uniform(self.world, env_index, low=min_depth, high=max_depth)
                y = common.sample_uniform(self.world, env_index, low=-0.4, high=0.4)
                entity.set_pos(torch.cat([x, y], dim=-1), env_index)
        self.red_reward[common.get_reset_slice(env_index)] = 0.0

    def process_action(self, agent: Agent) -> None:
        sign = common.get_team_sign(agent)
        is_home = sign * agent.state.pos[:, :1] < 0
        agent.action.u = common.mirror_vectors(agent.action.u, sign) * torch.where(is_home, HOME_FORCE_SCALE, 1.0)

    def pre_step(self) -> None:
        self.red_reward = -self.compute_red_potential()

    def post_step(self) -> None:
        # Both teams' tags are computed before any agent is moved, so the order of the teams does not matter.
        tag_masks = {sign: self.compute_tag_mask(sign) for sign in self.teams}
        for sign, team in self.teams.items():
            self.move_flag_to_carrier(sign)
            for agent, is_tagged in zip(team, tag_masks[sign].split(1, dim=1), strict=True):
                x, y = agent.state.pos.split(1, dim=-1)
                x = torch.where(is_tagged, -sign * HALF_LENGTH, x)
                agent.set_pos(torch.cat([x, y], dim=-1), batch_index=None)
                agent.set_vel(torch.where(is_tagged, 0.0, agent.state.vel), batch_index=None)
        shaping_reward = self.red_reward + self.compute_red_potential()
        self.red_reward = shaping_reward + torch.where(self.done(), self.compute_red_outcome(), 0.0)

    def compute_tag_mask(self, sign: int) -> Tensor:
        """Return bool `[env, agent]`: which agents of team `sign` touch a defender in the defenders' half."""
        attackers = self.teams[sign]
        defenders = self.teams[-sign]
        is_attacker_away = sign * common.stack_positions(attackers)[..., 0] > 0
        is_defender_home = sign * common.stack_positions(defenders)[..., 0] > 0
        is_touching = common.compute_pairwise_distances(attackers, defenders) < TAG_RANGE
        return is_attacker_away & (is_touching & is_defender_home.unsqueeze(1)).any(dim=-1)

    def move_flag_to_carrier(self, sign: int) -> None:
        """Move the opponents' flag to the agent of team `sign` that is nearest home, of those within `GRAB_RANGE`."""
        flag = self.flags[-sign]
        positions = common.stack_positions(self.teams[sign])
        can_grab = common.compute_pairwise_distances(self.teams[sign], [flag]).squeeze(-1) < GRAB_RANGE
        depths = torch.where(can_grab, sign * positions[..., 0], torch.inf)
        carrier_position = common.select_by_min_cost(positions, depths)
        has_carrier = can_grab.any(dim=-1, keepdim=True)
        flag.set_pos(torch.where(has_carrier, carrier_position, flag.state.pos), batch_index=None)

    def compute_carry_distance(self, sign: int) -> Tensor:
        """Return `[env]`: how far team `sign` must still carry the opponents' flag. It is negative after a capture."""
        return sign * self.flags[-sign].state.pos[:, 0]

    def compute_capture_distance(self, sign: int) -> Tensor:
        """Return `[env]`: the distance from team `sign` to the opponents' flag, and from there to the centre line."""
        flag_distance = common.compute_pairwise_distances(self.teams[sign], [self.flags[-sign]]).amin(dim=(1, 2))
        return flag_distance + self.compute_carry_distance(sign)

    def compute_red_potential(self) -> Tensor:
        return self.shaping * (self.compute_capture_distance(BLUE) - self.compute_capture_distance(RED))

    def compute_red_outcome(self) -> Tensor:
        """Return `[env]`: +1, -1 or 0 if red would win, lose or tie at the end of this step."""
        return (self.compute_carry_distance(BLUE) - self.compute_carry_distance(RED)).sign()

    def reward(self, agent: Agent) -> Tensor:
        return common.get_team_sign(agent) * self.red_reward

    def observation(self, agent: Agent) -> Tensor:
        sign = common.get_team_sign(agent)
        target_flag_offset = common.mirror_vectors(self.flags[-sign].state.pos - agent.state.pos, sign)
        home_flag_offset = common.mirror_vectors(self.flags[sign].state.pos - agent.state.pos, sign)
        has_flag = (target_flag_offset.norm(dim=-1, keepdim=True) < GRAB_RANGE).float()
        agent_features = common.observe_agents(agent, red=self.teams[RED], blue=self.teams[BLUE])
        return torch.cat([agent_features, target_flag_offset, home_flag_offset, has_flag], dim=-1)

    def done(self) -> Tensor:
        return (self.compute_carry_distance(RED) < 0) | (self.compute_carry_distance(BLUE) < 0)

    def info(self, agent: Agent) -> dict[str, Tensor]:
        return {"outcome": common.get_team_sign(agent) * self.compute_red_outcome()}

    def scripted(self, group: str, observation: Tensor) -> Tensor:
        """Agents with an even index attack and avoid opponents. The others chase the opponent nearest their flag."""
        common.check_group(group, valid_groups=("red", "blue"))
        position = observation[..., 0:2]
        velocity = observation[..., 2:4]
        opponent_offsets = observation[..., 4 * self.n_agents : -5].unflatten(-1, (self.n_agents, 4))[..., :2]
        target_flag_offset, home_flag_offset, has_flag = observation[..., -5:].split(2, dim=-1)

        home_direction = observation.new_tensor([-1.0, 0.0])
        heading = torch.where(has_flag > 0, home_direction, 10 * (target_flag_offset - 0.1 * velocity))
        avoidance = common.compute_repulsion(opponent_offsets, max_distance=0.5) * (position[..., :1] > -0.2)
        # Avoidance is mostly along y, so that it does not cancel the heading and stop the attacker.
        attack_force = common.scale_to_action_bounds(heading) + avoidance * observation.new_tensor([1.0, 3.0])

        distances_to_flag = (opponent_offsets - home_flag_offset.unsqueeze(-2)).norm(dim=-1)
        threat_offset = common.select_by_min_cost(opponent_offsets, distances_to_flag)
        is_threat_in_home_half = position[..., :1] + threat_offset[..., :1] < 0
        defence_offset = torch.where(is_threat_in_home_half, threat_offset, (home_flag_offset + threat_offset) / 2)
        defence_force = 10 * (defence_offset - 0.1 * velocity)

        is_attacker = torch.arange(self.n_agents, device=observation.device).unsqueeze(-1) % 2 == 0
        return common.scale_to_action_bounds(torch.where(is_attacker, 10 * attack_force, defence_force))
