"""The frames of a VMAS scenario show its entities with the right position, size and rotation."""

import numpy as np
import pytest
import torch
from vmas.simulator.core import Agent, Box, Landmark, Line, Sphere, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.sensors import Lidar

import marl
from marl.rendering.geometry import extract_geometry

RED, GREEN, BLUE = range(3)


class ShapesScenario(BaseScenario):
    """A red agent moves right by 2 per step, past a tall blue box and a green sphere that is hidden from step 2."""

    max_steps = 3

    def make_world(self, batch_dim, device):
        world = World(batch_dim, device)
        lidar = Lidar(world, n_rays=4, max_range=0.9, entity_filter=lambda entity: entity.collide)
        self.agent = Agent("agent_0", Sphere(0.3), sensors=[lidar])
        self.agent.color = torch.tensor([[1.5, -0.5, 0.0]]).repeat(batch_dim, 1)
        self.box = Landmark("box", Box(length=1.0, width=0.2), color=(0.0, 0.0, 1.0))
        self.sphere = Landmark("sphere", Sphere(0.2), color=(0.0, 1.0, 0.0))
        world.add_agent(self.agent)
        for landmark in (self.box, self.sphere, Landmark("floor", Line(1000), collide=False)):
            world.add_landmark(landmark)
        return world

    def reset_world_at(self, env_index=None):
        self.step_count = 0
        self.box.set_pos(torch.tensor([0.0, 1.0]), env_index)
        self.box.set_rot(torch.tensor([torch.pi / 2]), env_index)
        self.sphere.set_pos(torch.tensor([3.0, -1.0]), env_index)

    def post_step(self):
        self.step_count += 1
        self.agent.set_pos(torch.tensor([2.0 * self.step_count, 0.0]), None)
        self.sphere.is_rendering[:] = self.step_count < 2

    def observation(self, agent):
        return agent.sensors[0].measure()

    def reward(self, agent):
        return torch.ones(self.world.batch_dim)


def find_pixels(frame, channel):
    """Return the `(x, y)` of each pixel that is nearly pure red, green or blue."""
    pixels = np.asarray(frame).astype(int)
    return np.argwhere(pixels[..., channel] - np.delete(pixels, channel, -1).max(-1) > 200)[:, ::-1]


@pytest.fixture(scope="module")
def video():
    return marl.render(ShapesScenario, "random", caption=False)


def test_viewport_is_fixed_and_contains_the_whole_trajectory(video):
    agent_centers = np.array([find_pixels(frame, RED).mean(0) for frame in video])
    displacements = np.diff(agent_centers, axis=0)
    np.testing.assert_allclose(displacements, [[displacements[0, 0], 0]] * 3, atol=1.5)
    # The long floor does not widen the viewport.
    assert agent_centers[-1, 0] - agent_centers[0, 0] > 0.6 * video[0].width
    assert np.array_equal(find_pixels(video[0], BLUE), find_pixels(video[-1], BLUE))


def test_shapes_have_their_size_position_and_rotation(video):
    agent_pixels = find_pixels(video[0], RED)
    box_pixels = find_pixels(video[0], BLUE)
    pixels_per_unit = (find_pixels(video[1], RED).mean(0) - agent_pixels.mean(0))[0] / 2
    np.testing.assert_allclose(np.ptp(agent_pixels, axis=0) / pixels_per_unit, [0.6, 0.6], atol=0.07)
    np.testing.assert_allclose(np.ptp(box_pixels, axis=0) / pixels_per_unit, [0.2, 1.0], atol=0.07)
    np.testing.assert_allclose((box_pixels.mean(0) - agent_pixels.mean(0)) / pixels_per_unit, [0, -1], atol=0.03)


def test_hidden_entities_are_not_drawn(video):
    assert [len(find_pixels(frame, GREEN)) > 0 for frame in video] == [True, True, False, False]


def test_lidar_rays_end_at_the_first_obstacle():
    env = marl.Task(ShapesScenario).make()
    env.reset()
    agent_geometry = extract_geometry(env.world)[-1]
    np.testing.assert_allclose(agent_geometry.ray_endpoints, [[0.9, 0], [0, 0.5], [-0.9, 0], [0, -0.9]], atol=1e-4)
