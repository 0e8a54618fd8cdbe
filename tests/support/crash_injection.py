"""Kills training runs at seeded random times, resumes each until it finishes, and prints counts as JSON.

It is a separate program, because only a single-threaded process can fork safely.

Usage: python -m tests.support.crash_injection DIRECTORY KILL_COUNT
"""

import json
import os
import random
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import marl
from marl import atomic_io, serialization
from marl.training import loop
from marl.training.runs.layout import CHECKPOINT_FILE, METRICS_FILE
from marl.training.runs.metrics_csv import read_metrics
from tests.support.run_directories import get_digests_and_metrics
from tests.support.toy_scenarios import Duel

TEAMS = {
    "red": marl.MATD3(
        hidden=(8,), batch_size=8, warmup_frames=16, updates_per_frame=1 / 8, buffer_size=100, noise="ou"
    ),
    "blue": marl.IPPO(hidden=(8,), batch_size=8, rollout_frames=24, epochs=1),
}
NO_PERIODIC_CHECKPOINT = 1e9
CHECKPOINT_KILL_PROBABILITY = 0.5


def train_run(directory, checkpoint_seconds=NO_PERIODIC_CHECKPOINT):
    return marl.train(
        Duel,
        TEAMS,
        frames=160,
        out=directory,
        num_envs=4,
        log_frames=12,
        snapshot_frames=40,
        checkpoint_seconds=checkpoint_seconds,
        yardsticks={},
        progress=False,
        compile=False,
        device="cpu",
    )


def write_placeholder_curves(rows, groups, title, path):
    """Replace `plot_curves`, which would take most of the run's time, with an atomic write of the same file."""
    atomic_io.write_text(path, "placeholder")


def summarize_run(directory):
    """Return the policies, log, snapshots and file names of a run, in a form that can be compared."""
    run = marl.load(directory)
    snapshots = {frames: get_digests_and_metrics(snapshot) for frames, snapshot in run.snapshots().items()}
    file_names = sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))
    return get_digests_and_metrics(run), snapshots, file_names


def find_temporary_files(directory):
    return set(directory.glob(f"**/{atomic_io.TEMPORARY_PREFIX}*/[!.]*"))


def fork_training(directory, checkpoint_seconds):
    """Train in a child process, and return its process ID."""
    child_pid = os.fork()
    if child_pid:
        return child_pid
    try:
        train_run(directory, checkpoint_seconds)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def kill_after_delay(child_pid, directory, *, delay, during_checkpoint):
    """Kill the child after `delay` seconds, and return False if it finished first.

    With `during_checkpoint`, the kill waits for the next write of a checkpoint after the delay.
    """
    stale_files = find_temporary_files(directory) if during_checkpoint else set()
    checkpoint_pattern = f"{atomic_io.TEMPORARY_PREFIX}*/{CHECKPOINT_FILE}"
    time.sleep(delay)
    while True:
        os.kill(child_pid, signal.SIGSTOP)
        _, status = os.waitpid(child_pid, os.WUNTRACED)
        if not os.WIFSTOPPED(status):
            assert status == 0, f"The run in {directory} failed."
            return False
        if not during_checkpoint or set(directory.glob(checkpoint_pattern)) - stale_files:
            os.kill(child_pid, signal.SIGKILL)
            _, status = os.waitpid(child_pid, 0)
            assert os.WTERMSIG(status) == signal.SIGKILL
            return True
        os.kill(child_pid, signal.SIGCONT)
        time.sleep(0.001)


def check_killed_run(directory, expected_rows):
    """Read every file that a killed run left, and return whether its log is ahead of its checkpoint."""
    for path in [*directory.glob("policies/*.safetensors"), *directory.glob("snapshots/*/*.safetensors")]:
        marl.Policy.load(path)
    metrics_path = directory / METRICS_FILE
    if not metrics_path.exists():
        return False
    logged_frames = [row["frames"] for row in read_metrics(metrics_path)]
    assert len(logged_frames) == len(metrics_path.read_text().splitlines()) - 1, "A row is duplicated."
    # The last row may be a partial one.
    complete_frames = logged_frames[:-1]
    assert complete_frames == [row["frames"] for row in expected_rows[: len(complete_frames)]], "A row is missing."
    checkpoint, _ = serialization.read_tensors(directory / CHECKPOINT_FILE, "checkpoint")
    return max(logged_frames, default=0) > int(checkpoint["frames"])


def main(root_directory, kill_count):
    loop.plot_curves = write_placeholder_curves
    train_run(root_directory / "warm-up")  # Lazy imports must not count towards `run_seconds`.
    start_time = time.monotonic()
    expected_rows = train_run(root_directory / "uninterrupted").metrics
    run_seconds = time.monotonic() - start_time
    expected_summary = summarize_run(root_directory / "uninterrupted")
    counts = Counter()
    generator = random.Random(0)
    while counts["kills"] < kill_count:
        directory = root_directory / str(counts["runs"])
        stale_files = set()
        while counts["kills"] < kill_count:
            delay = generator.uniform(0, run_seconds / 2)
            checkpoint_seconds = generator.choice([0, run_seconds / 10, run_seconds / 4])
            during_checkpoint = generator.random() < CHECKPOINT_KILL_PROBABILITY
            child_pid = fork_training(directory, checkpoint_seconds)
            if not kill_after_delay(child_pid, directory, delay=delay, during_checkpoint=during_checkpoint):
                break
            temporary_files = find_temporary_files(directory)
            interrupted_writes = {path.name for path in temporary_files - stale_files}
            stale_files = temporary_files
            counts["kills"] += 1
            counts["during_write"] += len(interrupted_writes)
            counts["during_checkpoint"] += CHECKPOINT_FILE in interrupted_writes
            counts["log_ahead_of_checkpoint"] += check_killed_run(directory, expected_rows)
        else:
            train_run(directory)
        assert summarize_run(directory) == expected_summary, f"{directory} differs from the uninterrupted run."
        counts["runs"] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
