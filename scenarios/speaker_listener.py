"""Cooperative communication, with an independent goal in each env."""

from typing import Any

import torch
from torch import Tensor
from vmas.simulator.core import Agent, Landmark, Sphere, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.utils import Color, ScenarioUtils

from marl_scenarios import _common as common

LISTENER_RADIUS = 0.075
LANDMARK_RADIUS = 0.04
COLORS = (Color.RED, Color.GREEN, Color.BLUE, Color.ORANGE, Color.PURPLE, Color.YELLOW)


class Scenario(BaseScenario):
    """An immobile speaker observes which landmark is the goal, and a silent listener must move to that landmark.

    This is the task of Lowe et al. (2017), "Multi-Agent Actor-Critic for Mixed Cooperative-Competitive Environments".
    Unlike theirs, its reward uses the distance and not the squared distance, which is almost flat near the goal.

    Observation of the speaker: the goal's colour, one-hot (`n_landmarks`). Observation of the listener: velocity (2);
    relative position of each landmark (2 each); the speaker's last message (`n_landmarks`; zeros after a reset).
    The speaker's action has two movement entries, which VMAS requires and ignores, followed by the message.

    Reward, shared: the negative distance from the listener to the goal. An episode is a success if the listener
    touches the goal at the last step.

    Options: `n_landmarks` (3, from 2 to 6), which is also the length of a message.
    """

    max_steps = 25

    def make_world(self, batch_dim: int, device: torch.device, **kwargs: Any) -> World:
        n_landmarks = kwargs.pop("n_landmarks", 3)
        self.n_landmarks = common.check_integer("n_landmarks", n_landmarks, minimum=2, maximum=len(COLORS))
        ScenarioUtils.check_kwargs_consumed(kwargs)

        world = World(batch_dim, device, dim_c=self.n_landmarks)
        shape = Sphere(LISTENER_RADIUS)
        self.speaker = Agent(
            "speaker_0", shape, movable=False, rotatable=False, collide=False, silent=False, color=Color.GRAY
        )
        self.listener = Agent("listener_0", shape, rotatable=False, collide=False, u_multiplier=5, color=Color.BLACK)
        world.add_agent(self.speaker)
        world.add_agent(self.listener)
        # The goal is a larger disc behind one of the landmarks, so that rendered frames show which one it is.
        self.goal = Landmark("goal", Sphere(LISTENER_RADIUS + LANDMARK_RADIUS), collide=False, color=Color.LIGHT_GREEN)
        # The landmarks that can be the goal. Checkpoints store this attribute name.
        self.choices = [
            Landmark(f"landmark_{index}", Sphere(LANDMARK_RADIUS), collide=False, color=color)
            for index, color in enumerate(COLORS[: self.n_landmarks])
        ]
        for landmark in (self.goal, *self.choices):
            world.add_landmark(landmark)
        self.goal_color = torch.zeros(batch_dim, self.n_landmarks, device=device)
        return world

    def reset_world_at(self, env_index: int | None = None) -> None:
        for entity in (self.speaker, self.listener, *self.choices):
            entity.set_pos(common.sample_uniform(self.world, env_index, low=-1.0, high=1.0, size=2), env_index)
        rows = common.get_reset_slice(env_index)
        # The landmark with the smallest random key is a uniformly sampled goal.
        random_keys = common.sample_uniform(self.world, env_index, low=0.0, high=1.0, size=self.n_landmarks)
        self.goal_color[rows] = torch.eye(self.n_landmarks, device=self.world.device)[random_keys.argmin(dim=-1)]
        landmark_positions = common.stack_positions(self.choices)[rows]
        self.goal.set_pos(common.select_by_min_cost(landmark_positions, random_keys), env_index)

    def compute_goal_distance(self) -> Tensor:
        return (self.goal.state.pos - self.listener.state.pos).norm(dim=-1)

    def reward(self, agent: Agent) -> Tensor:
        return -self.compute_goal_distance()

    def observation(self, agent: Agent) -> Tensor:
        if agent is self.speaker:
            return self.goal_color
        offsets = [landmark.state.pos - agent.state.pos for landmark in self.choices]
        return torch.cat([agent.state.vel, *offsets, self.speaker.state.c], dim=-1)

    def info(self, agent: Agent) -> dict[str, Tensor]:
        return {"success": self.compute_goal_distance() < LISTENER_RADIUS + LANDMARK_RADIUS}

    def scripted(self, group: str, observation: Tensor) -> Tensor:
        """The speaker sends the goal's colour. The listener moves to the landmark with the largest message entry."""
        common.check_group(group, valid_groups=("speaker", "listener"))
        if group == "speaker":
            return torch.cat([torch.zeros_like(observation[..., :2]), observation], dim=-1)
        velocity, offsets, message = observation.split([2, 2 * self.n_landmarks, self.n_landmarks], dim=-1)
        goal_offset = common.select_by_min_cost(offsets.unflatten(-1, (self.n_landmarks, 2)), costs=-message)
        has_message = message.amax(dim=-1, keepdim=True) > 0
        return common.scale_to_action_bounds(torch.where(has_message, 4 * (goal_offset - 0.15 * velocity), 0.0))
