"""A dataset file cannot exhaust memory or read other files, and a dataset that cannot be stored is not recorded."""

import json
import shutil
import zipfile
from types import SimpleNamespace

import h5py
import numpy as np
import psutil
import pytest

import marl
from marl import Dataset, UsageError
from tests.support.datasets import make_d4rl_arrays, minari_directory  # noqa: F401
from tests.support.toy_scenarios import Duel

pytestmark = pytest.mark.medium


def test_npz_header_cannot_exhaust_memory(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive, archive.open("rewards.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**13,)})
    with pytest.raises(UsageError, match=r"data\.npz: Loading its arrays needs 160,000\.0 GB"):
        Dataset.load(tmp_path / "data.npz")


def test_record_checks_output_path_before_collecting(tmp_path):
    def fail_on_action(observation):
        pytest.fail("No episode may be collected.")

    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="not a writable directory"):
        marl.record(Duel, fail_on_action, episodes=2, out=tmp_path / "file/new/data.safetensors")


def test_record_raises_if_episodes_exceed_available_memory(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**7))
    with pytest.raises(UsageError, match="100,000 episodes needs"):
        marl.record(Duel, "random", episodes=100_000, num_envs=4, compile=False)


def add_oversized_array(file, name, outside_path):
    file.create_dataset(name, shape=(10**13,), dtype="f4", chunks=(1024,))


def add_external_storage(file, name, outside_path):
    file.create_dataset(name, shape=(9,), dtype="u1", external=[(outside_path, 0, 9)])


def add_external_link(file, name, outside_path):
    file[name] = h5py.ExternalLink(outside_path, "values")


def add_cyclic_link(file, name, outside_path):
    file[name] = h5py.SoftLink("/")


def add_virtual_array(file, name, outside_path):
    layout = h5py.VirtualLayout((9,), "f8")
    layout[:] = h5py.VirtualSource(outside_path, "values", (9,))
    file.create_virtual_dataset(name, layout)


@pytest.mark.parametrize(
    ("add_entry", "message"),
    [
        (add_oversized_array, "GB free"),
        (add_external_storage, "another file"),
        (add_external_link, "another file"),
        (add_cyclic_link, "second name of a group"),
        (add_virtual_array, "another file"),
    ],
)
def test_hdf5_cannot_exhaust_memory_or_read_other_files(add_entry, message, tmp_path, minari_directory):  # noqa: F811
    outside_path = str(tmp_path / "outside")
    with h5py.File(outside_path, "w") as file:
        file["values"] = np.arange(9.0)
    with h5py.File(tmp_path / "data.hdf5", "w") as file:
        file.update(make_d4rl_arrays(rewards=None))
        add_entry(file, "rewards", outside_path)
    with h5py.File(minari_directory / "data/main_data.hdf5", "a") as file:
        add_entry(file, "episode_0/infos/extra", outside_path)
    for source in (tmp_path / "data.hdf5", minari_directory):
        with pytest.raises(UsageError, match=rf"{source.name}.*{message}"):
            Dataset.load(source)


def test_minari_metadata_cannot_exhaust_memory_or_resolve_outside(minari_directory, tmp_path):  # noqa: F811
    path = minari_directory / "data/metadata.json"
    metadata = json.loads(path.read_text())
    for changes in ({"total_episodes": 10**12}, {"action_space": json.dumps({"type": "MultiBinary", "n": 10**12})}):
        path.write_text(json.dumps(metadata | changes))
        with pytest.raises(UsageError, match=r"counting-v0: .* at most"):
            Dataset.load(minari_directory)
    path.symlink_to(shutil.move(path, tmp_path))
    with pytest.raises(UsageError, match="resolves outside the directory"):
        Dataset.load(minari_directory)
