"""A finished trace: a pure graph from the simulator tensors that a function reads to those that it writes."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, fx

from marl.accelerate.backends.torch_internals import get_storage_id, get_tensor_version
from marl.accelerate.errors import NotCompilableError
from marl.accelerate.guards.state_snapshot import UNREADABLE, StateSnapshot
from marl.accelerate.serialized_graph import SerializedGraph
from marl.accelerate.tracer import Tracer
from marl.envs.base import Leaves
from marl.envs.vmas.tracing.python_variables import PythonVariables
from marl.envs.vmas.tracing.trace_attempt import TraceAttempt

_CONDITIONAL_ALIAS = "creates an alias of a tensor under a branch on a tensor's value,"


class Trace:
    """The graph of one attempt. It is valid for any simulator with equal `python_values`, apart from `variables`.

    Args:
        attempt: The final trace attempt.
        describe_path: Returns the message for a snapshot path and a description of what the code does with it.

    Attributes:
        graph: Maps the tensors of `input_sources` to the outputs that `split_outputs` takes. It mutates no input.
        input_sources: For each input of `graph`, the path of a tensor slot or the index of an argument.
        example_inputs: An example of each input.
        input_signatures: The shape and dtype of each input.
        result_keys: The keys of the function's results.
        written_paths: The tensor slots that get a new value.
        mutated_paths: The slots whose tensors the function changes in place, rather than rebinding them.
        guard_locations: The source location of each guard that the graph evaluates.
        python_values: The Python values that the graph contains as constants, as in `StateSnapshot`.
        variables: The Python values that the graph reads and writes.
        uses_rng: Whether the graph has random operations.

    Raises:
        NotCompilableError: If the attempt had an effect that the graph cannot reproduce.
    """

    def __init__(self, attempt: TraceAttempt, describe_path: Callable[[str, str], str]) -> None:
        tracer = attempt.tracer
        self._describe_path = describe_path
        self._graph_signature: str | None = None
        self.python_values = attempt.initial_snapshot.python_values
        self.uses_rng = tracer.has_random_operations
        self.result_keys = list(attempt.results)
        self.variables = PythonVariables(attempt.host_program, attempt.assignments)
        self.written_paths = [*attempt.written_paths, *self.variables.output_paths]
        self.guard_locations = [location for _, location in tracer.guards]
        final_tensors = attempt.final_snapshot.get_tensors()
        # A slot that only one side of a branch rebinds keeps its aliases on the other side, so it counts as mutated.
        self.mutated_paths = [
            path
            for path, (tensor, version) in attempt.initial_versions.items()
            if get_tensor_version(tensor) != version
            or (path in final_tensors and tracer.may_alias(final_tensors[path], tensor))
        ]
        output_tensors = final_tensors | self.variables.tensors
        outputs = [*attempt.results.values(), *(output_tensors[path] for path in self.written_paths)]
        self.graph, self._output_indices = _build_graph(tracer, outputs)
        self.input_sources = self._find_input_sources(attempt)
        self.variables.unalias_outputs()

        self._check_variable_outputs(attempt, output_tensors)
        self._check_final_state(attempt)
        if None in self.input_sources:
            raise NotCompilableError("the step uses a tensor that neither the scenario nor its globals hold")
        self.example_inputs = [tensor.contiguous() for tensor in tracer.inputs]
        self.input_signatures = [(example.shape, example.dtype) for example in self.example_inputs]
        _clone_mutated_inputs(self.graph, [source in self.mutated_paths for source in self.input_sources])

    def copy(self) -> Self:
        """Return a trace for another simulator. It shares the graph, and has its own `variables`."""
        trace = copy.copy(self)
        trace.variables = self.variables.copy()
        return trace

    def _find_input_sources(self, attempt: TraceAttempt) -> list[Any]:
        """Return the path or argument index of each graph input, or None for a tensor that has neither."""
        tensors = self.variables.tensors | attempt.initial_tensors
        sources: dict[int, str | int] = {
            id(tensor): path for path, tensor in tensors.items() if path not in self.variables.output_paths
        }
        sources |= {id(argument): index for index, argument in enumerate(attempt.arguments)}
        return [sources.get(id(tensor)) for tensor in attempt.tracer.inputs]

    def _check_variable_outputs(self, attempt: TraceAttempt, output_tensors: dict[str, Tensor]) -> None:
        """Raise if a tensor that is assigned as a Python value aliases a slot, since it is stored as a copy."""
        final_tensors = attempt.final_snapshot.get_tensors()
        slot_storages = set(map(get_storage_id, final_tensors.values()))
        for name, path in self.variables.output_paths.items():
            output = output_tensors[name]
            is_alias = get_storage_id(output) in slot_storages
            if is_alias or attempt.tracer.find_conditional_alias(final_tensors | {name: output}):
                raise NotCompilableError(self._describe_path(path, _CONDITIONAL_ALIAS))

    def _check_final_state(self, attempt: TraceAttempt) -> None:
        """Raise unless the graph reproduces the state that the attempt left, and is valid for that state again."""
        final_snapshot = attempt.final_snapshot
        if reason := self.find_mismatch(final_snapshot):
            raise NotCompilableError(reason)
        alias_path = attempt.tracer.find_conditional_alias(final_snapshot.get_tensors())
        if alias_path is not None:
            raise NotCompilableError(self._describe_path(alias_path, _CONDITIONAL_ALIAS))
        unreadable_paths = [path for path, description in self.python_values.items() if description == UNREADABLE]
        for path in (*attempt.written_paths, *unreadable_paths):
            slot = final_snapshot.tensor_slots.get(path)
            if slot is None or isinstance(slot[0], tuple):
                raise NotCompilableError(self._describe_path(path, "keeps state that a graph cannot represent in"))

    def split_outputs(self, outputs: Sequence[Tensor]) -> tuple[Leaves, list[Tensor], Tensor | None]:
        """Split the outputs of `graph`.

        Returns:
            The function's results, the new value of each of `written_paths`, and the result of each guard as a bool
            tensor `[guard]`, or None if there are no guards.
        """
        values = [outputs[index] for index in self._output_indices]
        results = dict(zip(self.result_keys, values, strict=False))
        guard_results = outputs[-1] if self.guard_locations else None
        return results, values[len(results) :], guard_results

    def find_failed_guard(self, guard_results: Tensor) -> str | None:
        """Describe the first guard that failed in `guard_results`, or return None if all passed."""
        has_passed = guard_results.tolist()
        if all(has_passed):
            return None
        return f"{self.guard_locations[has_passed.index(False)]} depends on a tensor's value, which has changed"

    def find_mismatch(self, snapshot: StateSnapshot) -> str | None:
        """Describe why the trace is not valid for the simulator of `snapshot`, or return None if it is."""
        changed_path = snapshot.find_changed_path(self.python_values)
        if changed_path is not None:
            return self._describe_path(changed_path, "depends on a Python value that changes,")
        if not self.mutated_paths:
            return None
        # The graph rebinds a mutated slot, so an alias of it would miss the write. That is harmless only for a slot
        # that holds the same tensor and that the step rebinds without reading it.
        overwritten_paths = set(self.written_paths) - {*self.input_sources, *self.mutated_paths}
        all_tensors = snapshot.take_unfiltered_snapshot().get_tensors()
        for path in self.mutated_paths:
            mutated_tensor = snapshot.get_tensor(path)
            storage = get_storage_id(mutated_tensor)
            reference_count = sum(
                other_path not in overwritten_paths or tensor is not mutated_tensor
                for other_path, tensor in all_tensors.items()
                if get_storage_id(tensor) == storage
            )
            if reference_count > 1:
                return self._describe_path(path, "writes into a tensor that has an alias,")
        return None

    def canonicalize_graph(self) -> str:
        """Give each use of an input its own input, and return a signature of the resulting graph.

        The graph then no longer shows which uses read the same slot. Traces that differ only in the entities that they
        read, such as the landmark that is the goal, thus have equal signatures and can share one kernel.
        """
        if self._graph_signature is None:
            input_indices = _split_inputs_by_use(self.graph)
            self.input_sources = [self.input_sources[index] for index in input_indices]
            self.example_inputs = [self.example_inputs[index].clone() for index in input_indices]
            self.input_signatures = [self.input_signatures[index] for index in input_indices]
            self._graph_signature = repr(SerializedGraph.from_graph(self.graph, self.example_inputs))
        return self._graph_signature


def _build_graph(tracer: Tracer, values: list[Tensor]) -> tuple[fx.GraphModule, list[int]]:
    """Return a graph that outputs the distinct `values` and then the guard results, and each value's output index."""
    distinct_values = {id(value): value for value in values}
    indices = {value_id: index for index, value_id in enumerate(distinct_values)}
    with tracer:
        outputs = [value.contiguous() for value in distinct_values.values()]
        if tracer.guards:
            outputs.append(torch.stack([condition for condition, _ in tracer.guards]))
    return tracer.build_graph(outputs), [indices[id(value)] for value in values]


