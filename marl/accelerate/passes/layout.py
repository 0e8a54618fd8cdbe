"""Converts a simulator's graph to a batch-last memory layout, so that SIMD instructions run along the envs.

A simulator's tensors have shapes such as `[env, entity, 2]`. Vectorised along their last axis, they fill 2 of up to 16
SIMD lanes. This pass computes on *transposed* tensors, whose batch axis is moved to the end: `[entity, 2, env]`. The
graph's inputs and outputs keep their layout, and no value changes.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from marl.accelerate.backends.cpu.inductor_patches import SIMD_WIDTH
from marl.accelerate.backends.torch_internals import UNSAFE_INDEX, get_schema
from marl.accelerate.passes.graph_editor import GraphEditor, get_fake_tensor

aten = torch.ops.aten
MIN_FALLBACK_MASK_SIZE = 2**16
"""From this number of elements, `index_put` on a bool tensor runs torch's eager kernel."""
_VIEWS = (aten.reshape.default, aten.view.default, aten.unsqueeze.default, aten.expand.default, aten.permute.default)
_REDUCTIONS = (aten.sum.dim_IntList, aten.amin.default, aten.amax.default, aten.any.dim)
_TRIGONOMETRIC_FUNCTIONS = (aten.cos.default, aten.sin.default)
_SCATTERS = (aten.slice_scatter.default, aten.select_scatter.default)


def find_batch_axis(shape: torch.Size) -> int | None:
    """Return the axis to move to the end, which is the longest one.

    Return None if it is shorter than a SIMD vector, or if it is last already, apart from axes of size 1.
    """
    sizes = [size for size in shape if size > 1]
    if not sizes or sizes[-1] == max(shape) or max(shape) < SIMD_WIDTH:
        return None
    return shape.index(max(shape))


def convert_to_batch_last(graph: fx.Graph) -> None:
    """Rewrite a functional graph to compute on transposed tensors."""
    editor = GraphEditor(graph)
    converter = _BatchLastConverter(editor)
    editor.replace_nodes(converter.convert_node)
    output = graph.output_node()
    with graph.inserting_before(output):
        output.args = fx.map_arg(output.args, converter.clone_shared_output)


class _TransposedTensor(NamedTuple):
    node: fx.Node
    batch_axis: int
    """The index that the last axis of `node` has in the original layout."""


