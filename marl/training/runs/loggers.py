"""Mirrors a run's log to TensorBoard and to Weights & Biases.

The checkpoint holds the authoritative log. A logger receives all of it each time the run starts, so it can correct
any rows that a killed process wrote twice or never wrote.
"""

import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch

from marl import atomic_io, serialization, validation
from marl.errors import UsageError, make_unknown_name_error
from marl.optional_dependencies import require_package
from marl.training.runs.metrics_csv import MetricsRow

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

_Scalar = tuple[float, str, float]
"""The step, tag and value of a TensorBoard scalar."""


class Logger(Protocol):
    """A destination for the rows of a run's log."""

    def restore(self, rows: Sequence[MetricsRow]) -> None:
        """Receive the rows that the run already has. It is called once, before `write`."""

    def write(self, row: MetricsRow) -> None:
        """Receive the next row."""

    def close(self, failed: bool) -> None:
        """Flush and release resources. `failed` says whether the run ended with an exception."""


class TensorBoardLogger:
    """Adds an event file to `RUN/tensorboard` with the rows that the earlier files lack."""

    def __init__(self, run_directory: Path, settings: Mapping[str, Any]) -> None:
        self._directory = run_directory / "tensorboard"
        self._backup_directory = run_directory / "tensorboard.backup"
        for directory in (self._directory, self._backup_directory):
            validation.check_tree_within(directory, run_directory)
        self._writer: SummaryWriter | None = None
        self._existing_keys: set[tuple[float, str]] = set()
        """The step and tag of each scalar in the earlier files."""
        self._wall_times: dict[tuple[float, str], float] = {}
        """The original times of the scalars in backed-up files, by step and tag."""

    def restore(self, rows: Sequence[MetricsRow]) -> None:
        """Keep the earlier files whose scalars are a prefix of `rows`, and move the others to a backup."""
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        logged_scalars = [(row["frames"], tag, value) for row in rows for tag, value in row.items() if tag != "frames"]
        is_prefix = True
        for path in sorted(self._directory.glob("events.out.tfevents.*.marl")):
            events = list(LegacyEventFileLoader(str(path)).Load()) if path.is_file() else []
            scalars = [(event.step, value.tag, value.simple_value) for event in events for value in event.summary.value]
            start = len(self._existing_keys)
            expected_scalars = logged_scalars[start : start + len(scalars)]
            is_prefix = is_prefix and _encode_scalars(scalars) == _encode_scalars(expected_scalars)
            if is_prefix:
                self._existing_keys.update((step, tag) for step, tag, _ in scalars)
                continue
            for event in events:
                self._wall_times |= {(event.step, value.tag): event.wall_time for value in event.summary.value}
            self._backup_directory.mkdir(exist_ok=True)
            # The new name matters: TensorBoard reads every file below its log directory that has "tfevents" in it.
            path.rename(atomic_io.find_backup_path(self._backup_directory / "events"))
        for row in rows:
            self.write(row)
        self._wall_times.clear()

    def write(self, row: MetricsRow) -> None:
        for tag, value in row.items():
            key = (row["frames"], tag)
            if tag != "frames" and key not in self._existing_keys:
                self._get_writer().add_scalar(tag, value, row["frames"], walltime=self._wall_times.get(key))

    def _get_writer(self) -> "SummaryWriter":
        """Create the writer at first use, so that a call without new rows adds no event file."""
        from torch.utils.tensorboard import SummaryWriter

        if self._writer is None:
            self._writer = SummaryWriter(str(self._directory), flush_secs=5, filename_suffix=".marl")
        return self._writer

    def close(self, failed: bool) -> None:
        if self._writer is not None:
            self._writer.close()


def _encode_scalars(scalars: Sequence[_Scalar]) -> tuple[list[tuple[float, str]], bytes]:
    """Return a form that compares values in float32, as event files store them, and with NaN equal to NaN."""
    values = torch.tensor([value for _, _, value in scalars], dtype=torch.float32)
    return [(step, tag) for step, tag, _ in scalars], values.numpy().tobytes()


class WandbLogger:
    """In online mode, resumes one W&B run and sends the rows that it lacks. Offline, each start logs a new run."""

    def __init__(self, run_directory: Path, settings: Mapping[str, Any]) -> None:
        import wandb

        wandb_directory = validation.check_path_within(run_directory / "wandb", run_directory)
        try:
            wandb_settings = wandb.setup().settings
            run_id = None
            if wandb_settings.mode == "online":
                run_id = _get_wandb_run_id(validation.check_path_within(wandb_directory / "id.json", run_directory))
            self._run = wandb.init(
                project=wandb_settings.project or "marl",
                name=wandb_settings.run_name or "/".join(run_directory.resolve().parts[-3:]),
                dir=run_directory,
                config=dict(settings),
                id=run_id,
                resume=None if run_id is None else "allow",
                reinit="create_new",
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            raise UsageError(f"W&B could not start ({error}). Run `wandb login`, or set WANDB_MODE=offline.") from error
        self._first_missing_step = self._run.step

    def restore(self, rows: Sequence[MetricsRow]) -> None:
        for row in rows:
            self.write(row)

    def write(self, row: MetricsRow) -> None:
        if row["frames"] >= self._first_missing_step:
            self._run.log(dict(row), step=int(row["frames"]), commit=True)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _get_wandb_run_id(path: Path) -> str:
    """Return the W&B run ID that is stored in `path`, and create it if there is none."""
    if not path.exists():
        serialization.write_json(path, "wandb", {"id": secrets.token_hex(8)})
    with serialization.wrap_read_errors(path, "wandb"):
        # The round trip accepts only hexadecimal digits, because W&B uses the ID in a directory name.
        return bytes.fromhex(serialization.read_json(path, "wandb")["id"]).hex()


LOGGERS: dict[str, Callable[[Path, Mapping[str, Any]], Logger]] = {
    "tensorboard": TensorBoardLogger,
    "wandb": WandbLogger,
}


def check_loggers(names: str | Sequence[str], out: object) -> list[str]:
    """Validate the `loggers` argument of `train`, and return its names without duplicates.

    Raises:
        UsageError: If a logger is unknown or not installed, or if `out` is None.
    """
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"loggers must be a list of names, such as {list(LOGGERS)}, not {names!r}.")
    for name in names:
        if name not in LOGGERS:
            raise make_unknown_name_error("marl", "logger", name, valid_names=LOGGERS)
        require_package(name, extra=name, purpose="This logger")
        if out is None:
            raise UsageError(f"The logger {name} writes to the run directory, but out is None. Set out.")
    return list(dict.fromkeys(names))
