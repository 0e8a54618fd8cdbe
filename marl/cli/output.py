"""Printing of results and errors."""

import sys
from typing import NoReturn, TextIO

from marl.errors import UsageError
from marl.sanitize import escape_multiline_text


def print_escaped(value: object, stream: TextIO | None = None) -> None:
    """Print `value`, escaping control characters and any characters that the stream's encoding lacks."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    text = escape_multiline_text(str(value))
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def exit_with_error(error: Exception) -> NoReturn:
    """Print `error` to stderr, and exit with status 2 for a `UsageError` and 1 for any other."""
    print_escaped(f"error: {error}", sys.stderr)
    sys.exit(2 if isinstance(error, UsageError) else 1)
