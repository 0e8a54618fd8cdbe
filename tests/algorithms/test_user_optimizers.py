"""Checkpoints of `torch.optim` optimisers in user-defined learners. `test_resume.py` covers exact resumption."""

import pytest

import marl
from marl import UsageError, serialization
from tests.support.algorithm_cases import TorchOptimizerAlgorithm
from tests.support.run_directories import edit_tensors
from tests.support.toy_scenarios import Counting


def test_resuming_without_a_saved_optimizer_raises_usage_error(tmp_path):
    options = {"out": tmp_path, "num_envs": 2, "yardsticks": {}, "progress": False}
    marl.train(Counting, TorchOptimizerAlgorithm(), 4, **options)
    states = {"optimizers0/states": serialization.encode_json_tensor({"learner.late": {"dict": []}})}
    edit_tensors(tmp_path / "checkpoint.safetensors", "checkpoint", lambda tensors, _: tensors.update(states))
    with pytest.raises(UsageError, match=r"checkpoint\.safetensors: .*learner\.late"):
        marl.train(Counting, TorchOptimizerAlgorithm(), 8, **options)
