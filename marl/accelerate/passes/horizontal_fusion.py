"""Horizontal fusion: merges independent operations with equal signatures into one batched operation.

VMAS loops over agents and pairs of agents in Python, so a traced step repeats each operation many times. This pass
groups the operations by their depth in the graph and by their signature, and runs each group once with `torch.vmap`.
Operations of one depth cannot depend on each other. No sum is reordered, so a sum over an agent's contacts remains a
chain, and the result has a number of nodes that is linear in the number of agents.
"""

import copy
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from marl.accelerate.backends.torch_internals import UNSAFE_INDEX, UNSAFE_VIEW
from marl.accelerate.passes.cse import eliminate_common_subexpressions
from marl.accelerate.passes.loop_rerolling import remove_iteration_markers
from marl.accelerate.passes.traced_nodes import get_metadata, has_metadata
from marl.accelerate.releasing_tracer import ReleasingTracer
from marl.accelerate.tracer import mark_iteration_end

aten = torch.ops.aten
MIN_GROUP_SIZE = 3
_BATCHED_OPERATOR_NAMES = {
    *("view", "_unsafe_view", "expand", "unsqueeze", "squeeze", "permute", "transpose", "select", "slice"),
    *("sum", "mean", "amin", "amax", "min", "max", "any", "all", "linalg_vector_norm"),
    *("cat", "stack", "select_scatter", "slice_scatter", "_to_copy", "floor_divide", "rsub", "copy"),
    *("full_like", "zeros_like", "ones_like", "fill", "zero"),
}
"""Besides pointwise operators, these are batched."""
_ROUNDING_REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim, aten.linalg_vector_norm.default)
"""Their eager kernels round differently for different strides, and in a trace their operand is usually contiguous."""
_COPY_SOURCE_INDICES = {aten.clone.default: 0, aten.alias.default: 0, aten.detach.default: 0, aten.copy.default: 1}
_IN_PLACE_SAMPLERS = {
    aten.uniform.default: aten.uniform_.default,
    aten.normal_functional.default: aten.normal_.default,
}
"""The original operator of each that functionalization introduces."""


def fuse_horizontally(module: fx.GraphModule, example_inputs: Sequence[Tensor]) -> fx.GraphModule | None:
    """Return an equivalent of the traced graph `module` with batched operations, or None if it is not supported.

    Args:
        module: A graph that mutates none of its inputs. It is run twice, so its random operations consume samples.
        example_inputs: Contiguous tensors, which are distinct objects.
    """
    simplified = fx.GraphModule(module, copy.deepcopy(module.graph))
    remove_iteration_markers(simplified.graph)
    eliminate_common_subexpressions(simplified.graph)
    interpreter = fx.Interpreter(simplified)
    run_functionally = torch.func.functionalize(
        lambda *tensors: interpreter.run(initial_env=_bind_arguments(simplified, tensors))
    )
    functional = _retrace(run_functionally, simplified, example_inputs)
    if any(map(_depends_on_strides, functional.graph.nodes)):
        return None
    _forward_copies(functional.graph)
    eliminate_common_subexpressions(functional.graph)
    fused = _retrace(_BatchedEvaluator(functional).compute_outputs, functional, example_inputs)
    eliminate_common_subexpressions(fused.graph)
    if module.graph.find_nodes(op="call_function", target=mark_iteration_end):
        with fused.graph.inserting_before(fused.graph.output_node()):
            fused.graph.call_function(mark_iteration_end)  # It identifies the graph of a simulator.
    fused.recompile()
    return fused


