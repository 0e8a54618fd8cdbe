"""Rewrites the syntax tree of a function so that its control flow calls a `control_flow.ControlFlowRuntime`."""

import ast
import itertools
import math
from typing import Any

RUNTIME_PLACEHOLDER = "<marl runtime>"
"""A string constant in the rewritten code, which `code_patching` replaces by the runtime object."""
FUNCTION_SCOPE_ID = 0
"""The scope that `return` leaves. A loop's scope, for `break`, has a positive id. Its negation is for `continue`."""
_WRAPPED_FUNCTION_NAMES = {"any", "all", "min", "max", "type", "bool", "int", "float", "clip", *dir(math)}
_COMPARISON_NAMES = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
_JUMP_NODES = (ast.Return, ast.Break, ast.Continue)
_UNSUPPORTED_NODES = (ast.Yield, ast.YieldFrom, ast.Await, ast.ClassDef, ast.MatchSingleton, ast.TryStar)


def is_assertion(statement: ast.AST) -> bool:
    """Return whether `statement` is an `assert`, or an `if` whose body always raises."""
    return _always_raises(statement.body) if isinstance(statement, ast.If) else isinstance(statement, ast.Assert)


def _always_raises(block: list[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], ast.Raise) and not any(map(_contains_jump, block))


def _contains_jump(node: ast.AST) -> bool:
    return any(isinstance(descendant, _JUMP_NODES) for descendant in ast.walk(node))


def _contains_walrus(node: ast.AST) -> bool:
    """An expression with `:=` cannot move into a lambda, which has its own scope."""
    return any(isinstance(descendant, ast.NamedExpr) for descendant in ast.walk(node))


def can_rewrite(function: ast.FunctionDef) -> bool:
    """Return False if `function` contains a construct whose meaning a suspended path would change."""
    for node in ast.walk(function):
        if isinstance(node, _UNSUPPORTED_NODES):
            return False
        # Cleanup code would run unconditionally when a conditional jump unwinds the stack.
        has_cleanup = isinstance(node, ast.Try) and bool(node.finalbody)
        if isinstance(node, ast.With):
            has_cleanup = not all(ast.unparse(item.context_expr).endswith("no_grad()") for item in node.items)
        if has_cleanup and _contains_jump(node):
            return False
    return True