class _BatchLastConverter:
    """Replaces each node by the same operation on transposed operands, followed by a view in the original layout.

    The next converted node reads the transposed result directly, so most of those views become dead code.
    """

    def __init__(self, editor: GraphEditor) -> None:
        self._editor = editor
        self._transposed: dict[fx.Node, _TransposedTensor] = {}
        """The transposed result behind each view that `convert_node` has returned."""

    def convert_node(self, node: Any) -> fx.Node | None:
        """Return the replacement of `node`, or None to keep it."""
        result = get_fake_tensor(node)
        is_large_mask = result.dtype == torch.bool and result.numel() >= MIN_FALLBACK_MASK_SIZE
        if node.target is aten.index_put.default and is_large_mask:
            # Inductor would copy the mask through vectors of floats.
            return self._editor.add_fallback_call(node.target, *node.args)
        if node.target in (aten.any.default, aten.any.dims) and result.ndim == 0:
            # A reduction to a scalar does not depend on the order of the axes.
            operand_axis = self._choose_batch_axis(node.args[0])
            if operand_axis is not None:
                return self._editor.add_call(aten.any.default, self._transpose(node.args[0], operand_axis))
        batch_axis = self._choose_batch_axis(node)
        if batch_axis is None:
            return None
        transposed = self._convert_operation(node, batch_axis)
        if transposed is None:
            return None
        view = self._editor.move_axis(transposed, -1, batch_axis)
        self._transposed[view] = _TransposedTensor(transposed, batch_axis)
        return view

    def clone_shared_output(self, node: fx.Node) -> fx.Node:
        """Clone a graph output that has other users.

        Otherwise Inductor propagates the output's batch-first strides to those users.
        """
        if node not in self._transposed:
            return node
        has_other_users = len(node.users) > 1 or len(self._transposed[node].node.users) > 1
        return self._editor.clone(node) if has_other_users else node

    def _choose_batch_axis(self, node: fx.Node) -> int | None:
        """A tensor that vectorises well, such as a hidden layer, keeps its layout unless an operand is transposed."""
        operands = node.all_input_nodes
        is_vectorizable = _has_wide_last_axis(node) and (not operands or any(map(_has_wide_last_axis, operands)))
        if is_vectorizable and not any(map(self._is_transposed, [node, *operands])):
            return None
        return find_batch_axis(get_fake_tensor(node).shape)

    def _is_transposed(self, node: Any) -> bool:
        is_view = node.target is operator.getitem or getattr(node.target, "is_view", False)
        return node in self._transposed or (is_view and self._is_transposed(node.args[0]))

    def _transpose(self, node: fx.Node, batch_axis: int, ndim: int = 0) -> fx.Node:
        """Return `node` with `batch_axis` last, after broadcasting it to at least `ndim` axes. Scalars stay."""
        if get_fake_tensor(node).ndim == 0:
            return node
        for _ in range(ndim - get_fake_tensor(node).ndim):
            node = self._editor.add_call(aten.unsqueeze.default, node, 0)
        transposed = self._transposed.get(node)
        if transposed is not None and transposed.batch_axis == batch_axis:
            return transposed.node
        return self._editor.move_axis(node, batch_axis, -1)

    def _convert_operation(self, node: Any, batch_axis: int) -> fx.Node | None:
        """Return a node that computes the transposed result of `node`, or None if its operator is not supported."""
        if node.op == "placeholder":
            return self._editor.make_contiguous(self._transpose(node, batch_axis)) if _is_fully_read(node) else None
        if node.target in _TRIGONOMETRIC_FUNCTIONS and 0 in get_fake_tensor(node.args[0]).stride():
            return self._apply_before_expanding(node.target, self._transpose(node.args[0], batch_axis))
        if _is_pointwise(node):
            ndim = get_fake_tensor(node).ndim
            args = fx.map_arg(node.args, lambda operand: self._transpose(operand, batch_axis, ndim))
            return self._editor.add_call(node.target, *args, **node.kwargs)
        if node.target is aten.cat.default:
            return self._convert_cat(node, batch_axis)
        if node.target in _SCATTERS:
            return self._convert_scatter(node, batch_axis)
        if node.target is UNSAFE_INDEX:
            return self._convert_index(node, batch_axis)
        if node.target in _REDUCTIONS:
            return self._convert_reduction(node, batch_axis)
        return None

    def _apply_before_expanding(self, function: Any, operand: fx.Node) -> fx.Node:
        """Apply an expensive pointwise `function` once to each unique element of the expanded tensor `operand`."""
        editor = self._editor
        expanded = get_fake_tensor(operand)
        for axis, stride in enumerate(expanded.stride()):
            if stride == 0:
                operand = editor.add_call(aten.slice.Tensor, operand, axis, 0, 1)
        result = editor.make_contiguous(editor.add_call(function, operand))
        # Inductor may write into the result in place, which requires distinct elements.
        return editor.clone(editor.add_call(aten.expand.default, result, list(expanded.shape)))

    def _convert_cat(self, node: Any, batch_axis: int) -> fx.Node | None:
        ndim = get_fake_tensor(node).ndim
        operands = node.args[0]
        if any(get_fake_tensor(operand).ndim != ndim for operand in operands):
            return None
        axis = node.args[1] if len(node.args) > 1 else 0
        transposed_operands = [self._transpose(operand, batch_axis) for operand in operands]
        return self._editor.add_call(node.target, transposed_operands, _transpose_axis(axis, batch_axis, ndim))

    def _convert_scatter(self, node: Any, batch_axis: int) -> fx.Node | None:
        ndim = get_fake_tensor(node).ndim
        if len(node.args) < 3 or node.args[2] % ndim == batch_axis:
            return None
        destination, source, axis, *index_arguments = node.args
        # The source of select_scatter lacks the selected axis.
        is_shifted = node.target is aten.select_scatter.default and axis % ndim < batch_axis
        source_batch_axis = batch_axis - 1 if is_shifted else batch_axis
        return self._editor.add_call(
            node.target,
            self._transpose(destination, batch_axis),
            self._transpose(source, source_batch_axis),
            _transpose_axis(axis, batch_axis, ndim),
            *index_arguments,
            **node.kwargs,
        )

    def _convert_index(self, node: Any, batch_axis: int) -> fx.Node | None:
        """Convert an indexing of one axis by a vector, which `deduplicate_stacks` produces."""
        source, (*leading_indices, index) = node.args
        axis = len(leading_indices)
        if any(leading_indices) or get_fake_tensor(index).ndim != 1 or axis == batch_axis:
            return None
        leading_axes = [None] * _transpose_axis(axis, batch_axis, get_fake_tensor(node).ndim)
        return self._editor.add_call(node.target, self._transpose(source, batch_axis), [*leading_axes, index])

    def _convert_reduction(self, node: Any, batch_axis: int) -> fx.Node | None:
        if len(node.args) < 2 or node.args[1] in (None, []):
            return None
        operand, axis_argument, *other_arguments = node.args
        operand_ndim = get_fake_tensor(operand).ndim
        is_single_axis = isinstance(axis_argument, int)
        reduced_axes = [axis % operand_ndim for axis in ([axis_argument] if is_single_axis else axis_argument)]
        if operand_ndim == get_fake_tensor(node).ndim:  # keepdim=True
            operand_batch_axis = batch_axis
        else:
            kept_axes = [axis for axis in range(operand_ndim) if axis not in reduced_axes]
            operand_batch_axis = kept_axes[batch_axis]
        transposed_axes = [_transpose_axis(axis, operand_batch_axis, operand_ndim) for axis in reduced_axes]
        return self._editor.add_call(
            node.target,
            self._transpose(operand, operand_batch_axis),
            transposed_axes[0] if is_single_axis else transposed_axes,
            *other_arguments,
            **node.kwargs,
        )


