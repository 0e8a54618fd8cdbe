"""Saves and loads what has changed in a simulator since its construction."""

import json
from collections.abc import Mapping

import torch
from torch import Tensor
from vmas.simulator.environment import Environment

from marl.envs.vmas.scenario_encoding import (
    DELETED,
    OPAQUE,
    Encoded,
    Entries,
    ObjectDecoder,
    ObjectEncoder,
    is_encoded_tensor,
)
from marl.envs.vmas.scenario_objects import ObjectGraph

CHANGES_KEY = "changes"
"""The key of the JSON document in a state dict. It and the document's keys are stored in checkpoints."""


class ScenarioState:
    """Tracks the instance attributes, class attributes, closures, globals and options of a newly built simulator.

    Only changes are saved, so a value that the run never changed comes from the current source code. Objects are
    identified by their path at construction. Loading instantiates only classes that the scenario's code already
    reaches, and calls none of their methods.
    """

    def __init__(self, simulator: Environment) -> None:
        self._simulator = simulator
        graph = self._build_graph()
        non_tensor_buffers = {path: buffer for path, buffer in graph.buffers.items() if not isinstance(buffer, Tensor)}
        self._objects = graph.containers | non_tensor_buffers
        self._definitions = graph.definitions
        encoder = self._make_encoder(graph)
        self._initial_entries = encoder.encode_objects()
        self._initial_array_tensors = encoder.array_tensors
        self._lazy_constants: dict[str, Entries] = {}
        """The tensors that the first step created and that have not changed since, by object path and name."""
        self._loaded_names: dict[str, set[str]] = {}
        """The entries that were loaded, by object path. They are saved again even if they equal their initial value."""

    def record_lazy_tensors(self) -> None:
        """Call this after the first step. Tensors that it created, such as cached action ranges, may be constants."""
        for path, entries in self._make_encoder(self._build_graph()).encode_objects().items():
            initial_entries = self._initial_entries.get(path, {})
            self._lazy_constants[path] = {
                name: entry
                for name, entry in entries.items()
                if is_encoded_tensor(entry) and initial_entries.get(name) is None
            }

    def state_dict(self) -> dict[str, Tensor]:
        """Return the changes as a JSON document in a uint8 tensor at `CHANGES_KEY`, and the tensors that it names."""
        encoder = self._make_encoder(self._build_graph())
        changes: dict[str, Entries] = {}
        for path, entries in encoder.encode_objects().items():
            initial_entries = self._initial_entries.get(path, {})
            loaded_names = self._loaded_names.get(path, set())
            changed_entries = {
                name: entry
                for name, entry in _add_deletions(entries, initial_entries).items()
                if name in loaded_names or not _are_equal(entry, initial_entries.get(name, DELETED))
            }
            if changed_entries:
                changes[path] = changed_entries
        # A tensor that has changed once is not a constant, even if it returns to its first value.
        self._lazy_constants = {
            path: {name: entry for name, entry in entries.items() if changes.get(path, {}).get(name) == entry}
            for path, entries in self._lazy_constants.items()
        }
        lazy_names = {path: sorted(entries) for path, entries in sorted(self._lazy_constants.items()) if entries}
        document = json.dumps({"changes": changes, "constructors": encoder.constructors, "lazy": lazy_names})
        tensors = {key: tensor for key, tensor in encoder.tensors.items() if key in document}
        return tensors | {CHANGES_KEY: torch.frombuffer(bytearray(document.encode()), dtype=torch.uint8)}

    def load_state_dict(self, state: Mapping[str, Tensor], *, is_exact: bool = True) -> None:
        """Apply the saved changes, and revert all other changes to Python values.

        If the saved simulator had been stepped, step this one first: library objects that a step creates lazily cannot
        be saved.

        Args:
            state: A result of `state_dict`.
            is_exact: False if episodes will restart, as after an error or a source edit. Tensors that contain NaN and
                lazily created constants are then not loaded.
        """
        document = json.loads(state[CHANGES_KEY].cpu().numpy().tobytes())
        changes = document["changes"]
        lazy_names = document["lazy"]
        if is_exact:
            self._lazy_constants = {
                path: {name: changes[path][name] for name in names} for path, names in lazy_names.items()
            }
        else:
            for path, names in lazy_names.items():
                for name in names:
                    del changes[path][name]
        graph = self._build_graph()
        decoder = ObjectDecoder(
            self._objects | self._definitions,
            {**self._initial_array_tensors, **state},
            device=self._simulator.device,
            allow_nan=is_exact,
        )
        decoder.construct_objects(document["constructors"], changes, graph)
        tensors = [buffer for buffer in graph.buffers.values() if isinstance(buffer, Tensor)]
        previous_values = {id(tensor): (tensor, tensor.clone()) for tensor in tensors}
        reverted_entries = self._find_entries_to_revert(graph)
        for path in reverted_entries | changes:
            decoder.apply_entries(path, reverted_entries.get(path, {}) | changes.get(path, {}))
        decoder.write_tensors(self._build_graph(), previous_values)
        self._loaded_names = {path: set(entries) for path, entries in changes.items()}

    def _build_graph(self) -> ObjectGraph:
        roots = {"scenario": self._simulator.scenario, "simulator": self._simulator}
        return ObjectGraph(roots, type(self._simulator.scenario))

    def _make_encoder(self, graph: ObjectGraph) -> ObjectEncoder:
        return ObjectEncoder(
            graph, known_objects=self._objects, definitions=self._definitions, device=self._simulator.device
        )

    def _find_entries_to_revert(self, graph: ObjectGraph) -> dict[str, Entries]:
        """Return the initial entries of the Python values that have changed, except for opaque objects."""
        reverted_entries: dict[str, Entries] = {}
        current_entries = self._make_encoder(graph).encode_objects()
        for path, initial_entries in self._initial_entries.items():
            for name, entry in _add_deletions(current_entries[path], initial_entries).items():
                initial_entry = initial_entries.get(name, DELETED)
                if entry != OPAQUE and not is_encoded_tensor(entry) and not _are_equal(entry, initial_entry):
                    reverted_entries.setdefault(path, {})[name] = initial_entry
        return reverted_entries


def _add_deletions(entries: Entries, initial_entries: Entries) -> Entries:
    """Return `entries`, with `DELETED` for each name that only `initial_entries` has."""
    return dict.fromkeys(initial_entries, DELETED) | entries


def _are_equal(first: Encoded, second: Encoded) -> bool:
    """Unlike `==`, this distinguishes 1 from 1.0, and treats NaN as equal to itself."""
    return repr(first) == repr(second)
