"""Replaces the data-dependent methods of the VMAS simulator by traceable equivalents while a step is traced."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from vmas.simulator.core import Entity, Sphere, World
from vmas.simulator.utils import ScenarioUtils

from marl.accelerate.random_operators import sample_free_positions
from marl.accelerate.tracer import mark_iteration_end
from marl.code_origin import is_simulator_namespace
from marl.envs.vmas.tracing.symbolic import SymbolicContext, get_number_type

_COLLISION_LOOP_CODE = World._apply_vectorized_enviornment_force.__code__


@contextmanager
def patch_simulator(world: World, context: SymbolicContext) -> Iterator["CollisionTest"]:
    """Patch the collision test, the substep loop and the rejection sampling of positions inside the `with` block."""
    classes = type(world).__mro__
    for subclass in classes[: classes.index(World)]:
        if any("vectorized" in name or name == "update_env_forces" for name in vars(subclass)):
            context.tracer.abort_tracing(f"uses {subclass.__name__}, which overrides VMAS's collision forces")
    collision_test = CollisionTest(world, context)
    sampler = functools.partial(_sample_free_position, context, ScenarioUtils.find_random_pos_for_entity)
    with (
        mock.patch.multiple(
            world,
            collides=collision_test,
            update_env_forces=_MaskedForceUpdate(world, collision_test.force_masks),
            _integrate_state=_SubstepMarker(world),
        ),
        mock.patch.object(ScenarioUtils, "find_random_pos_for_entity", staticmethod(sampler)),
    ):
        yield collision_test


class CollisionTest:
    """Replaces `world.collides`, whose last test is whether the two entities are close in any env of the batch.

    A scenario gets the result of that test as a symbolic bool. The physics gets True, so that the graph always computes
    the pair's forces, and they are masked by the result.

    Attributes:
        force_masks: The result of the test, a bool scalar, by the ids of the two entities.
    """

    def __init__(self, world: World, context: SymbolicContext) -> None:
        self.force_masks: dict[frozenset[int], Tensor] = {}
        self._collides = world.collides
        self._context = context
        self._is_close: Tensor | None = None

    def intercept_condition(self, frame: FrameType, condition: Tensor) -> bool:
        """Return whether `frame` runs `world.collides` for this object. If so, keep `condition` as the result."""
        caller = frame.f_back
        if frame.f_code is World.collides.__code__ and caller and caller.f_code is CollisionTest.__call__.__code__:
            self._is_close = condition
            return True
        return False

    # The parameter names are VMAS's, since a scenario may pass them by keyword.
    def __call__(self, a: Entity, b: Entity) -> Any:
        result = self._collides(a, b)
        is_close = self._is_close
        self._is_close = None
        if is_close is None:
            return result
        if sys._getframe(1).f_code is not _COLLISION_LOOP_CODE:
            return self._context.wrap_tensor(is_close)
        # Two spheres that fail the test exert no force anyway. Lines and boxes have a contact margin that still does.
        if not (isinstance(a.shape, Sphere) and isinstance(b.shape, Sphere)):
            self.force_masks[frozenset((id(a), id(b)))] = is_close
        return True


class _MaskedForceUpdate:
    """Replaces `world.update_env_forces`. It zeroes the forces of the pairs that eager execution would have skipped."""

    def __init__(self, world: World, force_masks: dict[frozenset[int], Tensor]) -> None:
        self._world = world
        self._force_masks = force_masks

    def __call__(self, a: Entity, force_a: Any, torque_a: Any, b: Entity, force_b: Any, torque_b: Any) -> None:
        mask = self._force_masks.pop(frozenset((id(a), id(b))), None)
        if mask is not None:
            force_a, torque_a, force_b, torque_b = (
                torch.where(mask, value, 0.0) if isinstance(value, Tensor) else value
                for value in (force_a, torque_a, force_b, torque_b)
            )
        World.update_env_forces(self._world, a, force_a, torque_a, b, force_b, torque_b)


class _SubstepMarker:
    """Replaces `world._integrate_state`. It marks the end of each substep, so that equal substeps become one loop."""

    def __init__(self, world: World) -> None:
        self._world = world

    def __call__(self, entity: Entity, substep: int) -> None:
        type(self._world)._integrate_state(self._world, entity, substep)
        if entity is self._world.entities[-1]:
            mark_iteration_end()


def _sample_free_position(
    context: SymbolicContext, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    """Replace the rejection sampling loop of `find_random_pos_for_entity` by one operator with the same samples."""
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    occupied_positions = arguments["occupied_positions"]
    distance_and_bounds = (arguments["min_dist_between_entities"], *arguments["x_bounds"], *arguments["y_bounds"])
    batch_size = arguments["world"].batch_dim if arguments["env_index"] is None else 1
    is_supported = (
        is_simulator_namespace(getattr(original, "__globals__", {}))
        and all(map(get_number_type, distance_and_bounds))
        and occupied_positions.shape[::2] == (batch_size, 2)
    )
    if not is_supported:
        return original(*args, **kwargs)
    predicate = context.tracer.predicate
    is_enabled = context.to_tensor(True, torch.bool) if predicate is None else predicate
    scalars = [context.to_tensor(number, torch.float64) for number in distance_and_bounds]
    return sample_free_positions(occupied_positions, is_enabled, *scalars)
