"""The cost of more seeds in a population."""

import time

import marl
from benchmarks.tables import format_number, format_speedup
from benchmarks.timing import measure_training_rate

DEFAULT_SEED_COUNTS = {"cpu": [1, 8], "cuda": [1, 64]}
INTERVAL_FRAMES = 25_600
INTERVAL_COUNT = 3


def measure_population(options):
    """Default MADDPG on navigation. `--only` takes numbers of seeds."""
    yield "Seeds", "Frames per second, all seeds", "Seconds for the whole call"
    first_rate = None
    for seed_count in map(int, options.only or DEFAULT_SEED_COUNTS[options.device]):
        start_time = time.perf_counter()
        rate = measure_training_rate(
            marl.Task("vmas/navigation"),
            marl.MADDPG(),
            interval_frames=INTERVAL_FRAMES,
            interval_count=INTERVAL_COUNT,
            seed_count=seed_count,
            device=options.device,
        )
        first_rate = first_rate or rate
        yield seed_count, format_speedup(rate, rate / first_rate), format_number(time.perf_counter() - start_time)