def _retrace(function: Any, module: fx.GraphModule, example_inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Trace `function(*example_inputs, *constants)`, with the constants of `module` and the same order of inputs."""
    constants = [getattr(module, str(node.target)) for node in module.graph.find_nodes(op="get_attr")]
    tracer = ReleasingTracer()
    tracer.declare_tensors(inputs=example_inputs, constants=constants)
    with tracer:
        outputs = function(*example_inputs, *constants)
    return tracer.build_graph(outputs)


def _bind_arguments(module: fx.GraphModule, tensors: Sequence[Tensor]) -> dict[fx.Node, Any]:
    """Return the value of each input and constant of `module`, from the arguments that `_retrace` passes."""
    nodes = [*module.graph.find_nodes(op="placeholder"), *module.graph.find_nodes(op="get_attr")]
    return dict(zip(nodes, tensors, strict=True))


def _forward_copies(graph: fx.Graph) -> None:
    """Replace each copy in the functional `graph` by its source, if they have the same shape and dtype."""
    for node in graph.nodes:
        if node.target in _COPY_SOURCE_INDICES:
            source: Any = node.args[_COPY_SOURCE_INDICES[node.target]]
            if has_metadata(source) and _get_tensor_type(source) == _get_tensor_type(node):
                node.replace_all_uses_with(source)


def _get_tensor_type(node: fx.Node) -> tuple[torch.Size, torch.dtype]:
    return get_metadata(node).shape, get_metadata(node).dtype


def _is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _depends_on_strides(node: fx.Node) -> bool:
    """Return whether the result of `node` could change if its operands were made contiguous."""
    if _is_random(node):
        operands = map(get_metadata, node.all_input_nodes)
        return not all(torch.empty_strided(m.shape, m.strides, device="meta").is_contiguous() for m in operands)
    return node.op == "call_function" and "as_strided" in str(node.target)


def _get_signature(node: Any) -> Hashable:
    """Return a key that is equal for nodes that one batched operation can compute."""
    tags = getattr(node.target, "tags", None)
    if tags is None or _is_random(node):
        return node
    is_supported = torch.Tag.pointwise in tags or node.target.overloadpacket.__name__ in _BATCHED_OPERATOR_NAMES
    operands: list[fx.Node] = []
    constant_arguments = fx.map_arg((node.args, node.kwargs), operands.append)
    if not (is_supported and operands and all(map(has_metadata, operands))):
        return node
    layouts = tuple(map(_get_tensor_type, operands))
    # A scalar tensor has a lower priority in type promotion, which it would lose with a batch axis.
    if len({dtype for _, dtype in layouts} - {torch.bool}) > 1 and any(not shape for shape, _ in layouts):
        return node
    return node.target, repr(constant_arguments), layouts


def _group_nodes(graph: fx.Graph) -> list[list[fx.Node]]:
    """Return the groups of equal depth and signature, each after those that it depends on."""
    depths: dict[fx.Node, int] = {}
    groups: dict[tuple[int, Hashable], list[fx.Node]] = {}
    last_random_depth = 0
    for node in graph.nodes:
        depth = max((depths[operand] for operand in node.all_input_nodes), default=0)
        if node.op == "call_function":
            # Without operands, an operation has the depth of an input, so that it delays none of its readers.
            depth += bool(node.all_input_nodes)
            if _is_random(node):  # Random operations keep their order.
                depth = last_random_depth = max(depth, last_random_depth)
            groups.setdefault((depth, _get_signature(node)), []).append(node)
        depths[node] = depth
    return [groups[key] for key in sorted(groups, key=operator.itemgetter(0))]


class _Row(NamedTuple):
    """The value `batch[row_index]`, which is extracted only if an unbatched operation reads it."""

    batch: Any
    """A tensor, or a tuple of tensors for an operation with several results."""
    row_index: int


class _BatchedEvaluator:
    """Evaluates the functional graph `module` one group of nodes at a time."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._values: dict[fx.Node, Any] = {}
        self._selection_batches: dict[tuple[fx.Node, int], Tensor] = {}
        self._groups = _group_nodes(module.graph)

    def compute_outputs(self, *tensors: Tensor) -> list[Tensor]:
        graph = self._module.graph
        self._values = _bind_arguments(self._module, tensors)
        pending_readers = {node: len(node.users) for node in graph.nodes}
        for group in self._groups:
            self._values |= zip(group, self._evaluate_group(group), strict=True)
            for operand in (operand for node in group for operand in node.all_input_nodes):
                pending_readers[operand] -= 1
                if not pending_readers[operand]:
                    del self._values[operand]
        return list(map(self._get_tensor, _list_operands(graph.output_node())))

    def _evaluate_group(self, group: list[Any]) -> list[Any]:
        first = group[0]
        if first.target is operator.getitem:
            source = self._values[first.args[0]]
            if isinstance(source, _Row):
                return [_Row(source.batch[first.args[1]], source.row_index)]
        elif first.target is aten.clone.default:  # Nothing is mutated, so a copy can share memory.
            return [self._values[node.args[0]] for node in group]
        elif len(group) >= MIN_GROUP_SIZE or (_is_uniform_join(first) and len(first.args[0]) >= MIN_GROUP_SIZE):
            batch = self._join_operands(group) if _is_uniform_join(first) else self._call_batched(group)
            return [_Row(batch, index) for index in range(len(group))]
        elif first.target is aten.select.int:
            return list(map(self._select_lazily, group))
        return list(map(self._call_unbatched, group))

    def _call_unbatched(self, node: Any) -> Any:
        if not _is_random(node):
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._get_tensor)
            return _get_operator(node)(*args, **kwargs)
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs),
            lambda operand: self._get_tensor(operand).clone(memory_format=torch.contiguous_format),
        )
        return _IN_PLACE_SAMPLERS.get(node.target, node.target)(*args, **kwargs)

    def _select_lazily(self, node: Any) -> _Row:
        """Represent `forces[:, pair]` as a row of `forces`, so that one gather replaces many such selections."""
        source, axis, index = node.args
        if (source, axis) not in self._selection_batches:
            self._selection_batches[source, axis] = self._get_tensor(source).movedim(axis, 0)
        batch = self._selection_batches[source, axis]
        return _Row(batch, index % len(batch))

    def _call_batched(self, group: list[fx.Node]) -> Any:
        first = group[0]
        columns = list(zip(*map(_list_operands, group), strict=True))
        is_shared = [len(set(column)) == 1 for column in columns]
        is_shared[0] &= not all(is_shared)  # `vmap` requires a batched operand.
        operands = [
            self._get_tensor(column[0]) if shared else self._gather_rows(column)
            for column, shared in zip(columns, is_shared, strict=True)
        ]

        def call_operator(*tensors: Tensor) -> Any:
            remaining_tensors = iter(tensors)
            args, kwargs = fx.map_arg((first.args, first.kwargs), lambda _: next(remaining_tensors))
            return _get_operator(first)(*args, **kwargs)

        return torch.vmap(call_operator, in_dims=tuple(None if shared else 0 for shared in is_shared))(*operands)

    def _join_operands(self, group: list[Any]) -> Tensor:
        """Compute stacks or concatenations of equal shapes with one gather, however many operands they have."""
        first = group[0]
        result_shape = get_metadata(first).shape
        axis = (first.args[1] if len(first.args) > 1 else 0) % len(result_shape)
        rows = self._gather_rows([operand for node in group for operand in node.args[0]])
        stacks = rows.unflatten(0, (len(group), len(first.args[0]))).movedim(1, axis + 1)
        return stacks.reshape(len(group), *result_shape)

    def _get_tensor(self, node: fx.Node) -> Any:
        value = self._values[node]
        return value.batch[value.row_index] if isinstance(value, _Row) else value

    def _gather_rows(self, nodes: Sequence[fx.Node]) -> Tensor:
        """Return the equivalent of `torch.stack` on the values of `nodes`."""
        values = [self._values[node] for node in nodes]
        # Sorting makes gathers from the same sources share one concatenation.
        ordered_values = [self._values[node] for node in sorted(set(nodes))]
        tensors = {id(value): value for value in ordered_values if not isinstance(value, _Row)}
        batches = {id(value.batch): value.batch for value in ordered_values if isinstance(value, _Row)}
        tensor_indices = {tensor_id: index for index, tensor_id in enumerate(tensors)}
        parts = [torch.stack(list(tensors.values()))] if tensors else []
        batch_offsets = {}
        row_count = len(tensors)
        for batch_id, batch in batches.items():
            batch_offsets[batch_id] = row_count
            row_count += len(batch)
            parts.append(batch)
        indices = [
            batch_offsets[id(value.batch)] + value.row_index if isinstance(value, _Row) else tensor_indices[id(value)]
            for value in values
        ]
        return _index_rows(parts[0] if len(parts) == 1 else torch.cat(parts), indices)


