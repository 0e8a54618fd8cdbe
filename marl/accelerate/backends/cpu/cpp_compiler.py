"""Compiles generated C++ to a shared library, with TorchInductor's compiler flags and its cache of headers."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path
from typing import Any

from marl.accelerate.cancellation import terminate_compilers

log = logging.getLogger("marl")
POLL_INTERVAL_SECONDS = 0.05
FAST_BUILD_FLAGS = ["O2", "g0"]
"""They override Inductor's `-O3 -g1`. That would unroll each short loop completely, and add debug information."""
KERNEL_HEADER = "torch/csrc/inductor/cpp_prefix.h"


@contextmanager
def precompile_header_in_background() -> Iterator[Future[str | None]]:
    """Precompile the kernels' header while the `with` block generates their code. The result is cached on disk.

    Yields:
        The future path of the header. It is None after any error, including one from a changed torch API.
    """
    with ThreadPoolExecutor() as executor:
        futures = []
        try:
            futures.append(executor.submit(copy_context().run, _make_precompile_task()))
            yield futures[0]
        except BaseException as error:
            # After an interrupt, the thread may still start a compiler, and the executor would wait for it.
            is_interrupt = not isinstance(error, Exception)
            while is_interrupt and wait(futures, timeout=POLL_INTERVAL_SECONDS).not_done:
                terminate_compilers()
            raise


def _make_precompile_task() -> Callable[[], str | None]:
    """Return the thread's task. All imports happen here, since two threads in torch's import cycles can deadlock."""
    from torch._inductor import codecache
    from torch._inductor.cpp_builder import CppBuilder, CppTorchDeviceOptions

    build_options = _get_build_options()
    # Inductor builds the cache key from a command line with these placeholder file names.
    builder = CppBuilder(name="o", sources="i", BuildOption=CppTorchDeviceOptions(**build_options))

    def precompile_header() -> str | None:
        try:
            return codecache._precompile_header(KERNEL_HEADER, repr(builder.get_command_line()), **build_options)
        except Exception:
            log.debug("Compiling without a precompiled header.", exc_info=True)
            return None

    return precompile_header


def _get_build_options() -> dict[str, Any]:
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    return {"vec_isa": pick_vec_isa(), "device_type": "cpu", "include_pytorch": True}


def compile_library(source: str, precompiled_header: str | None) -> bytes:
    """Return the shared library of the translation unit `source`."""
    from torch._inductor.cpp_builder import CppBuilder, CppTorchDeviceOptions

    options = CppTorchDeviceOptions(**_get_build_options())
    options.get_cflags().extend(FAST_BUILD_FLAGS)
    options.precompiled_header = precompiled_header
    with tempfile.TemporaryDirectory() as directory:
        source_path = Path(directory) / "graph.cpp"
        source_path.write_text(source)
        builder = CppBuilder(name="graph", sources=str(source_path), BuildOption=options, output_dir=directory)
        builder.build()
        return Path(builder.get_target_file_path()).read_bytes()
