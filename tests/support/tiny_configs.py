"""The smallest hyperparameters with which each algorithm still updates all its networks within a few frames."""

import dataclasses

TINY_HYPERPARAMETERS = {
    "hidden": (4,),
    "batch_size": 4,
    "warmup_frames": 2,
    "updates_per_frame": 0.5,
    "buffer_size": 10,
    "rollout_frames": 4,
    "epochs": 1,
    "window": 2,
    "horizon": 2,
    "latent": 2,
    "context": 2,
    "width": 4,
    "layers": 1,
    "warmup_updates": 1,
}


def get_default_hyperparameters(algorithm_class):
    return {field.name: field.default for field in dataclasses.fields(algorithm_class)}


def make_tiny_algorithm(algorithm_class, **overrides):
    defaults = get_default_hyperparameters(algorithm_class)
    tiny_values = {name: value for name, value in TINY_HYPERPARAMETERS.items() if name in defaults}
    capped_values = {name: min(defaults[name], 2) for name in ("policy_delay", "memory") if name in defaults}
    return algorithm_class(**tiny_values | capped_values | overrides)
