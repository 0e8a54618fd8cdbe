"""The runtime of rewritten functions. It runs both sides of a branch on a symbolic value, and merges their states.

An execution path is a condition and the Python bindings under it. `return`, `break` and `continue` suspend the current
path until the end of the scope that they leave, where it merges with the other paths that arrive there.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from types import CellType, FunctionType, TracebackType
from typing import Any, NoReturn, Self

import numpy as np
from torch import Tensor

from marl.accelerate.guards.state_snapshot import ReachableNames
from marl.accelerate.stack_frames import get_current_location
from marl.accelerate.tracer import Variability
from marl.envs.vmas.tracing.ast_rewriter import FUNCTION_SCOPE_ID
from marl.envs.vmas.tracing.object_bindings import (
    Bindings,
    BindingTracker,
    ContainerCollector,
    have_same_bindings,
    have_same_keys,
)
from marl.envs.vmas.tracing.symbolic import (
    UNBOUND,
    Case,
    SymbolicContext,
    SymbolicNumber,
    SymbolicUnion,
    call_for_each_case,
    get_number_type,
)

MAX_BRANCHES = 2000
"""The limit on symbolic branches in one trace."""
MAX_SUSPENDED_PATHS = 64
"""The limit for one scope. A loop that ends only on a tensor's value would otherwise be unrolled forever."""
_UNMERGEABLE_STATE = "branches on a tensor's value to change Python state that a graph cannot represent"


class Jump(BaseException):
    """Unwinds the stack to the end of `scope`. If `scope` is None, the current path has already been suspended."""

    def __init__(self, scope: "Scope | None" = None) -> None:
        self.scope = scope


class _ExecutionPath:
    """The state of one path through a function.

    It is not a dataclass, because `CallMonitor` would take the generated `__init__` for user code.

    Args:
        condition: True, or the symbolic bool under which eager execution takes this path.
        predicate: The tracer's predicate on this path.
    """

    def __init__(self, *, condition: Any, predicate: Tensor | None, bindings: Bindings, return_value: Any) -> None:
        self.condition = condition
        self.predicate = predicate
        self.bindings = bindings
        self.return_value = return_value


