"""The progress display of a training run."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 15


class BrokenPipeSafeConsole(Console):
    """A console that stops writing on a broken pipe, where rich's default would exit the process."""

    def on_broken_pipe(self) -> None:
        self.quiet = True
        # Without this redirection, Python fails at exit when it flushes the stream.
        with Path(os.devnull).open("wb") as null_file:
            os.dup2(null_file.fileno(), self.file.fileno())


class ProgressDisplay:
    """Shows the frame count and each group's return on stderr.

    Inside its `with` block it draws a progress bar on a terminal or in a notebook with widgets. Elsewhere it prints a
    line every `SECONDS_BETWEEN_LINES`.
    """

    def __init__(
        self,
        groups: Sequence[str],
        *,
        initial_frames: int,
        total_frames: int,
        enabled: bool,
        return_label: str = "return",
    ) -> None:
        console = BrokenPipeSafeConsole(stderr=True, quiet=not enabled, markup=False, highlight=False, emoji=False)
        can_redraw = find_spec("ipywidgets") is not None if console.is_jupyter else console.is_terminal
        self._console = console
        self._shows_bar = enabled and can_redraw
        self._bar = Progress(
            BarColumn(bar_width=16),
            TaskProgressColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=2,
            disable=not self._shows_bar,
        )
        self._bar_task_id = self._bar.add_task("", total=total_frames, completed=initial_frames)
        self._total_frames = total_frames
        self._return_label = return_label
        self._formatted_returns = dict.fromkeys(groups, "-")
        self._last_line_time = time.monotonic()

    def print_message(self, text: str) -> None:
        """Print one line. Write errors, as from a closed terminal or a full disk, are ignored."""
        with suppress(OSError):
            self._console.print(text, soft_wrap=True)

    def update(self, row: Mapping[str, float]) -> None:
        """Show a log row. A group without a return in `row` keeps its previous one."""
        for group in self._formatted_returns:
            if f"{group}/return" in row:
                self._formatted_returns[group] = f"{row[f'{group}/return']:.4g}"
        returns_text = ", ".join(f"{group} {value}" for group, value in self._formatted_returns.items())
        text = f"{row['frames']:,} frames, {self._return_label}: {returns_text}"
        self._bar.update(self._bar_task_id, completed=row["frames"], description=text)
        is_line_due = time.monotonic() - self._last_line_time > SECONDS_BETWEEN_LINES
        if not self._shows_bar and (is_line_due or row["frames"] >= self._total_frames):
            self._last_line_time = time.monotonic()
            self.print_message(text)

    def __enter__(self) -> Self:
        if self._shows_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._shows_bar:
            self._bar.stop()
