"""Reading NPZ files, HDF5 files and Minari datasets."""

import sys

import h5py
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import marl
from marl import Dataset, Task, UsageError, validation
from tests.support.datasets import make_d4rl_arrays, minari_directory  # noqa: F401
from tests.support.run_directories import edit_json
from tests.support.tiny_configs import make_tiny_algorithm


def test_npz_and_hdf5_files_equal_nested_dict(tmp_path):
    left = np.ones((9, 1))
    bit = np.arange(9) % 2
    flat_arrays = make_d4rl_arrays(observations=None) | {"observations/left": left, "observations/right/bit": bit}
    np.savez(tmp_path / "data.npz", **flat_arrays, infos=np.array([{}] * 9))
    with h5py.File(tmp_path / "data.hdf5", "w") as file:
        file.update(flat_arrays | {"metadata/algorithm": "text"})
    expected = Dataset.load(make_d4rl_arrays(observations={"left": left, "right": {"bit": torch.tensor(bit)}}))
    assert expected.columns["agent", "observation", "right", "bit"].shape == (7, 1)
    assert Dataset.load(tmp_path / "data.npz").digest() == expected.digest()
    assert Dataset.load(str(tmp_path / "data.hdf5")).digest() == expected.digest()


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".hdf5"])
def test_corrupt_file_raises_usage_error_that_names_it(suffix, tmp_path):
    path = tmp_path / f"data{suffix}"
    path.write_bytes(b"something else")
    with pytest.raises(UsageError, match=path.name):
        Dataset.load(path)


def test_pickled_arrays_are_not_loaded(tmp_path):
    np.savez(tmp_path / "data.npz", **make_d4rl_arrays(actions=np.array([[0], [0, 1]], object)))
    with pytest.raises(UsageError, match="'actions' is ragged"):
        Dataset.load(tmp_path / "data.npz")


def test_minari_dataset_loads_by_id_directory_or_object(minari_directory):  # noqa: F811
    dataset = Dataset.load(minari_directory)
    for source in ("toys/counting-v0", minari_directory / "data", minari.load_dataset("toys/counting-v0")):
        assert Dataset.load(source).digest() == dataset.digest()
    assert dataset.columns["next", "agent", "observation", "0"].flatten().tolist() == [1, 2, 3, 1, 2]
    assert dataset.columns["agent", "action"].flatten().tolist() == [0, 1, 0, 0, 1]
    assert dataset.columns["agent", "action_mask"].shape == (5, 1, 2)
    assert dataset.columns["next", "truncated"].tolist() == [False, False, True, False, False]


def test_training_reads_minari_dataset_of_registered_env(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    task = Task("gym/Pendulum-v1", max_steps=6)
    recording = marl.record(task, "random", episodes=1)
    observations = recording.columns["agent", "observation"][:, 0]
    final_observation = recording.columns["next", "agent", "observation"][-1:, 0]
    episode = EpisodeBuffer(
        observations=torch.cat([observations, final_observation]).numpy(),
        actions=recording.columns["agent", "action"][:, 0].numpy(),
        rewards=recording.columns["next", "agent", "reward"].flatten().tolist(),
        terminations=[False] * 6,
        truncations=[False] * 5 + [True],
    )
    with pytest.warns(UserWarning):
        minari.create_dataset_from_buffers("pendulum/random-v0", [episode], env="Pendulum-v1")
    algorithm = make_tiny_algorithm(marl.TD3BC)
    run = marl.train(task, algorithm, 2, dataset="pendulum/random-v0", log_episodes=0, progress=False)
    assert run.settings["dataset"]["digest"] == recording.digest()


def test_minari_neither_downloads_nor_builds_an_env(minari_directory, monkeypatch):  # noqa: F811
    monkeypatch.setattr(minari.storage.hosting, "download_dataset", pytest.fail)
    with pytest.raises(UsageError, match="minari download toys/other-v0"):
        Dataset.load("toys/other-v0")
    edit_json(minari_directory / "data/metadata.json", lambda metadata: metadata.pop("action_space"))
    with pytest.raises(UsageError, match="does not state its spaces"):
        Dataset.load(minari_directory)


@pytest.mark.parametrize("package", ["minari", "h5py"])
def test_missing_package_error_gives_install_command(package, minari_directory, monkeypatch):  # noqa: F811
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UsageError, match=rf"package {package}\. .*pip install .*\[offline\]"):
        Dataset.load(minari_directory)


@pytest.fixture
def image_dataset_directory(tmp_path, monkeypatch):
    """100 black frames, which take 12 kB each when decoded and under 1 kB as JPEG."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episode = EpisodeBuffer(
        observations=np.zeros((101, 64, 64, 3), np.uint8),
        actions=[0] * 100,
        rewards=[1.0] * 100,
        terminations=[False] * 99 + [True],
        truncations=[False] * 100,
    )
    image_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)
    with pytest.warns(UserWarning):
        minari.create_dataset_from_buffers(
            "toys/images-v0", [episode], observation_space=image_space, action_space=spaces.Discrete(2)
        )
    return tmp_path / "toys/images-v0"


def test_memory_estimate_counts_decoded_jpeg_frames(image_dataset_directory, monkeypatch):
    loaded_bytes = sum(column.nbytes for column in Dataset.load(image_dataset_directory).columns.values())
    monkeypatch.setattr(validation, "get_available_memory", lambda: loaded_bytes)
    for source in (image_dataset_directory, minari.load_dataset("toys/images-v0")):
        with pytest.raises(UsageError, match="Use fewer episodes"):
            Dataset.load(source)


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_arrow_dataset_names_missing_pyarrow(data_format, image_dataset_directory, monkeypatch):
    edit_json(image_dataset_directory / "data/metadata.json", lambda metadata: metadata.update(data_format=data_format))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match=r"needs the package pyarrow\. Run: pip install pyarrow"):
        Dataset.load(image_dataset_directory)
