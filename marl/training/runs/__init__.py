"""Run directories: their layout, settings, metrics, checkpoints and loggers."""
