"""The exception that makes a function fall back to eager execution."""

from typing import Self


class NotCompilableError(Exception):
    """A function must run eagerly. The message gives the reason in one line."""

    @classmethod
    def from_exception(cls, error: Exception, stage: str) -> Self:
        """Return an error that reports `error` as the failure of `stage`, such as `"tracing"`."""
        first_line = str(error).strip().partition("\n")[0]
        return cls(f"{stage} failed ({type(error).__name__}: {first_line})")
