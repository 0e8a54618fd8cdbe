"""Edits the functional graph that TorchInductor is about to lower to loops (its "post-grad" graph)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from marl.accelerate.backends import inductor_ops

aten = torch.ops.aten


def get_fake_tensor(node: Any) -> Tensor:
    """Return a tensor without data that has the shape, strides and dtype of the result of `node`.

    If that result is not a tensor, neither is the return value.
    """
    return node.meta.get("val")


class GraphEditor:
    """Adds nodes at the insertion point of `graph`, each with the fake tensor that Inductor requires."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph

    def add_call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Add the node `target(*args, **kwargs)`."""
        node = self._graph.call_function(target, args, kwargs)
        fake_args, fake_kwargs = fx.map_arg((args, kwargs), get_fake_tensor)
        with inductor_ops.get_fake_mode():
            node.meta["val"] = target(*fake_args, **fake_kwargs)
        return node

    def add_fallback_call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Add a node that runs torch's eager kernel instead of generated code."""
        node = self.add_call(target, *args, **kwargs)
        node.meta["should_fallback"] = True
        return node

    def move_axis(self, node: fx.Node, source: int, destination: int) -> fx.Node:
        """Add the equivalent of `torch.movedim(node, source, destination)`."""
        ndim = get_fake_tensor(node).ndim
        permutation = list(range(ndim))
        permutation.insert(destination % ndim, permutation.pop(source))
        return self.add_call(aten.permute.default, node, permutation)

    def make_contiguous(self, node: fx.Node) -> fx.Node:
        """Add a node that stores the values of `node` in a contiguous buffer."""
        strides = torch.empty(get_fake_tensor(node).shape, device="meta").stride()
        return self.add_call(inductor_ops.get_force_stride_order_operator(), node, strides)

    def clone(self, node: fx.Node) -> fx.Node:
        """Add a copy of `node`. Inductor allocates a buffer for it only if one is needed."""
        return self.add_call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def replace_nodes(self, make_replacement: Callable[[fx.Node], fx.Node | None]) -> None:
        """Redirect the readers of each tensor node to `make_replacement(node)`, unless that is None.

        A `copy_` into the node keeps its destination, since that is how the graph mutates an input.
        """
        for node in list(self._graph.nodes):
            readers = [user for user in node.users if not _is_copy_into(user, destination=node)]
            if not readers or not isinstance(get_fake_tensor(node), Tensor):
                continue
            insertion_point = min(readers) if node.op == "placeholder" else node
            with self._graph.inserting_before(insertion_point):
                replacement = make_replacement(node)
            if replacement is not None:
                for reader in readers:
                    reader.replace_input_with(node, replacement)
        self._graph.eliminate_dead_code()


def _is_copy_into(node: fx.Node, destination: fx.Node) -> bool:
    return node.target is aten.copy_.default and node.args[0] is destination
