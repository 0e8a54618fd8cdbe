"""Rasterizes the geometry of VMAS episodes, with one fixed viewport for each episode.

A rectangle is an array `[[left, bottom], [right, top]]` in world coordinates.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.path import Path
from matplotlib.transforms import Affine2D
from PIL import Image

from marl.rendering.geometry import UNIT_SQUARE, Color, EntityGeometry

EpisodeGeometry = Sequence[Sequence[EntityGeometry]]
"""The visible entities at each step of an episode."""

BACKGROUND_COLOR = (1.0, 1.0, 1.0)
GRID_COLOR = (0.93, 0.94, 0.95)
FOREGROUND_COLOR = (0.25, 0.27, 0.3)
BLACK = (0.0, 0.0, 0.0)
MARGIN_FRACTION = 0.04
"""The margin around the viewport, as a fraction of the extent of the moving entities."""
MAX_STATIC_FRACTION = 0.15
"""How far the viewport grows to include walls and floors, as a fraction of the same extent."""
MIN_SIDE_FRACTIONS = (0.85, 0.45)
"""The minimum width and height of a frame, as fractions of its longer side."""
TRAIL_STEPS = 12
REFERENCE_SIZE = 560
"""The frame size at which line widths are in pixels. They scale with the frame."""
_CORNER_SIGNS = np.array([[-1], [1]])
"""Multiplies half-extents to give the corners of a centred rectangle."""


def rasterize_episodes(episodes: Sequence[EpisodeGeometry], semidims: np.ndarray, size: int) -> Iterator[Image.Image]:
    """Yield one frame for each step. All frames have the same shape.

    Args:
        episodes: The geometry of each episode.
        semidims: `[2]`: the world's half-width and half-height, infinite where it is unbounded.
        size: The longer side of a frame, in pixels.
    """
    # VMAS bounds an agent's centre, so its outline extends beyond `semidims`.
    agent_radii = [np.ptp(entity.vertices, axis=0).min() / 2 for entity in episodes[0][0] if entity.is_agent]
    boundary_semidims = semidims + max(agent_radii, default=0)
    viewports = [_compute_viewport(episode, boundary_semidims) for episode in episodes]
    mean_extent = np.mean([np.ptp(viewport, axis=0) for viewport in viewports], axis=0)
    side_fractions = (mean_extent / mean_extent.max()).clip(MIN_SIDE_FRACTIONS)
    width, height = (size * side_fractions).round().astype(int).tolist()
    for episode, viewport in zip(episodes, viewports, strict=True):
        canvas = _Canvas(width, height, viewport)
        for step, entities in enumerate(episode):
            canvas.draw_background()
            canvas.draw_boundary(boundary_semidims)
            recent_steps = episode[max(step - TRAIL_STEPS, 0) : step + 1]
            for entity in entities:
                if entity.is_agent:
                    canvas.draw_trail(_find_positions(recent_steps, entity.name), entity.color)
            for entity in sorted(entities, key=lambda entity: (entity.is_agent, not entity.is_translucent)):
                canvas.draw_entity(entity)
            yield canvas.to_image()


def _find_positions(steps: EpisodeGeometry, name: str) -> list[np.ndarray]:
    return [entity.position for entities in steps for entity in entities if entity.name == name]


def _compute_viewport(episode: EpisodeGeometry, semidims: np.ndarray) -> np.ndarray:
    """Return a rectangle that contains the world's boundary and all moving entities throughout `episode`."""
    # Scenarios move unused landmarks far outside the boundary.
    entities = [
        entity for step in episode for entity in step if entity.is_agent or (abs(entity.position) < 2 * semidims).all()
    ]
    boundary = np.where(np.isfinite(semidims), semidims, np.nan) * _CORNER_SIGNS
    moving_bounds = _compute_bounds([boundary, *(entity.vertices for entity in entities if not entity.is_static)])
    full_bounds = _compute_bounds([moving_bounds, *(entity.vertices for entity in entities if entity.is_static)])
    extent = max(np.ptp(moving_bounds, axis=0).max(), 1.0)
    outward_offsets = extent * _CORNER_SIGNS
    lower_limit, upper_limit = moving_bounds + MAX_STATIC_FRACTION * outward_offsets
    return full_bounds.clip(lower_limit, upper_limit) + MARGIN_FRACTION * outward_offsets


def _compute_bounds(point_sets: list[np.ndarray]) -> np.ndarray:
    """Return the bounding rectangle of the finite coordinates in arrays `[point, 2]`."""
    coordinates_by_axis = [values[np.isfinite(values)] for values in np.concatenate(point_sets).T]
    return np.array([(values.min(), values.max()) if len(values) else (0.0, 0.0) for values in coordinates_by_axis]).T


