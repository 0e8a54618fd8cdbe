"""Cancels a running compilation on SIGINT or SIGTERM, and terminates the processes that it started."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import psutil

BUILD_PROCESS_MARKER = "marl-background-build"
"""A command-line argument that identifies the process of `parallel_build.build_in_parallel`."""
COMPILER_MARKER = "TORCH_INDUCTOR_CPP_WRAPPER"
"""A macro that TorchInductor defines on the command line of every C++ compiler that it starts."""
TERMINATION_TIMEOUT_SECONDS = 1.0
POLL_INTERVAL_SECONDS = 0.005

_stop_requested = False


class CompilationCancelled(BaseException):
    """The training loop is stopping. This is not an `Exception`, since TorchInductor catches and wraps those."""


def set_stop_requested(is_requested: bool) -> None:
    """Record whether a signal handler has deferred a stop. While it has, `cancel_on_signal` cancels every block."""
    global _stop_requested
    _stop_requested = is_requested


@contextmanager
def cancel_on_signal() -> Iterator[None]:
    """Wrap the SIGINT and SIGTERM handlers, so that a signal that ends the block first terminates the compilers.

    Raises:
        CompilationCancelled: If the wrapped handler defers the stop with `set_stop_requested`, or already has.
    """
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # Other threads cannot set handlers.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(signal_number)
            if handler not in (None, signal.SIG_IGN):
                previous_handlers[signal_number] = handler

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        previous_handler = previous_handlers[signal.Signals(signal_number)]
        try:
            if callable(previous_handler):
                previous_handler(signal_number, frame)
            else:
                # The default action ends the process without unwinding the stack.
                terminate_compilers()
                signal.signal(signal_number, signal.SIG_DFL)
                signal.raise_signal(signal_number)
            _raise_if_stop_requested()
        except BaseException:
            # Before the stack unwinds: subprocess.run would kill only the compiler driver, and orphan its children.
            terminate_compilers()
            raise

    try:
        for signal_number in previous_handlers:
            signal.signal(signal_number, handle_signal)
        _raise_if_stop_requested()
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _raise_if_stop_requested() -> None:
    if _stop_requested:
        raise CompilationCancelled


def terminate_compilers() -> None:
    """Terminate the child processes that are compilers or background builds. Other children are not affected."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if {BUILD_PROCESS_MARKER, COMPILER_MARKER} & set(child.cmdline()):
                terminate_process_tree(child.pid)


def terminate_process_tree(pid: int) -> None:
    """Send SIGTERM to `pid` and its descendants. Unlike SIGKILL, it lets a compiler delete its partial output."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        process.suspend()  # It must not start a child between the call of children() and its termination.
        try:
            for child in process.children():
                terminate_process_tree(child.pid)
        finally:
            process.terminate()
            process.resume()
        # Process.wait would reap a child, and its Popen would then report exit code 0.
        deadline = time.monotonic() + TERMINATION_TIMEOUT_SECONDS
        while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL_SECONDS)
