"""The entry point of a worker process, and its channel to the parent.

The worker reads a pickled function from stdin and calls it with a `Channel`. If the parent then sends `STOP` or dies,
the worker acts as on SIGTERM: it writes its checkpoints and exits.
"""

import _thread
import faulthandler
import os
import pickle
import queue
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any, BinaryIO

SIGNAL_TIMEOUT_SECONDS = 1.0
STOP = "stop"
"""Asks the worker to stop. Every other object after the function is a reply, wrapped in a tuple."""


def write_message(stream: BinaryIO, message: object) -> None:
    """Write `message` to a pipe. A closed pipe is ignored, since the exit of its reader is detected separately."""
    data = pickle.dumps(message)
    with suppress(OSError):
        stream.write(data)
        stream.flush()


class Channel:
    """The worker's end of the pipes to its parent. Messages and replies must support the standard `pickle`."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO) -> None:
        self._reader = reader
        self._writer = writer
        self._replies: queue.SimpleQueue[tuple[Any] | None] = queue.SimpleQueue()
        self._is_stopping = False
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno())
        threading.Thread(target=self._read_replies, daemon=True).start()

    def send_message(self, message: object) -> None:
        """Pass `message` to `WorkerJob.handle_message` in the parent, without waiting."""
        write_message(self._writer, (message, False))

    def request_reply(self, message: object) -> Any:
        """Pass `message` to `WorkerJob.handle_message` in the parent, and return its result."""
        write_message(self._writer, (message, True))
        reply = self._replies.get()
        if reply is None:
            self._replies.put(None)
            raise ConnectionError("The parent process has exited.")
        return reply[0]

    def _read_replies(self) -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                message = pickle.load(self._reader)
                if message == STOP:
                    self._stop_main_thread()
                else:
                    self._replies.put(message)
        self._stop_main_thread()
        self._replies.put(None)

    def _stop_main_thread(self) -> None:
        if self._is_stopping:
            return
        self._is_stopping = True
        # Ctrl-C and SLURM also signal the worker directly, and a second signal would exit without a checkpoint.
        was_signalled, _, _ = select.select([self._wakeup_reader], [], [], SIGNAL_TIMEOUT_SECONDS)
        if not was_signalled:
            _thread.interrupt_main(signal.SIGTERM)


def main() -> None:
    faulthandler.enable(sys.stderr.fileno())
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    reader = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    writer = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The output of user code must not reach the channel.
    try:
        payload = pickle.load(reader)
        channel = Channel(reader, writer)
        pickle.loads(payload)(channel)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
