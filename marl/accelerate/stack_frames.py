"""Finds the line of user code that is running, for the messages that explain a fallback to eager execution."""

import sys
from pathlib import Path
from types import FrameType

from marl.code_origin import get_file_owner, is_simulator_namespace

UNKNOWN_LOCATION = "the step"
"""The subject of a message for which no source line is known."""


def find_user_frame(frame: FrameType | None = None) -> FrameType | None:
    """Return the innermost frame that runs user code, searching outwards from `frame` or from the caller."""
    frame = frame or sys._getframe(1)
    while frame is not None and get_file_owner(frame.f_code.co_filename) != "user":
        frame = frame.f_back
    return frame


def format_location(filename: str, line: int | None) -> str:
    """Return a location such as `my_scenario.py:42`."""
    return f"{Path(filename).name}:{line}"


def get_current_location(frame: FrameType | None = None) -> str:
    """Return the location of the innermost user code, searching outwards from `frame` or from the caller."""
    frame = find_user_frame(frame)
    if frame is None:
        return UNKNOWN_LOCATION
    # The scenario's line is more informative than the line of the VMAS simulator that it called.
    caller: FrameType | None = frame
    while caller is not None and is_simulator_namespace(caller.f_globals):
        caller = caller.f_back
    if caller is not None and get_file_owner(caller.f_code.co_filename) == "user":
        frame = caller
    return format_location(frame.f_code.co_filename, frame.f_lineno)
