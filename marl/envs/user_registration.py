"""Finds the user's code behind a Gymnasium or PettingZoo id that the user registered."""

import pkgutil
import re
from functools import partial
from typing import Any

from marl.code_origin import find_module_file, is_user_module


def find_user_registration(task_name: str) -> partial[Any] | None:
    """Return the entry point of a registered task with its registered arguments, or None if it is a library's."""
    library, _, env_id = task_name.partition("/")
    spec: Any = None
    # The libraries are imported here so that VMAS tasks never load them.
    if library == "gym":
        import gymnasium

        spec = gymnasium.registry.get(env_id.rpartition(":")[2])
    elif library == "pettingzoo":
        import pettingzoo

        specs = pettingzoo.aec_registry | pettingzoo.parallel_registry
        spec = specs.get(re.sub(r"_v(\d+)$", r"-v\1", env_id))
    if spec is None:
        return None
    entry_point = spec.entry_point
    if isinstance(entry_point, str):
        module_name = entry_point.partition(":")[0]
    else:
        module_name = getattr(entry_point, "func", entry_point).__module__  # `func` unwraps a partial.
    if not is_user_module(module_name, find_module_file(module_name) or ""):
        return None
    factory = pkgutil.resolve_name(entry_point) if isinstance(entry_point, str) else entry_point
    return partial(factory, **spec.kwargs)