class _Canvas:
    """Draws with Matplotlib's Agg renderer directly. A figure's artists would cost many times more than the drawing."""

    def __init__(self, width: int, height: int, viewport: np.ndarray) -> None:
        self._renderer = RendererAgg(width, height, dpi=72 * max(width, height) / REFERENCE_SIZE)
        scale = (np.array([width, height]) / np.ptp(viewport, axis=0)).min()
        center = viewport.mean(0)
        self._world_to_pixels = Affine2D().translate(*-center).scale(scale).translate(width / 2, height / 2)
        self._visible_bounds = self._world_to_pixels.inverted().transform([(0, 0), (width, height)])
        self._visible_extent = max(width, height) / scale
        self._reference_pixel_size = self._visible_extent / REFERENCE_SIZE

    def draw_background(self) -> None:
        """Clear the canvas, and draw a grid that shows the scale."""
        self._draw_path(_make_rectangle(self._visible_bounds), BACKGROUND_COLOR, width=2, fill_color=BACKGROUND_COLOR)
        spacing = 2.0 ** np.round(np.log2(self._visible_extent / 8))
        (left, bottom), (right, top) = self._visible_bounds
        grid_xs = spacing * np.arange(np.ceil(left / spacing), right / spacing)
        grid_ys = spacing * np.arange(np.ceil(bottom / spacing), top / spacing)
        lines = [[(x, bottom), (x, top)] for x in grid_xs] + [[(left, y), (right, y)] for y in grid_ys]
        self._draw_path(_make_segments(np.array(lines)), GRID_COLOR, width=1)

    def draw_boundary(self, semidims: np.ndarray) -> None:
        """Draw the world's boundary. Its infinite sides are clipped to a position outside the frame."""
        lower_limit, upper_limit = self._visible_bounds + self._visible_extent * _CORNER_SIGNS
        corners = (semidims * _CORNER_SIGNS).clip(lower_limit, upper_limit)
        self._draw_path(_make_rectangle(corners), FOREGROUND_COLOR, width=1.5, alpha=0.5)

    def draw_trail(self, positions: list[np.ndarray], color: Color) -> None:
        """Draw a line through `positions`, from oldest to newest, that fades with age."""
        for age, (end, start) in enumerate(zip(positions[::-1], positions[-2::-1], strict=False)):
            if np.linalg.norm(end - start) > self._visible_extent / 6:  # The scenario teleported the agent.
                return
            intensity = 1 - age / TRAIL_STEPS
            faded_color = _blend_colors(color, BACKGROUND_COLOR, fraction=1 - 0.5 * intensity)
            self._draw_path(Path([start, end]), faded_color, width=1 + 2 * intensity)

    def draw_entity(self, entity: EntityGeometry) -> None:
        """Draw an entity's lidar rays, shape, heading and message."""
        if len(entity.ray_endpoints):
            rays = np.stack(np.broadcast_arrays(entity.position, entity.ray_endpoints), axis=1)
            self._draw_path(_make_segments(rays), entity.color, width=1, alpha=0.4)
        if entity.is_line:
            self._draw_path(entity.outline, entity.color, width=3)
        elif entity.is_translucent:
            self._draw_path(entity.outline, entity.color, width=0, alpha=0.45, fill_color=entity.color)
            self._draw_path(entity.outline, entity.color, width=1.5)
        else:
            edge_color = _blend_colors(entity.color, BLACK, fraction=0.3)
            self._draw_path(entity.outline, edge_color, width=1.5, alpha=0.92, fill_color=entity.color)
        if entity.is_agent and entity.angle:
            heading = np.array([np.cos(entity.angle), np.sin(entity.angle)])
            length = ((entity.vertices - entity.position) @ heading).max()
            self._draw_path(Path([entity.position, entity.position + length * heading]), BACKGROUND_COLOR, width=1.5)
        self._draw_message(entity)

    def to_image(self) -> Image.Image:
        return Image.fromarray(np.asarray(self._renderer.buffer_rgba())).convert("RGB")

    def _draw_message(self, entity: EntityGeometry) -> None:
        """Draw one bar for each channel of the message, above the entity."""
        pixel_size = self._reference_pixel_size
        empty_bar_color = _blend_colors(FOREGROUND_COLOR, BACKGROUND_COLOR, fraction=0.8)
        bottom = entity.vertices[:, 1].max() + 4 * pixel_size
        for index, value in enumerate(np.nan_to_num(entity.message).clip(0, 1)):
            left = entity.position[0] + 7 * pixel_size * (index - len(entity.message) / 2)
            for height, color in ((1.0, empty_bar_color), (value, FOREGROUND_COLOR)):
                corners = np.array([left, bottom]) + pixel_size * np.array([(1, 0), (6, 14 * height)])
                self._draw_path(_make_rectangle(corners), color, width=0, fill_color=color)

    def _draw_path(
        self, path: Path, color: Color, *, width: float, alpha: float = 1.0, fill_color: Color | None = None
    ) -> None:
        graphics_context = self._renderer.new_gc()
        graphics_context.set_alpha(alpha)
        graphics_context.set_foreground(color)
        graphics_context.set_linewidth(width)
        graphics_context.set_capstyle("round")
        graphics_context.set_snap(False)
        self._renderer.draw_path(graphics_context, path, self._world_to_pixels, fill_color)


def _make_rectangle(corners: np.ndarray) -> Path:
    return UNIT_SQUARE.transformed(Affine2D().scale(*np.ptp(corners, axis=0)).translate(*corners.mean(0)))


def _make_segments(endpoints: np.ndarray) -> Path:
    """Return a path of separate line segments from `endpoints` of shape `[segment, 2, 2]`."""
    return Path(endpoints.reshape(-1, 2), [Path.MOVETO, Path.LINETO] * len(endpoints))


def _blend_colors(start: Color, end: Color, fraction: float) -> Color:
    red, green, blue = (first + fraction * (second - first) for first, second in zip(start, end, strict=True))
    return red, green, blue
