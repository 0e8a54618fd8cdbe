"""Timings and learning runs. `python -m benchmarks --help` lists them."""
