"""Scratch simulators do not change the state that they share with the live simulator."""

import itertools
import random

import pytest
import torch

from marl import Task
from tests.support.reset_scenarios import COLLECTION_ONLY
from tests.support.small_configs import run_trainer
from tests.support.toy_scenarios import Counting

GLOBAL_STATE = {}


class ModifiesSharedState(Counting):
    reset_count = 0

    def make_world(self, batch_dim, device, config):
        self.config = config
        return super().make_world(batch_dim, device, lengths=(2,))

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        ModifiesSharedState.reset_count += 1
        self.config["count"] += int(env_index is not None)
        GLOBAL_STATE["total"] += 1
        GLOBAL_STATE["history"].append((next(GLOBAL_STATE["counter"]), GLOBAL_STATE["generator"].random()))


@pytest.mark.medium
def test_scratch_simulators_do_not_change_class_attributes_globals_or_options(interpreted, monkeypatch):
    monkeypatch.setattr(ModifiesSharedState, "reset_count", 0)
    GLOBAL_STATE.update(total=torch.zeros(()), history=[], counter=itertools.count(), generator=random.Random(0))
    config = {"count": 0}
    task = Task(ModifiesSharedState, config=config)
    run_trainer(task, COLLECTION_ONLY, frames=24, num_envs=4, compile_collection=True).env.describe_reset()
    # Three one-env resets in each of four envs, the constructor's full reset, and the trainer's full reset.
    assert config["count"] == 12
    assert ModifiesSharedState.reset_count == GLOBAL_STATE["total"] == 14
    generator = random.Random(0)
    assert GLOBAL_STATE["history"] == [(index, generator.random()) for index in range(14)]
