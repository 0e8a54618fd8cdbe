"""Computes the identity of an object, and tracks which of its variables are run-time state."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from numbers import Number
from pathlib import Path, PurePath
from types import FunctionType, MethodType
from typing import Any

from marl.code_origin import get_file_name, unwrap_callable
from marl.identity import variable_history
from marl.identity.describer import Describer
from marl.identity.introspection import get_attributes, get_name
from marl.source_code import compute_digest

MAX_ARGUMENT_LENGTH = 40
DEFINITION_DIGEST_LENGTH = 8


@dataclasses.dataclass(frozen=True)
class CodeIdentity:
    """What distinguishes one class, function or object from another. It holds no machine-specific path.

    The field names are keys of `settings.json`.
    """

    file: str
    """The name of the user's file, such as `"my_tag.py"`, or else of the module, such as `"__main__"`."""
    name: str
    """The qualified name. For a partial it is that of the function, and for an instance that of the class."""
    arguments: dict[str, str]
    """Short representations of the values bound by a partial, a closure or an instance."""
    digest: str
    """Equal for equal code and values, whatever the comments, formatting, file location and Python version."""
    seedless_digest: str
    """Like `digest`, but without the values for which `is_seed` is true."""
    definitions: dict[str, str]
    """The digest of each user-defined function, class and variable that `digest` covers, by `FILE:NAME`."""

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON-serialisable dict."""
        return dataclasses.asdict(self)


def compute_identity(value: object) -> CodeIdentity:
    """Compute the identity of a class, function, lambda, partial, bound method or any other object."""
    first_pass = Describer(value)
    describer = Describer(value, first_pass=first_pass)
    seedless_describer = describer
    if first_pass.has_seed:
        seedless_describer = Describer(value, first_pass=first_pass, ignore_seeds=True)
    # A name can have several definitions, as `<lambda>` does.
    digests_by_name: dict[str, list[str]] = {}
    for definition in sorted(describer.definitions):
        digests_by_name.setdefault(f"{definition.file}:{definition.name}", []).append(definition.digest)
    target = unwrap_callable(value)
    return CodeIdentity(
        file=get_file_name(target),
        name=getattr(target, "__qualname__", get_name(target)),
        arguments={name: _format_argument(argument) for name, argument in _find_bound_arguments(value).items()},
        digest=describer.compute_digest(),
        seedless_digest=seedless_describer.compute_digest(),
        definitions={
            name: compute_digest(digests)[:DEFINITION_DIGEST_LENGTH] for name, digests in digests_by_name.items()
        },
    )


def find_source_files(value: object) -> set[Path]:
    """Return the user's files that define `value` and its dependencies."""
    return {path for path in map(Path, Describer(value).source_files) if path.is_file()}


def find_modified_variable(values: Sequence[object], writers: Sequence[object]) -> str | None:
    """Return the name of a variable that one of `values` reads, and that their source or that of `writers` modifies."""
    first_passes = [Describer(value) for value in values]
    written_names = set().union(*(describer.written_names for describer in (*first_passes, *map(Describer, writers))))
    for value, first_pass in zip(values, first_passes, strict=True):
        first_pass.written_names = written_names
        modified_names = Describer(value, first_pass=first_pass).modified_names
        if modified_names:
            return min(modified_names)
    return None


@contextmanager
def track_state(values: Iterable[object]) -> Iterator[None]:
    """Mark as run-time state each variable of `values` that changes inside the `with` block, such as in a callback."""
    snapshots = [(value, Describer(value).variable_snapshot) for value in values]
    token = variable_history.is_tracking.set(True)
    try:
        yield
    finally:
        variable_history.is_tracking.reset(token)
        for value, snapshot in snapshots:
            variable_history.mark_changes_as_state(before=snapshot, after=Describer(value).variable_snapshot)


def _find_bound_arguments(value: object) -> dict[str, object]:
    """Return the arguments of a partial, the variables of a closure, or the public attributes of an instance."""
    if isinstance(value, functools.partial):
        positional_arguments = {str(index): argument for index, argument in enumerate(value.args)}
        return _find_bound_arguments(value.func) | positional_arguments | value.keywords
    if isinstance(value, MethodType):
        return _find_bound_arguments(value.__self__)
    if isinstance(value, FunctionType):
        variables = {}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell of an unassigned variable is empty.
                variables[name] = cell.cell_contents
        return variables
    if isinstance(value, type):
        return {}
    return {name: attribute for name, attribute in get_attributes(value).items() if not name.startswith("_")}


def _format_argument(argument: object) -> str:
    if isinstance(argument, str | PurePath) and PurePath(argument).is_absolute():
        argument = PurePath(argument).name
    text = repr(argument) if isinstance(argument, Number | str | None) else get_name(argument)
    return text[:MAX_ARGUMENT_LENGTH]
