"""The Python values that a graph reads and writes besides tensors, such as a mass, a step counter or a colour."""

import copy
import enum
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
from torch import Tensor

from marl.accelerate.guards.state_snapshot import ReachableNames, Slot, StateSnapshot
from marl.envs.vmas.tracing.host_program import HostProgram, Register, get_scalar_type
from marl.envs.vmas.tracing.symbolic import SymbolicNumber, SymbolicUnion, get_number_type

UNCHANGED: Any = type("Unchanged", (), {})()
"""The value of an output that the step has not assigned."""
_Getter = Callable[["PythonVariables"], Any]


def get_variable_name(path: str) -> str:
    """Return `path` from its last attribute on. This identifies a variable, since paths depend on the traversal."""
    return path[path.rfind(".") + 1 :]


def _is_storable(value: Any) -> bool:
    """Return whether `PythonVariables.store_outputs` can assign `value` to a write-only attribute."""
    if isinstance(value, SymbolicUnion):
        return all(isinstance(case, Tensor) or _is_storable(case) for _, case in value.cases)
    if type(value) in (tuple, list):
        return all(map(_is_storable, value))
    if isinstance(value, np.ndarray):
        return value.dtype != object
    return value is None or value is UNCHANGED or isinstance(value, int | float | str | enum.Enum | SymbolicNumber)


class StepSnapshot(StateSnapshot):
    """A snapshot whose `python_values` and `is_current` ignore the Python values that the graph reads and writes.

    Attributes:
        variable_slots: The location of each number whose name is in `reachable_names.variables`, by path.
        output_slots: The location of each attribute that the step may assign and does not read before that, by path.
        constant_paths: The paths of the other numbers, which could become variables.
        mixed_type_names: While tracing, the names that belong in `reachable_names.mixed_types`.
    """

    def __init__(self, root: Any, reachable_names: ReachableNames | None = None) -> None:
        self.variable_slots: dict[str, Slot] = {}
        self.output_slots: dict[str, Slot] = {}
        self.constant_paths: set[str] = set()
        self.mixed_type_names: set[str] = set()
        super().__init__(root, reachable_names)

    def _add_child(self, path: str, container: Any, key: Any, value: Any) -> None:
        reachable = self._reachable_names
        name = get_variable_name(path)
        is_union = isinstance(value, SymbolicUnion)
        cases = [case for _, case in value.cases] if is_union else [value]
        if is_union and any(isinstance(case, Tensor) for case in cases):
            self.mixed_type_names.add(name)
        # The items of a tuple cannot be assigned, so they are always constants.
        if not isinstance(container, tuple):
            is_write_only = isinstance(key, str) and key in reachable.write_only and path.endswith(f".{key}")
            is_mixed_output = name in reachable.mixed_types and all(
                isinstance(case, Tensor) or get_number_type(case) or case is UNCHANGED for case in cases
            )
            if is_mixed_output or (is_write_only and _is_storable(value)):
                self.output_slots[path] = (container, key)
                self.python_values[path] = "output"
                return
            if all(map(get_number_type, cases)):
                if name in reachable.variables:
                    self.variable_slots[path] = (container, key)
                    self.python_values[path] = "number"
                    return
                self.constant_paths.add(path)
        super()._add_child(path, container, key, value=value)

    def get_values(self, paths: Iterable[str]) -> list[Any]:
        """Return the current value of each variable or output in `paths`."""
        return [container[key] for container, key in map(self._get_slot, paths)]

    def set_value(self, path: str, value: object) -> None:
        """Assign `value` to the variable or output at `path`."""
        container, key = self._get_slot(path)
        container[key] = value

    def _get_slot(self, path: str) -> Slot:
        return self.variable_slots.get(path) or self.output_slots[path]

    def find_changed_numbers(self, python_values: dict[str, str]) -> set[str]:
        """Return the variable names of the `constant_paths` whose values differ from those in `python_values`."""
        return {
            get_variable_name(path)
            for path in self.constant_paths
            if path in python_values and python_values[path] != self.python_values.get(path)
        }


