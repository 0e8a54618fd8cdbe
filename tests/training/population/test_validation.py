"""Invalid arguments of `train_population` are refused before anything is written."""

import itertools

import numpy as np
import pytest
import torch

import marl
from marl import UsageError
from tests.support.populations import TRAIN_OPTIONS, make_maddpg
from tests.support.toy_scenarios import Counting

ARGUMENTS = {"task": Counting, "algorithm": make_maddpg(), "frames": 8, "seeds": [0, 1], **TRAIN_OPTIONS}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": [3, 1, 3]}, "seeds has the duplicate 3"),
        ({"seeds": []}, "seeds is empty"),
        ({"seeds": 8}, r"seeds must be a list of integers, such as range\(8\)"),
        ({"seeds": "0-3"}, "seeds must be a list of integers"),
        ({"seeds": torch.tensor(3)}, "seeds must be a list of integers"),
        ({"seeds": [0, -1]}, "Each of seeds must be an integer .* not -1"),
        ({"seeds": [0, 1.5]}, "Each of seeds must be an integer"),
        ({"seeds": [True]}, "Each of seeds must be an integer"),
        ({"seeds": [2**32]}, "Each of seeds must be an integer"),
        ({"seeds": itertools.count()}, "seeds has more than 10,000"),
        ({"seeds": range(6000), "algorithm": [make_maddpg()] * 2}, "12,000 runs"),
        ({"seed": 1}, "takes seeds"),
        ({"num_env": 4}, "no option 'num_env'. Did you mean 'num_envs'"),
        ({"algorithm": []}, "algorithm is an empty list"),
        ({"algorithm": [make_maddpg(), {"other": make_maddpg()}]}, "no group 'other'"),
        ({"algorithm": [make_maddpg(), marl.TD3BC()]}, "cannot train online"),
        ({"callback": [None]}, "callback has 1 entries, and the population has 2 runs"),
        ({"callback": [None, 3]}, "callback must be a function"),
        ({"compile": "yes"}, "compile must be one of"),
        ({"frames": 0}, "frames must be"),
        ({"out": 3}, "out must be the path of a directory"),
    ],
)
def test_invalid_argument_raises_and_writes_nothing(arguments, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        marl.train_population(**ARGUMENTS | {"out": tmp_path / "out"} | arguments)
    assert not list(tmp_path.iterdir())


def test_output_directory_with_other_content_raises(tmp_path):
    marl.train(Counting, make_maddpg(gamma=0.5), 4, seed=1, out=tmp_path / "seed-1", **TRAIN_OPTIONS)
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep/study.json").touch()
    paths = sorted(tmp_path.rglob("*"))
    for out, message in [
        (tmp_path / "seed-1", "holds a single run"),
        (tmp_path / "seed-1/metrics.csv", "is a file"),
        (tmp_path / "sweep", "holds a sweep"),
        (tmp_path, r"seed-1 holds a run with other settings \(teams.agent.gamma was 0.5"),
    ]:
        with pytest.raises(UsageError, match=message):
            marl.train_population(**ARGUMENTS, out=out)
    assert sorted(tmp_path.rglob("*")) == paths


def test_dry_run_returns_untrained_runs_by_algorithm_and_then_seed(tmp_path):
    algorithms = [make_maddpg(lr=lr) for lr in (0.1, 0.2)]
    arguments = ARGUMENTS | {"algorithm": algorithms, "seeds": np.array([7, 2])}
    runs = marl.train_population(**arguments, out=tmp_path / "out", dry_run=True)
    labels = [(run.settings["teams"]["agent"]["lr"], run.settings["seed"], run.frames) for run in runs]
    assert labels == [(0.1, 7, 0), (0.1, 2, 0), (0.2, 7, 0), (0.2, 2, 0)]
    assert not list(tmp_path.iterdir())
