"""The wall-clock time of whole commands, including the start of Python."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.tables import format_number

# 5,120 frames is the first step after the default warm-up, so both groups have updated when its log row is printed.
TRAIN_ARGUMENTS = ["train", "vmas/simple_tag", "--algo", "maddpg", "--frames", 5120, "--log-frames", 5120, "--compile"]
FIRST_UPDATE_PREFIX = "5,120 frames"


def time_command(*arguments, environment=None, until_prefix=None):
    """Return the seconds until `marl` exits, or until it prints a line that starts with `until_prefix`."""
    start_time = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "marl", *map(str, arguments)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        line_times = {line: time.perf_counter() for line in process.stdout}
    if process.returncode:
        raise RuntimeError("".join(line_times))
    if until_prefix is None:
        return time.perf_counter() - start_time
    return next(timestamp for line, timestamp in line_times.items() if line.startswith(until_prefix)) - start_time


def make_cold_cache_environment(directory):
    """Return environment variables that put all compile caches into `directory`."""
    caches = {name: str(Path(directory, name)) for name in ("MARL_CACHE", "TORCHINDUCTOR_CACHE_DIR")}
    # TorchInductor keeps its precompiled headers in the temporary directory, not in its cache.
    return os.environ | caches | {"TMPDIR": directory}


def measure_commands(options):
    yield "Command", "Seconds"
    yield "`marl --help`", format_number(min(time_command("--help") for _ in range(3)))
    with tempfile.TemporaryDirectory() as directory:
        environment = make_cold_cache_environment(directory)
        for cache_state in ("cold", "warm"):
            run_directory = Path(directory, cache_state)
            arguments = [*TRAIN_ARGUMENTS, "--out", run_directory, "--device", options.device]
            seconds = time_command(*arguments, environment=environment, until_prefix=FIRST_UPDATE_PREFIX)
            yield f"`marl train` on simple_tag, to the first update, {cache_state} cache", format_number(seconds)
        commands = {
            "`marl evaluate`, 100 episodes": ["evaluate", run_directory],
            "`marl crossplay` with random": ["crossplay", run_directory, "random", "--out", Path(directory, "games")],
            "`marl render`, one episode": ["render", run_directory, "--out", Path(directory, "tag.gif")],
        }
        for label, arguments in commands.items():
            yield label, format_number(time_command(*arguments, environment=environment))
