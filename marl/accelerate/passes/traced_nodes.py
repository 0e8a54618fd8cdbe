"""Helpers for the passes that run on a traced graph, whose nodes have the tracer's metadata and may mutate tensors."""

import torch
from torch import fx

from marl.accelerate.tracer import TensorMetadata

aten = torch.ops.aten


def has_metadata(node: fx.Node) -> bool:
    """Return whether `node` is a traced tensor. Tuples, constants and nodes that a pass added have no metadata."""
    return "metadata" in node.meta


def get_metadata(node: fx.Node) -> TensorMetadata:
    return node.meta["metadata"]


def get_storage(node: fx.Node) -> int | None:
    """Return the id of the storage that holds the result of `node`, or None if it has no metadata."""
    return get_metadata(node).storage_id if has_metadata(node) else None


def get_mutated_storages(node: fx.Node) -> list[int]:
    """Return the ids of the storages that `node` writes in place."""
    return node.meta.get("mutated_storages", [])


def add_contiguous_clone(graph: fx.Graph, node: fx.Node) -> fx.Node:
    return graph.call_function(aten.clone.default, (node,), {"memory_format": torch.contiguous_format})
