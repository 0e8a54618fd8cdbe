"""Sizes that would exhaust memory raise an error before they are allocated."""

import math
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.overrides import TorchFunctionMode

import marl
from marl import MADDPG, MAPPO, MASAC, QMIX, TD3BC, DecisionTransformer, Dreamer, Task, UsageError
from marl.algorithms import memory_estimate
from marl.models.mlp import MAX_WEIGHTS
from tests.support.algorithm_cases import (
    GoalTeamEnv,
    advance_trainer,
    format_case_id,
    make_goal_team_trainer,
    record_goal_team_dataset,
)
from tests.support.tiny_configs import make_tiny_algorithm

WIDEST_LAYERS = (16_384, 16_384)
MAX_BATCH_SIZE = 2**20


class ForbidLargeAllocations(TorchFunctionMode):
    """Fails the test instead of allocating a tensor with more than a quarter of `MAX_WEIGHTS` elements."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.empty, torch.zeros, torch.randn):
            shape = args[0] if args and not isinstance(args[0], int) else args
            assert math.prod(shape) <= MAX_WEIGHTS / 4, f"{function.__name__}{tuple(shape)}"
        return function(*args, **kwargs or {})


@pytest.mark.medium
@pytest.mark.parametrize(
    ("algorithm_class", "hyperparameters", "message"),
    [
        *((cls, {"hidden": WIDEST_LAYERS}, "134,217,728.*hidden") for cls in (MADDPG, MASAC, MAPPO, QMIX, Dreamer)),
        (MASAC, {"hidden": (2048, 2048), "critics": 100}, "Lower hidden or critics"),
        (MADDPG, {"memory": 4096, "share_parameters": False}, "Lower memory"),
        (DecisionTransformer, {"width": 4096, "layers": 64}, "Lower width or layers"),
        *((cls, {"buffer_size": 10**13}, "Lower buffer_size") for cls in (MADDPG, QMIX, Dreamer)),
        (TD3BC, {"buffer_size": 10**13, "prioritized": True}, "A priority for each.*Lower buffer_size"),
        (MAPPO, {"rollout_frames": 10**13}, "rollout_frames"),
        (MAPPO, {"rollout_frames": 200_000, "memory": 1024}, "A rollout of.*Lower rollout_frames.* or memory"),
        (MAPPO, {"rollout_frames": 2**20, "batch_size": MAX_BATCH_SIZE, "hidden": (1024,)}, "Lower batch_size"),
        *(
            (cls, {"batch_size": MAX_BATCH_SIZE, "hidden": (1024,)}, "Lower batch_size")
            for cls in (MADDPG, QMIX, TD3BC)
        ),
        (MASAC, {"batch_size": 100_000, "critics": 100, "hidden": (64, 64)}, "Lower batch_size, hidden, critics"),
        (QMIX, {"batch_size": 100_000, "memory": 64, "n_step": 100}, "Lower batch_size"),
        (Dreamer, {"batch_size": 100_000, "horizon": 1000}, "Lower batch_size, horizon"),
        (DecisionTransformer, {"batch_size": 1000, "context": 1024}, "Lower batch_size, context"),
    ],
    ids=format_case_id,
)
def test_excessive_size_raises_before_allocation(algorithm_class, hyperparameters, message, monkeypatch, tmp_path):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=4e9))
    task = Task(GoalTeamEnv, discrete=algorithm_class is QMIX)
    options = {"dataset": record_goal_team_dataset()} if algorithm_class.needs_dataset else {"num_envs": 2}
    with ForbidLargeAllocations(), pytest.raises(UsageError, match=message):
        algorithm = make_tiny_algorithm(algorithm_class, **hyperparameters)
        marl.train(task, algorithm, 8, out=tmp_path / "run", device="cpu", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("algorithm_class", "hyperparameters"),
    [
        (MADDPG, {"hidden": (32, 32), "share_parameters": False}),
        (MASAC, {"hidden": (32,), "critics": 10}),
        (QMIX, {"memory": 16}),
        (MAPPO, {"hidden": (32, 32), "rollout_frames": 4, "batch_size": 4}),
        (Dreamer, {"hidden": (32,), "horizon": 6}),
        (DecisionTransformer, {"context": 16, "width": 16}),
    ],
    ids=format_case_id,
)
def test_estimate_is_close_to_size_of_tensors_saved_for_backward(algorithm_class, hyperparameters, monkeypatch):
    estimates = []
    monkeypatch.setattr(memory_estimate, "check_memory", lambda _, nbytes, **keywords: estimates.append(nbytes))
    monkeypatch.setattr(memory_estimate, "PARAMETER_COPIES", 1)
    algorithm = make_tiny_algorithm(algorithm_class, **{"batch_size": 256} | hyperparameters)
    trainer = advance_trainer(make_goal_team_trainer(algorithm), frames=4)
    saved_storages = {}

    def record_storage(tensor):
        saved_storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        trainer.learners["agent"].updates[True]()
    assert 0.5 < estimates[0] / sum(storage.nbytes() for storage in saved_storages.values()) < 4
