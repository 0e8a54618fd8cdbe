"""Formats report records as self-contained HTML without scripts."""

import base64
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
import PIL.Image

from marl.reports.figures import DPI
from marl.reports.records import DataTable, ErrorBar, ReportRecord

SCREEN_DPI = 105


class _EmbeddedImage(NamedTuple):
    base64_data: str
    width: int
    """In CSS pixels."""


def format_html(title: str, records: Iterable[ReportRecord], *, is_fragment: bool = False) -> str:
    """Render `records` with the templates in `templates/`, which escape all text.

    Args:
        title: The title of the page.
        records: The content of the page.
        is_fragment: If true, omit `<html>`, `<head>` and `<body>`, for a notebook. The styles apply only to the report.
    """
    visible_records = [record for record in records if record.in_html and not isinstance(record, DataTable)]
    record_groups = [(record_type.__name__, list(group)) for record_type, group in groupby(visible_records, key=type)]
    template = _TEMPLATES.get_template("page.html")
    return template.render(title=title, record_groups=record_groups, is_fragment=is_fragment)


def _embed_image(path: Path) -> _EmbeddedImage | None:
    if not path.is_file():
        return None
    with PIL.Image.open(path) as image:
        return _EmbeddedImage(base64.b64encode(path.read_bytes()).decode(), width=image.width * SCREEN_DPI // DPI)


def _scale_error_bars(error_bars: Sequence[ErrorBar]) -> list[list[float]]:
    """Convert `error_bars` to percentages of the range that they span together."""
    values = np.array(error_bars)
    return (100 * (values - values.min()) / max(np.ptp(values), 1e-6)).round(1).tolist()


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("marl.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"embed_image": _embed_image, "scale_error_bars": _scale_error_bars}
