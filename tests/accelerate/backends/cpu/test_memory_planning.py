"""Intermediate buffers share the arena only if their lifetimes do not overlap."""

import torch

from marl.accelerate.backends.cpu.capture import CapturedGraph
from marl.accelerate.backends.cpu.memory_planning import plan_memory
from marl.accelerate.backends.cpu.program import BufferView, Call


def make_view(buffer_index, byte_offset=0):
    return BufferView(buffer_index, byte_offset, shape=(1,), strides=(1,), dtype=torch.float32)


def test_buffer_takes_the_lowest_aligned_offset_that_is_free_and_large_enough():
    buffers_by_call = [(0, 1), (1, 2), (2, 3), (2, 3, 4), (3, 5)]
    graph = CapturedGraph(
        input_count=1,
        calls=[Call("kernel", tuple(map(make_view, buffers)), {}) for buffers in buffers_by_call],
        buffer_sizes=[4, 100, 4, 129, 128, 4],
        outputs=[make_view(5)],
    )
    plan = plan_memory(graph)
    assert plan.locations == {0: (0, 0), 5: (1, 0), 1: (2, 0), 2: (2, 128), 3: (2, 192), 4: (2, 0)}
    assert plan.arena_bytes == 384
    assert plan.locate_view(make_view(3, byte_offset=8)) == (2, 200)
