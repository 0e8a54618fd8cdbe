"""The resident memory of a long simple_tag run, with a replay buffer that wraps many times and frequent checkpoints.

python -m benchmarks.memory [MINUTES]
"""

import subprocess
import sys
import tempfile
import time

import psutil

import marl

BUFFER_SIZE = 200_000
INTERVAL_COUNT = 6
FLAGS = f"--set num_adversaries=2 --frames {10**12} --buffer-size {BUFFER_SIZE} --checkpoint-seconds 30 --quiet"


def measure_peak_megabytes(process, seconds):
    deadline = time.monotonic() + seconds
    peak_bytes = 0
    while time.monotonic() < deadline:
        if process.poll() is not None:
            sys.exit(f"marl train exited early, with status {process.returncode}.")
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(0.05)
    return peak_bytes / 1e6


def main():
    minutes = float(sys.argv[1]) if sys.argv[1:] else 30
    replay = marl.Replay(marl.Task("vmas/simple_tag", num_adversaries=2).make(), BUFFER_SIZE)
    print(f"replay buffer: {replay.nbytes / 1e6:.0f} MB")
    with tempfile.TemporaryDirectory() as run_directory:
        command = [sys.executable, "-m", "marl", "train", "vmas/simple_tag", *FLAGS.split(), "--out", run_directory]
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
            for interval in range(1, INTERVAL_COUNT + 1):
                peak = measure_peak_megabytes(process, seconds=60 * minutes / INTERVAL_COUNT)
                print(f"peak until minute {minutes * interval / INTERVAL_COUNT:g}: {peak:.0f} MB", flush=True)
            process.terminate()
        print(f"frames: {marl.load(run_directory).frames:,}")


if __name__ == "__main__":
    main()
