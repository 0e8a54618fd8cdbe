"""Finds the time limits inside an environment, and measures its frame skip relative to them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

LIMIT_ATTRIBUTES = ("max_cycles", "max_episode_steps", "_max_episode_steps")
EXTENDABLE_ATTRIBUTES = (*LIMIT_ATTRIBUTES, "max_steps")
"""Envs compare `max_steps` with `>` as often as with `>=`, so it is extended but is not reported as the horizon."""
PROBE_STEPS = 6
"""The maximum length of each episode that `measure_frame_skip` runs."""
MAX_FRAME_SKIP = 1024
VARIABLE_SKIP_MARGIN = 8
"""The safety factor on the measured mean of a frame skip that varies."""


@dataclass(frozen=True)
class TimeLimit:
    """An attribute of the env or wrapper `owner` that ends episodes after `steps` calls of its `step`."""

    owner: Any
    attribute: str
    steps: int


@dataclass(frozen=True)
class FrameSkip:
    """The number of steps that an inner time limit counts per step of the agent, or an upper bound if it varies."""

    factor: int = 1
    is_constant: bool = True

    def convert_to_inner_steps(self, agent_steps: int) -> int:
        """Return an inner limit that lets an episode last `agent_steps` steps."""
        return self.factor * (agent_steps if self.is_constant else max(agent_steps, PROBE_STEPS))

    def convert_to_agent_steps(self, inner_steps: int) -> int:
        """Return the maximum episode length under an inner limit of `inner_steps`."""
        return (inner_steps + self.factor - 1) // self.factor if self.is_constant else inner_steps


def find_time_limits(layers: Iterable[Any], attributes: tuple[str, ...]) -> list[TimeLimit]:
    """Return each of `attributes` that holds a positive integer in one of `layers`."""
    candidates = [TimeLimit(layer, name, vars(layer).get(name, 0)) for layer in layers for name in attributes]
    return [limit for limit in candidates if isinstance(limit.steps, int) and limit.steps > 0]


def measure_frame_skip(count_survived_steps: Callable[[int], int]) -> FrameSkip:
    """Measure the frame skip, whether a wrapper or the environment itself applies it.

    Args:
        count_survived_steps: Takes an inner limit, and returns how many of the first `PROBE_STEPS` steps of one
            fixed episode do not end it.
    """
    count_at_short_limit = count_survived_steps(PROBE_STEPS + 1)
    if count_at_short_limit == PROBE_STEPS:
        return FrameSkip()
    # The episode may have terminated instead of reaching the limit. If so, a long limit changes nothing.
    step_count = count_survived_steps(MAX_FRAME_SKIP * PROBE_STEPS + 1)
    if step_count <= count_at_short_limit:
        return FrameSkip()

    # Find the smallest factor that lets `step_count` steps survive, by doubling and then by bisection.
    lower_bound = 1
    factor = 2
    while factor < MAX_FRAME_SKIP and count_survived_steps(factor * step_count + 1) < step_count:
        lower_bound = factor
        factor *= 2
    while factor - lower_bound > 1:
        middle = (lower_bound + factor) // 2
        if count_survived_steps(middle * step_count + 1) < step_count:
            lower_bound = middle
        else:
            factor = middle
    # A constant skip makes the episode end exactly at multiples of the factor.
    is_constant = all(
        count_survived_steps(factor * steps) == steps - 1 and count_survived_steps(factor * steps + 1) == steps
        for steps in {1, min(2, step_count), step_count}
    )
    return FrameSkip(factor if is_constant else VARIABLE_SKIP_MARGIN * factor, is_constant)