def _name_inputs(host_program: HostProgram) -> dict[str, Tensor]:
    return {f"#input{index}": tensor for index, tensor in enumerate(host_program.input_tensors.values())}


class PythonVariables:
    """Transfers Python values between a simulator and a graph.

    Args:
        host_program: Computes the graph's scalar inputs from the simulator's variables.
        assignments: The symbolic or concrete value that the step leaves at each path that it assigns.

    Attributes:
        tensors: The graph's inputs and outputs for Python values, by names that start with `#`.
        output_paths: For the name of each output, the path of the Python value that it belongs to.
    """

    def __init__(self, host_program: HostProgram, assignments: dict[str, Any]) -> None:
        self._host_program = host_program
        self.tensors = _name_inputs(host_program)
        self.output_paths: dict[str, str] = {}
        self._getters = {path: self._build_getter(path, value) for path, value in assignments.items()}

    @property
    def has_assignments(self) -> bool:
        """Whether the step assigns any Python value."""
        return bool(self._getters)

    @property
    def failure_reason(self) -> str:
        """Why `load_inputs` last returned False."""
        return self._host_program.failure_reason

    @property
    def rejected_value(self) -> object:
        """The value that last failed a guard in `load_inputs`."""
        return self._host_program.rejected_value

    def copy(self) -> Self:
        """Return an instance with its own tensors and values, for another simulator."""
        variables = copy.copy(self)
        variables._host_program = self._host_program.copy()
        outputs = {name: self.tensors[name].clone() for name in self.output_paths}
        variables.tensors = _name_inputs(variables._host_program) | outputs
        return variables

    def _build_getter(self, path: str, value: Any) -> _Getter:
        """Return a function that computes the concrete `value` after an execution. Its tensors become outputs."""
        if isinstance(value, SymbolicUnion):
            cases = [
                (self._build_getter(path, condition), self._build_getter(path, case)) for condition, case in value.cases
            ]
            return lambda variables: next(get_case(variables) for is_taken, get_case in cases if is_taken(variables))
        if type(value) in (tuple, list):
            item_getters = [self._build_getter(path, item) for item in value]
            sequence_type = type(value)
            return lambda variables: sequence_type(get_item(variables) for get_item in item_getters)
        source = value.source if isinstance(value, SymbolicNumber) else value
        if isinstance(source, Register):
            return lambda variables: variables._host_program.values[source.index]
        if not isinstance(source, Tensor):
            return lambda _: value if value is UNCHANGED or get_scalar_type(value) else copy.copy(value)
        name = f"#output{len(self.output_paths)}"
        self.output_paths[name] = path
        self.tensors[name] = source
        convert_output: Callable[[Tensor], Any] = Tensor.clone if source is value else Tensor.item
        return lambda variables: convert_output(variables.tensors[name])

    def unalias_outputs(self) -> None:
        """Give each output its own storage. Call this when the graph is complete."""
        for name in self.output_paths:
            self.tensors[name] = self.tensors[name].clone()

    def add_tensor_slots(self, snapshot: StateSnapshot) -> None:
        """Add `tensors` to the slots of `snapshot`, so that they are passed like the simulator's tensors."""
        snapshot.tensor_slots.update({name: (self.tensors, name) for name in self.tensors})

    def load_inputs(self, snapshot: Any) -> bool:
        """Update the graph's scalar inputs from a `StepSnapshot`. Call this before each execution.

        Returns:
            False if the trace does not apply to the current values.
        """
        paths = self._host_program.variable_paths
        return not paths or self._host_program.evaluate(snapshot.get_values(paths))

    def store_outputs(self, snapshot: Any) -> None:
        """Assign the step's Python values through a `StepSnapshot`. Call this once the outputs are in `tensors`."""
        for path, get_value in self._getters.items():
            value = get_value(self)
            if value is not UNCHANGED:
                snapshot.set_value(path, value)
