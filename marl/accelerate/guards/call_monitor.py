"""Records which user functions run, to determine the state that they can reach and whether they are pure."""

import ast
import dis
import functools
import linecache
import sys
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any, NamedTuple, Self

from marl.accelerate.guards.introspection import find_global_names, find_mentioned_names
from marl.accelerate.guards.state_snapshot import ReachableNames
from marl.accelerate.stack_frames import UNKNOWN_LOCATION, format_location, get_current_location
from marl.code_origin import get_file_owner, is_simulator_namespace

ExecutedCode = dict[CodeType, dict[str, Any]]
"""The globals of each function that ran, by its code object, in order of first call."""

_PURE_PACKAGES = {
    *("builtins", "math", "cmath", "torch", "numpy", "itertools", "collections", "functools", "operator", "typing"),
    *("abc", "bisect", "heapq", "re", "sre", "warnings", "weakref", "contextvars", "sys", "thread"),
}
"""Packages whose C functions a trace may omit. Effects on Python state and on generators are checked separately."""
_IMPURE_BUILTINS = {"print", "open", "input", "eval", "exec", "globals", "breakpoint"}
_REFLECTION_NAMES = {
    *("getattr", "hasattr", "setattr", "vars", "__dict__", "__getattribute__", "attrgetter"),
    *("deepcopy", "asdict", "astuple"),
}
"""Functions and attributes through which code can access an attribute without mentioning its name."""
_ADAPTER_NAMES = frozenset({"world", "step", "alive"})
"""Attributes that marl's VMAS adapter reads. The monitor does not record marl's own code."""


class _NameUse(NamedTuple):
    """One instruction that uses a name. The smallest is the most useful to report."""

    is_in_simulator: bool
    name_index: int
    is_read: bool
    filename: str
    line: int


class CallMonitor:
    """A context manager that records the user functions that run inside its block, with `sys.setprofile`.

    It can be entered repeatedly, and its records accumulate.

    Attributes:
        executed_code: The user functions that ran.
        impure_call: A description of the first call whose effect a graph cannot reproduce, such as reading the clock
            or printing. None if there was no such call.
    """

    def __init__(self) -> None:
        self.executed_code: ExecutedCode = {}
        self.impure_call: str | None = None
        self._previous_profiler: Any = None

    def __enter__(self) -> Self:
        self._previous_profiler = sys.getprofile()
        sys.setprofile(self._handle_event)
        return self

    def __exit__(self, *_: object) -> None:
        # cProfile registers an object that is not a profile function, and only its `enable` can register it again.
        if hasattr(self._previous_profiler, "enable"):
            self._previous_profiler.enable()
        else:
            sys.setprofile(self._previous_profiler)

    def _handle_event(self, frame: FrameType, event: str, callee: Any) -> None:
        """The profile function. For a `"c_call"` event, `frame` is the caller and `callee` the C function."""
        if event == "call":
            if get_file_owner(frame.f_code.co_filename) == "user":
                self.executed_code[frame.f_code] = frame.f_globals
            elif side_effect := _describe_impure_library_call(frame):
                self.impure_call = self.impure_call or f"{get_current_location(frame)} {side_effect}"
        elif event == "c_call" and self.impure_call is None and _runs_for_user(frame) and not _is_pure(callee):
            location = get_current_location(frame)
            self.impure_call = f"{location} calls {callee.__qualname__}, which is not a tensor operation"

    def get_reachable_names(self) -> ReachableNames:
        """Return the names through which the executed code can reach state, including in branches that did not run."""
        reachable = ReachableNames(names=set(_ADAPTER_NAMES))
        for code, namespace in self.executed_code.items():
            reachable.names.update(find_mentioned_names(code))
            if not is_simulator_namespace(namespace):
                _, global_names = reachable.namespaces.setdefault(code.co_filename, (namespace, set()))
                global_names.update(find_global_names(code))
        if not any(_uses_computed_names(code, namespace) for code, namespace in self.executed_code.items()):
            read_names = _ADAPTER_NAMES.union(*map(_find_read_names, self.executed_code))
            reachable.attributes = reachable.names
            reachable.write_only = reachable.names - read_names
        return reachable

    def find_location_using(self, *names: str) -> str:
        """Return the `FILE:LINE` of executed code that uses one of `names`.

        Scenario code is preferred to simulator code, then earlier names to later ones, and then writes to reads.
        """
        uses = [
            _NameUse(
                is_in_simulator=is_simulator_namespace(namespace),
                name_index=name_index,
                is_read=not instruction.opname.startswith("STORE"),
                filename=code.co_filename,
                line=instruction.positions.lineno,
            )
            for name_index, name in enumerate(names)
            for code, namespace in list(self.executed_code.items())
            if name in (*code.co_names, *code.co_freevars, *code.co_varnames)
            for instruction in dis.get_instructions(code)
            if instruction.argval == name
            and instruction.positions is not None
            and instruction.positions.lineno is not None
        ]
        if not uses:
            return UNKNOWN_LOCATION
        best_use = min(uses)
        return format_location(best_use.filename, best_use.line)


