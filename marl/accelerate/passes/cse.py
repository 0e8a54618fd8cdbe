"""Common subexpression elimination (CSE) on a traced graph. Compile time grows with the number of nodes."""

from collections import Counter
from typing import Any

import torch
from torch import fx

from marl.accelerate.backends.torch_internals import UNSAFE_INDEX
from marl.accelerate.passes.traced_nodes import (
    add_contiguous_clone,
    get_metadata,
    get_mutated_storages,
    get_storage,
    has_metadata,
)
from marl.accelerate.tracer import mark_iteration_end

aten = torch.ops.aten
_IDENTITY_OPERATORS = (aten.clone.default, aten.detach.default, aten.alias.default)
MIN_STACK_DUPLICATES = 2
"""With fewer duplicate operands, a stack is no longer than the stack and the indexing that would replace it."""


def eliminate_common_subexpressions(graph: fx.Graph) -> None:
    """Compute each repeated expression once, and remove redundant copies and dead code.

    A tensor that is mutated anywhere in the graph is never merged with another. Two expressions that read it are
    equal only if no mutation lies between them.
    """
    # The outputs are cloned first, so that equal outputs do not share memory after the merge.
    output = graph.output_node()
    with graph.inserting_before(output):
        output.args = fx.map_arg(output.args, lambda node: add_contiguous_clone(graph, node))

    mutable_storages = {storage for node in graph.nodes for storage in get_mutated_storages(node)}

    def is_immutable_tensor(node: fx.Node) -> bool:
        return has_metadata(node) and get_storage(node) not in mutable_storages

    first_occurrences: dict[str, fx.Node] = {}
    storage_versions: Counter[int | None] = Counter()
    for node in graph.nodes:
        storage_versions.update(get_mutated_storages(node))
        if node.op != "call_function" or not is_immutable_tensor(node) or node.is_impure():
            continue
        source: Any = node.args[0] if node.target in _IDENTITY_OPERATORS else None
        if source is not None and is_immutable_tensor(source) and _has_same_layout(source, node):
            node.replace_all_uses_with(source)
        elif not get_mutated_storages(node):
            input_versions = [storage_versions[get_storage(operand)] for operand in node.all_input_nodes]
            expression = repr((node.target, node.args, node.kwargs, input_versions))
            first_occurrence = first_occurrences.setdefault(expression, node)
            if first_occurrence is not node:
                node.replace_all_uses_with(first_occurrence)
    graph.eliminate_dead_code(is_impure_node=_has_side_effect)


def deduplicate_stacks(module: fx.GraphModule) -> None:
    """Replace each stack with duplicate operands by an index into the stack of its unique operands.

    VMAS builds such stacks over all pairs of entities.
    """
    graph = module.graph
    index_nodes: dict[tuple[int, ...], fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=aten.stack.default):
        operands = node.args[0]
        unique_operands: list[fx.Node] = list(dict.fromkeys(operands))
        if len(operands) - len(unique_operands) < MIN_STACK_DUPLICATES:
            continue
        indices = tuple(map(unique_operands.index, operands))
        if indices not in index_nodes:
            buffer_name = f"stack_indices{len(index_nodes)}"
            module.register_buffer(buffer_name, torch.tensor(indices))
            with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                index_nodes[indices] = graph.get_attr(buffer_name)
        axis = node.args[1] if len(node.args) > 1 else 0
        with graph.inserting_before(node):
            unique_stack = graph.call_function(aten.stack.default, (unique_operands, axis))
        # The shape in this metadata is too large. Later passes read only its storage id, because the node is never
        # used outside its loop iteration.
        metadata = get_metadata(node)
        unique_stack.meta["metadata"] = metadata
        leading_axes = [None] * (axis % len(metadata.shape))
        node.target = UNSAFE_INDEX
        node.args = (unique_stack, [*leading_axes, index_nodes[indices]])


def _has_same_layout(first_node: fx.Node, second_node: fx.Node) -> bool:
    first = get_metadata(first_node)
    second = get_metadata(second_node)
    return first.shape == second.shape and first.dtype == second.dtype and first.strides == second.strides


def _has_side_effect(node: fx.Node) -> bool:
    return node.target is mark_iteration_end or node.is_impure() or bool(get_mutated_storages(node))