def _transpose_axis(axis: int, batch_axis: int, ndim: int) -> int:
    """Return the index that `axis` has after `batch_axis` is moved to the end."""
    axis %= ndim
    if axis == batch_axis:
        return ndim - 1
    return axis - 1 if axis > batch_axis else axis


def _has_wide_last_axis(node: fx.Node) -> bool:
    """Return whether `node` has several axes, and the last is contiguous and fills a SIMD vector.

    Axes of size 1 and expanded axes do not count. A node that is not a tensor is no reason to transpose.
    """
    tensor = get_fake_tensor(node)
    if not isinstance(tensor, Tensor):
        return True
    axes = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and stride]
    if len(axes) < 2:
        return False
    last_size, last_stride = axes[-1]
    return last_size >= SIMD_WIDTH and last_stride == 1


def _is_fully_read(node: fx.Node) -> bool:
    """Return whether an operation reads all of `node`. Transposing an input that is only indexed would copy it all."""
    for user in node.users:
        if user.target in _VIEWS:
            if _is_fully_read(user):
                return True
        elif user.target in (aten.cat.default, *_REDUCTIONS) or _is_pointwise(user):
            return True
    return False


def _is_pointwise(node: Any) -> bool:
    """Return whether `node` is a pure pointwise operation whose tensor operands are all positional."""
    has_tensor_keyword = any(isinstance(value, fx.Node) for value in node.kwargs.values())
    has_pointwise_tag = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return has_pointwise_tag and not has_tensor_keyword and not get_schema(node.target).is_mutable
