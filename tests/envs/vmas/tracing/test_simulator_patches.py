"""The traceable replacement for VMAS's rejection sampling draws the same positions."""

import pytest
import torch
from vmas.simulator.core import World
from vmas.simulator.utils import ScenarioUtils

from marl.accelerate.random_operators import sample_free_positions
from tests.support.tracing import CollisionScenario, assert_compiles_without_guard_failures


class Respawns(CollisionScenario):
    def post_step(self):
        occupied = torch.stack([agent.state.pos for agent in self.world.agents], 1)
        reached = (occupied - self.obstacle.state.pos[:, None]).norm(dim=-1).amin(1) < 0.7
        if reached.any():
            position = ScenarioUtils.find_random_pos_for_entity(occupied, None, self.world, 0.8, (-1, 1), (-1, 1))
            self.obstacle.state.pos[reached] = position[reached].squeeze(1)


@pytest.mark.medium
def test_respawning_under_a_branch_compiles_and_equals_eager(interpreted, caplog):
    assert_compiles_without_guard_failures(Respawns)
    assert not caplog.messages


@pytest.mark.parametrize("min_distance", [0.0, 0.3, 1.2])
def test_rejection_sampling_gives_the_positions_and_rng_state_of_vmas(min_distance):
    occupied_positions = torch.zeros(50, 3, 2)
    torch.manual_seed(0)
    expected = ScenarioUtils.find_random_pos_for_entity(
        occupied_positions,
        env_index=None,
        world=World(50, "cpu"),
        min_dist_between_entities=min_distance,
        x_bounds=(-1, 1),
        y_bounds=(0, 1),
    )
    expected_rng_state = torch.get_rng_state()
    torch.manual_seed(0)
    distance_and_bounds = [torch.tensor(number, dtype=torch.float64) for number in (min_distance, -1, 1, 0, 1)]
    actual = sample_free_positions(occupied_positions, torch.tensor(True), *distance_and_bounds)
    assert torch.equal(actual, expected)
    assert torch.equal(torch.get_rng_state(), expected_rng_state)
