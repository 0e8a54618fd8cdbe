"""Steps sub-envs in worker processes.

Gymnasium's `AsyncVectorEnv` is unsuitable: it runs one env per process, and its workers exit on Ctrl-C.
"""

import faulthandler
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector.utils import CloudpickleWrapper

from marl.envs.adapters.agent_mapping import Arrays
from marl.envs.adapters.sync_vector import SyncVectorRunner
from marl.envs.interruption import EnvInterruptedError
from marl.errors import UsageError

POLL_SECONDS = 0.1
SHUTDOWN_TIMEOUT_SECONDS = 2.0

_Request = tuple[str, np.ndarray | Arrays]
"""The name of a method of `SyncVectorRunner`, and its argument. Sending None instead stops the worker."""


class WorkerError(RuntimeError):
    """An environment raised an exception in a worker process, or the process died."""


class _Worker(NamedTuple):
    process: multiprocessing.Process
    connection: Connection


class _Response(NamedTuple):
    result: Any = None
    traceback_text: str | None = None
    """Set if the worker raised an exception."""
    usage_message: str | None = None
    """Set if that exception was a `UsageError`."""


def preload_worker_imports() -> None:
    """Make the fork server import this module, so that each worker does not spend seconds on importing torch.

    This has no effect once the fork server runs. Call it before the user's constructor, which may start the server,
    as an `AsyncVectorEnv` does.
    """
    if multiprocessing.get_start_method() == "forkserver":
        multiprocessing.set_forkserver_preload(["__main__", __name__])


class SubprocessVectorRunner:
    """Has the interface and results of a `SyncVectorRunner`, but splits the sub-envs among worker processes.

    Args:
        task_name: The task's name, for error messages.
        make_runner: Called in each worker, with the indices of its sub-envs.
        num_envs: The total number of sub-envs.
        num_workers: The number of processes, at most `num_envs`.
    """

    def __init__(
        self, task_name: str, make_runner: Callable[[range], SyncVectorRunner], *, num_envs: int, num_workers: int
    ) -> None:
        self._task_name = task_name
        self._num_envs = num_envs
        boundaries = [num_envs * index // num_workers for index in range(num_workers + 1)]
        self._shards = [slice(start, stop) for start, stop in pairwise(boundaries)]
        self._workers: list[_Worker] = []
        # The finalizer also runs on garbage collection and at exit, before multiprocessing joins its children.
        self.close = Finalize(self, _stop_workers, args=(self._workers,), exitpriority=0)
        try:
            for shard in self._shards:
                self._start_worker(partial(make_runner, range(shard.start, shard.stop)))
        except BaseException:
            self.close()
            raise
        self._call_workers([])  # Each worker responds once when it has built its sub-envs.

    def reset(self, seeds: np.ndarray) -> Arrays:
        """See `SyncVectorRunner.reset`."""
        requests: list[_Request] = [("reset", seeds[shard]) for shard in self._shards]
        return self._concatenate_shards(self._call_workers(requests))

    def step(self, actions: Arrays) -> Arrays:
        """See `SyncVectorRunner.step`."""
        requests: list[_Request] = [
            ("step", {key: action[shard] for key, action in actions.items()}) for shard in self._shards
        ]
        return self._concatenate_shards(self._call_workers(requests))

    def _start_worker(self, make_runner: Any) -> None:
        parent_connection, child_connection = multiprocessing.Pipe()
        process = multiprocessing.Process(target=_run_worker, args=(CloudpickleWrapper(make_runner), child_connection))
        with child_connection:
            process.start()
        self._workers.append(_Worker(process, parent_connection))

    def _call_workers(self, requests: list[_Request]) -> list[Arrays]:
        """Send one request to each worker, or none to any, and return every worker's next result."""
        if not self.close.still_active():
            raise UsageError(f"The workers of {self._task_name} have stopped. Make a new env.")
        results: list[Arrays] = []
        try:
            for worker, request in zip(self._workers, requests, strict=False):
                with suppress(OSError):  # `_receive_result` reports a dead worker.
                    worker.connection.send(request)
            for index in range(len(self._workers)):
                results.append(self._receive_result(index))
            return results
        except BaseException as error:
            if isinstance(error, EnvInterruptedError):
                for worker in self._workers[len(results) :]:
                    if not worker.connection.poll():
                        worker.process.kill()  # A hung worker would not read the request to stop.
            self.close()  # Unread responses would be mistaken for those of the next request.
            raise

    def _receive_result(self, index: int) -> Arrays:
        process, connection = self._workers[index]
        worker_name = f"Worker {index} of {self._task_name}"
        while not connection.poll(POLL_SECONDS) and process.is_alive():
            pass
        try:
            if not connection.poll():
                raise EOFError
            response: _Response = connection.recv()
        except (EOFError, OSError):
            process.join(SHUTDOWN_TIMEOUT_SECONDS)
            code = process.exitcode or 0
            cause = f"signal {-code}: {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
            raise WorkerError(f"{worker_name} died ({cause}). To debug it, use workers=0.") from None
        if response.traceback_text is None:
            return response.result
        error = WorkerError(f"{worker_name} raised:\n\n{response.traceback_text}")
        if response.usage_message:
            raise UsageError(response.usage_message) from error
        raise error

    def _concatenate_shards(self, results: list[Arrays]) -> Arrays:
        """Concatenate along the env axis. Where a worker lacks a key, an info is NaN and a mask is false."""
        arrays: Arrays = {}
        for shard, result in zip(self._shards, results, strict=True):
            for key, array in result.items():
                if key not in arrays:
                    fill_value = np.nan if array.dtype.kind == "f" else 0
                    arrays[key] = np.full((self._num_envs, *array.shape[1:]), fill_value, array.dtype)
                arrays[key][shard] = array
        return arrays


def _run_worker(make_runner: Callable[[], SyncVectorRunner], connection: Connection) -> None:
    # A signal to the process group is meant for the trainer, which needs its workers until it has saved the run.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    faulthandler.enable(2)  # A crash in native code prints a traceback to stderr.
    torch.set_num_threads(1)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    # An exception is reported before the sub-envs are closed, since a broken env may never finish closing.
    with ExitStack() as stack:
        try:
            runner = stack.enter_context(closing(make_runner()))
            connection.send(_Response())
            while request := connection.recv():
                method_name, argument = request
                connection.send(_Response(result=getattr(runner, method_name)(argument)))
        except BaseException as error:
            usage_message = str(error) if isinstance(error, UsageError) else None
            with suppress(OSError):
                connection.send(_Response(traceback_text=traceback.format_exc(), usage_message=usage_message))


def _exit_with_parent(parent_pid: int) -> None:
    """Exit this process once its parent has exited, even in the middle of a step."""
    parent = multiprocessing.parent_process()
    while parent is not None and parent.is_alive() and os.getppid() == parent_pid:
        time.sleep(POLL_SECONDS)
    os._exit(1)


def _stop_workers(workers: list[_Worker]) -> None:
    """Ask each worker to exit, and kill those that are still running after `SHUTDOWN_TIMEOUT_SECONDS`."""
    for worker in workers:
        with suppress(OSError), worker.connection:
            worker.connection.send(None)
    deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
    for worker in workers:
        worker.process.join(max(0.0, deadline - time.monotonic()))
        worker.process.kill()
        worker.process.join()
