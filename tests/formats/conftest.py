import shutil

import pytest

import marl
from tests.support.saved_run import DATASET_FILE, SAVED_FRAMES, train_run


@pytest.fixture(scope="session")
def saved_run_template(tmp_path_factory):
    run = train_run(tmp_path_factory.mktemp("saved_run"), SAVED_FRAMES, log_frames=4, snapshot_frames=SAVED_FRAMES)
    marl.record(run.task, "random", episodes=2, out=run.folder / DATASET_FILE, compile=False)
    return run.folder


@pytest.fixture
def run_directory(saved_run_template, tmp_path):
    """A copy of the saved run, whose path has spaces and a non-ASCII character."""
    return shutil.copytree(saved_run_template, tmp_path / "copied run é")
