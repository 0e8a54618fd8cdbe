"""The TensorBoard and Weights & Biases loggers."""

import json
import random
import struct
import sys

import numpy as np
import pytest

import marl
from marl import UsageError
from marl.cli import main
from tests.support.run_directories import read_all_files
from tests.support.small_configs import make_small_algorithm, train_short_run
from tests.support.toy_scenarios import Duel

WANDB_FILE_HEADER_BYTES = 7
WANDB_BLOCK_BYTES = 2**15
WANDB_CHUNK_HEADER = struct.Struct("<IHB")
"""The checksum, size and type of a chunk."""
WANDB_FINAL_CHUNK_TYPES = (1, 4)


def train_duel(out, frames=200, **options):
    algorithm = make_small_algorithm(marl.IDDPG, updates_per_frame=1 / 16)
    return train_short_run(Duel, algorithm, frames=frames, out=out, num_envs=20, log_frames=40, **options)


def make_crashing_callback(frames):
    def crash(row, policies):
        if row["frames"] == frames:
            raise SystemExit  # Unlike an Exception, it causes no emergency checkpoint.

    return crash


def convert_to_scalars(rows):
    """Return the step, tag and float32 value of each cell of `rows`, sorted."""
    return sorted((row["frames"], name, np.float32(row[name])) for row in rows for name in row.keys() - {"frames"})


def read_tensorboard_scalars(run_directory):
    """Return all scalars as they were written, without TensorBoard's removal of duplicate steps."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    paths = (run_directory / "tensorboard").iterdir()
    events = [event for path in paths for event in LegacyEventFileLoader(str(path)).Load()]
    return sorted((event.step, value.tag, value.simple_value) for event in events for value in event.summary.value)


def read_wandb_records(run_directory, field_name):
    """Return the records of one type from W&B's latest offline run, which is a file in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = run_directory.glob("wandb/latest-run/*.wandb")
    content = path.read_bytes()
    offset = WANDB_FILE_HEADER_BYTES
    record_bytes = b""
    records = []
    while offset + WANDB_CHUNK_HEADER.size <= len(content):
        bytes_left_in_block = -offset % WANDB_BLOCK_BYTES
        if 0 < bytes_left_in_block < WANDB_CHUNK_HEADER.size:
            offset += bytes_left_in_block
            continue
        _, size, chunk_type = WANDB_CHUNK_HEADER.unpack_from(content, offset)
        offset += WANDB_CHUNK_HEADER.size
        record_bytes += content[offset : offset + size]
        offset += size
        if chunk_type in WANDB_FINAL_CHUNK_TYPES:
            records.append(Record.FromString(record_bytes))
            record_bytes = b""
    return [getattr(record, field_name) for record in records if record.HasField(field_name)]


@pytest.fixture
def requires_tensorboard():
    pytest.importorskip("tensorboard")


