"""Turns the random operations of a traced graph into inputs, so that they run in their traced order.

TorchInductor in torch 2.11 reorders them, and a compiled graph then gets other random numbers than the eager one.
Hoisting them loses no fusion, since they run as separate kernels either way.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from marl.accelerate.passes.traced_nodes import get_metadata

aten = torch.ops.aten
Sampler = Callable[[], Tensor]
_IN_PLACE_OPERATORS = (aten.uniform_.default, aten.normal_.default, aten.exponential_.default, aten.bernoulli_.float)
_LIKE_OPERATORS = (
    aten.rand_like.default,
    aten.randn_like.default,
    aten.randint_like.default,
    aten.randint_like.low_dtype,
)


def hoist_random_operations(module: fx.GraphModule, device: torch.device) -> list[Sampler]:
    """Append an input to `module` for each random operation, and return the functions that sample those inputs.

    If the samples of any operation depend on the values of a tensor, `module` is left unchanged.
    """
    graph = module.graph
    nodes = [node for node in graph.nodes if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())]
    samplers = []
    for node in nodes:
        sampler = _make_sampler(node, device)
        if sampler is None:
            return []
        samplers.append(sampler)
    for index, node in enumerate(nodes):
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            sample = graph.placeholder(f"sample{index}")
        with graph.inserting_before(node):
            _replace_with_sample(node, sample)
        graph.erase_node(node)
    module.recompile()
    return samplers


def _make_sampler(node: Any, device: torch.device) -> Sampler | None:
    """Return a function that consumes the same random numbers as `node`, or None if there is none."""
    operation = node.target
    if not node.all_input_nodes:
        return partial(operation, *node.args, **node.kwargs)

    def make_allocator(like: fx.Node) -> Callable[[], Tensor]:
        metadata = get_metadata(like)
        return partial(torch.empty_strided, metadata.shape, metadata.strides, dtype=metadata.dtype, device=device)

    if operation is aten.normal.Tensor_Tensor:
        allocate = make_allocator(node)
        return lambda: allocate().normal_()
    if operation is aten.native_dropout.default:
        source, probability, is_training = node.args
        allocate = make_allocator(source)
        return (lambda: operation(allocate(), probability, is_training)[1]) if is_training else None
    if operation in (*_IN_PLACE_OPERATORS, *_LIKE_OPERATORS):
        source, *args = node.args
        kwargs = dict(node.kwargs)
        allocate = make_allocator(source)
        return lambda: operation(allocate(), *args, **kwargs)
    return None


def _replace_with_sample(node: Any, sample: fx.Node) -> None:
    """Compute the result of the random operation `node` from `sample`, the output of its sampler."""
    add_call = node.graph.call_function
    if node.target is aten.native_dropout.default:
        source, probability, _ = node.args
        scale = 1 / (1 - probability) if probability < 1 else 0.0
        masked = add_call(aten.mul.Tensor, (source, sample))
        outputs = [add_call(aten.mul.Tensor, (masked, scale)), sample]
        for getitem_node in list(node.users):
            getitem_node.replace_all_uses_with(outputs[getitem_node.args[1]])
            node.graph.erase_node(getitem_node)
    elif node.target is aten.normal.Tensor_Tensor:
        mean, std = node.args
        noise = add_call(aten.mul.Tensor, (sample, std))
        node.replace_all_uses_with(add_call(aten.add.Tensor, (noise, mean)))
    elif node.target in _IN_PLACE_OPERATORS:
        node.replace_all_uses_with(add_call(aten.copy_.default, (node.args[0], sample)))
    else:
        node.replace_all_uses_with(add_call(aten.clone.default, (sample,)))
