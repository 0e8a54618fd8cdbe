"""Custom operators whose consumption of random numbers depends on tensor values.

They are opaque to the tracer and to TorchInductor, so compiled code calls these Python functions.
"""

import warnings

import torch
from torch import Tensor

from marl.accelerate.backends.torch_internals import get_overload

WARNING_ROUND_COUNT = 50_000
"""The number of rejection sampling rounds after which a warning says that there may be no free position."""


@torch.library.custom_op("marl::sample_free_positions", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def sample_free_positions(
    occupied: Tensor,
    enabled: Tensor,
    min_distance: Tensor,
    x_low: Tensor,
    x_high: Tensor,
    y_low: Tensor,
    y_high: Tensor,
) -> Tensor:
    """Sample a uniform position for each env, by rejection sampling, away from all of its `occupied` positions.

    Every round samples for all envs, and one more round is discarded if there was any rejection. That reproduces the
    results and the generator state of VMAS's `find_random_pos_for_entity`. Only the pending envs are tested.

    Args:
        occupied: Positions of shape `[env, position, 2]`.
        enabled: A bool scalar. If it is false, the generator does not advance and the result is zero.
        min_distance: A scalar: the smallest allowed distance to an occupied position.
        x_low: The lower bound of x, as a scalar.
        x_high: The upper bound of x.
        y_low: The lower bound of y.
        y_high: The upper bound of y.

    Returns:
        Positions of shape `[env, 1, 2]`.
    """
    positions = torch.zeros(len(occupied), 1, 2, dtype=torch.float32, device=occupied.device)
    if not enabled:
        return positions
    threshold = min_distance.item()
    bounds = ((x_low.item(), x_high.item()), (y_low.item(), y_high.item()))
    proposals = positions.new_empty(2, len(occupied))

    def sample_proposals() -> Tensor:
        for coordinates, (low, high) in zip(proposals, bounds, strict=True):
            coordinates.uniform_(low, high)
        return proposals.T[:, None]

    pending = torch.arange(len(occupied), device=occupied.device)
    round_count = 0
    while len(pending):
        candidates = sample_proposals()[pending]
        positions[pending] = candidates
        is_too_close = torch.cdist(occupied[pending], candidates) < threshold
        pending = pending[is_too_close.flatten(1).any(1)]
        round_count += 1
        if round_count == WARNING_ROUND_COUNT:
            message = f"No position within {bounds} is min_dist_between_entities={threshold} from all other entities."
            warnings.warn(f"{message} Sampling continues after {round_count:,} rounds.", stacklevel=1)
    if round_count > 1:
        sample_proposals()
    return positions


@sample_free_positions.register_fake
def _infer_positions(occupied: Tensor, *_: Tensor) -> Tensor:
    return occupied.new_empty(len(occupied), 1, 2, dtype=torch.float32)


@torch.library.custom_op("marl::sample_if", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def sample_if(template: Tensor, enabled: Tensor, is_normal: bool, first: float, second: float) -> Tensor:
    """Sample a normal or uniform tensor if `enabled`. Otherwise return zeros and do not advance the generator.

    Args:
        template: A tensor with the shape, dtype and device of the result.
        enabled: A bool scalar.
        is_normal: Whether the distribution is normal rather than uniform.
        first: The mean, or the lower bound.
        second: The standard deviation, or the upper bound.
    """
    samples = template.new_zeros(template.shape)
    if not enabled:
        return samples
    return samples.normal_(first, second) if is_normal else samples.uniform_(first, second)


@sample_if.register_fake
def _infer_samples(template: Tensor, *_: object) -> Tensor:
    return template.new_empty(template.shape)


HOST_SYNC_OPERATORS = (get_overload(sample_free_positions), get_overload(sample_if))
"""The operators that read tensor values on the host, which synchronises it with a GPU."""