@pytest.fixture
def offline_wandb(monkeypatch, tmp_path):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}
    settings |= {f"_DISABLE_{feature}": "true" for feature in ("STATS", "META", "MACHINE_INFO")}
    settings |= {f"{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb = pytest.importorskip("wandb")
    yield
    wandb.teardown()


@pytest.mark.medium
def test_tensorboard_equals_csv_after_crash_and_extension(tmp_path, requires_tensorboard):
    train_duel(tmp_path, frames=60, loggers=["tensorboard"])
    assert {step for step, _, _ in read_tensorboard_scalars(tmp_path)} == {40, 60}
    with pytest.raises(SystemExit):
        train_duel(tmp_path, loggers=["tensorboard"], callback=make_crashing_callback(160))
    # The event files are now ahead of the checkpoint at 60 frames.
    assert max(step for step, _, _ in read_tensorboard_scalars(tmp_path)) == 120
    train_duel(tmp_path, frames=220, loggers="tensorboard", callback=lambda row, _: row.update(custom=0.5))
    rows = marl.load(tmp_path).metrics
    assert [row["frames"] for row in rows] == [40, 80, 120, 160, 200, 220]
    assert ["custom" in row for row in rows] == [False] + [True] * 5
    assert read_tensorboard_scalars(tmp_path) == convert_to_scalars(rows)


@pytest.mark.medium
def test_tensorboard_files_are_never_deleted(tmp_path, requires_tensorboard):
    train_duel(tmp_path, frames=80, loggers=["tensorboard"])
    first_files = read_all_files(tmp_path / "tensorboard")
    train_duel(tmp_path, frames=100, loggers=["tensorboard"])
    second_files = read_all_files(tmp_path / "tensorboard")
    assert first_files.items() < second_files.items()
    train_duel(tmp_path, frames=100, loggers=["tensorboard"])
    assert read_all_files(tmp_path / "tensorboard") == second_files

    # The extension replaces the partial row at 100 frames, so the file with that row is moved to the backup.
    run = train_duel(tmp_path, frames=120, loggers=["tensorboard"])
    assert read_tensorboard_scalars(tmp_path) == convert_to_scalars(run.metrics)
    assert first_files.items() < read_all_files(tmp_path / "tensorboard").items()
    backup_contents = set(read_all_files(tmp_path / "tensorboard.backup").values())
    assert backup_contents == set(second_files.values()) - set(first_files.values())


@pytest.mark.medium
def test_wandb_equals_csv_after_crash(tmp_path, offline_wandb):
    directory = tmp_path / "run"
    train_duel(directory, frames=60)
    with pytest.raises(SystemExit):
        train_duel(directory, loggers=["wandb"], callback=make_crashing_callback(160))
    assert [record.exit_code for record in read_wandb_records(directory, "exit")] == [1]
    [crashed_run_path] = directory.glob("wandb/offline-run-*/*.wandb")
    crashed_run_content = crashed_run_path.read_bytes()

    rng_state = random.getstate()
    run = train_duel(directory, frames=220, loggers=["wandb"])
    assert random.getstate() == rng_state
    assert crashed_run_path.read_bytes() == crashed_run_content
    history = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.item}
        for record in read_wandb_records(directory, "history")
    ]
    assert [row["_step"] for row in history] == [40, 80, 120, 160, 200, 220]
    assert [{name: value for name, value in row.items() if not name.startswith("_")} for row in history] == run.metrics
    run_record = read_wandb_records(directory, "run")[0]
    config = {item.key: json.loads(item.value_json) for item in run_record.config.update}
    assert run_record.project == "marl"
    assert config["teams"]["red"]["algorithm"] == "IDDPG"


@pytest.mark.medium
def test_resumed_wandb_run_receives_only_missing_rows(tmp_path, offline_wandb, monkeypatch):
    directory = tmp_path / "run"
    train_duel(directory, frames=160)
    monkeypatch.setattr("wandb.Run.step", 81)  # As if the server resumed a run that has the row at 80 frames.
    train_duel(directory, frames=160, loggers=["wandb"])
    assert [record.step.num for record in read_wandb_records(directory, "history")] == [120, 160]


@pytest.mark.medium
def test_log_flag_selects_logger(tmp_path, requires_tensorboard):
    command = "train marl/reach --frames 8 --num-envs 4 --buffer-size 5000 --log tensorboard"
    main([*command.split(), "--out", str(tmp_path)])
    assert read_tensorboard_scalars(tmp_path) == convert_to_scalars(marl.load(tmp_path).metrics) != []


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_missing_package_raises_before_anything_is_written(name, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UsageError, match=rf"pip install .*\[{name}\]"):
        train_duel(tmp_path / "run", loggers=[name])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("loggers", "message"), [(["tensorbord"], "Did you mean 'tensorboard'"), (True, "a list of names")]
)
def test_invalid_loggers_raise_usage_error(loggers, message):
    with pytest.raises(UsageError, match=message):
        train_duel(None, loggers=loggers)
