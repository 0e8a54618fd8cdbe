"""Writes the text tables among report records as LaTeX files."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from marl import atomic_io
from marl.reports.number_format import MISSING
from marl.reports.records import ReportRecord, TextTable

_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    # At the start of a row, these would be read as arguments of the preceding line break or rule.
    | {"[": "{[}", "*": "{*}"}
)


def write_latex_files(records: Iterable[ReportRecord], output_directory: Path) -> None:
    """Write each non-empty `TextTable` that has a `latex_path`, as a `tabular` for `\\input`."""
    for table in records:
        if isinstance(table, TextTable) and table.latex_path is not None and table.rows:
            atomic_io.write_text(output_directory / table.latex_path, _format_tabular(table))


def escape_latex(text: str) -> str:
    """Escape the special characters of `text`, and separate consecutive hyphens so that they do not form a dash."""
    return re.sub("-(?=-)", "-{}", text.translate(_ESCAPES))


def _format_tabular(table: TextTable) -> str:
    alignment = "l" + "r" * (len(table.header) - 1)
    lines = [
        f"% {escape_latex(table.title)}. Needs the package booktabs.",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        _format_row([escape_latex(name) for name in table.header]),
        r"\midrule",
        *(_format_row([escape_latex(name), *map(_format_numbers, values)]) for name, *values in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _format_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_numbers(cell: str) -> str:
    """Typeset a cell that contains only numbers formatted by marl, and no text from the user."""
    return "--" if cell == MISSING else cell.replace("%", r"\%").replace("-", "$-$")
