"""A small finished run with a dataset, for tests that corrupt its files or replace them."""

import marl

POLICY_FILE = "policies/agent.safetensors"
DATASET_FILE = "data.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
SAVED_FRAMES = 8
RESUMED_FRAMES = 16


def train_run(directory, frames=RESUMED_FRAMES, **options):
    """Train the run in `directory` up to `frames`. By default, this resumes the saved run."""
    task = marl.Task("vmas/simple", max_steps=3)
    algorithm = marl.IDDPG(hidden=(8,), buffer_size=100)
    return marl.train(task, algorithm, frames, out=directory, num_envs=2, yardsticks={}, progress=False, **options)


def make_train_command(directory):
    """Return the command-line arguments that are equivalent to `train_run(directory)`."""
    command = "train vmas/simple --max-steps 3 --algo iddpg --hidden 8 --buffer-size 100 --num-envs 2 --quiet"
    return [*command.split(), "--yardsticks", "--frames", str(RESUMED_FRAMES), "--out", directory]


def load_dataset(directory):
    return marl.Dataset.load(directory / DATASET_FILE)


READERS = {
    "settings.json": marl.load,
    "metrics.csv": marl.load,
    POLICY_FILE: marl.load,
    CHECKPOINT_FILE: train_run,
    DATASET_FILE: load_dataset,
}
"""For each file of the run, a function of the run directory that reads it."""
