"""Runs a traced graph on inputs with a leading member axis, by applying `torch.vmap` to it.

The graph is not functionalised first, since that would copy each input that it writes, including the replay buffer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from marl.accelerate.backends.torch_internals import UNSAFE_VIEW
from marl.accelerate.passes.traced_nodes import get_metadata, get_mutated_storages, get_storage

aten = torch.ops.aten


def make_batched_function(module: fx.GraphModule, stacked_inputs: Sequence[Tensor]) -> Callable[[], None]:
    """Return a function that calls `module` on each row of `stacked_inputs`. All rows share an expanded input."""
    is_batched = [tensor.stride(0) != 0 for tensor in stacked_inputs]
    inputs = [tensor if batched else tensor[0] for tensor, batched in zip(stacked_inputs, is_batched, strict=True)]
    input_axes = tuple(0 if batched else None for batched in is_batched)

    def run_member(*member_inputs: Tensor) -> None:
        _BatchingInterpreter(module, is_batched, example=member_inputs[is_batched.index(True)]).run(*member_inputs)

    run_members = torch.vmap(run_member, in_dims=input_axes, out_dims=None)
    return torch.no_grad()(lambda: run_members(*inputs))


class _BatchingInterpreter(fx.Interpreter):
    """Interprets `module` inside `torch.vmap`, and adapts the operations that `vmap` rejects or would unroll.

    Args:
        module: The traced graph.
        is_batched: For each input, whether it has a member axis.
        example: Any input that has one.
    """

    def __init__(self, module: fx.GraphModule, is_batched: Sequence[bool], example: Tensor) -> None:
        super().__init__(module)
        self._example = example
        placeholders = module.graph.find_nodes(op="placeholder")
        self._batched_nodes = {node for node, batched in zip(placeholders, is_batched, strict=True) if batched}
        self._mutable_storages = {storage for node in module.graph.nodes for storage in get_mutated_storages(node)}

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        is_mutable = get_storage(node) in self._mutable_storages
        result = _call_operator(node.target, args, kwargs, is_mutable=is_mutable)
        if not self._batched_nodes.isdisjoint(node.all_input_nodes):
            self._batched_nodes.add(node)
        elif is_mutable:
            # A tensor that is equal for all members at first needs a member axis to receive their different values.
            self._batched_nodes.add(node)
            metadata = get_metadata(node)
            return self._example.new_empty_strided(metadata.shape, metadata.strides, dtype=metadata.dtype).copy_(result)
        return result


def _call_operator(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], *, is_mutable: bool) -> Any:
    if operator is UNSAFE_VIEW or (operator is aten.view.default and not is_mutable):
        return aten.reshape.default(*args)  # A batched tensor may have other strides.
    tags = getattr(operator, "tags", ())
    name, _, overload_name = operator.__name__.partition(".")
    if torch.Tag.pointwise in tags and name.endswith("_") and not name.endswith("__"):
        # Many in-place operators have no batching rule.
        functional_operator = getattr(getattr(aten, name.removesuffix("_")), overload_name, None)
        if functional_operator is not None:
            return args[0].copy_(functional_operator(*args, **kwargs))
    return operator(*args, **kwargs)
