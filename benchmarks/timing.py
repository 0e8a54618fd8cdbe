"""Timers that synchronise with the device."""

import statistics
import tempfile
import time
from functools import partial
from itertools import pairwise

import torch

import marl
from marl.training.runs.layout import find_snapshot_directories


def time_calls(function, call_count=1):
    """Return the mean duration in seconds of `call_count` calls."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start_time = time.perf_counter()
    for _ in range(call_count):
        function()
    synchronize()
    return (time.perf_counter() - start_time) / call_count


def time_interleaved(*functions, burst_seconds=0.08, rounds=5):
    """Return each function's median duration over `rounds` alternating bursts of about `burst_seconds`."""
    timers = []
    for function in functions:
        time_calls(function, call_count=2)  # Warm-up, which includes compilation.
        call_count = max(1, round(burst_seconds / time_calls(function)))
        timers.append(partial(time_calls, function, call_count))
    return measure_interleaved(timers, rounds)


def measure_interleaved(measurements, rounds):
    """Return the median result of each measurement. They alternate, so that drift in the host affects all alike."""
    results = [[measure() for measure in measurements] for _ in range(rounds)]
    return [statistics.median(values) for values in zip(*results, strict=True)]


def compute_median_interval(timestamps):
    return statistics.median(end - start for start, end in pairwise(timestamps))


def get_log_timestamps(run):
    """Return the elapsed seconds at each row of a run's metrics."""
    return [row["seconds"] for row in run.metrics]


def measure_training_rate(task, algorithm, *, interval_frames, interval_count, seed_count=1, **options):
    """Return the frames per wall-clock second of a compiled run, summed over its seeds.

    The run writes its directory and saves a snapshot after each interval, and the files' times are the measurements.
    They cover logging and evaluation too. An extra first interval, which includes the start, is left out.
    """
    frames = (interval_count + 1) * interval_frames
    options |= {"compile": True, "progress": False, "snapshot_frames": interval_frames}
    with tempfile.TemporaryDirectory() as directory:
        if seed_count == 1:
            run = marl.train(task, algorithm, frames, out=directory, **options)
        else:
            *_, run = marl.train_population(task, algorithm, frames, seeds=range(seed_count), out=directory, **options)
        start_time, end_time = (get_snapshot_time(run, frame) for frame in (interval_frames, frames))
    return seed_count * interval_count * interval_frames / (end_time - start_time)


def get_snapshot_time(run, frames):
    return max(path.stat().st_mtime for path in find_snapshot_directories(run.folder)[frames].iterdir())