def _clone_mutated_inputs(module: fx.GraphModule, is_mutated: Sequence[bool]) -> None:
    """Make the graph a pure function, so that a call whose guards fail has changed nothing."""
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    for placeholder, needs_clone in zip(placeholders, is_mutated, strict=True):
        if needs_clone:
            with module.graph.inserting_after(placeholders[-1]):
                clone = module.graph.call_function(torch.ops.aten.clone.default, (placeholder,))
            placeholder.replace_all_uses_with(clone)
            clone.args = (placeholder,)
            clone.meta = placeholder.meta
    module.recompile()


def _split_inputs_by_use(module: fx.GraphModule) -> list[int]:
    """Replace the graph's inputs by one input for each use, and return the original index of each new input."""
    graph = module.graph
    original_indices = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    first_node = next(iter(graph.nodes))
    input_indices: list[int] = []

    def replace_input(source: fx.Node) -> fx.Node:
        if source not in original_indices:
            return source
        input_indices.append(original_indices[source])
        with graph.inserting_before(first_node):
            placeholder = graph.placeholder(f"use{len(input_indices)}")
        placeholder.meta = source.meta
        return placeholder

    for node in list(graph.nodes):
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), replace_input)
    for node in original_indices:
        graph.erase_node(node)
    module.recompile()
    return input_indices
