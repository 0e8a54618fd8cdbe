"""Conversion of flat arrays in the D4RL format to episodes."""

import numpy as np
import pytest

from marl import Dataset, UsageError
from tests.support.datasets import make_d4rl_arrays


def get_observation_pairs(dataset):
    observations = dataset.columns["agent", "observation"].flatten().tolist()
    next_observations = dataset.columns["next", "agent", "observation"].flatten().tolist()
    return list(zip(observations, next_observations, strict=True))


def test_no_transition_crosses_episodes_without_next_observations():
    dataset = Dataset.load(make_d4rl_arrays())
    assert get_observation_pairs(dataset) == [(0, 1), (1, 2), (2, 2), (3, 4), (4, 5), (5, 6), (7, 8)]
    assert dataset.columns["next", "terminated"].nonzero().flatten().tolist() == [2]
    assert dataset.columns["next", "truncated"].nonzero().flatten().tolist() == [5, 6]


def test_gymnasium_flag_names_are_accepted():
    arrays = make_d4rl_arrays()
    arrays["terminated"] = arrays.pop("terminals")
    arrays["truncated"] = arrays.pop("timeouts")
    assert Dataset.load(arrays).digest() == Dataset.load(make_d4rl_arrays()).digest()


@pytest.mark.parametrize("timeouts", [np.arange(9) == 6, None])
def test_next_observations_keep_every_row_and_reveal_unflagged_episode_ends(timeouts):
    next_observations = np.array([1, 2, 50, 4, 5, 6, 60, 8, 70])
    dataset = Dataset.load(make_d4rl_arrays(next_observations=next_observations[:, None], timeouts=timeouts))
    assert get_observation_pairs(dataset) == list(enumerate(next_observations))
    assert dataset.lengths.tolist() == [3, 4, 2]
    assert dataset.returns["agent"].tolist() == [3, 18, 15]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rewards": np.zeros(8)}, "'rewards' has 8 rows and 'observations' has 9"),
        ({"observations": [[0.0]] * 8 + [[0.0, 1.0]]}, "'observations' is ragged"),
        ({"actions": ["left"] * 9}, "'actions' is ragged or not numeric"),
        ({name: array[:0] for name, array in make_d4rl_arrays().items()}, "'observations' is empty"),
        ({"rewards": np.where(np.arange(9) == 4, np.nan, 0)}, "'rewards' holds NaN or an infinity in row 4"),
        ({"actions": None}, "lacks 'actions'"),
        ({"terminals": None}, "lacks 'terminals'"),
        ({"timeouts": None}, "neither 'timeouts'"),
        ({"timeouts": np.arange(9)}, "'timeouts' must hold one flag"),
        ({"terminated": np.ones(9)}, "'terminals' and 'terminated' mean the same but differ"),
        ({"next_observations": np.zeros((9, 2))}, "'next_observations' must have the keys and shapes"),
    ],
)
def test_invalid_array_raises_usage_error_that_names_it(overrides, message):
    with pytest.raises(UsageError, match=message):
        Dataset.load(make_d4rl_arrays(**overrides))
