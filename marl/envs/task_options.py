"""Validation and JSON encoding of a task's options, the keyword arguments of its environment."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from marl import identity
from marl.errors import UsageError
from marl.validation import check_number

MAX_ENTITY_COUNT = 1_000
LIBRARY_TASK_PATTERN = re.compile(r"vmas/|pettingzoo/(mpe|butterfly|sisl|classic)/")
"""The names of the tasks that VMAS and PettingZoo ship."""
COUNT_OPTION_PATTERN = re.compile(r"(n|num)_\w+|N|dim_c")
"""In those tasks, options with these names count agents or other entities that are constructed one at a time."""

_JsonScalar = str | int | float | None


def check_library_options(task_name: str, options: Mapping[str, object]) -> None:
    """Raise `UsageError` if a task that VMAS or PettingZoo ships has an invalid count or a NaN among its `options`."""
    if not LIBRARY_TASK_PATTERN.match(task_name):
        return
    for name, value in options.items():
        if COUNT_OPTION_PATTERN.fullmatch(name) and value is not None:
            check_number(f"The option {name} of {task_name}", value, 0, MAX_ENTITY_COUNT, integer=True)
        if isinstance(value, float) and math.isnan(value):
            raise UsageError(f"The option {name} of {task_name} is NaN.")


def is_safe_stored_option(name: str, value: object) -> bool:
    """Return whether an option from an untrusted file names no file or module, and no size that is slow to build."""
    if isinstance(value, dict):
        return all(is_safe_stored_option(f"{name}_{key}", item) for key, item in value.items())
    if isinstance(value, list):
        return all(is_safe_stored_option(name, item) for item in value)
    if isinstance(value, str):
        return not re.search("file|path|dir|folder", name) and not re.search(r"[/\\:.~]", value)
    is_size = COUNT_OPTION_PATTERN.fullmatch(name) or re.search("size|resolution", name)
    return not (is_size and isinstance(value, int | float) and value > MAX_ENTITY_COUNT)


def is_json_serializable(value: object) -> bool:
    """Return whether `value` consists only of JSON scalars, dicts, lists and tuples."""
    if isinstance(value, dict):
        return all(isinstance(key, _JsonScalar) and is_json_serializable(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(is_json_serializable, value))
    return isinstance(value, _JsonScalar)


def convert_to_json(data: dict[str, Any]) -> dict[str, Any]:
    """Return `data` as JSON data, with `{"python_object": NAME}` in place of each value that JSON cannot encode."""
    return json.loads(json.dumps(_replace_unserializable_dicts(data), default=_describe_object))


def _replace_unserializable_dicts(value: object) -> object:
    """Replace each dict whose keys JSON cannot encode, such as tuples, by its description as an object."""
    if isinstance(value, dict):
        if not all(isinstance(key, _JsonScalar) for key in value):
            return _describe_object(value)
        return {key: _replace_unserializable_dicts(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_unserializable_dicts(item) for item in value]
    return value


def _describe_object(value: object) -> dict[str, Any]:
    if hasattr(value, "tolist"):
        return {"python_object": type(value).__name__, "value": value.tolist()}
    return {"python_object": identity.get_name(value)}
