"""Seeded random specs and action masks, for property tests."""

import numpy as np
import torch

from marl.specs import Box, Composite, Discrete, MultiDiscrete, get_nested

SEEDS = range(100)
BATCH_SIZE = 5


def make_random_box(rng, agent_count, allow_half_bounded):
    """Each axis has two bounds, two equal bounds, one bound or none. The bounds may differ between agents."""
    shape = (agent_count, *rng.integers(1, 4, rng.integers(3)).tolist())
    bounds_shape = shape[rng.integers(len(shape) + 1) :]
    low = rng.uniform(-5, 5, bounds_shape)
    high = low + rng.uniform(0.1, 10, bounds_shape)
    bound_type = rng.choice(["two", "two", "none", "equal", "low", "high"], bounds_shape)
    if not allow_half_bounded:
        bound_type = np.where(np.isin(bound_type, ["low", "high"]), "none", bound_type)
    high = np.where(bound_type == "equal", low, high)
    return Box(
        shape,
        low=np.where(np.isin(bound_type, ["none", "high"]), -np.inf, low),
        high=np.where(np.isin(bound_type, ["none", "low"]), np.inf, high),
    )


def make_random_spec(rng, agent_count, allow_half_bounded, max_depth=2):
    match rng.integers(5 if max_depth else 3):
        case 0:
            return make_random_box(rng, agent_count, allow_half_bounded)
        case 1:
            return Discrete(agent_count, rng.integers(1, 6))
        case 2:
            return MultiDiscrete(agent_count, rng.integers(1, 5, rng.integers(1, 4)))
    names = rng.choice(["b", "a", "10", "2", "é"], rng.integers(1, 4), replace=False).tolist()
    return Composite({name: make_random_spec(rng, agent_count, allow_half_bounded, max_depth - 1) for name in names})


def make_random_case(seed, allow_half_bounded=True):
    """Seed torch, and return a NumPy generator, a spec, and a mask with a valid action in each discrete component."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    agent_count = int(rng.integers(1, 4))
    spec = make_random_spec(rng, agent_count, allow_half_bounded)
    component_masks = []
    for _, leaf in spec.leaves():
        for size in get_component_sizes(leaf):
            scores = rng.random((BATCH_SIZE, agent_count, size))
            component_masks.append((scores > 0.5) | (scores == scores.max(-1, keepdims=True)))
    mask = torch.tensor(np.concatenate(component_masks, -1)) if component_masks else None
    return rng, spec, mask


def get_component_sizes(leaf):
    """Return the size of each discrete component of `leaf`. A box has none."""
    return getattr(leaf, "sizes", ())


def flatten_per_agent(tensor, leaf):
    """Return a value or a bound of `leaf` as a float64 array `[BATCH_SIZE, agent, element]`."""
    return tensor.detach().double().expand(BATCH_SIZE, *leaf.shape).reshape(BATCH_SIZE, leaf.shape[0], -1).numpy()


def assert_valid_value(spec, value, mask):
    """Assert that `value` has the shape, dtype and bounds of `spec`, and that `mask` allows its discrete actions."""
    mask_offset = 0
    for key, leaf in spec.leaves():
        tensor = get_nested(value, key)
        assert tensor.shape == (BATCH_SIZE, *leaf.shape)
        assert tensor.dtype == leaf.dtype
        assert (tensor.isfinite() & (leaf.low <= tensor) & (tensor <= leaf.high)).all()
        for component, size in enumerate(get_component_sizes(leaf)):
            actions = flatten_per_agent(tensor, leaf)[..., component, None].astype(int)
            assert np.take_along_axis(mask.numpy(), mask_offset + actions, -1).all()
            mask_offset += size
