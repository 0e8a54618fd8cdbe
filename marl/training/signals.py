"""Defers SIGINT and SIGTERM, so that a run can finish its step and save a checkpoint."""

import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any, Self

from marl.accelerate import cancellation
from marl.envs.interruption import EnvInterruptedError, enforce_env_timeout, interrupt_env_call


class DeferredStop:
    """Inside the `with` block, Ctrl-C and SIGTERM only set `requested_signal`. They take effect when the block ends.

    The first signal also cancels any compilation, and is acknowledged through `print_message`. A second signal takes
    effect at once. A hung environment is first interrupted with an error, so that the run is saved as after any other
    env error.
    """

    def __init__(self, print_message: Callable[[str], None] = lambda _: None) -> None:
        self._print_message = print_message
        self.requested_signal: int | None = None
        self._previous_handlers: dict[int, Any] = {}
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        # Python allows only the main thread to install signal handlers.
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)
        return self

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self.requested_signal is not None:
            interrupt_env_call()
            raise _make_exit_exception(signal_number)
        self.requested_signal = signal_number
        self._exit_stack.enter_context(enforce_env_timeout())
        cancellation.set_stop_requested(True)
        with suppress(RuntimeError):  # The signal interrupted a write to the same buffered stream.
            self._print_message("Stopping after the current step. A second interrupt exits without a checkpoint.")

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self._exit_stack.close()
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, signal.SIG_DFL if handler is None else handler)
        if self.requested_signal is not None:
            cancellation.set_stop_requested(False)
            if exception_type in (None, EnvInterruptedError):
                raise _make_exit_exception(self.requested_signal)


def _make_exit_exception(signal_number: int) -> BaseException:
    return KeyboardInterrupt() if signal_number == signal.SIGINT else SystemExit(128 + signal_number)
