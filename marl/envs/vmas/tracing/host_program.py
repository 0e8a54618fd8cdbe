"""Records arithmetic on Python numbers that involves no tensor, so that it can be repeated on the host."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

TENSOR_DTYPES: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}
"""The dtype of the scalar tensor that represents each Python number type, in order of promotion."""
_SCALAR_TYPES: dict[type, type] = {
    bool: bool,
    int: int,
    float: float,
    np.bool_: bool,
    np.int64: int,
    np.float64: float,
}


def get_scalar_type(value: object) -> type | None:
    """Return `bool`, `int` or `float` for a number that a scalar tensor represents exactly, and otherwise None."""
    return _SCALAR_TYPES.get(type(value))


class Register:
    """One value of a `HostProgram`: a variable or the result of an instruction.

    Args:
        index: Its index in `HostProgram.values`.
        variable_paths: The paths of the variables that it depends on.
    """

    def __init__(self, index: int, variable_paths: frozenset[str]) -> None:
        self.index = index
        self.variable_paths = variable_paths

    def describe_dependency(self) -> str:
        """Return the reason for a message about code that needs this value to be constant."""
        return f"depends on a Python value that changes, {min(self.variable_paths).lstrip('.')}"


class HostProgram:
    """A straight-line program that computes scalar graph inputs and guards from Python variables.

    Args:
        variables: The current value of each variable, by snapshot path.
        device: The device of `input_tensors`.

    Attributes:
        values: The value of each register in the latest successful evaluation.
        value_guards: For each register that was specialized, the expected value and the source location.
        type_guards: The registers whose type the trace depends on, besides those in `input_tensors`.
        input_tensors: The scalar tensor of each register that the graph reads.
        failure_reason: Why `evaluate` last returned False.
        rejected_value: The value that last failed one of `value_guards`.
    """

    def __init__(self, variables: dict[str, Any], device: torch.device) -> None:
        self.variable_paths = list(variables)
        self.variable_registers = [Register(index, frozenset([path])) for index, path in enumerate(variables)]
        self.values = list(variables.values())
        self.value_guards: dict[Register, tuple[Any, str]] = {}
        self.type_guards: set[Register] = set()
        self.input_tensors: dict[Register, Tensor] = {}
        self.failure_reason = ""
        self.rejected_value: object = None
        self._device = device
        self._instructions: list[tuple[Callable[..., Any], Sequence[Any]]] = []
        self._registers_by_instruction: dict[object, Register] = {}

    def copy(self) -> Self:
        """Return a program with the same instructions and guards, and with its own values and input tensors."""
        program = copy.copy(self)
        program.input_tensors = {register: tensor.clone() for register, tensor in self.input_tensors.items()}
        return program

    def add_instruction(self, function: Callable[..., Any], operands: Sequence[Any]) -> Register:
        """Run and record the pure `function` of registers and constants. Equal instructions share one register."""
        operand_keys = tuple(operand if isinstance(operand, Register) else repr(operand) for operand in operands)
        key = (function, operand_keys)
        if key not in self._registers_by_instruction:
            value = _execute_instruction(function, operands, self.values)
            registers = [operand for operand in operands if isinstance(operand, Register)]
            variable_paths = frozenset(path for register in registers for path in register.variable_paths)
            self._registers_by_instruction[key] = Register(len(self.values), variable_paths)
            self._instructions.append((function, operands))
            self.values.append(value)
        return self._registers_by_instruction[key]

    def add_input(self, register: Register) -> Tensor:
        """Return the scalar tensor through which the graph reads `register`."""
        if register not in self.input_tensors:
            value = self.values[register.index]
            dtype = TENSOR_DTYPES[_SCALAR_TYPES[type(value)]]
            self.input_tensors[register] = torch.tensor(value, dtype=dtype, device=self._device)
        return self.input_tensors[register]

    def evaluate(self, variables: list[Any]) -> bool:
        """Run the program on the values of `variable_paths`, and update `values` and `input_tensors`.

        Returns:
            False, with `failure_reason` set, if the trace does not apply to these values.
        """
        if all(map(operator.is_, variables, self.values)):
            return True
        values = list(variables)
        try:
            for function, operands in self._instructions:
                values.append(_execute_instruction(function, operands, values))
        except (ArithmeticError, TypeError, ValueError) as error:
            self.failure_reason = f"the step's arithmetic on Python numbers raises {error!r}"
            return False
        if self._has_changed_type(values):
            self.failure_reason = "a Python number of the step changed its type"
            return False
        # Unlike `==`, `repr` distinguishes 1 from 1.0 and 0.0 from -0.0, and makes NaN equal to itself.
        for register, (expected, location) in self.value_guards.items():
            if repr(values[register.index]) != repr(expected):
                self.rejected_value = values[register.index]
                self.failure_reason = f"{location} {register.describe_dependency()}"
                return False
        for register, tensor in self.input_tensors.items():
            if repr(values[register.index]) != repr(self.values[register.index]):
                tensor.fill_(values[register.index])
        self.values = values
        return True

    def _has_changed_type(self, values: list[Any]) -> bool:
        scalar_types = list(map(get_scalar_type, values))
        return None in scalar_types[: len(self.variable_paths)] or any(
            scalar_types[register.index] is not get_scalar_type(self.values[register.index])
            for register in (*self.input_tensors, *self.type_guards)
        )


def _execute_instruction(function: Callable[..., Any], operands: Sequence[Any], values: list[Any]) -> Any:
    return function(*(values[operand.index] if isinstance(operand, Register) else operand for operand in operands))
