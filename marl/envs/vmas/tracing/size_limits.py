"""Limits on the size of a simulator's graph. They bound the time of tracing and of the build with many agents."""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import fx

from marl.accelerate.backends.torch_internals import TorchDispatchMode
from marl.accelerate.errors import NotCompilableError
from marl.accelerate.passes.horizontal_fusion import fuse_horizontally
from marl.accelerate.passes.loop_rerolling import MIN_ITERATIONS
from marl.accelerate.pipeline import optimize_graph
from marl.accelerate.tracer import mark_iteration_end
from marl.envs.vmas.tracing.trace import Trace

MANY_AGENT_COUNT = 8
"""From this number of agents, the limits apply and equal operations are batched."""
MAX_EAGER_OPERATIONS = 40_000
MAX_GRAPH_NODES = 6_000


class _OperationCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operation_count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operation_count += 1
        if self.operation_count > MAX_EAGER_OPERATIONS:
            raise NotCompilableError(
                f"its step has more than {MAX_EAGER_OPERATIONS:,} tensor operations, which would take minutes to trace"
            )
        return func(*args, **kwargs or {})


def check_operation_count(function: Callable[[], object]) -> None:
    """Call `function`, and interrupt it with `NotCompilableError` after `MAX_EAGER_OPERATIONS` tensor operations."""
    with _OperationCounter():
        function()


def shrink_graph(trace: Trace) -> fx.GraphModule:
    """Return the graph of `trace`, with its equal operations batched if that shortens it.

    Raises:
        NotCompilableError: If the result has more than `MAX_GRAPH_NODES` nodes.
    """
    candidates = [trace.graph]
    with suppress(RuntimeError):  # Functionalization or `vmap` may not support an operator.
        candidates.append(fuse_horizontally(trace.graph, trace.example_inputs) or trace.graph)
    # Only the original graph can have its substeps rerolled, which may make it the shorter one.
    is_rerollable = len(trace.graph.graph.find_nodes(op="call_function", target=mark_iteration_end)) > MIN_ITERATIONS
    node_counts = {graph: _count_compiled_nodes(graph) for graph in (candidates if is_rerollable else candidates[-1:])}
    graph, node_count = min(node_counts.items(), key=operator.itemgetter(1))
    if node_count > MAX_GRAPH_NODES:
        raise NotCompilableError(
            f"its graph has {node_count:,} nodes, and more than {MAX_GRAPH_NODES:,} would take minutes to compile"
        )
    return graph


def _count_compiled_nodes(module: fx.GraphModule) -> int:
    optimized = optimize_graph(module, reroll_loops=True)
    return sum(len(child.graph.nodes) for child in optimized.modules() if isinstance(child, fx.GraphModule))
