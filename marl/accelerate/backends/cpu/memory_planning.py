"""Assigns each intermediate buffer an offset in one arena. Buffers whose lifetimes do not overlap share memory."""

from marl.accelerate.backends.cpu.capture import CapturedGraph
from marl.accelerate.backends.cpu.program import MemoryPlan

ALIGNMENT_BYTES = 64
"""The size of a cache line, which is also the alignment of torch's allocator."""


def plan_memory(graph: CapturedGraph) -> MemoryPlan:
    """Give each buffer, in order of first use, the lowest offset that is free until its last use."""
    external_buffers = [*range(graph.input_count), *(view.buffer_index for view in graph.outputs), *graph.constants]
    locations = {buffer: (table_index, 0) for table_index, buffer in enumerate(external_buffers)}
    buffers_by_call = [[view.buffer_index for view in call.get_views()] for call in graph.calls]
    last_uses = {buffer: call_index for call_index, buffers in enumerate(buffers_by_call) for buffer in buffers}
    live_ranges: dict[int, tuple[int, int]] = {}
    arena_bytes = 0
    for call_index, buffers in enumerate(buffers_by_call):
        live_ranges = {buffer: extent for buffer, extent in live_ranges.items() if last_uses[buffer] >= call_index}
        for buffer in buffers:
            if buffer not in locations:
                size = -(-graph.buffer_sizes[buffer] // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
                offset = _find_free_offset(sorted(live_ranges.values()), size)
                live_ranges[buffer] = (offset, offset + size)
                locations[buffer] = (len(external_buffers), offset)
                arena_bytes = max(arena_bytes, offset + size)
    return MemoryPlan(locations, arena_bytes)


def _find_free_offset(occupied_ranges: list[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, end in occupied_ranges:
        if start - offset >= size:
            break
        offset = max(offset, end)
    return offset
