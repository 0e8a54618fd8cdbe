"""Temporarily replaces the code of functions that branch on symbolic values by their rewritten versions."""

import __future__

import ast
import contextlib
import dis
import gc
import itertools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from marl.accelerate.guards.call_monitor import ExecutedCode
from marl.code_origin import is_simulator_namespace
from marl.envs.vmas.tracing import ast_rewriter
from marl.envs.vmas.tracing.control_flow import ControlFlowRuntime
from marl.source_code import normalize_bytecode, walk_code


class _Patch(NamedTuple):
    original_code: CodeType
    rewritten_code: CodeType
    functions: list[FunctionType]
    """The function objects whose `__code__` is `original_code`."""


class CodePatcher:
    """The rewritten functions of one scenario. Trace attempts add to them when they reach a symbolic branch.

    Attributes:
        runtime: The object that the rewritten code calls.
    """

    def __init__(self) -> None:
        self.runtime = ControlFlowRuntime()
        self._patches: dict[int, _Patch] = {}
        self._applied_code_ids: set[int] = set()
        """The original and the rewritten code, with nested code, of each patch that an attempt has used."""

    @property
    def patch_count(self) -> int:
        return len(self._patches)

    def request_rewrite(self, code: CodeType, executed_code: ExecutedCode) -> bool:
        """Rewrite `code` for later trace attempts.

        Args:
            code: The code of a function that needs the concrete value of a symbolic one.
            executed_code: The functions that the step has run. If `code` is nested in one, that one is rewritten.

        Returns:
            False if `code` cannot be rewritten, or if it already has been and that did not help.
        """
        if self._was_applied(code) or code not in executed_code:
            return False
        code = next((outer for outer in executed_code if any(inner is code for inner in walk_code(outer))), code)
        if id(code) not in self._patches:
            rewritten_code = _rewrite_code(code, executed_code[code], self.runtime)
            if rewritten_code is None:
                return False
            functions = [
                referrer
                for referrer in gc.get_referrers(code)
                if isinstance(referrer, FunctionType) and referrer.__code__ is code
            ]
            self._patches[id(code)] = _Patch(code, rewritten_code, functions)
        return not self._was_applied(code)

    def rewrite_identity_tests(self, executed_code: ExecutedCode, has_object_unions: bool) -> CodeType | None:
        """Rewrite the scenario's functions that could distinguish a placeholder from its value without calling it.

        `type(x)` and `x is True` can do so, and with `has_object_unions` every `is` can.

        Returns:
            The code of such a function that cannot be rewritten, or None if there is none.
        """
        for code, namespace in list(executed_code.items()):
            if is_simulator_namespace(namespace) or self._was_applied(code):
                continue
            has_identity_test = any(
                (first.opname == "LOAD_GLOBAL" and first.argval == "type")
                or (second.opname == "IS_OP" and (has_object_unions or isinstance(first.argval, bool)))
                for first, second in itertools.pairwise(dis.get_instructions(code))
            )
            if has_identity_test and not self.request_rewrite(code, executed_code):
                return code
        return None

    def _was_applied(self, code: CodeType) -> bool:
        return id(code) in self._applied_code_ids

    @contextlib.contextmanager
    def apply_patches(self) -> Iterator[None]:
        """Make the functions run their rewritten code inside the `with` block."""
        patches = list(self._patches.values())
        try:
            for patch in patches:
                self._applied_code_ids.update(map(id, walk_code(patch.original_code)))
                self._applied_code_ids.update(map(id, walk_code(patch.rewritten_code)))
                for function in patch.functions:
                    function.__code__ = patch.rewritten_code
            yield
        finally:
            for patch in patches:
                for function in patch.functions:
                    function.__code__ = patch.original_code


def _rewrite_code(code: CodeType, namespace: dict[str, Any], runtime: ControlFlowRuntime) -> CodeType | None:
    """Return the rewritten `code`, or None if its source is unavailable, out of date or unsupported."""
    try:
        module = ast.parse("".join(linecache.getlines(code.co_filename, namespace)))
        function, class_name = _find_definition(module, code, class_name=None) or (None, None)
        if function is None or not ast_rewriter.can_rewrite(function):
            return None
        function.name = "_marl_function"
        function.decorator_list = []
        function.type_params = []
        # The file may have been edited since it was imported.
        if normalize_bytecode(_compile_function(function, class_name, code)) != normalize_bytecode(code):
            return None
        transformer = ast_rewriter.ControlFlowTransformer(has_builtin_sum="sum" not in namespace)
        rewritten_code = _compile_function(transformer.visit(function), class_name, code)
    except SyntaxError:
        return None
    if rewritten_code.co_freevars != code.co_freevars:
        return None
    return _bind_runtime(rewritten_code.replace(co_name=code.co_name, co_qualname=code.co_qualname), runtime)


def _find_definition(
    node: ast.AST, code: CodeType, class_name: str | None
) -> tuple[ast.FunctionDef, str | None] | None:
    """Return the definition of `code` under `node`, and the name of its innermost enclosing class."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef) and child.name == code.co_name:
            first_line = child.decorator_list[0].lineno if child.decorator_list else child.lineno
            if first_line == code.co_firstlineno:
                return child, class_name
        if not isinstance(child, ast.expr):
            definition = _find_definition(child, code, child.name if isinstance(child, ast.ClassDef) else class_name)
            if definition is not None:
                return definition
    return None


def _compile_function(function: ast.FunctionDef, class_name: str | None, original_code: CodeType) -> CodeType:
    """Compile `function` with the free variables of `original_code`, and the name mangling of its class."""
    free_variables = ", ".join(name for name in original_code.co_freevars if name != "__class__")
    body = f"class _{class_name}:\n        FUNCTION" if class_name else "FUNCTION"
    template = f"def _marl_closure({free_variables}):\n    {body}"
    statements = ast_rewriter.expand_statements(template, function, FUNCTION=[function])
    module = ast.fix_missing_locations(ast.Module(statements, []))
    flags = original_code.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        module_code = compile(module, original_code.co_filename, mode="exec", flags=flags, dont_inherit=True)
    return next(code for code in walk_code(module_code) if code.co_name == function.name)


def _bind_runtime(code: CodeType, runtime: ControlFlowRuntime) -> CodeType:
    """Replace the placeholder constant by `runtime`. Unlike a global, this leaves the user's module unchanged."""

    def bind_constant(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _bind_runtime(constant, runtime)
        return runtime if constant == ast_rewriter.RUNTIME_PLACEHOLDER else constant

    return code.replace(co_consts=tuple(map(bind_constant, code.co_consts)))