def _runs_for_user(frame: FrameType | None) -> bool:
    """Return whether `frame` runs user code, or standard library or NumPy code that user code called."""
    while frame is not None and get_file_owner(frame.f_code.co_filename) == "python":
        frame = frame.f_back
    return frame is not None and get_file_owner(frame.f_code.co_filename) == "user"


def _describe_impure_library_call(frame: FrameType) -> str | None:
    """Describe the effect of the library function that `frame` runs, if a graph cannot reproduce it."""
    module_name = frame.f_globals.get("__name__")
    function_name = frame.f_code.co_name
    if module_name == "torch.random" and function_name in ("manual_seed", "seed", "set_rng_state"):
        return "seeds torch"
    if module_name == "os" and function_name == "__getitem__" and _runs_for_user(frame):
        return "reads an environment variable"
    return None


def _is_pure(function: BuiltinFunctionType) -> bool:
    receiver = getattr(function, "__self__", None)
    receiver_class = receiver if isinstance(receiver, type) else type(receiver)
    # A method belongs to the class that defines it, even if it is called on an instance of a user's subclass.
    defining_classes = (base for base in receiver_class.__mro__ if function.__name__ in vars(base))
    defining_class = next(defining_classes, type(receiver_class))
    package = (function.__module__ or defining_class.__module__).partition(".")[0].lstrip("_")
    return package in _PURE_PACKAGES and not (package == "builtins" and function.__name__ in _IMPURE_BUILTINS)


def _uses_computed_names(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Return whether `code` may access an attribute whose name it does not mention."""
    if _REFLECTION_NAMES.isdisjoint(find_mentioned_names(code)):
        return False
    literal_lookups = _find_literal_lookups("".join(linecache.getlines(code.co_filename, namespace)))
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, str) and instruction.argval in _REFLECTION_NAMES:
            positions = instruction.positions
            if positions is None or (positions.lineno, positions.col_offset) not in literal_lookups:
                return True
    return False


@functools.lru_cache(maxsize=16)
def _find_literal_lookups(source: str) -> set[tuple[int, int]]:
    """Return the line and column of each call in `source` such as `getattr(agent, "goal")`."""
    try:
        calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    except SyntaxError:
        return set()
    return {
        (call.func.lineno, call.func.col_offset)
        for call in calls
        if getattr(call.func, "id", None) in ("getattr", "hasattr", "setattr")
        and len(call.args) > 1
        and isinstance(call.args[1], ast.Constant)
    }


@functools.cache
def _find_read_names(code: CodeType) -> set[str]:
    """Return the names and strings that `code` uses other than as the target of an attribute assignment."""
    names = {
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opcode in dis.hasname and instruction.opname != "STORE_ATTR"
    }
    constants = [item for constant in code.co_consts for item in (constant if type(constant) is tuple else [constant])]
    return names | {constant for constant in constants if isinstance(constant, str)}
