"""Backs up the policy files that resuming from a checkpoint would otherwise replace or invalidate."""

import filecmp
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from marl import atomic_io, serialization
from marl.errors import UsageError
from marl.models.policy import ATTRIBUTES_PREFIX, Policy
from marl.training.runs.layout import (
    POLICIES_DIRECTORY,
    SNAPSHOTS_DIRECTORY,
    find_snapshot_directories,
    get_policy_path,
)

log = logging.getLogger("marl")


def back_up_changed_policies(run_directory: Path, policies: Mapping[str, Policy]) -> None:
    """Rename each file in `policies/` to a backup, unless it has the weights of its group in `policies`."""
    for group, policy in policies.items():
        path = get_policy_path(run_directory / POLICIES_DIRECTORY, group)
        if path.is_file() and not _has_weights_of(path, policy):
            with atomic_io.wrap_write_errors(path):
                backup = atomic_io.move_to_backup(path)
            log.warning("%s differs from the checkpoint. It is kept as %s.", path, backup.name)
            policy.save(path)


def _has_weights_of(path: Path, policy: Policy) -> bool:
    with suppress(UsageError):
        saved_tensors, _ = serialization.read_tensors(path, "policy")
        saved_weights = {
            name: tensor for name, tensor in saved_tensors.items() if not name.startswith(f"{ATTRIBUTES_PREFIX}/")
        }
        weights = policy.state_dict()
        if saved_weights.keys() == weights.keys():
            return all(tensor.equal(weights[name].cpu()) for name, tensor in saved_weights.items())
    return False


def back_up_snapshots_after(run_directory: Path, frames: int) -> None:
    """Rename each snapshot after `frames` to a backup, since the resumed run may produce different policies."""
    for snapshot_frames, directory in find_snapshot_directories(run_directory).items():
        if snapshot_frames > frames:
            with atomic_io.wrap_write_errors(directory):
                atomic_io.move_to_backup(directory)


def remove_duplicate_backups(run_directory: Path, frames: int) -> None:
    """Delete the backups of the snapshot at `frames` whose files all equal those that were just written."""
    directory = run_directory / SNAPSHOTS_DIRECTORY / str(frames)
    for backup in directory.parent.glob(f"{frames}.backup-*"):
        if backup.is_dir() and not backup.is_symlink():
            names = [path.name for path in backup.iterdir()]
            equal_names, _, _ = filecmp.cmpfiles(backup, directory, names, shallow=False)
            if equal_names == names:
                with atomic_io.wrap_write_errors(backup):
                    for name in names:
                        (backup / name).unlink()
                    backup.rmdir()
