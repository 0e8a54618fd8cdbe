"""Loop rerolling: turns the unrolled iterations of a traced loop back into a `while_loop`, which is compiled once.

The loop is that over a simulator's physics substeps, each of which ends with `mark_iteration_end`. The nodes before
the first marker stay unrolled, because nothing marks where the first iteration begins.
"""

import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import fx

from marl.accelerate.passes.layout import find_batch_axis
from marl.accelerate.passes.traced_nodes import (
    add_contiguous_clone,
    get_metadata,
    get_mutated_storages,
    get_storage,
    has_metadata,
)
from marl.accelerate.tracer import mark_iteration_end

aten = torch.ops.aten
MIN_ITERATIONS = 3

Iteration = list[fx.Node]
"""The nodes between two consecutive markers. A node's index in this list is its *offset*."""
CarriedValues = dict[int, fx.Node | None]
"""The initial value of each loop-carried variable, by the offset of the node that computes its next value.

The initial value is None if the variable is read only after the loop.
"""


class _LoopReference(NamedTuple):
    """Identifies an operand that is computed inside the loop, relative to the node that reads it."""

    distance: int
    """The number of iterations between the operand and its reader: 0 in the same iteration."""
    offset: int


def reroll_loop(module: fx.GraphModule) -> None:
    """Replace the marked iterations by one `while_loop` if they are provably equal. The markers stay in the graph."""
    nodes = list(module.graph.nodes)
    marker_indices = [index for index, node in enumerate(nodes) if node.target is mark_iteration_end]
    iterations = [nodes[start + 1 : end] for start, end in pairwise(marker_indices)]
    if len(iterations) < MIN_ITERATIONS:
        return
    carried_values = _find_carried_values(iterations)
    if carried_values is not None and _is_functional_loop(iterations, carried_values):
        _replace_with_while_loop(module, iterations, carried_values)
        module.meta["loop_iteration_count"] = len(iterations)


def get_loop_iteration_count(module: fx.GraphModule) -> int:
    """Return the number of iterations of the loop that `reroll_loop` added, or 0 if there is none."""
    return module.meta.get("loop_iteration_count", 0)


def remove_iteration_markers(graph: fx.Graph) -> None:
    for marker in graph.find_nodes(op="call_function", target=mark_iteration_end):
        graph.erase_node(marker)


def _find_carried_values(iterations: Sequence[Iteration]) -> CarriedValues | None:
    """Return the loop-carried variables, or None if the iterations cannot share one loop body.

    They can if all apply the same operators to the same operands, where an operand is loop-invariant, or comes from
    the same or the previous iteration.
    """
    if len({len(iteration) for iteration in iterations}) > 1 or not iterations[0]:
        return None
    positions = {
        node: (iteration_index, offset)
        for iteration_index, iteration in enumerate(iterations)
        for offset, node in enumerate(iteration)
    }

    def describe_node(node: fx.Node) -> tuple[str, list[Any]]:
        """Return the operator with its constant arguments, and each operand as a node or a `_LoopReference`."""
        operands: list[Any] = []
        constant_arguments = fx.map_arg((node.args, node.kwargs), operands.append)
        for index, operand in enumerate(operands):
            if operand in positions:
                operand_iteration, offset = positions[operand]
                operands[index] = _LoopReference(distance=positions[node][0] - operand_iteration, offset=offset)
        return repr((node.target, constant_arguments)), operands

    carried_values: CarriedValues = {}
    # The second iteration is the template, because the first reads initial values in place of carried ones.
    for first_node, template_node, *later_nodes in zip(*iterations, strict=True):
        first_operation, first_operands = describe_node(first_node)
        operation, operands = describe_node(template_node)
        if first_operation != operation or any(describe_node(node) != (operation, operands) for node in later_nodes):
            return None
        for first_operand, operand in zip(first_operands, operands, strict=True):
            is_carried = isinstance(operand, _LoopReference) and operand.distance == 1
            expected = carried_values.setdefault(operand.offset, first_operand) if is_carried else operand
            if first_operand != expected:
                return None
    for node, (iteration_index, offset) in positions.items():
        if any(user not in positions for user in node.users):
            if iteration_index != len(iterations) - 1:
                return None
            carried_values.setdefault(offset, None)
    return carried_values


def _is_functional_loop(iterations: Sequence[Iteration], carried_values: CarriedValues) -> bool:
    """Return whether the iterations meet the requirements of `while_loop`.

    An iteration must not mutate or return its inputs. Its outputs must be tensors that do not alias each other, with
    the shapes and dtypes of the initial values.
    """
    for iteration in iterations:
        input_storages = set(map(get_storage, _find_inputs(iteration, defined_before=iteration[0])))
        mutated_storages = {storage for node in iteration for storage in get_mutated_storages(node)}
        output_storages = [get_storage(iteration[offset]) for offset in carried_values]
        if not input_storages.isdisjoint([*output_storages, *mutated_storages]):
            return False
        if None in output_storages or len(set(output_storages)) < len(output_storages):
            return False
    for offset, initial_node in carried_values.items():
        if initial_node is None:
            continue
        if not isinstance(initial_node, fx.Node):
            return False
        initial = get_metadata(initial_node)
        updated = get_metadata(iterations[0][offset])
        if initial.shape != updated.shape or initial.dtype != updated.dtype:
            return False
    return True


