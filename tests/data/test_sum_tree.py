"""Prioritised experience replay."""

import pytest
import torch

from marl import MADDPG, Task
from marl.data.sum_tree import PRIORITY_EPSILON, SumTree
from tests.support.small_configs import make_small_algorithm, run_trainer
from tests.support.toy_scenarios import OpposedRewards

CPU = torch.device("cpu")
FULL_CORRECTION = torch.tensor(1.0)


@pytest.mark.parametrize("capacity", [5, 33, 2000])
def test_sampling_is_proportional_to_priority_and_weights_are_inverse(capacity):
    torch.manual_seed(0)
    tree = SumTree(capacity, priority_exponent=0.5, device=CPU)
    count = torch.tensor(3 * capacity + 2)
    stored_positions = count - 1 - torch.arange(capacity)
    tree.add(stored_positions)
    tree.update(stored_positions, torch.zeros(capacity))
    dominant_positions = count - torch.tensor([1, 3, capacity])
    tree.update(dominant_positions, torch.tensor([1e8, 4e8, 25e8]) - PRIORITY_EPSILON)

    positions, weights = tree.sample(20_000, count, FULL_CORRECTION)
    frequencies = (positions[:, None] == dominant_positions).float().mean(0)
    assert frequencies.tolist() == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.015)
    weight_ratio = weights[positions == dominant_positions[0]][0] / weights[positions == dominant_positions[2]][0]
    assert weight_ratio == pytest.approx(5)

    # The new transition overwrites the oldest, and gets the maximum priority.
    tree.add(count[None])
    positions, _ = tree.sample(20_000, count + 1, FULL_CORRECTION)
    assert (positions == count).float().mean() == pytest.approx(5 / 8, abs=0.02)


def test_only_stored_positions_are_sampled():
    tree = SumTree(100_000, priority_exponent=0.6, device=CPU)
    tree.add(torch.arange(35))
    positions, _ = tree.sample(50_000, torch.tensor(35), FULL_CORRECTION)
    assert positions.unique().tolist() == list(range(35))


@pytest.mark.slow
def test_prioritized_learner_learns_and_anneals_importance_exponent():
    algorithm = make_small_algorithm(MADDPG, prioritized=True, annealing_frames=2400)
    trainer = run_trainer(Task(OpposedRewards, lengths=(1,)), algorithm, 1200)
    sampler = trainer.learners["agent"].sampler
    assert sampler.importance_exponent.item() == pytest.approx(0.7)
    assert len(sampler.priorities.level0.unique()) > 500
    first_action, second_action = trainer.policies["agent"].act([[0, 0], [1, 1]])[:, 0]
    assert first_action > 0.8
    assert second_action < -0.8
