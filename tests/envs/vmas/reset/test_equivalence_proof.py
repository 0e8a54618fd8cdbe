"""The proof accepts resets whose two branches are equivalent, and names the source line for any other."""

import numpy as np
import pytest
import torch
from vmas.scenarios.navigation import Scenario as Navigation

from marl import Task
from tests.support.reset_scenarios import get_reset_rows, make_stepped_env, run_random_steps
from tests.support.toy_scenarios import Counting


def describe_reset_with(compute_value):
    """Return the reset method of a scenario whose reset assigns `compute_value(scenario, env_index, rows)`."""

    class Scenario(Counting):
        def make_world(self, batch_dim, device):
            self.value = torch.zeros(batch_dim, 2)
            self.constant = torch.tensor([0.5, 2.0])
            return super().make_world(batch_dim, device, lengths=(2, 3))

        def reset_world_at(self, env_index=None):
            super().reset_world_at(env_index)
            rows = get_reset_rows(env_index)
            self.value[rows] = compute_value(self, env_index, rows)

    return make_stepped_env(Task(Scenario)).describe_reset()


def get_position(scenario):
    return scenario.world.agents[0].state.pos


@pytest.mark.parametrize(
    "compute_value",
    [
        lambda self, index, rows: get_position(self)[rows] * self.constant,
        lambda self, index, rows: get_position(self)[rows].norm(dim=-1, keepdim=True),
        lambda self, index, rows: torch.rand(self.world.batch_dim, 2)[rows],
        lambda self, index, rows: torch.where(get_position(self) > 0.5, 1.0, -1.0)[rows],
        lambda self, index, rows: torch.eye(2)[get_position(self).argmax(-1)][rows],
        lambda self, index, rows: torch.ones(2) if isinstance(index, int) else 1.0,
    ],
    ids=["elementwise", "reduction", "batch_sample", "where", "table_lookup", "equal_literals"],
)
def test_equivalent_reset_is_presampled(compute_value):
    assert describe_reset_with(compute_value).startswith("pre-sampled")


@pytest.mark.medium
@pytest.mark.parametrize(
    ("compute_value", "reason"),
    [
        (lambda self, index, rows: self.value[rows] * 0.5, "depend on the previous episode"),
        (lambda self, index, rows: get_position(self).mean(0), "or on other envs"),
        (lambda self, index, rows: get_position(self)[0], "or on other envs"),
        (lambda self, index, rows: 0.0 if index is None else 1e-9, "differently"),
        (lambda self, index, rows: torch.rand_like(self.value[rows]) * (1 if index is None else 2), "differently"),
        (lambda self, index, rows: float(index == 2), "value of env_index"),
        (lambda self, index, rows: 0.0 if index is None else [0, 0, 1, 0, 0][index], "value of env_index"),
        (lambda self, index, rows: 0.0 if index is None else (torch.arange(5) % 2)[index], "value of env_index"),
        (lambda self, index, rows: float(get_position(self)[rows].max() > 0.999999), "into Python"),
        (lambda self, index, rows: torch.tensor(get_position(self)[rows].tolist()), "into Python"),
        (lambda self, index, rows: torch.from_numpy(get_position(self).numpy())[rows], "memory directly"),
        (lambda self, index, rows: torch.rand(2), "one value for all envs"),
        (lambda self, index, rows: np.random.rand(), "NumPy"),
    ],
)
def test_inequivalent_reset_falls_back_to_one_env_reset_and_names_source_line(compute_value, reason):
    description = describe_reset_with(compute_value)
    assert description.startswith("the scenario's own one-env reset, because test_equivalence_proof.py:")
    assert reason in description


class SubclassedNavigation(Navigation):
    """As a subclass, it is not a verified scenario, so it needs a proof."""


@pytest.mark.medium
def test_proof_covers_lidar_reward_shaping_and_entity_spawning():
    assert "proved" in make_stepped_env(Task(SubclassedNavigation, n_agents=2)).describe_reset()


class SwitchableCurriculum(Counting):
    def make_world(self, batch_dim, device):
        self.is_enabled = False
        self.level = torch.zeros(batch_dim)
        return super().make_world(batch_dim, device, lengths=(2,))

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        if self.is_enabled and env_index is not None:
            self.level[env_index] += 1


def test_proof_is_repeated_when_python_value_changes():
    env = make_stepped_env(Task(SwitchableCurriculum), step_count=4)
    assert env.describe_reset().startswith("pre-sampled")
    env.scenario.is_enabled = True
    run_random_steps(env, 6)
    assert env.scenario.level.tolist() == [3] * 5
    assert "level" in env.describe_reset()
