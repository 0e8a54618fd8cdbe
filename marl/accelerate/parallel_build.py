"""Builds compile cache entries in parallel, in the workers of a background process.

Their errors are discarded: the main process builds a missing entry when it needs it, and reports the error then.
"""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from marl.accelerate import cache, cancellation
from marl.accelerate.backends.cpu import code_generation, cpp_compiler
from marl.accelerate.serialized_graph import SerializedGraph

LATER_JOB_NICENESS = 5
"""The first job is usually the collection step, which takes longest, so the others run at a lower priority."""
_BUILD_PROCESS_CODE = f"from {__name__} import run_build_process; run_build_process()"
_idle_processes: list[subprocess.Popen[bytes]] = []


class BuildJob(NamedTuple):
    """A graph, and the path of its cache entry."""

    graph: SerializedGraph
    path: Path


@contextmanager
def prestart_build_process() -> Iterator[None]:
    """Let a build process import the compiler while the `with` block traces the graphs for `build_in_parallel`.

    This happens only if there are several threads and the cache is empty, so that a build is certain to follow.
    """
    if _idle_processes or torch.get_num_threads() == 1 or not cache.is_cache_empty():
        yield
        return
    with _start_build_process() as process:
        _idle_processes.append(process)
        try:
            yield
        finally:
            _idle_processes.clear()


def build_in_parallel(jobs: Iterable[BuildJob]) -> None:
    """Start each job as soon as `jobs` yields it, and wait for all of them. An exception terminates them."""
    with ExitStack() as stack:
        process = None
        for index, job in enumerate(jobs):
            if process is None:
                directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                process = _idle_processes.pop() if _idle_processes else stack.enter_context(_start_build_process())
                stack.callback(_terminate_process, process)
            # A job would fill the pipe, and so block this process until the other has imported the compiler.
            job_path = directory / str(index)
            job_path.write_bytes(pickle.dumps((job, torch.get_num_threads())))
            _send_line(process, os.fsencode(job_path))
        if process is not None:
            _send_line(process, b"")
            with suppress(cancellation.CompilationCancelled), cancellation.cancel_on_signal():
                process.wait()


@contextmanager
def _start_build_process() -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-P", "-c", _BUILD_PROCESS_CODE, cancellation.BUILD_PROCESS_MARKER]
    null = subprocess.DEVNULL
    with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=null, stderr=null) as process:
        try:
            yield process
        finally:
            _terminate_process(process)


def _terminate_process(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        cancellation.terminate_process_tree(process.pid)


def _send_line(process: subprocess.Popen[bytes], line: bytes) -> None:
    assert process.stdin is not None
    with suppress(OSError):  # The process has ended.
        process.stdin.write(line + b"\n")


def run_build_process() -> None:
    """Start a worker for each job file that the standard input names, up to an empty line.

    On Linux the workers are forked, and share one import of Inductor.
    """
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # On Ctrl-C, no worker may outlive this process.
    context = multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing.get_context("spawn")
    code_generation.import_compiler()
    context.Process(target=_precompile_header).start()
    code_generation.warm_up_compiler()
    for index, line in enumerate(sys.stdin.buffer):
        if line == b"\n":
            break
        context.Process(target=_run_job, args=(Path(os.fsdecode(line[:-1])), index == 0)).start()


def _precompile_header() -> None:
    with code_generation.configure_inductor({}), cpp_compiler.precompile_header_in_background():
        pass


def _run_job(job_path: Path, is_first: bool) -> None:
    if not is_first and sys.platform != "win32":
        os.nice(LATER_JOB_NICENESS)
    job, thread_count = pickle.loads(job_path.read_bytes())
    torch.set_num_threads(thread_count)  # The generated code is specialised to the main process's thread count.
    cache.build_entry(job.graph, job.path)
