"""A traced graph as picklable data, to compare graphs and to send one to a build process."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, fx

from marl.accelerate.backends.torch_internals import OpOverload
from marl.accelerate.tracer import mark_iteration_end

_PYTHON_TARGETS: dict[str, Callable[..., Any]] = {
    "getitem": operator.getitem,
    mark_iteration_end.__name__: mark_iteration_end,
}
"""The call targets of a traced graph that are not in `torch.ops`."""


@dataclass(frozen=True)
class _NodeReference:
    """Stands for the node at `index`. It is no tuple, since `fx` would treat that as a container of arguments."""

    index: int


class _SerializedNode(NamedTuple):
    op: str
    target_name: str
    arguments: Any
    """The pair `(args, kwargs)`, with a `_NodeReference` in place of each node."""


@dataclass(frozen=True)
class SerializedGraph:
    """Two instances have the same `repr` if they apply the same operations to inputs of the same layout."""

    nodes: list[_SerializedNode]
    constants: dict[str, tuple[list[Any], torch.Size, torch.dtype]]
    """The values, shape and dtype of each constant tensor."""
    inputs: list[tuple[torch.Size, tuple[int, ...], torch.dtype]]
    """The shape, strides and dtype of each input."""
    node_metadata: list[dict[str, Any]] = field(repr=False)
    """The `meta` of each node. It holds storage addresses, which differ between processes."""

    @classmethod
    def from_graph(cls, module: fx.GraphModule, example_inputs: Sequence[Tensor]) -> Self:
        """Serialise the traced graph `module`, specialised to the layout of `example_inputs`."""
        references: dict[fx.Node, Any] = {node: _NodeReference(index) for index, node in enumerate(module.graph.nodes)}
        nodes = []
        for node in references:
            arguments = fx.map_arg((node.args, node.kwargs), references.__getitem__)
            nodes.append(_SerializedNode(node.op, _get_target_name(node), arguments))
        return cls(
            nodes=nodes,
            constants={name: (value.tolist(), value.shape, value.dtype) for name, value in module.named_buffers()},
            inputs=[(example.shape, example.stride(), example.dtype) for example in example_inputs],
            node_metadata=[node.meta for node in references],
        )

    @property
    def has_simulator_step(self) -> bool:
        """Whether the graph steps a simulator, whose physics substeps end with `mark_iteration_end`."""
        return any(node.target_name == mark_iteration_end.__name__ for node in self.nodes)

    def deserialize(self) -> tuple[fx.GraphModule, list[Tensor]]:
        """Return the graph on the CPU, and uninitialised example inputs for it."""
        root = torch.nn.Module()
        for name, (values, shape, dtype) in self.constants.items():
            root.register_buffer(name, torch.tensor(values, dtype=dtype).reshape(shape))
        graph = fx.Graph()
        nodes: list[fx.Node] = []

        def resolve_reference(argument: Any) -> Any:
            return nodes[argument.index] if isinstance(argument, _NodeReference) else argument

        for (op, target_name, arguments), metadata in zip(self.nodes, self.node_metadata, strict=True):
            target = _find_function(target_name) if op == "call_function" else target_name or f"input{len(nodes)}"
            args, kwargs = fx.node.map_aggregate(arguments, resolve_reference)
            node = graph.create_node(op, target, args, kwargs)
            node.meta = dict(metadata)
            nodes.append(node)
        inputs = [torch.empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in self.inputs]
        return fx.GraphModule(root, graph), inputs


def _get_target_name(node: fx.Node) -> str:
    """The names of inputs are omitted, since they do not affect the compiled code."""
    if node.op == "placeholder":
        return ""
    return str(node.target) if isinstance(node.target, str | OpOverload) else node.target.__name__


def _find_function(target_name: str) -> Callable[..., Any]:
    return _PYTHON_TARGETS.get(target_name) or operator.attrgetter(target_name)(torch.ops)
