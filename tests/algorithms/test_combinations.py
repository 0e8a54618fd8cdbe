"""Seeded random combinations of algorithms, hyperparameters and tasks train, and restore their state exactly.

Each case fixes an algorithm or a task, and samples the rest until a combination is accepted. It fails if none is, or if
one is rejected for a reason other than a documented incompatibility.
"""

import random
import re
from functools import cache, partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marl
from marl import Task, UsageError
from marl.algorithms import ALGORITHMS
from marl.training.trainer import Trainer
from tests.support import toy_envs
from tests.support.algorithm_cases import advance_trainer, make_offline_trainer
from tests.support.tiny_configs import get_default_hyperparameters, make_tiny_algorithm
from tests.support.toy_scenarios import Counting, Duel

SEEDS_PER_CASE = 3
MAX_ATTEMPTS = 50
INCOMPATIBILITIES = (
    "needs discrete actions",
    r"target_noise=0\.2 needs continuous actions",
    "share_encoder=True cannot be used with memory",
    "Omit hindsight or memory",
    "sde_steps.* continuous actions",
    "joint.* critic cannot|critic_layout=.joint. cannot",
    "cannot train on a dataset",
    r"batch_size=\d+ is less than one sequence",
    r"buffer_size=\d+ cannot hold a sequence",
    "pool_share",
)


class TwoGroupsWithState(toy_envs.ToyEnv):
    """Two groups of unequal size, and a global state."""

    state_space = spaces.Box(0, 9, (2,))

    def __init__(self):
        super().__init__(length=3)
        self.possible_agents = ["red_0", "red_1", "blue_0"]

    def state(self):
        return np.full(2, self.steps, np.float32)


VMAS_TASKS = {
    "duel": Task(Duel),
    "discrete_duel": Task(Duel, continuous_actions=False),
    "single_agent": Task(Counting, agents=1, lengths=(1, 4)),
    "reach": Task("marl/reach", n_agents=2, max_steps=3),
}
TASKS = VMAS_TASKS | {
    "global_state": Task(TwoGroupsWithState),
    "leaving_agents": Task(toy_envs.DeadAgents, masks="info"),
    "joining_agent": Task(toy_envs.LateArrival),
    "images": Task(toy_envs.ImageObservations, shape=(7, 5)),
    "dict_observations": Task(toy_envs.XorObservations),
    "nested_actions": Task(toy_envs.NestedActions),
    "terminating_goals": Task(toy_envs.EndingGoals),
}
GOAL_TASK_NAMES = ("reach", "terminating_goals")
CANDIDATE_VALUES = {
    "hidden": [(), (1,), (3, 2)],
    "batch_size": [1, 2, 7],
    "buffer_size": [3, 7],
    "warmup_frames": [0],
    "annealing_frames": [0],
    "n_step": [1, 9],
    "memory": [1, 3],
    "window": [3, 5],
    "critic_scope": ["agent", "group", "all"],
    "critic_layout": ["joint", "deep_sets", "attention"],
    "critics": [1, 3],
    "target_critics": [1],
    "sde_steps": [0, 2],
    "rollout_frames": [1, 5],
    "horizon": [1],
    "latent": [1],
    "context": [1, 5],
    "continuous": ["clipped_gaussian", "tanh_gaussian"],
    "freeze_at": [None, None, 0, 7],
    "layer_norm": [False],
    "share_parameters": [False],
    "share_encoder": [False, True],
    "bfloat16": [True],
    "prioritized": [True],
}


@cache
def record_dataset(task_name):
    return marl.record(TASKS[task_name], "random", episodes=3, num_envs=3)


@cache
def get_group_names(task_name):
    return list(TASKS[task_name].make(1).groups)


def sample_algorithm(rng, algorithm_class, task_name):
    candidates = dict(CANDIDATE_VALUES)
    if task_name in GOAL_TASK_NAMES:
        candidates["hindsight"] = ["future", "final", "episode"]
    names = sorted(candidates.keys() & get_default_hyperparameters(algorithm_class).keys())
    overrides = {name: rng.choice(candidates[name]) for name in names if rng.random() < 0.4}
    return make_tiny_algorithm(algorithm_class, **overrides)


def sample_trainer_factory(rng, fixed_name):
    """Return a function that creates a trainer, and whether that trainer can restore its environment exactly."""
    task_name = fixed_name if fixed_name in TASKS else rng.choice(list(TASKS))
    task = TASKS[task_name]
    is_offline = rng.random() < 0.25 or (fixed_name in ALGORITHMS and ALGORITHMS[fixed_name].needs_dataset)
    candidate_classes = [cls for cls in ALGORITHMS.values() if is_offline or not cls.needs_dataset]
    classes = {group: rng.choice(candidate_classes) for group in get_group_names(task_name)}
    if fixed_name in ALGORITHMS:
        classes[rng.choice(list(classes))] = ALGORITHMS[fixed_name]
    teams = {group: sample_algorithm(rng, cls, task_name) for group, cls in classes.items()}
    seed = rng.randrange(1000)
    if is_offline:
        return partial(make_offline_trainer, task, teams, dataset=record_dataset(task_name), seed=seed), True
    num_envs = rng.choice([1, 2, 3])
    self_play = marl.SelfPlay(pool_frames=4, mirror=False) if len(teams) == 2 and rng.random() < 0.3 else None

    def make_trainer():
        return Trainer(task.make(num_envs), teams, seed=seed, compile=False, self_play=self_play)

    return make_trainer, task_name in VMAS_TASKS


def train_steps(trainer, step_count):
    """Take `step_count` steps, compute the metrics, and return a copy of the trainer's state."""
    advance_trainer(trainer, trainer.frames + step_count * trainer.env.num_envs).get_metrics()
    return {name: tensor.clone() for name, tensor in trainer.state_dict().items()}


def list_cases():
    for fixed_name in [*ALGORITHMS, *TASKS]:
        for seed in range(SEEDS_PER_CASE):
            is_default_tier = seed == 0 and fixed_name in (*TASKS, "dreamer", "decisiontransformer")
            yield pytest.param(fixed_name, seed, marks=pytest.mark.medium if is_default_tier else pytest.mark.slow)


@pytest.mark.parametrize(("fixed_name", "seed"), list(list_cases()))
def test_accepted_combination_trains_and_restores_its_state(fixed_name, seed):
    rng = random.Random(f"{fixed_name}-{seed}")
    for _ in range(MAX_ATTEMPTS):
        try:
            make_trainer, is_restorable = sample_trainer_factory(rng, fixed_name)
            trainer = make_trainer()
            break
        except UsageError as error:
            assert re.search("|".join(INCOMPATIBILITIES), str(error)), error
    else:
        pytest.fail(f"None of {MAX_ATTEMPTS} combinations with {fixed_name} was accepted.")

    restored_trainer = make_trainer()
    is_exact = restored_trainer.load_state_dict(train_steps(trainer, 4))
    assert is_exact == is_restorable
    expected_state = train_steps(trainer, 3)
    actual_state = train_steps(restored_trainer, 3)
    if is_exact:
        torch.testing.assert_close(actual_state, expected_state, rtol=0, atol=0, equal_nan=True)