class _TemplateSubstitution(ast.NodeTransformer):
    """Replaces names by expressions, and names that stand alone as statements by lists of statements."""

    def __init__(self, substitutions: dict[str, Any]) -> None:
        self._substitutions = substitutions

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._substitutions.get(node.id, node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | list[ast.stmt]:
        substitution = self._substitutions.get(getattr(node.value, "id", ""))
        return substitution if isinstance(substitution, list) else self.generic_visit(node)


def expand_statements(template: str, anchor: Any, **substitutions: ast.AST | list[Any]) -> list[Any]:
    """Parse `template` into statements.

    Args:
        template: Source code in which `RUNTIME` stands for the runtime object.
        anchor: The node whose first line the new nodes get, so that messages report the original line.
        **substitutions: The expression or the list of statements for each upper-case name in `template`.
    """
    module = ast.parse(template.replace("RUNTIME", repr(RUNTIME_PLACEHOLDER)))
    for node in ast.walk(module):
        if hasattr(node, "lineno"):
            vars(node).update(lineno=anchor.lineno, end_lineno=anchor.lineno, col_offset=0, end_col_offset=0)
    return _TemplateSubstitution(substitutions).visit(module).body


def _expand_expression(template: str, anchor: ast.AST, **substitutions: ast.AST) -> ast.expr:
    (statement,) = expand_statements(f"({template},)", anchor, **substitutions)
    return statement.value.elts[0]


def _find_bound_names(function: ast.FunctionDef) -> set[str]:
    """Return the names that `function` or a nested scope binds, including parameters, imports and patterns."""
    names: set[object] = set()
    for node in ast.walk(function):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif node is not function and not isinstance(node, ast.keyword):
            names.update(getattr(node, field, None) for field in ("arg", "name", "rest"))
    return {name for name in names if isinstance(name, str)}


class ControlFlowTransformer(ast.NodeTransformer):
    """Rewrites a function definition and the functions nested in it.

    Args:
        has_builtin_sum: Whether the global name `sum` refers to the built-in function.
    """

    def __init__(self, has_builtin_sum: bool) -> None:
        self._has_builtin_sum = has_builtin_sum
        self._unique_ids = itertools.count(FUNCTION_SCOPE_ID + 1)
        self._local_names: set[str] = set()
        self._enclosing_loop_ids: list[int] = []
        self._jump_target_ids: set[int] = set()
        self._first_parameter: str | None = None

    def _visit_block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        module: Any = self.generic_visit(ast.Module(statements, []))
        return module.body or [ast.Pass()]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        names = _find_bound_names(node)
        self._local_names |= names
        parameters = (*node.args.posonlyargs, *node.args.args)
        self._first_parameter = self._first_parameter or next((parameter.arg for parameter in parameters), None)
        body = self._visit_block(node.body)
        # The lambda turns all local variables into cells, which the runtime can capture and restore.
        template = (
            f"with RUNTIME.enter_function(lambda: [{', '.join(sorted(names))}]) as _marl_call:\n"
            "    BODY\n"
            f"    _marl_call.leave_scope({FUNCTION_SCOPE_ID})\n"
            "return RUNTIME.read_value(_marl_call.return_value)"
        )
        node.body = expand_statements(template, node, BODY=body)
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if isinstance(node.ctx, ast.Load) and node.id in self._local_names:
            return _expand_expression("RUNTIME.read_value(NAME)", node, NAME=node)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return node
        return [*expand_statements(f"{node.target.id} = RUNTIME.read_value({node.target.id})", node), node]

    def visit_Match(self, node: ast.Match) -> ast.AST:
        # Patterns are skipped, since they may not contain calls.
        node.subject = self.visit(node.subject)
        for case in node.cases:
            case.guard = case.guard and self.visit(case.guard)
            case.body = self._visit_block(case.body)
        return node

    def _visit_test(self, node: ast.expr) -> ast.expr:
        """Visit an expression of which only the truth value matters, so `and` and `or` may mix operand types."""
        if isinstance(node, ast.BoolOp) and not _contains_walrus(node):
            operands = [
                _expand_expression("RUNTIME.to_bool(OPERAND)", node, OPERAND=self._visit_test(operand))
                for operand in node.values
            ]
            return _join_boolean_operands(node, operands)
        return self.visit(node)

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        is_assertion_statement = _always_raises(node.body) or _always_raises(node.orelse)
        expected_result = not _always_raises(node.body)
        test = self._visit_test(node.test)
        node.body = self._visit_block(node.body)
        node.orelse = self._visit_block(node.orelse)
        if is_assertion_statement:
            node.test = _expand_expression(f"RUNTIME.evaluate_assertion(TEST, {expected_result})", node, TEST=test)
            return node
        branch = f"_marl_branch{next(self._unique_ids)}"
        template = (
            f"{branch} = _marl_call.start_branch(TEST)\n"
            f"if {branch}.enter_side(True):\n    with {branch}:\n        BODY\n"
            f"if {branch}.enter_side(False):\n    with {branch}:\n        ELSE\n"
            f"{branch}.merge_sides()"
        )
        return expand_statements(template, node, TEST=test, BODY=node.body, ELSE=node.orelse)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        test = self._visit_test(node.test)
        node.test = _expand_expression("RUNTIME.evaluate_assertion(TEST, True)", node, TEST=test)
        return node

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        node.iter = self.visit(node.iter)
        return self._visit_loop_blocks(node)

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        node.test = self.visit(node.test)
        return self._visit_loop_blocks(node)

    def _visit_loop_blocks(self, node: ast.For | ast.While) -> list[ast.stmt]:
        node.orelse = self._visit_block(node.orelse)
        loop_id = next(self._unique_ids)
        self._enclosing_loop_ids.append(loop_id)
        body = self._visit_block(node.body)
        self._enclosing_loop_ids.pop()
        node.body = self._enclose_in_scope(body, -loop_id, node)
        return self._enclose_in_scope([node], loop_id, node)

    def _enclose_in_scope(self, block: list[ast.stmt], scope_id: int, anchor: ast.AST) -> list[ast.stmt]:
        if scope_id not in self._jump_target_ids:
            return block
        return expand_statements(f"with _marl_call.open_scope({scope_id}):\n    BODY", anchor, BODY=block)

    def visit_Break(self, node: ast.Break) -> list[ast.stmt]:
        return self._expand_jump(node, scope_id=self._enclosing_loop_ids[-1])

    def visit_Continue(self, node: ast.Continue) -> list[ast.stmt]:
        return self._expand_jump(node, scope_id=-self._enclosing_loop_ids[-1])

    def _expand_jump(self, node: ast.Break | ast.Continue, scope_id: int) -> list[ast.stmt]:
        self._jump_target_ids.add(scope_id)
        return expand_statements(f"_marl_call.leave_scope({scope_id})", node)

    def visit_Return(self, node: ast.Return) -> list[ast.stmt]:
        value = self.visit(node.value) if node.value else ast.Constant(None)
        return expand_statements(f"_marl_call.leave_scope({FUNCTION_SCOPE_ID}, VALUE)", node, VALUE=value)

    def visit_Try(self, node: ast.Try) -> ast.AST:
        self.generic_visit(node)
        # A bare `except` must not catch the exception that implements jumps.
        (reraise,) = expand_statements("try:\n    pass\nexcept RUNTIME.Jump:\n    raise", node)
        node.handlers = [*reraise.handlers, *node.handlers]
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if _contains_walrus(node):
            return self.generic_visit(node)
        return _expand_expression(
            "RUNTIME.evaluate_conditional(TEST, lambda: BODY, lambda: ELSE)",
            node,
            TEST=self._visit_test(node.test),
            BODY=self.visit(node.body),
            ELSE=self.visit(node.orelse),
        )

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        return node if _contains_walrus(node) else _join_boolean_operands(node, node.values)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _expand_expression("RUNTIME.evaluate_not(TEST)", node, TEST=self._visit_test(node.operand))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.Is | ast.IsNot):
            template = "RUNTIME.evaluate_is(LEFT, RIGHT)"
            if isinstance(node.ops[0], ast.IsNot):
                template = f"RUNTIME.evaluate_not({template})"
            return _expand_expression(template, node, LEFT=node.left, RIGHT=node.comparators[0])
        operator_names = [_COMPARISON_NAMES.get(type(comparison)) for comparison in node.ops]
        if len(operator_names) == 1 or None in operator_names or _contains_walrus(node):
            return node
        operands = [_expand_expression("lambda: OPERAND", node, OPERAND=operand) for operand in node.comparators]
        template = f"RUNTIME.evaluate_comparisons(LEFT, {operator_names}, OPERANDS)"
        return _expand_expression(template, node, LEFT=node.left, OPERANDS=ast.List(operands, ast.Load()))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        function_name = getattr(node.func, "id", None)
        if function_name == "super" and not node.args:
            # The call may move into a lambda, where `super()` needs explicit arguments.
            return _expand_expression(f"super(__class__, {self._first_parameter})", node)
        if function_name == "sum" and self._has_builtin_sum and "sum" not in self._local_names and len(node.args) == 1:
            _replace_filter_by_zero(node.args[0])
        needs_wrapper = getattr(node.func, "attr", function_name) in _WRAPPED_FUNCTION_NAMES
        self.generic_visit(node)
        if needs_wrapper:
            node.func = _expand_expression("RUNTIME.wrap_function(FUNCTION)", node, FUNCTION=node.func)
        return node


def _join_boolean_operands(node: ast.BoolOp, operands: list[ast.expr]) -> ast.expr:
    """Return the runtime calls that apply the operator of `node` to `operands`, with short-circuit evaluation."""
    if len(operands) == 1:
        return operands[0]
    template = f"RUNTIME.evaluate_boolean_operator({isinstance(node.op, ast.Or)}, LEFT, lambda: RIGHT)"
    return _expand_expression(template, node, LEFT=operands[0], RIGHT=_join_boolean_operands(node, operands[1:]))


def _replace_filter_by_zero(summands: ast.expr) -> None:
    """Rewrite `x for ... if test` as `x if test else 0 for ...`, whose length does not depend on `test`."""
    if isinstance(summands, ast.GeneratorExp | ast.ListComp):
        for test in reversed(summands.generators[-1].ifs):
            summands.elt = _expand_expression("ITEM if TEST else 0", summands, ITEM=summands.elt, TEST=test)
        summands.generators[-1].ifs = []
