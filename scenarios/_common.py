"""Functions that the scenarios share: option validation, reset sampling, team coordinate frames and steering."""

from collections.abc import Sequence

import torch
from torch import Tensor
from vmas.simulator.core import Agent, Entity, World

MAX_AGENTS = 100
"""The largest group. Each agent observes all the others, so the cost of a step is quadratic in their number."""
MAX_SHAPING = 1000.0
RED = 1
BLUE = -1
"""A team is identified by a sign, so `-sign` is its opponent and `sign * x` is x in its coordinate frame."""


def check_integer(name: str, value: object, minimum: int = 1, maximum: int = MAX_AGENTS) -> int:
    """Return the option `value`, or raise `ValueError` unless it is an integer from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, int) or not minimum <= value <= maximum:
        raise ValueError(f"{name} must be an integer from {minimum} to {maximum}, not {value!r}.")
    return value


def check_number(name: str, value: object, minimum: float = 0.0, maximum: float = MAX_SHAPING) -> float:
    """Return the option `value` as a float, or raise `ValueError` unless it is a number from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not minimum <= value <= maximum:
        raise ValueError(f"{name} must be a number from {minimum:g} to {maximum:g}, not {value!r}.")
    return float(value)


def check_group(group: str, valid_groups: Sequence[str]) -> None:
    """Raise `ValueError` if `group` is not in `valid_groups`."""
    if group not in valid_groups:
        raise ValueError(f"There is no group {group!r}. Choose from: {', '.join(valid_groups)}.")


def get_reset_slice(env_index: int | None) -> slice:
    """Return the slice of the env axis that `reset_world_at(env_index)` resets."""
    return slice(None) if env_index is None else slice(env_index, env_index + 1)


def sample_uniform(world: World, env_index: int | None, *, low: float, high: float, size: int = 1) -> Tensor:
    """Return independent uniform samples `[env, size]`, for each env that `reset_world_at(env_index)` resets."""
    env_count = world.batch_dim if env_index is None else 1
    return low + (high - low) * torch.rand(env_count, size, device=world.device)


def polar_to_cartesian(radius: Tensor | float, angle: Tensor) -> Tensor:
    """Return vectors `[env, 2]` for `radius` and `angle`, each `[env, 1]`."""
    return radius * torch.cat([angle.cos(), angle.sin()], dim=-1)


def stack_positions(entities: Sequence[Entity]) -> Tensor:
    """Return the positions of `entities`, `[env, entity, 2]`."""
    return torch.stack([entity.state.pos for entity in entities], dim=1)


def compute_pairwise_distances(first: Sequence[Entity], second: Sequence[Entity]) -> Tensor:
    """Return the distances between the entities' centres, `[env, len(first), len(second)]`."""
    return (stack_positions(first).unsqueeze(2) - stack_positions(second).unsqueeze(1)).norm(dim=-1)


def get_team_sign(agent: Agent) -> int:
    """Return `RED` or `BLUE`."""
    return RED if agent.name.startswith("red") else BLUE


def mirror_vectors(vectors: Tensor, sign: int) -> Tensor:
    """Convert `vectors` `[..., 2]` from the world's coordinate frame to that of team `sign`, or back.

    Red's frame is the world's, and blue's has x negated.
    """
    return torch.stack([sign * vectors[..., 0], vectors[..., 1]], dim=-1)


def observe_agents(agent: Agent, red: Sequence[Agent], blue: Sequence[Agent]) -> Tensor:
    """Return what `agent` observes of all agents, `[env, 4 * agent_count]`, in its team's coordinate frame.

    That is its position and velocity, then the relative position and the velocity of each teammate and each opponent.
    """
    sign = get_team_sign(agent)
    teammates_first = [*red, *blue] if sign == RED else [*blue, *red]
    vectors = [agent.state.pos, agent.state.vel]
    for other in teammates_first:
        if other is not agent:
            vectors += [other.state.pos - agent.state.pos, other.state.vel]
    return mirror_vectors(torch.stack(vectors, dim=1), sign).flatten(1)


def select_by_min_cost(items: Tensor, costs: Tensor) -> Tensor:
    """Return `[..., feature]`: the one of `items` `[..., item, feature]` with the minimum of `costs` `[..., item]`."""
    return items.take_along_dim(costs.argmin(dim=-1)[..., None, None], dim=-2).squeeze(-2)


def scale_to_action_bounds(force: Tensor) -> Tensor:
    """Scale `force` `[..., 2]` down until both components are in [-1, 1]. Unlike clamping, this keeps its direction."""
    return force / force.abs().amax(dim=-1, keepdim=True).clamp(min=1.0)


def compute_repulsion(offsets: Tensor, max_distance: float) -> Tensor:
    """Return the total force `[..., 2]` away from the relative positions `offsets` `[..., item, 2]`.

    The magnitude of each item's force falls linearly from 1 at distance 0 to 0 at `max_distance`.
    """
    distance = offsets.norm(dim=-1, keepdim=True).clamp(min=1e-6)
    return (-offsets / distance * (1 - distance / max_distance).clamp(min=0.0)).sum(dim=-2)
