"""Reads the names, members and source of arbitrary objects, without running their properties."""

import inspect
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral
from types import FunctionType, ModuleType
from typing import Any

from marl import source_code
from marl.code_origin import get_module_and_file
from marl.source_code import ParsedModule

MISSING: Any = object()
"""Stands for the value of a variable or member that does not exist."""
_CACHING_DESCRIPTORS = ("cached_property", "lazy_property")


def is_seed(name: object, value: object) -> bool:
    """Return whether `value` is an integer, and `name` contains "seed"."""
    return isinstance(value, Integral) and not isinstance(value, bool) and "seed" in str(name).lower()


def get_name(value: Any) -> str:
    """Return the unqualified name of a function or class, or that of an instance's class."""
    with suppress(Exception):  # The __getattr__ of a configuration object may raise KeyError.
        if isinstance(value.__name__, str):
            return value.__name__
    return type(value).__name__


def get_attributes(instance: object) -> dict[str, Any]:
    """Return the slots and instance attributes of `instance`, except for the values of cached properties."""
    attributes = {}
    for cls in type(instance).__mro__:
        for name in vars(cls).get("__slots__", ()):
            if not name.startswith("__") and hasattr(instance, name):
                attributes[name] = getattr(instance, name)
    for name, value in getattr(instance, "__dict__", {}).items():
        descriptor = inspect.getattr_static(type(instance), name, None)
        if get_name(type(descriptor)) not in _CACHING_DESCRIPTORS:
            attributes[name] = value
    return attributes


def get_member(container: Any, name: str) -> Any:
    """Return the item or attribute `name`, or `MISSING`. A configuration object may resolve it in `__getattr__`."""
    if isinstance(container, Mapping) and container is not os.environ:
        return container.get(name, MISSING)
    attributes = get_attributes(container)
    if name not in attributes and not hasattr(type(container), name):
        with suppress(Exception):
            return container.__getattr__(name)
    return attributes.get(name, MISSING)


def get_globals(container: type | ModuleType) -> dict[str, Any]:
    """Return the global variables of a module, or of the module that defines a class."""
    module = sys.modules.get(container.__module__) if isinstance(container, type) else container
    return getattr(module, "__dict__", {})


def find_defining_module(container: type | ModuleType) -> ParsedModule | None:
    """Return the source of a module or class. In a notebook, only a class's methods show which cell defines it."""
    prefix = f"{getattr(container, '__qualname__', '')}."
    for member in vars(container).values():
        if isinstance(member, FunctionType) and member.__code__.co_qualname.startswith(prefix):
            module = source_code.analyze_function(member.__code__).module
            if module is not None:
                return module
    _, file = get_module_and_file(container)
    return source_code.parse_file(file)
