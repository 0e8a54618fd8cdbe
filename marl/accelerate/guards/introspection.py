"""Lists the references that Python objects and code objects hold.

Two traversals are built on these functions. `state_snapshot` detects changes, so it describes every value and does not
enter globals that the traced code did not use. `marl.envs.vmas.scenario_objects` undoes and saves changes, so it visits
each mutable object once and follows every global that a function names. Checkpoints store the paths of both.
"""

import dis
import functools
from types import CellType, CodeType, FunctionType, MethodType

WRAPPER_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.partial: ("func", "args", "keywords"),
}
"""For each type that wraps a function, the attributes that refer to the function and to its bound arguments."""
FUNCTION_STATE_ATTRIBUTES = ("__defaults__", "__kwdefaults__", "__dict__")
"""The attributes in which a function can keep state, besides its closure and its globals."""
_EMPTY_CELL = CellType()


def get_closure_cells(function: FunctionType) -> dict[str, CellType]:
    """Return the cell of each free variable of `function`, by name."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def is_empty_cell(cell: CellType) -> bool:
    """Return whether the variable of `cell` is unbound."""
    return cell == _EMPTY_CELL


def get_slot_names(instance: object) -> list[str]:
    """Return the names in the `__slots__` of the instance's classes that have a value, except special names."""
    declared_names = [name for base in type(instance).__mro__ for name in vars(base).get("__slots__", ())]
    return [name for name in declared_names if not name.startswith("__") and hasattr(instance, name)]


@functools.cache
def find_global_names(code: CodeType) -> frozenset[str]:
    """Return the globals that `code` reads, assigns or deletes, excluding those of nested functions."""
    instructions = dis.get_instructions(code)
    return frozenset(instruction.argval for instruction in instructions if instruction.opname.endswith("_GLOBAL"))


def find_mentioned_names(code: CodeType) -> set[str]:
    """Return the attribute names and globals in `code`, and its string constants, which `getattr` may use as names."""
    return {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
