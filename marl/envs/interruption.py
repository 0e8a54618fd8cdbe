"""Interrupts a call into an environment that does not return after Ctrl-C or SIGTERM, so that the run can be saved."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

TIMEOUT_SECONDS = 3.0
"""The maximum duration of a `reset` or `step` after a stop has been requested."""
POLL_SECONDS = 0.25

_active_call = threading.local()


class EnvInterruptedError(RuntimeError):
    """A `reset` or `step` was abandoned because a stop had been requested. Its episodes are lost."""


@contextmanager
def allow_interruption() -> Iterator[None]:
    """Mark a call into an environment. During it, the learners' state is consistent and can be saved."""
    _active_call.start_time = time.monotonic()
    try:
        yield
    finally:
        _active_call.start_time = None


def interrupt_env_call(timeout: float = 0.0) -> None:
    """Raise `EnvInterruptedError` if this thread has been inside an environment for `timeout` seconds.

    Call it from a signal handler, so that the exception propagates through the blocked call.
    """
    start_time = getattr(_active_call, "start_time", None)
    if start_time is None:
        return
    elapsed_seconds = time.monotonic() - start_time
    if elapsed_seconds >= timeout:
        # Restart the timeout, for the env's clean-up code or in case the env catches the exception.
        _active_call.start_time = time.monotonic()
        raise EnvInterruptedError(
            f"The environment had not returned after {elapsed_seconds:.0f} s, so it was interrupted."
        )


@contextmanager
def enforce_env_timeout() -> Iterator[None]:
    """Interrupt any call into an environment that exceeds `TIMEOUT_SECONDS`. Use it only in the main thread."""
    previous_handler = signal.signal(signal.SIGALRM, lambda *_: interrupt_env_call(TIMEOUT_SECONDS))
    previous_timer = signal.setitimer(signal.ITIMER_REAL, POLL_SECONDS, POLL_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *previous_timer)
        signal.signal(signal.SIGALRM, previous_handler)
