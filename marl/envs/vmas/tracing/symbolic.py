"""Symbolic placeholders for the Python values that differ between executions of one graph."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Collection, Sequence
from types import FrameType
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from marl.accelerate.backends.torch_internals import DisableTorchFunction, pytree
from marl.accelerate.stack_frames import find_user_frame, get_current_location
from marl.code_origin import get_file_owner, is_simulator_namespace
from marl.envs.vmas.tracing.host_program import TENSOR_DTYPES, HostProgram, Register, get_scalar_type
from marl.envs.vmas.tracing.masked_indexing import MaskedSelection
from marl.envs.vmas.tracing.predication import PredicatedTracer

Case = tuple[Any, Any]
"""A condition, which is a symbolic bool or True, and the value that applies under it."""

UNBOUND: Any = type("Unbound", (), {})()
"""The value of a local variable that has not been assigned."""
_BINARY_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_COMPARISON_OPERATORS = ("lt", "le", "gt", "ge", "eq", "ne")
_UNARY_OPERATORS = ("neg", "pos", "abs")
_OPERATOR_NAMES = (*_BINARY_OPERATORS, *_COMPARISON_OPERATORS, *_UNARY_OPERATORS)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_TENSOR_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    **{getattr(operator, f"__{name}__"): getattr(operator, f"__{name}__") for name in _OPERATOR_NAMES},
    **{getattr(math, name): getattr(torch, name) for name in ("sqrt", "exp", "log", "sin", "cos", "floor", "ceil")},
    operator.not_: torch.logical_not,
    **dict.fromkeys((bool, int, float), torch.clone),
}
"""For each supported function of Python numbers, its equivalent on scalar tensors."""


class SymbolicContext:
    """The state that the symbolic values of one trace attempt share, and the operations on them.

    Args:
        tracer: Traces the operations on numbers that come from tensors.
        host_program: Records the operations on numbers that come only from Python variables.
        device: The simulator's device.
        request_rewrite: Requests that a frame's function be rewritten for the next attempt. It returns False if that
            is impossible.
        written_paths: The variables that the step assigns. A guard on one of them would fail at most steps.
        specializes_branches: Whether a branch on the other variables becomes a guard, instead of running both sides.

    Attributes:
        symbol_count: The number of `SymbolicNumber` objects that have been created.
        has_object_unions: Whether a `SymbolicUnion` has a case that is neither a number nor a tensor.
    """

    def __init__(
        self,
        tracer: PredicatedTracer,
        host_program: HostProgram,
        *,
        device: torch.device,
        request_rewrite: Callable[[FrameType | None], bool],
        written_paths: Collection[str],
        specializes_branches: bool,
    ) -> None:
        self.tracer = tracer
        self.host_program = host_program
        self.device = device
        self.request_rewrite = request_rewrite
        self.written_paths = written_paths
        self.specializes_branches = specializes_branches
        self.symbol_count = 0
        self.has_object_unions = False

    def wrap_tensor(self, tensor: Tensor) -> "SymbolicNumber":
        """Return the symbolic result of `tensor.item()`."""
        number_type: type = int
        if tensor.is_floating_point():
            number_type = float
        elif tensor.dtype == torch.bool:
            number_type = bool
        return SymbolicNumber(self, number_type, tensor.reshape(()).to(TENSOR_DTYPES[number_type], copy=True))

    def wrap_register(self, register: Register) -> Any:
        """Return a symbolic number for `register`, or its specialized value if a scalar tensor cannot represent it."""
        value = self.host_program.values[register.index]
        scalar_type = get_scalar_type(value)
        symbol = SymbolicNumber(self, scalar_type or type(value), register)
        return symbol if scalar_type else symbol.specialize()

    def to_tensor(self, number: Any, dtype: torch.dtype) -> Tensor:
        """Convert a symbolic or concrete number to a scalar tensor."""
        if isinstance(number, SymbolicNumber):
            return number.tensor.to(dtype)
        return torch.full((), number, dtype=dtype, device=self.device)

    def apply_function(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Call a pure function of numbers: on the host, or in the graph if an operand comes from a tensor."""
        symbols = [operand for operand in operands if isinstance(operand, SymbolicNumber)]
        if not symbols:
            return function(*operands)
        if all(isinstance(symbol.source, Register) for symbol in symbols):
            return self._apply_on_host(function, operands)
        return self._apply_in_graph(function, operands)

    def _apply_on_host(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        sources = [operand.source if isinstance(operand, SymbolicNumber) else operand for operand in operands]
        try:
            register = self.host_program.add_instruction(function, sources)
        except Exception:
            # The scenario may catch the error, and the trace of its handler is then valid only for these values.
            return function(*map(specialize_value, operands))
        return self.wrap_register(register)

    def _apply_in_graph(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        if function is _select_number:
            condition, first, second = operands
            result_type: Any = get_number_type(first)
            first_tensor = self.to_tensor(first, TENSOR_DTYPES[result_type])
            second_tensor = self.to_tensor(second, TENSOR_DTYPES[result_type])
            return SymbolicNumber(self, result_type, torch.where(condition.tensor, first_tensor, second_tensor))
        operand_types = list(map(get_number_type, operands))
        # The type of an integer power depends on the sign of the exponent.
        has_unknown_type = (
            function is operator.pow and isinstance(operands[1], SymbolicNumber) and float not in operand_types
        )
        if function not in _TENSOR_FUNCTIONS or None in operand_types or has_unknown_type:
            return function(*map(specialize_value, operands))
        result_type = type(function(*map(make_example_value, operands)))
        dtypes = [TENSOR_DTYPES[number_type] for number_type in (result_type, *operand_types) if number_type]
        common_dtype = max(dtypes, key=list(TENSOR_DTYPES.values()).index)
        tensors = [self.to_tensor(operand, common_dtype) for operand in operands]
        if function in _DIVISIONS and isinstance(operands[1], SymbolicNumber):
            # Python raises ZeroDivisionError, so a zero divisor must make the step run eagerly.
            self.tracer.add_guard(tensors[1] != 0)
            tensors[1] = tensors[1].masked_fill(tensors[1] == 0, 1)
        result = _TENSOR_FUNCTIONS[function](*tensors)
        return SymbolicNumber(self, result_type, result.to(TENSOR_DTYPES[result_type]))

    def merge_cases(self, cases: Sequence[Case]) -> Any:
        """Return the value of the case whose condition is true, like a phi node. The conditions are mutually exclusive.

        Numbers of one type, tensors of one shape and dtype, and tuples of one length merge into one value. If several
        values remain, the result is a `SymbolicUnion`.
        """
        _, first_value = cases[0]
        if all(value is first_value for _, value in cases):
            return first_value
        groups: dict[object, Case] = {}
        for case in cases:
            for condition, value in _flatten_case(case):
                key = _get_merge_key(value)
                if key in groups:
                    group_condition, group_value = groups[key]
                    value = self._select_value(condition, value, group_value)
                    condition = condition | group_condition
                groups[key] = (condition, value)
        merged_cases = list(groups.values())
        return merged_cases[0][1] if len(merged_cases) == 1 else SymbolicUnion(self, merged_cases)

    def _select_value(self, condition: Any, first: Any, second: Any) -> Any:
        """Return `first if condition else second` for two values with the same merge key."""
        if first is second or (get_scalar_type(first) and get_scalar_type(second) and repr(first) == repr(second)):
            return first
        if isinstance(first, Tensor):
            return self.tracer.merge_tensors(condition.tensor, first, second)
        if type(first) is tuple:
            negation = self.apply_function(operator.not_, condition)
            return tuple(
                self.merge_cases([(condition, first_item), (negation, second_item)])
                for first_item, second_item in zip(first, second, strict=True)
            )
        return self.apply_function(_select_number, condition, first, second)


def _select_number(condition: bool, first: Any, second: Any) -> Any:
    return first if condition else second


def _flatten_case(case: Case) -> list[Case]:
    """Expand a case whose value is a `SymbolicUnion` into the union's cases."""
    condition, value = case
    if isinstance(value, SymbolicUnion):
        return [(condition & inner_condition, inner_value) for inner_condition, inner_value in value.cases]
    return [case]


def _get_merge_key(value: Any) -> object:
    """Return a key that is equal for values that merge into one value of the same type."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device
    if type(value) is tuple:
        return tuple, len(value)
    return get_number_type(value) or id(value)


def get_number_type(value: object) -> type | None:
    """Return `bool`, `int` or `float` for a symbolic or concrete number, and otherwise None."""
    return value.number_type if isinstance(value, SymbolicNumber) else get_scalar_type(value)


def specialize_value(value: Any) -> Any:
    """Specialize `value` if it is a `SymbolicNumber`, and otherwise return it unchanged."""
    return value.specialize() if isinstance(value, SymbolicNumber) else value


def make_example_value(value: Any) -> Any:
    """Replace a `SymbolicNumber` by the number 1 of its type, to infer the type of a result without a guard."""
    return value.number_type(1) if isinstance(value, SymbolicNumber) else value


def _defer_to_function_mode(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """A `__torch_function__` that only makes torch accept the operand. The active function mode handles the call."""
    return NotImplemented


class SymbolicNumber:
    """A placeholder for a `bool`, `int` or `float` whose value differs between executions.

    Args:
        context: The context of the trace attempt.
        number_type: `bool`, `int` or `float`.
        source: A register if the host computes the number from Python variables, or a scalar tensor of the graph.
    """

    __torch_function__: Any = classmethod(_defer_to_function_mode)

    def __init__(self, context: SymbolicContext, number_type: type, source: Register | Tensor) -> None:
        self.context = context
        self.number_type = number_type
        self.source = source
        context.symbol_count += 1

    @property
    def tensor(self) -> Tensor:
        """The number as a scalar tensor. A register becomes an input of the graph."""
        if isinstance(self.source, Tensor):
            return self.source
        with self.context.tracer.pause_tracing():
            return self.context.host_program.add_input(self.source)

    @property
    def can_guard(self) -> bool:
        """Whether the number depends only on variables that the step does not assign."""
        return isinstance(self.source, Register) and self.source.variable_paths.isdisjoint(self.context.written_paths)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Make `isinstance` give the result for the concrete number, except in marl's own code."""
        is_marl_caller = get_file_owner(sys._getframe(1).f_code.co_filename) == "marl"
        return SymbolicNumber if is_marl_caller else self.specialize_type()

    def specialize_type(self) -> type:
        """Return `number_type`, and add a guard that it stays the same."""
        if isinstance(self.source, Register):
            self.context.host_program.type_guards.add(self.source)
        return self.number_type

    def specialize(self, try_rewrite: bool = False) -> Any:
        """Return the current value, and add a guard that it stays the same. Abort the trace if no guard is possible.

        Args:
            try_rewrite: Whether to request first that the calling function be rewritten to accept symbolic numbers. If
                it can be, this attempt is discarded, so it may continue with the current value.
        """
        context = self.context
        is_discarded = try_rewrite and context.request_rewrite(find_user_frame())
        if isinstance(self.source, Tensor):
            if not is_discarded:
                is_branch = self.number_type is bool
                reason = "branches on a tensor's value" if is_branch else "reads a tensor's value into Python"
                context.tracer.abort_tracing(reason)
            with context.tracer.pause_tracing(), DisableTorchFunction():
                return self.source.item()
        if not is_discarded and not self.can_guard:
            context.tracer.abort_tracing(self.source.describe_dependency())
        value = context.host_program.values[self.source.index]
        context.host_program.value_guards.setdefault(self.source, (value, get_current_location()))
        return value

    def __bool__(self) -> bool:
        condition = self if self.number_type is bool else self.context.apply_function(bool, self)
        frame = find_user_frame()
        prefers_guard = self.context.specializes_branches or frame is None or is_simulator_namespace(frame.f_globals)
        return bool(condition.specialize(try_rewrite=not (prefers_guard and condition.can_guard)))

    def __int__(self) -> int:
        return int(self.specialize(try_rewrite=True))

    def __float__(self) -> float:
        return float(self.specialize(try_rewrite=True))

    def __index__(self) -> int:
        # Every float raises the same TypeError, so its value needs no guard.
        value: Any = 1.0 if self.specialize_type() is float else self.specialize()
        return operator.index(value)

    def __round__(self, *ndigits: Any) -> Any:
        return self.context.apply_function(round, self, *ndigits)

    def __invert__(self) -> Any:
        return self.context.apply_function(operator.invert, self)

    def __hash__(self) -> int:
        return hash(self.specialize())

    def __repr__(self) -> str:
        return repr(self.specialize())

    def __format__(self, format_spec: str) -> str:
        return format(self.specialize(), format_spec)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        number_type = self.specialize_type()
        if isinstance(self.source, Register):
            example = self.context.host_program.values[self.source.index]
        else:
            example = number_type()
        # A missing attribute raises AttributeError for every value of the type, so the value needs no guard.
        return getattr(self.specialize(try_rewrite=True) if hasattr(example, name) else example, name)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.array(self.specialize(try_rewrite=True), *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and all(map(get_number_type, operands)):
            return self.context.apply_function(ufunc, *operands)
        return getattr(ufunc, method)(*map(specialize_value, operands), **kwargs)

    def _apply_operator(self, function: Callable[..., Any], is_reflected: bool, *others: Any) -> Any:
        if not all(get_number_type(other) or isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        return self.context.apply_function(function, *operands)


class SymbolicUnion:
    """A placeholder for one of several values that do not merge into one, such as the integer 0 or a tensor.

    If all cases are numbers or tensors, operators and torch functions apply to each case. Other uses abort the trace.

    Args:
        context: The context of the trace attempt.
        cases: The possible values, with mutually exclusive conditions.
    """

    __torch_function__: Any = classmethod(_defer_to_function_mode)

    def __init__(self, context: SymbolicContext, cases: list[Case]) -> None:
        self.context = context
        self.cases = cases
        self.is_numeric = all(isinstance(value, Tensor) or get_number_type(value) for _, value in cases)
        context.has_object_unions |= not self.is_numeric

    def has_case(self, expected: object) -> bool:
        """Return whether the value of some case is the object `expected`."""
        return any(value is expected for _, value in self.cases)

    def abort_tracing(self, *_: object, **__: object) -> NoReturn:
        """Abort the trace. It accepts any arguments, because it also implements the unsupported special methods."""
        self.context.tracer.abort_tracing("uses a value whose type or identity depends on a branch on a tensor's value")

    def exclude_cases(self, is_excluded: Callable[[Any], object]) -> Any:
        """Add guards against the cases in which eager execution would raise, and return the merged other cases."""
        for condition, value in self.cases:
            if is_excluded(value):
                self.context.tracer.add_guard(~condition.tensor)
        remaining_cases = [(condition, value) for condition, value in self.cases if not is_excluded(value)]
        return self.context.merge_cases(remaining_cases)

    def _check_introspection(self, *builtin_names: str) -> None:
        """Abort if the caller of the calling method is `torch.is_tensor`, or user code that names `builtin_names`."""
        caller = sys._getframe(2).f_code
        is_user_test = get_file_owner(caller.co_filename) == "user" and set(builtin_names) & set(caller.co_names)
        if caller.co_name == "is_tensor" or is_user_test:
            self.abort_tracing()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        self._check_introspection("isinstance")
        return SymbolicUnion

    def __getattr__(self, name: str) -> Any:
        """Look up an attribute that only tensors have. Eager execution would raise in the cases that are numbers."""
        if name.startswith("__"):
            raise AttributeError(name)
        self._check_introspection("hasattr", "getattr")
        if not self.is_numeric or hasattr(0.0, name) or not any(isinstance(value, Tensor) for _, value in self.cases):
            self.abort_tracing()
        tensor_cases = self.exclude_cases(get_number_type)
        if isinstance(tensor_cases, Tensor):
            return getattr(tensor_cases, name)
        if not callable(getattr(Tensor, name, None)):
            self.abort_tracing()
        return functools.partial(call_for_each_case, getattr(Tensor, name), tensor_cases)

    def __bool__(self) -> bool:
        if not self.is_numeric or not self.context.request_rewrite(find_user_frame()):
            self.abort_tracing()
        return False  # The result does not matter, because this attempt is discarded.

    def _apply_operator(self, function: Callable[..., Any], is_reflected: bool, *others: Any) -> Any:
        if function is not operator.setitem and any(type(other) is MaskedSelection for other in others):
            return NotImplemented  # The selection's reflected operator applies to its unmasked tensor.
        operands = (*others, self) if is_reflected else (self, *others)
        return call_for_each_case(function, *operands)


def call_for_each_case(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` under the predicate of each case of its `SymbolicUnion` arguments, and merge the results.

    The only side effects of `function` may be writes into tensors.
    """
    operands = pytree.tree_leaves((args, kwargs))
    union = next((operand for operand in operands if isinstance(operand, SymbolicUnion)), None)
    if union is None:
        return function(*args, **kwargs)
    if not union.is_numeric:
        union.abort_tracing()
    results = []
    for condition, value in union.cases:
        case_args, case_kwargs = replace_operand((args, kwargs), union, value)
        with union.context.tracer.restrict_predicate(condition.tensor):
            results.append((condition, call_for_each_case(function, *case_args, **case_kwargs)))
    return union.context.merge_cases(results)


def replace_operand(operands: Any, original: object, replacement: object) -> Any:
    """Return a copy of the nested `operands` with `replacement` in place of the object `original`."""
    return pytree.tree_map(lambda operand: replacement if operand is original else operand, operands)


def _define_operators() -> None:
    """Define the operators of both placeholder classes, since Python does not look them up through `__getattr__`."""

    def define_operator(cls: type, name: str, is_reflected: bool = False) -> None:
        function = getattr(operator, f"__{name}__")
        method_name = f"__r{name}__" if is_reflected else f"__{name}__"
        setattr(cls, method_name, lambda self, *others: self._apply_operator(function, is_reflected, *others))

    for cls in (SymbolicNumber, SymbolicUnion):
        for name in _OPERATOR_NAMES:
            define_operator(cls, name)
        for name in _BINARY_OPERATORS:
            define_operator(cls, name, is_reflected=True)
    for name in _BINARY_OPERATORS:
        define_operator(SymbolicUnion, f"i{name}")
    for name in ("getitem", "setitem", "invert"):
        define_operator(SymbolicUnion, name)
    for name in ("hash", "repr", "format", "iter", "len", "int", "float", "array", "deepcopy"):
        setattr(SymbolicUnion, f"__{name}__", SymbolicUnion.abort_tracing)


_define_operators()