def _find_inputs(iteration: Iteration, defined_before: fx.Node) -> list[fx.Node]:
    """Return the unique operands of `iteration` that precede the node `defined_before` in the graph."""
    operands = (operand for node in iteration for operand in node.all_input_nodes)
    return list(dict.fromkeys(operand for operand in operands if operand < defined_before))


def _replace_with_while_loop(
    module: fx.GraphModule, iterations: Sequence[Iteration], carried_values: CarriedValues
) -> None:
    """The loop's arguments are a counter, the carried variables and the loop-invariant tensors, in this order."""
    graph = module.graph
    first_node = iterations[0][0]
    template = iterations[1]
    invariants = _find_inputs(template, defined_before=first_node)
    template_inputs = [*(iterations[0][offset] for offset in carried_values), *invariants]
    condition = _build_condition(input_count=len(template_inputs), iteration_count=len(iterations))
    body = _build_body(template, template_inputs, outputs=[template[offset] for offset in carried_values])
    module.add_submodule("loop_condition", condition)
    module.add_submodule("loop_body", body)

    with graph.inserting_before(first_node):
        counter = graph.call_function(aten.zeros.default, ([],), {"dtype": torch.int64})
        initial_values = [counter]
        for offset, initial_node in carried_values.items():
            if initial_node is None:
                metadata = get_metadata(template[offset])
                zeros_options: dict[str, Any] = {"dtype": metadata.dtype}
                initial_node = graph.call_function(aten.zeros.default, (list(metadata.shape),), zeros_options)
            initial_values.append(_copy_to_batch_last(graph, initial_node, like=template[offset]))
        # Inductor rejects a loop whose inputs share memory, so the invariants are copied too.
        invariant_copies = tuple(_copy_to_batch_last(graph, node, like=node) for node in invariants)
        loop = graph.call_function(
            torch.ops.higher_order.while_loop,
            (graph.get_attr("loop_condition"), graph.get_attr("loop_body"), tuple(initial_values), invariant_copies),
        )
        for output_index, offset in enumerate(carried_values, start=1):
            output = graph.call_function(operator.getitem, (loop, output_index))
            iterations[-1][offset].replace_all_uses_with(_restore_layout(graph, output, like=template[offset]))
    for iteration in reversed(iterations):
        for node in reversed(iteration):
            graph.erase_node(node)


def _create_loop_graph(input_count: int) -> tuple[fx.Graph, fx.Node, list[fx.Node]]:
    """Return an empty graph with the loop's signature, its counter, and its other `input_count` placeholders."""
    graph = fx.Graph()
    counter = graph.placeholder("counter")
    return graph, counter, [graph.placeholder(f"value{index}") for index in range(input_count)]


def _build_condition(input_count: int, iteration_count: int) -> fx.GraphModule:
    graph, counter, _ = _create_loop_graph(input_count)
    graph.output(graph.call_function(aten.lt.Scalar, (counter, iteration_count)))
    return fx.GraphModule(torch.nn.Module(), graph)


def _build_body(iteration: Iteration, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> fx.GraphModule:
    graph, counter, placeholders = _create_loop_graph(len(inputs))
    copies = {
        node: _restore_layout(graph, placeholder, like=node)
        for node, placeholder in zip(inputs, placeholders, strict=True)
    }
    for node in iteration:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    next_counter = graph.call_function(aten.add.Tensor, (counter, 1))
    next_values = [_copy_to_batch_last(graph, copies[node], like=node) for node in outputs]
    graph.output((next_counter, *next_values))
    return fx.GraphModule(torch.nn.Module(), graph)


def _get_batch_axis(node: fx.Node) -> int | None:
    return find_batch_axis(get_metadata(node).shape) if has_metadata(node) else None


def _copy_to_batch_last(graph: fx.Graph, node: fx.Node, like: fx.Node) -> fx.Node:
    """Copy `node`, which has the shape of `like`, to the layout of the `layout` pass.

    That pass then has nothing to transpose between iterations.
    """
    axis = _get_batch_axis(like)
    if axis is not None:
        node = graph.call_function(aten.movedim.int, (node, axis, -1))
    return add_contiguous_clone(graph, node)


def _restore_layout(graph: fx.Graph, node: fx.Node, like: fx.Node) -> fx.Node:
    """The inverse of `_copy_to_batch_last`."""
    axis = _get_batch_axis(like)
    if axis is None:
        return node
    return add_contiguous_clone(graph, graph.call_function(aten.movedim.int, (node, -1, axis)))
