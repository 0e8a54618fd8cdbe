"""Generates the C++ source of a captured graph: Inductor's kernels, and the function that replays their calls.

A *segment* is a sequence of calls that need no Python. Operators without generated code lie between the segments.
"""

import math
import re
from itertools import groupby

from marl.accelerate.backends.cpu import onednn
from marl.accelerate.backends.cpu.capture import CapturedGraph, KernelSource
from marl.accelerate.backends.cpu.program import BufferView, Call, MemoryPlan

_PREAMBLE = """\
#include <torch/csrc/inductor/cpp_prefix.h>
#include <cstring>
#include <string>
"""
_ENTRY_POINT = """
// Runs a segment `count` times. Returns the message of an exception, or null.
extern "C" C10_EXPORT const char* run_segment(int64_t segment_index, char** addresses, int64_t count) {{
    static thread_local std::string message;
    try {{
        for (int64_t repetition = 0; repetition < count; ++repetition) {{
            switch (segment_index) {{
{cases}
            }}
        }}
        return nullptr;
    }} catch (const std::exception& error) {{
        message = error.what();
        return message.c_str();
    }}
}}
"""


def generate_source(graph: CapturedGraph, memory_plan: MemoryPlan) -> tuple[str, list[int | Call]]:
    """Return the translation unit of `graph`, and the value of `Program.steps`."""
    statements = [(call, _format_call(call, graph, memory_plan)) for call in graph.calls]
    steps: list[int | Call] = []
    cases: list[str] = []
    for needs_python, group in groupby(statements, key=lambda pair: pair[1] is None):
        if needs_python:
            steps += [call for call, _ in group]
        else:
            steps.append(len(cases))
            cases.append("\n".join([f"case {len(cases)}:", *(f"{statement};" for _, statement in group), "break;"]))
    parts = [_PREAMBLE]
    if any(map(onednn.should_compute_call, graph.calls)):
        parts.append(onednn.SOURCE)
    parts += [_rename_kernel(kernel, name) for name, kernel in graph.kernels.items()]
    parts.append(_ENTRY_POINT.format(cases="\n".join(cases)))
    return "\n".join(parts), steps


def _rename_kernel(kernel: KernelSource, name: str) -> str:
    """A kernel that has several calls must not be inlined at each."""
    return re.sub(r'extern "C"[^\n]*?\bkernel\(', f"static C10_NOINLINE void {name}(", kernel.source)


def _format_call(call: Call, graph: CapturedGraph, memory_plan: MemoryPlan) -> str | None:
    """Return the C++ expression of `call`, or None if it must run in Python."""

    def format_address(view: BufferView) -> str:
        table_index, byte_offset = memory_plan.locate_view(view)
        return f"addresses[{table_index}] + {byte_offset}"

    if call.name in graph.kernels:
        parameter_types = graph.kernels[call.name].parameter_types
        arguments = [
            f"({parameter_type})({format_address(argument) if isinstance(argument, BufferView) else argument})"
            for parameter_type, argument in zip(parameter_types, call.args, strict=True)
        ]
        return f"{call.name}({', '.join(arguments)})"
    if onednn.should_compute_call(call):
        return onednn.format_call(call, format_address)
    if call.name == "aten.clone.default":
        (source,) = call.args
        (destination,) = call.results
        if destination is not None and source.strides == destination.strides:  # A clone is dense, so both are.
            byte_count = math.prod(source.shape) * source.dtype.itemsize
            return f"std::memcpy({format_address(destination)}, {format_address(source)}, {byte_count})"
    return None