class ControlFlowRuntime:
    """The operations that `ast_rewriter` makes a function call. Call `start_attempt` before each trace attempt.

    Attributes:
        condition: The condition of the running path.
        branch_count: The number of symbolic branches in this attempt.
        branches_on_variables: Whether the condition of one of them could have been a guard instead.
    """

    Jump = Jump

    def start_attempt(self, context: SymbolicContext, simulator: object, reachable_names: ReachableNames) -> None:
        self.context = context
        self.simulator = simulator
        self.reachable_names = reachable_names
        self.condition: Any = True
        self.branch_count = 0
        self.branches_on_variables = False
        self._simulator_containers: ContainerCollector | None = None

    def get_simulator_containers(self) -> ContainerCollector:
        """Return a current traversal of the simulator. Most branches reuse the previous one."""
        if self._simulator_containers is None or not self._simulator_containers.is_current():
            self._simulator_containers = ContainerCollector(self.simulator, self.reachable_names)
        return self._simulator_containers

    def enter_function(self, locals_closure: FunctionType) -> "FunctionCall":
        """Start a call. `locals_closure` refers to all its local variables, whose cells can thus be restored."""
        return FunctionCall(self, root=locals_closure, cells=locals_closure.__closure__ or ())

    def to_bool(self, value: Any) -> Any:
        """Return `bool(value)`, which is symbolic if it can differ between executions."""
        if isinstance(value, SymbolicUnion):
            return call_for_each_case(self.to_bool, value)
        value = self._wrap_dynamic_scalar(value)
        if not isinstance(value, SymbolicNumber):
            return bool(value)
        condition = value if value.number_type is bool else self.context.apply_function(bool, value)
        if condition.can_guard and self.context.specializes_branches:
            return bool(condition.specialize())
        self.branches_on_variables |= condition.can_guard
        return condition

    def evaluate_not(self, value: Any) -> Any:
        """Evaluate `not value`."""
        return self.context.apply_function(operator.not_, self.to_bool(value))

    def evaluate_assertion(self, test: Any, expected: bool) -> bool:
        """Evaluate a test that raises unless its result is `expected`. A symbolic test becomes a guard."""
        condition = self.to_bool(test)
        if not isinstance(condition, SymbolicNumber):
            return condition
        self.context.tracer.add_guard(condition.tensor == expected)
        return expected

    def evaluate_conditional(
        self, test: Any, when_true: Callable[[], Any], when_false: Callable[[], Any], *, roots: object = ()
    ) -> Any:
        """Evaluate `when_true() if test else when_false()`. `roots` holds other objects that the sides may change."""
        call = FunctionCall(self, root=(when_true, when_false, roots), cells=())
        branch = call.start_branch(test)
        for side, evaluate_side in ((True, when_true), (False, when_false)):
            if branch.enter_side(side):
                with branch:
                    call.return_value = evaluate_side()
        branch.merge_sides()
        return self.read_value(call.return_value)

    def evaluate_boolean_operator(self, is_or: bool, left: Any, evaluate_right: Callable[[], Any]) -> Any:
        """Evaluate `left or evaluate_right()` if `is_or`, and otherwise `left and evaluate_right()`."""
        if is_or:
            return self.evaluate_conditional(left, lambda: left, evaluate_right)
        return self.evaluate_conditional(left, evaluate_right, lambda: left)

    def evaluate_comparisons(self, left: Any, operator_names: list[str], operands: list[Callable[[], Any]]) -> Any:
        """Evaluate a chained comparison such as `a < b < c`. `operator_names` name functions of `operator`."""
        right = operands[0]()
        result = getattr(operator, operator_names[0])(left, right)
        if len(operator_names) == 1:
            return result
        return self.evaluate_conditional(
            result,
            when_true=lambda: self.evaluate_comparisons(right, operator_names[1:], operands[1:]),
            when_false=lambda: result,
            roots=operands,
        )

    def evaluate_is(self, left: Any, right: Any) -> Any:
        """Evaluate `left is right`."""
        for symbol, other in ((left, right), (right, left)):
            if isinstance(symbol, SymbolicUnion):
                cases = [(condition, self.evaluate_is(value, other)) for condition, value in symbol.cases]
                return self.context.merge_cases(cases)
            is_compared_to_bool = isinstance(symbol, SymbolicNumber) and get_number_type(other) is bool
            if is_compared_to_bool and symbol.specialize_type() is bool:
                return symbol == other
        return left is right

    def read_value(self, value: Any) -> Any:
        """Return a local variable or a result in a form that is safe to pass to code that was not rewritten.

        A case in which the variable is unbound becomes a guard. A union that may be None aborts the trace, because
        such code could test it with `is None`, which cannot be intercepted.
        """
        if isinstance(value, SymbolicUnion) and value.has_case(UNBOUND):
            value = value.exclude_cases(lambda case: case is UNBOUND)
        if isinstance(value, SymbolicUnion) and value.has_case(None):
            value.abort_tracing()
        if type(value) is tuple:
            for item in value:
                self.read_value(item)
        return value

    def wrap_function(self, function: Any) -> Any:
        """Return a version of a built-in or `math` function that accepts symbolic numbers. Others are unchanged."""
        if function is any or function is all:
            return lambda items: self._evaluate_any_or_all(function is any, items, iter(items))
        if function is min or function is max:
            return functools.partial(self._evaluate_min_or_max, function)
        if function is type:
            return self._evaluate_type
        is_math_function = getattr(function, "__self__", None) is math or function is np.clip
        if is_math_function or function is bool or function is int or function is float:
            return functools.partial(self._evaluate_numeric_function, function)
        return function

    def _evaluate_any_or_all(self, is_any: bool, items: Iterable[Any], iterator: Iterator[Any]) -> Any:
        for item in iterator:
            is_decisive = self.to_bool(item) if is_any else self.evaluate_not(item)
            if isinstance(is_decisive, SymbolicNumber):
                # The remaining items of a generator are computed under the branch, from the generator's variables.
                frame = getattr(items, "gi_frame", None)
                roots = [value for name, value in frame.f_locals.items() if name.isidentifier()] if frame else items
                return self.evaluate_conditional(
                    is_decisive,
                    when_true=lambda: is_any,
                    when_false=lambda: self._evaluate_any_or_all(is_any, items, iterator),
                    roots=roots,
                )
            if is_decisive:
                return is_any
        return not is_any

    def _evaluate_min_or_max(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return function(*args, **kwargs)
        items = list(args[0]) if len(args) == 1 else list(args)
        number_types = set(map(get_number_type, items))
        if len(items) > 1 and len(number_types) == 1 and None not in number_types:
            symbols = [item for item in items if isinstance(item, SymbolicNumber)]
            if not any(isinstance(symbol.source, Tensor) for symbol in symbols):
                return self.context.apply_function(function, *items)
        best = function(items[:1])  # This raises the built-in error if there are no items.
        for item in items[1:]:
            is_better = self.to_bool(item < best if function is min else item > best)
            if isinstance(is_better, SymbolicNumber):
                best = self.context.merge_cases([(is_better, item), (self.evaluate_not(is_better), best)])
            elif is_better:
                best = item
        return best

    def _evaluate_type(self, *args: Any, **kwargs: Any) -> type:
        if isinstance(args[0], SymbolicUnion):
            args[0].abort_tracing()
        return args[0].specialize_type() if isinstance(args[0], SymbolicNumber) else type(*args, **kwargs)

    def _evaluate_numeric_function(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(operand, SymbolicUnion) for operand in args):
            return call_for_each_case(self._evaluate_numeric_function, function, *args, **kwargs)
        if function is not np.clip:
            args = tuple(map(self._wrap_dynamic_scalar, args))
        if kwargs or not all(map(get_number_type, args)):
            return function(*args, **kwargs)
        return self.context.apply_function(function, *args)

    def _wrap_dynamic_scalar(self, value: Any) -> Any:
        """Convert a one-element tensor whose value changes between executions to a `SymbolicNumber`."""
        is_scalar = isinstance(value, Tensor) and value.numel() == 1
        if is_scalar and self.context.tracer.get_variability(value) == Variability.DYNAMIC:
            return self.context.wrap_tensor(value)
        return value


class FunctionCall:
    """The state of one call of a rewritten function. As a context manager, it is the scope that `return` leaves.

    Args:
        runtime: The runtime of the trace attempt.
        root: Refers to the objects that the function can change, besides the simulator.
        cells: The cells of its local variables.

    Attributes:
        suspended_count: The number of paths of this call that are suspended.
    """

    def __init__(self, runtime: ControlFlowRuntime, root: object, cells: tuple[CellType, ...]) -> None:
        self.runtime = runtime
        self.return_value: Any = None
        self.suspended_count = 0
        self._scopes: dict[int, Scope] = {}
        self._tracker = BindingTracker(runtime.reachable_names)
        self._root = root
        self._cells = cells
        self._cell_ids = set(map(id, cells))
        self._entry_condition = runtime.condition

    def __enter__(self) -> Self:
        self.open_scope(FUNCTION_SCOPE_ID)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        return self._scopes[FUNCTION_SCOPE_ID].__exit__(error_type, error, traceback)

    def open_scope(self, scope_id: int) -> "Scope":
        """Return the context manager for a loop or an iteration that `break` or `continue` can leave."""
        self._scopes[scope_id] = Scope(self)
        return self._scopes[scope_id]

    def leave_scope(self, scope_id: int, return_value: Any = None) -> NoReturn:
        """Execute `return`, `break` or `continue`."""
        self.return_value = return_value
        raise Jump(self._scopes[scope_id])

    def start_branch(self, test: Any) -> "Branch":
        """Evaluate the test of an `if` statement. If it is symbolic, track the state that the sides can change."""
        runtime = self.runtime
        condition = runtime.to_bool(test)
        if isinstance(condition, SymbolicNumber):
            runtime.branch_count += 1
            if runtime.branch_count > MAX_BRANCHES:
                runtime.context.tracer.abort_tracing(f"branches on tensors' values more than {MAX_BRANCHES} times")
            if runtime.condition is self._entry_condition and not self.suspended_count:
                # No other path refers to the previous tracker's containers.
                self._tracker = BindingTracker(runtime.reachable_names)
            for cell in self._cells:
                self._tracker.add_container(cell)
            self._tracker.add_root(self._root, known=runtime.get_simulator_containers())
        return Branch(self, condition)

    def capture_path(self, location: str) -> _ExecutionPath:
        """Return the state of the running path. `location` is the branch to report if it cannot be restored."""
        tracer = self.runtime.context.tracer
        if not self._tracker.is_restorable():
            tracer.abort_tracing(_UNMERGEABLE_STATE, location)
        return _ExecutionPath(
            condition=self.runtime.condition,
            predicate=tracer.predicate,
            bindings=self._tracker.capture_bindings(),
            return_value=self.return_value,
        )

    def resume_path(self, path: _ExecutionPath) -> None:
        """Make `path` the running path."""
        self.runtime.condition = path.condition
        self.runtime.context.tracer.predicate = path.predicate
        self._tracker.restore_bindings(path.bindings)
        self.return_value = path.return_value

    def merge_bindings(self, paths: list[_ExecutionPath], location: str) -> Bindings:
        """Merge each binding that differs between `paths`. A container must have the same keys on all of them."""
        context = self.runtime.context
        merged_bindings: Bindings = {}
        for identifier in dict.fromkeys(identifier for path in paths for identifier in path.bindings):
            cases = [(path.condition, path.bindings[identifier]) for path in paths if identifier in path.bindings]
            _, first_values = cases[0]
            if all(have_same_bindings(values, first_values) for _, values in cases[1:]):
                merged_bindings[identifier] = first_values
                continue
            if not all(have_same_keys(values, first_values) for _, values in cases):
                context.tracer.abort_tracing(_UNMERGEABLE_STATE, location)
            merged_values = dict(first_values)
            for key, first_value in first_values.items():
                if any(values[key] is not first_value for _, values in cases):
                    merged_values[key] = context.merge_cases([(condition, values[key]) for condition, values in cases])
                    # Local variables are checked when they are read. Any code can read attributes and items.
                    if identifier not in self._cell_ids and key not in self.runtime.reachable_names.write_only:
                        self.runtime.read_value(merged_values[key])
            merged_bindings[identifier] = merged_values
        return merged_bindings

    def merge_return_values(self, cases: list[Case]) -> Any:
        """Merge the return values of several paths. New dicts with equal keys, such as observations, merge by key."""
        _, first_value = cases[0]
        are_new_dicts = all(
            type(value) is dict and have_same_keys(value, first_value) and not self._tracker.has_container(value)
            for _, value in cases
        )
        if not are_new_dicts:
            return self.runtime.context.merge_cases(cases)
        merged_values = {
            key: self.merge_return_values([(condition, value[key]) for condition, value in cases])
            for key in first_value
        }
        return {key: self.runtime.read_value(value) for key, value in merged_values.items()}


class Scope:
    """A function body, a loop or one iteration. Paths that jump to its end are suspended, and merge when it exits."""

    def __init__(self, call: FunctionCall) -> None:
        self._call = call
        self._suspended_paths: list[_ExecutionPath] = []
        self._location = ""
        self._entry_condition = call.runtime.condition
        self._entry_predicate = call.runtime.context.tracer.predicate
        self._entry_suspended_count = call.suspended_count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not self._suspended_paths:
            return isinstance(error, Jump) and error.scope is self
        self._suspend_running_path(error)
        self._merge_suspended_paths()
        return True

    def _suspend_running_path(self, error: BaseException | None) -> None:
        """Suspend the path at the end of this scope, or of the scope that the `Jump` in `error` leaves."""
        call = self._call
        tracer = call.runtime.context.tracer
        if isinstance(error, Exception):
            tracer.abort_tracing(f"raises {type(error).__name__} under a branch on a tensor's value", self._location)
        if error is not None and not isinstance(error, Jump):
            raise error
        target = self if error is None else error.scope
        if target is None:
            return
        target._location = target._location or self._location
        target._suspended_paths.append(call.capture_path(self._location))
        call.suspended_count += 1
        if len(target._suspended_paths) > MAX_SUSPENDED_PATHS:
            tracer.abort_tracing("ends a loop on a tensor's value", self._location)

    def _merge_suspended_paths(self) -> None:
        call = self._call
        paths = self._suspended_paths
        call.suspended_count -= len(paths)
        if call.suspended_count == self._entry_suspended_count:
            # Every path that entered the scope has arrived at its end.
            condition = self._entry_condition
            predicate = self._entry_predicate
        else:
            condition = functools.reduce(operator.or_, (path.condition for path in paths))
            predicate = condition.tensor
        call.runtime.context.tracer.predicate = predicate
        return_value = call.merge_return_values([(path.condition, path.return_value) for path in paths])
        bindings = call.merge_bindings(paths, self._location)
        merged_path = _ExecutionPath(
            condition=condition, predicate=predicate, bindings=bindings, return_value=return_value
        )
        call.resume_path(merged_path)


class Branch(Scope):
    """An `if` statement. Each side for which `enter_side` returns True runs inside `with branch:`.

    Args:
        call: The call that executes the statement.
        condition: A bool, for which one side runs as usual, or a symbolic bool, for which both sides run.
    """

    def __init__(self, call: FunctionCall, condition: Any) -> None:
        super().__init__(call)
        self._condition = condition
        self._entry_path: _ExecutionPath | None = None
        if isinstance(condition, SymbolicNumber):
            self._location = get_current_location()
            self._entry_path = call.capture_path(self._location)

    def enter_side(self, side: bool) -> bool:
        """Return whether the side for the test result `side` runs. A symbolic branch restores its entry state."""
        if self._entry_path is None:
            return self._condition == side
        condition = self._condition
        if not side:
            condition = self._call.runtime.context.apply_function(operator.not_, condition)
        if self._entry_path.condition is not True:
            condition = self._entry_path.condition & condition
        side_path = _ExecutionPath(
            condition=condition,
            predicate=condition.tensor,
            bindings=self._entry_path.bindings,
            return_value=self._entry_path.return_value,
        )
        self._call.resume_path(side_path)
        return True

    def __exit__(self, error_type: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if self._entry_path is None:
            return False
        self._suspend_running_path(error)
        return True

    def merge_sides(self) -> None:
        """Merge the paths that reached the end of the statement."""
        if self._entry_path is None:
            return
        if not self._suspended_paths:
            raise Jump  # Both sides have left an enclosing scope, so the code after the statement is unreachable.
        self._merge_suspended_paths()
