"""Small offline datasets in the D4RL and Minari formats."""

import numpy as np
import pytest
from gymnasium import spaces


def make_d4rl_arrays(**overrides):
    """Return episodes of 3, 4 and 2 rows: one terminated, one truncated and one unflagged. Row `i` observes `i`.

    An override of None removes that array.
    """
    rows = np.arange(9)
    arrays = {
        "observations": rows[:, None] * 1.0,
        "actions": rows % 2,
        "rewards": rows * 1.0,
        "terminals": rows == 2,
        "timeouts": rows == 6,
    }
    return {name: array for name, array in (arrays | overrides).items() if array is not None}


@pytest.fixture
def minari_directory(tmp_path, monkeypatch):
    """The Minari dataset `toys/counting-v0`: a 3-step episode without a done flag, and a terminated 2-step one."""
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [
        EpisodeBuffer(
            observations=(np.arange(length + 1, dtype=np.float32)[:, None], np.zeros(length + 1, np.int64)),
            actions=[5, 6, 5][:length],
            rewards=[1.0] * length,
            terminations=[False] * (length - 1) + [terminated],
            truncations=[False] * length,
            infos={"action_mask": np.ones((length + 1, 2), np.int8)},
        )
        for length, terminated in ((3, False), (2, True))
    ]
    with pytest.warns(UserWarning):
        minari.create_dataset_from_buffers(
            "toys/counting-v0",
            episodes,
            observation_space=spaces.Tuple((spaces.Box(0, 100, (1,)), spaces.Discrete(2))),
            action_space=spaces.Discrete(2, start=5),
        )
    return tmp_path / "toys/counting-v0"
