"""Static analysis of a scenario class: which options it reads, and whether `__init__` or `make_world` reads each."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from vmas.simulator.scenario import BaseScenario

from marl.errors import UsageError, make_unknown_name_error

SIMULATOR_OPTIONS = frozenset({"continuous_actions", "multidiscrete_actions", "clamp_actions"})
LOOKUP_METHODS = ("pop", "get", "setdefault")
CONSUMPTION_CHECK = "check_kwargs_consumed"
"""VMAS's function that warns about the options that are still in `kwargs`."""


@dataclass
class KeywordUsage:
    """How a method uses its keyword arguments, including in the methods to which it forwards them."""

    names: set[str] = field(default_factory=set)
    """Its named parameters, and the literal keys that it looks up."""
    escapes: bool = False
    """Whether `**kwargs` is passed to code that was not analyzed, which may read any name."""
    escapes_after_check: bool = False
    """Whether that happens after the call of VMAS's `check_kwargs_consumed`."""


class ScenarioOptions:
    """The options that `scenario_class` reads. Use `get_scenario_options`, which caches the analysis."""

    def __init__(self, scenario_class: type[BaseScenario]) -> None:
        self._scenario_class = scenario_class
        self._constructor_usage = self._analyze_method("__init__", positional_count=1)
        self._make_world_usage = self._analyze_method("make_world", positional_count=3)

    @property
    def names(self) -> list[str]:
        """The options that the source code reads by name, and those of the simulator."""
        return sorted(self._constructor_usage.names | self._make_world_usage.names | SIMULATOR_OPTIONS)

    def split_options(self, task_name: str, options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the keywords for `__init__` and those for the simulator, which passes them to `make_world`.

        Raises:
            UsageError: For an option that neither method can read.
        """
        constructor_options = {}
        world_options = {}
        for name, value in options.items():
            if name in self._constructor_usage.names:
                constructor_options[name] = value
            if name in self._make_world_usage.names or name in SIMULATOR_OPTIONS:
                world_options[name] = value
            if name in constructor_options or name in world_options:
                continue
            if not (self._constructor_usage.escapes or self._make_world_usage.escapes):
                raise make_unknown_name_error(task_name, "option", name, valid_names=self.names)
            if self._constructor_usage.escapes:
                constructor_options[name] = value
            if self._make_world_usage.escapes:
                world_options[name] = value
        return constructor_options, world_options

    def may_read_after_check(self, name: str) -> bool:
        """Return whether the scenario may use the option `name` even if `check_kwargs_consumed` reports it."""
        is_constructor_option = self._constructor_usage.escapes or name in self._constructor_usage.names
        return is_constructor_option or self._make_world_usage.escapes_after_check or name in self._unconsumed_keys

    def make_unused_error(self, task_name: str, name: str) -> UsageError:
        """Return the error for the option `name`, which `check_kwargs_consumed` reported as unused."""
        if name not in self.names:
            return make_unknown_name_error(task_name, "option", name, valid_names=self.names)
        return UsageError(
            f"{task_name} does not read the option {name!r} when it is combined with the other options. Remove it."
        )

    @functools.cached_property
    def _unconsumed_keys(self) -> set[str]:
        """The literal keys that any method looks up in any mapping, except by a `pop` before the check."""
        keys = set()
        for method in self._iterate_methods():
            definition = _parse_function(method)
            if definition is None:
                continue
            check_line = _find_check_line(definition) or 0
            for node in ast.walk(definition):
                lookup = _match_lookup(node)
                if lookup is None:
                    continue
                is_consumed = lookup.method == "pop" and lookup.line < check_line
                if not is_consumed:
                    keys.add(lookup.key)
        return keys

    def _iterate_methods(self, name: str | None = None) -> Iterator[Callable[..., Any]]:
        """Yield the definitions of the method `name`, or of all methods, in resolution order, except VMAS's own."""
        for owner in self._scenario_class.__mro__:
            if owner is BaseScenario:
                continue
            for attribute, member in vars(owner).items():
                if name in (None, attribute) and inspect.isfunction(member):
                    yield member

    def _analyze_method(self, name: str, positional_count: int, callers: tuple[str, ...] = ()) -> KeywordUsage:
        """Return how the method `name`, and the overridden methods to which it forwards them, use their keywords.

        Args:
            name: The name of the method.
            positional_count: The number of parameters, including `self`, that the caller passes by position.
            callers: The names of the methods that are being analyzed, to stop at recursion.
        """
        usage = KeywordUsage()
        for method in self._iterate_methods(name):
            parameters = list(inspect.signature(method).parameters.values())
            for index, parameter in enumerate(parameters):
                is_named = parameter.kind is parameter.POSITIONAL_OR_KEYWORD and index >= positional_count
                if is_named or parameter.kind is parameter.KEYWORD_ONLY:
                    usage.names.add(parameter.name)
            if parameters[-1].kind is not inspect.Parameter.VAR_KEYWORD:
                break
            definition = _parse_function(method)
            if definition is None:
                usage.escapes = True
                continue
            may_forward_to_parent = self._analyze_body(
                definition, kwargs_name=parameters[-1].name, usage=usage, callers=(*callers, name)
            )
            if not may_forward_to_parent:
                break
        return usage

    def _analyze_body(
        self, definition: ast.AST, kwargs_name: str, usage: KeywordUsage, callers: tuple[str, ...]
    ) -> bool:
        """Add the uses of `**kwargs_name` to `usage`, and return whether the overridden method may receive it."""
        # Each use that the loop recognizes is removed. Any that remains may read an arbitrary key.
        uses = {node for node in ast.walk(definition) if isinstance(node, ast.Name) and node.id == kwargs_name}
        calls_parent = False
        for node in ast.walk(definition):
            lookup = _match_lookup(node)
            if lookup is not None and lookup.mapping in uses:
                usage.names.add(lookup.key)
                uses.remove(lookup.mapping)
            elif isinstance(node, ast.Call):
                receiver, _, method_name = ast.unparse(node.func).rpartition(".")
                unpacked_uses = {keyword.value for keyword in node.keywords if keyword.arg is None} & uses
                if method_name == CONSUMPTION_CHECK:
                    uses.difference_update(node.args)
                elif unpacked_uses and receiver.startswith("super(") and method_name == callers[-1]:
                    calls_parent = True
                    uses -= unpacked_uses
                elif unpacked_uses and receiver == "self" and self._can_analyze(method_name, callers):
                    callee_usage = self._analyze_method(
                        method_name, positional_count=1 + len(node.args), callers=callers
                    )
                    usage.names |= callee_usage.names
                    usage.escapes |= callee_usage.escapes
                    usage.escapes_after_check |= callee_usage.escapes_after_check
                    uses -= unpacked_uses
        check_line = _find_check_line(definition)
        usage.escapes |= bool(uses)
        usage.escapes_after_check |= check_line is not None and any(use.lineno > check_line for use in uses)
        return calls_parent or bool(uses)

    def _can_analyze(self, method_name: str, callers: tuple[str, ...]) -> bool:
        return method_name not in callers and any(self._iterate_methods(method_name))


@dataclass(frozen=True)
class _Lookup:
    """An expression that reads the literal `key` from `mapping`."""

    mapping: ast.expr
    method: str
    key: str
    line: int


def _match_lookup(node: ast.AST) -> _Lookup | None:
    """Match `mapping["key"]`, `"key" in mapping`, and calls of `LOOKUP_METHODS` such as `mapping.get("key")`."""
    match node:
        case ast.Call(func=ast.Attribute(value=mapping, attr=method), args=[ast.Constant(value=str(key)), *_]):
            return (
                _Lookup(mapping=mapping, method=method, key=key, line=node.lineno) if method in LOOKUP_METHODS else None
            )
        case (
            ast.Subscript(value=mapping, slice=ast.Constant(value=str(key)), ctx=ast.Load())
            | ast.Compare(left=ast.Constant(value=str(key)), ops=[ast.In() | ast.NotIn()], comparators=[mapping])
        ):
            return _Lookup(mapping=mapping, method="get", key=key, line=node.lineno)
    return None


def _find_check_line(definition: ast.AST) -> int | None:
    """Return the line number of the call of `check_kwargs_consumed`, if there is one."""
    calls = (node for node in ast.walk(definition) if isinstance(node, ast.Call))
    return next((call.lineno for call in calls if ast.unparse(call.func).endswith(CONSUMPTION_CHECK)), None)


@functools.lru_cache(maxsize=1024)
def _parse_function(function: Callable[..., Any]) -> ast.AST | None:
    """Return the syntax tree of `function`, or None if its source is unavailable.

    Methods are parsed individually because, in a notebook, `inspect` finds the source of functions but not of classes.
    """
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return None


get_scenario_options = functools.lru_cache(maxsize=128)(ScenarioOptions)
