"""The caption under a video frame: the task, the step and each group's cumulative reward."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from marl.rendering.geometry import Color

BACKGROUND_COLOR = "#f1f3f5"
TEXT_COLOR = "#212529"
HEADER_COLOR = "#6c757d"
COLUMN_COUNT = 2
MAX_GROUPS = 12
MAX_NAME_LENGTH = 200


@dataclass(frozen=True)
class Caption:
    """The text for one frame. Names are drawn literally, and are never interpreted as markup."""

    title: str
    progress: str
    """The episode and the step."""
    returns: Mapping[str, float]
    """Each group's cumulative reward in this episode."""
    colors: Mapping[str, Color]
    """The colour of each group whose agents all have the same one."""

    def append_to_frame(self, frame: Image.Image) -> Image.Image:
        """Return a taller copy of `frame` with this caption below it."""
        font_size = max(round(frame.width / 40), 8)
        line_height = round(1.5 * font_size)
        groups = list(self.returns)[:MAX_GROUPS]
        line_count = 1 + math.ceil(len(groups) / COLUMN_COUNT)
        image = Image.new("RGB", (frame.width, frame.height + line_height * line_count + font_size), BACKGROUND_COLOR)
        image.paste(frame)
        draw = ImageDraw.Draw(image)
        header_y = frame.height + (font_size + line_height) // 2
        _draw_name_and_value(
            draw,
            self.title,
            self.progress,
            left=font_size,
            right=frame.width - font_size,
            y=header_y,
            font_size=font_size,
            color=HEADER_COLOR,
        )
        column_width = frame.width // COLUMN_COUNT
        for index, group in enumerate(groups):
            row, column = divmod(index, COLUMN_COUNT)
            left = column_width * column + font_size
            right = left + column_width - 2 * font_size
            y = header_y + line_height * (1 + row)
            if group in self.colors:
                swatch_box = (left, y - 0.4 * font_size, left + 0.8 * font_size, y + 0.4 * font_size)
                fill_color = tuple(round(255 * channel) for channel in self.colors[group])
                draw.rounded_rectangle(swatch_box, radius=0.2 * font_size, fill=fill_color)
                left += round(1.3 * font_size)
            value = f"{self.returns[group]:z,.2f}"
            _draw_name_and_value(draw, group, value, left=left, right=right, y=y, font_size=font_size, color=TEXT_COLOR)
        return image


def _draw_name_and_value(
    draw: ImageDraw.ImageDraw, name: str, value: str, *, left: int, right: int, y: int, font_size: int, color: str
) -> None:
    """Draw `value` right-aligned and `name` left-aligned, truncating `name` to the remaining width."""
    font = _load_font(font_size)
    name = " ".join(name.split())[:MAX_NAME_LENGTH]
    available_width = right - left - font.getlength(value) - font_size / 2
    while len(name) > 1 and font.getlength(name) > available_width:
        name = name[:-2] + "…"
    draw.text((left, y), name, fill=color, font=font, anchor="lm")
    draw.text((right, y), value, fill=color, font=font, anchor="rm")


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)