def _index_rows(source: Tensor, indices: list[int]) -> Tensor:
    """Return `source[indices]`, as a view if possible."""
    start = indices[0]
    if indices == list(range(start, start + len(indices))):
        return source if len(indices) == len(source) else source[start : start + len(indices)]
    if len(source) == 1:
        return source.expand(len(indices), *source.shape[1:])
    return UNSAFE_INDEX(source, [torch.tensor(indices).to(source.device)])


def _is_uniform_join(node: Any) -> bool:
    """Return whether `node` stacks or concatenates operands of one shape and dtype."""
    if node.target not in (aten.stack.default, aten.cat.default) or not all(map(has_metadata, node.args[0])):
        return False
    return len(set(map(_get_tensor_type, node.args[0]))) == 1


def _list_operands(node: fx.Node) -> list[fx.Node]:
    """Unlike `all_input_nodes`, this repeats an operand that occurs several times."""
    operands: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), operands.append)
    return operands


def _scatter_slice(destination: Tensor, source: Tensor, axis: int = 0, *bounds: int | None) -> Tensor:
    """`slice_scatter` with clamped bounds, because its batching rule overflows for a slice without an end."""
    start, end, step = (*bounds, None, None, None)[:3]
    return destination.slice_scatter(source, axis, *slice(start, end, step).indices(destination.shape[axis]))


def _get_operator(node: Any) -> Any:
    if node.target is aten.copy.default:
        return lambda destination, source, *_: source.to(destination.dtype).expand(destination.shape)
    if node.target is aten.slice_scatter.default:
        return _scatter_slice
    if node.target in _ROUNDING_REDUCTIONS:
        return lambda operand, *args, **kwargs: node.target(operand.contiguous(), *args, **kwargs)
    # An operand may have other strides than it had in the trace, for which `view` could fail.
    return Tensor.reshape if node.target in (aten.view.default, UNSAFE_VIEW) else node.target
