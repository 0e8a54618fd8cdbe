"""Gives each output of a functional graph its own storage."""

from torch import fx

from marl.accelerate.backends.torch_internals import get_storage_id
from marl.accelerate.passes.graph_editor import GraphEditor, get_fake_tensor


def clone_aliased_outputs(graph: fx.Graph) -> None:
    """Clone each output that shares its storage with an earlier output.

    Inductor lets equal outputs share memory, so that an in-place write into one would change the other.
    """
    editor = GraphEditor(graph)
    output_storages: set[int] = set()

    def clone_if_aliased(node: fx.Node) -> fx.Node:
        storage = get_storage_id(get_fake_tensor(node))
        if storage in output_storages:
            return editor.clone(node)
        output_storages.add(storage)
        return node

    output = graph.output_node()
    with graph.inserting_before(output):
        output.args = fx.map_arg(output.args, clone_if_aliased)
