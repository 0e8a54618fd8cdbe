"""Proves from its bytecode that a function keeps no state, so that an extra call changes nothing."""

import dis
import inspect
from types import CodeType, FunctionType, ModuleType

_STATELESS_PACKAGES = ("torch", "numpy", "math")
_STATEFUL_OPCODES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR", "IMPORT_NAME")
_REFLECTIVE_BUILTINS = ("setattr", "globals", "vars", "eval", "exec", "open", "input", "__import__")


def is_stateless(value: object, callers: tuple[object, ...] = ()) -> bool:
    """Return whether `value` is a constant, or a function that refers only to constants and such functions.

    False means only that this could not be proved. `callers` are the functions that are already being checked.
    """
    if isinstance(value, tuple):
        return all(is_stateless(item, callers) for item in value)
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _STATELESS_PACKAGES
    if not isinstance(value, FunctionType):
        return isinstance(value, int | float | str | None)
    if any(value is caller for caller in callers):
        return True
    instructions = _list_instructions(value.__code__)
    global_names = {instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"}
    modifies_state = any(instruction.opname in _STATEFUL_OPCODES for instruction in instructions)
    if modifies_state or vars(value) or not global_names.isdisjoint(_REFLECTIVE_BUILTINS):
        return False
    references = (
        *(value.__globals__.get(name) for name in global_names),
        *inspect.getclosurevars(value).nonlocals.values(),
        *(value.__defaults__ or ()),
        *(value.__kwdefaults__ or {}).values(),
    )
    return is_stateless(references, (*callers, value))


def _list_instructions(code: CodeType) -> list[dis.Instruction]:
    """Return the instructions of `code` and of the functions and generators that are defined inside it."""
    instructions = list(dis.get_instructions(code))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            instructions += _list_instructions(constant)
    return instructions
