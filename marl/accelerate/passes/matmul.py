"""Chooses the CPU implementation of each float32 matrix product and triangular solve.

A BLAS call is inefficient for a skinny matrix, and for a batch of thousands of tiny ones. Those products are rewritten
as a multiplication and a sum, which Inductor fuses with the surrounding loops.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import fx

from marl.accelerate.backends.torch_internals import get_storage_id
from marl.accelerate.passes.graph_editor import GraphEditor, get_fake_tensor

aten = torch.ops.aten
MAX_SKINNY_SIZE = 4
"""The largest inner size or column count of a product, or row count of a solve, that is rewritten as loops."""
MIN_SUMMED_ROWS = 256
"""The number of rows from which their sum is computed as a product."""


def rewrite_matmuls(graph: fx.Graph) -> None:
    """Rewrite the products and triangular solves of a functional graph."""
    editor = GraphEditor(graph)
    editor.replace_nodes(partial(_rewrite_node, editor))
    products = [node for node in graph.nodes if node.target in (aten.mm.default, aten.bmm.default)]
    stored_ids = {get_storage_id(get_fake_tensor(operand)) for node in products for operand in node.all_input_nodes}
    editor.replace_nodes(partial(_rewrite_row_sum, editor, stored_ids))


def _get_shape(node: fx.Node) -> torch.Size:
    return get_fake_tensor(node).shape


def _rewrite_node(editor: GraphEditor, node: Any) -> fx.Node | None:
    if get_fake_tensor(node).dtype != torch.float32:
        return None
    if node.target in (aten.mm.default, aten.bmm.default):
        return _rewrite_matmul(editor, *node.args)
    if node.target is aten.addmm.default and not node.kwargs:
        bias, left, right = node.args
        # The bias is added separately, where it fuses with the activation.
        product = _rewrite_matmul(editor, left, right) or editor.add_call(aten.mm.default, left, right)
        return editor.add_call(aten.add.Tensor, product, bias)
    if node.target is aten.linalg_solve_triangular.default and _get_shape(node)[-2] <= MAX_SKINNY_SIZE:
        return _unroll_forward_substitution(editor, *node.args, **node.kwargs)
    return None


def _rewrite_matmul(editor: GraphEditor, left: fx.Node, right: fx.Node) -> fx.Node | None:
    """`left` is `[..., row, inner]` and `right` is `[..., inner, column]`."""
    row_count, inner_size = _get_shape(left)[-2:]
    column_count = _get_shape(right)[-1]

    def unsqueeze(node: fx.Node, axis: int) -> fx.Node:
        return editor.add_call(aten.unsqueeze.default, node, axis)

    if inner_size <= MAX_SKINNY_SIZE:
        right = editor.make_contiguous(right)
        terms = editor.add_call(aten.mul.Tensor, unsqueeze(left, -1), unsqueeze(right, -3))  # [..., row, inner, column]
        return editor.add_call(aten.sum.dim_IntList, terms, [-2])
    if column_count <= MAX_SKINNY_SIZE:
        right = editor.make_contiguous(editor.move_axis(right, -1, -2))
        terms = editor.add_call(aten.mul.Tensor, unsqueeze(left, -3), unsqueeze(right, -2))  # [..., column, row, inner]
        transposed_product = editor.make_contiguous(editor.add_call(aten.sum.dim_IntList, terms, [-1]))
        return editor.make_contiguous(editor.move_axis(transposed_product, -1, -2))
    is_weight_gradient = get_fake_tensor(left).stride(-2) == 1 and get_fake_tensor(right).stride(-1) == 1
    if is_weight_gradient and column_count < row_count:
        # The microkernel needs a row-major copy of the left operand, so that should be the smaller one.
        operator = aten.mm.default if len(_get_shape(left)) == 2 else aten.bmm.default
        transposed_product = editor.add_call(operator, editor.move_axis(right, -1, -2), editor.move_axis(left, -1, -2))
        return editor.make_contiguous(editor.move_axis(transposed_product, -1, -2))
    return None


def _rewrite_row_sum(editor: GraphEditor, stored_ids: set[int], node: Any) -> fx.Node | None:
    """Multiply by a row of ones to sum the rows of a matrix, as in a bias gradient.

    Inductor would read it column by column, so that each thread loads the rows that the others wrote.

    Args:
        stored_ids: The storages of the operands of products. Any other operand may fuse with the sum, and is left.
    """
    if node.target is not aten.sum.dim_IntList or not node.args[1] or node.kwargs:
        return None
    operand = get_fake_tensor(node.args[0])
    is_stored = get_storage_id(operand) in stored_ids and operand.is_contiguous()
    if not is_stored or operand.dtype != torch.float32:
        return None
    summed_axes = {axis % operand.ndim for axis in node.args[1]}
    first_axis, last_axis = min(summed_axes), max(summed_axes)
    row_count = math.prod(operand.shape[axis] for axis in summed_axes)
    column_count = math.prod(operand.shape[last_axis + 1 :])
    are_axes_adjacent = row_count == math.prod(operand.shape[first_axis : last_axis + 1])
    if not are_axes_adjacent or column_count <= MAX_SKINNY_SIZE or row_count < MIN_SUMMED_ROWS:
        return None
    matrices = editor.add_call(aten.reshape.default, node.args[0], [-1, row_count, column_count])
    ones_options = {"dtype": operand.dtype, "device": operand.device}
    # Inductor would turn a product with a single row back into a sum.
    ones = editor.add_call(aten.full.default, [_get_shape(matrices)[0], 2, row_count], 1.0, **ones_options)
    sums = editor.add_call(aten.select.int, editor.add_call(aten.bmm.default, ones, matrices), 1, 0)
    return editor.add_call(aten.reshape.default, sums, list(_get_shape(node)))


def _unroll_forward_substitution(
    editor: GraphEditor,
    matrix: fx.Node,
    right_hand_side: fx.Node,
    *,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> fx.Node | None:
    """Solve a lower triangular system row by row, as in `MultivariateNormal.log_prob`.

    The keyword arguments are those of `torch.linalg.solve_triangular`.
    """
    if upper or unitriangular or not left:
        return None

    def narrow(node: fx.Node, axis: int, index: int) -> fx.Node:
        return editor.add_call(aten.slice.Tensor, node, axis, index, index + 1)

    solution_rows: list[fx.Node] = []
    for row in range(_get_shape(right_hand_side)[-2]):
        residual = narrow(right_hand_side, -2, row)
        coefficients = narrow(matrix, -2, row)
        for column, solution_row in enumerate(solution_rows):
            term = editor.add_call(aten.mul.Tensor, narrow(coefficients, -1, column), solution_row)
            residual = editor.add_call(aten.sub.Tensor, residual, term)
        solution_rows.append(editor.add_call(aten.div.Tensor, residual, narrow(coefficients, -1, row)))
    return editor.add_call(aten.cat.default, solution_rows, -2)
