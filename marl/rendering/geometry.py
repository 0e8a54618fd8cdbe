"""Extracts the visible shapes of a VMAS world from its state, without OpenGL."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.path import Path
from matplotlib.transforms import Affine2D
from torch import Tensor
from vmas.simulator.core import Agent, Box, Entity, Shape, Sphere, World
from vmas.simulator.sensors import Lidar

Color = tuple[float, float, float]
"""Red, green and blue, from 0 to 1."""

UNIT_SQUARE = Path.unit_rectangle().transformed(Affine2D().translate(-0.5, -0.5))
UNIT_SEGMENT = Path([(-0.5, 0.0), (0.5, 0.0)])


@dataclass(frozen=True, kw_only=True)
class EntityGeometry:
    """The appearance of one entity at one step, in world coordinates."""

    name: str
    position: np.ndarray
    """`[2]`."""
    angle: float
    outline: Path
    color: Color
    is_agent: bool
    is_translucent: bool
    """Whether it is a hollow box or a landmark without collisions, such as a goal."""
    is_static: bool
    """Whether it is a fixed box or line, such as a wall or a floor, which may extend far beyond the agents."""
    ray_endpoints: np.ndarray
    """`[ray, 2]`: where the rays of its lidars end."""
    message: np.ndarray
    """`[channel]`: its communication action, which is empty for a silent entity."""

    @property
    def vertices(self) -> np.ndarray:
        """`[vertex, 2]`: the points of `outline`."""
        return np.asarray(self.outline.vertices)

    @property
    def is_line(self) -> bool:
        return len(self.outline) == len(UNIT_SEGMENT)


def extract_geometry(world: World) -> list[EntityGeometry]:
    """Return the visible entities of env 0 that have finite coordinates, with landmarks before agents."""
    geometries = [_extract_entity(entity) for entity in world.entities if entity.is_rendering[0]]
    return [geometry for geometry in geometries if np.isfinite(geometry.vertices).all()]


def get_entity_color(entity: Entity) -> Color:
    """Return the entity's colour in env 0. VMAS allows one colour or one per env, and does not clamp them."""
    red, green, blue = torch.as_tensor(entity.color).detach().float().flatten()[:3].clamp(0, 1).tolist()
    return red, green, blue


def _extract_entity(entity: Entity) -> EntityGeometry:
    position = _read_first_env(entity.state.pos)
    angle = entity.state.rot[0].item()
    is_agent = isinstance(entity, Agent)
    has_message = is_agent and not entity.silent and entity.state.c is not None
    return EntityGeometry(
        name=entity.name,
        position=position,
        angle=angle,
        outline=_make_outline(entity.shape, position, angle),
        color=get_entity_color(entity),
        is_agent=is_agent,
        is_translucent=not (is_agent or entity.collide) or getattr(entity.shape, "hollow", False),
        is_static=not (is_agent or entity.movable or entity.rotatable or isinstance(entity.shape, Sphere)),
        ray_endpoints=position + np.concatenate([np.empty((0, 2)), *_iterate_ray_offsets(entity, angle)]),
        message=_read_first_env(entity.state.c) if has_message else np.empty(0),
    )


def _make_outline(shape: Shape, position: np.ndarray, angle: float) -> Path:
    if isinstance(shape, Sphere):
        unit_shape = Path.unit_circle()
        scale = Affine2D().scale(float(shape.radius))
    elif isinstance(shape, Box):
        unit_shape = UNIT_SQUARE
        scale = Affine2D().scale(float(shape.length), float(shape.width))
    else:
        unit_shape = UNIT_SEGMENT
        scale = Affine2D().scale(float(shape.length), 1.0)
    return unit_shape.transformed(scale.rotate(angle).translate(*position))


def _iterate_ray_offsets(entity: Entity, angle: float) -> Iterator[np.ndarray]:
    """Yield `[ray, 2]` for each visible lidar: the endpoints of its rays relative to the entity's position."""
    for sensor in getattr(entity, "sensors", ()):
        if isinstance(sensor, Lidar) and sensor._render and sensor._last_measurement is not None:
            ray_angles = _read_first_env(sensor._angles) + angle
            directions = np.stack([np.cos(ray_angles), np.sin(ray_angles)], axis=-1)
            yield _read_first_env(sensor._last_measurement)[:, None] * directions


def _read_first_env(values: Tensor) -> np.ndarray:
    return np.array(values[0].tolist())
