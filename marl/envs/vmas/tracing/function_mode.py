"""Intercepts the torch calls of a scenario that depend on data, and traces them in a static form or aborts."""

import ast
import functools
import linecache
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor

from marl.accelerate.stack_frames import find_user_frame
from marl.accelerate.tracer import HostReadMode, Variability
from marl.code_origin import get_file_owner, is_simulator_namespace
from marl.envs.vmas.tracing import ast_rewriter, masked_indexing
from marl.envs.vmas.tracing.lowering import lower_call
from marl.envs.vmas.tracing.masked_indexing import MaskedSelection
from marl.envs.vmas.tracing.simulator_patches import CollisionTest
from marl.envs.vmas.tracing.symbolic import SymbolicContext, SymbolicNumber, SymbolicUnion, call_for_each_case

MAX_UNROLLED_ENVS = 32
"""A Python loop over the envs is unrolled in the graph, so a longer one aborts the trace."""
_SCALAR_CONVERSIONS: dict[object, Callable[[SymbolicNumber], object]] = {
    Tensor.__int__: int,
    Tensor.__float__: float,
    Tensor.item: lambda number: number,
}
_FORWARDING_FUNCTION_NAMES = ("__torch_function__", "_all_true_or_runtime_assert")
"""Functions that evaluate a condition for their caller. The second validates the arguments of torch distributions."""


class ScenarioFunctionMode(HostReadMode):
    """Handles boolean masks, symbolic operands, and conversions of tensors to Python numbers.

    Args:
        context: The context of the trace attempt.
        collision_test: The replacement for `world.collides`.
        num_envs: The simulator's batch size.
    """

    def __init__(self, context: SymbolicContext, collision_test: CollisionTest, num_envs: int) -> None:
        super().__init__(context.tracer)
        self._context = context
        self._collision_test = collision_test
        self._num_envs = num_envs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        has_selection = MaskedSelection in types
        if self._context.symbol_count:
            # `types` omits the placeholders that are nested in an index or in a list of numbers.
            operand_types = set(map(type, masked_indexing.flatten_sequences([args, *kwargs.values()])))
            if SymbolicUnion in operand_types or SymbolicNumber in operand_types:
                try:
                    with self:  # torch disables a mode inside its handler, but these calls need it again.
                        if has_selection:
                            return masked_indexing.apply_elementwise(func, *args, **kwargs)
                        if SymbolicUnion in operand_types:
                            return call_for_each_case(func, *args, **kwargs)
                        return lower_call(self._context, func, args=args, kwargs=kwargs)
                except Exception:
                    self.tracer.abort_tracing(f"passes a Python value that changes to {func.__name__}")
        if func is Tensor.__getitem__ and masked_indexing.is_mask_index(args[1]):
            return masked_indexing.select_masked(self._context.tracer, *args)
        if func is Tensor.__setitem__ and masked_indexing.is_mask_index(args[1]):
            return masked_indexing.assign_masked(self._context.tracer, *args)
        if func in (Tensor.__getitem__, Tensor.__setitem__) and self._exceeds_unroll_limit(args[0], args[1]):
            self.tracer.abort_tracing("loops over its envs, which would take minutes to compile")
        if has_selection:
            return masked_indexing.apply_elementwise(func, *args, **kwargs)
        if func is Tensor.__bool__ and self._is_dynamic_scalar(args[0]):
            return self._evaluate_condition(args[0])
        if func in _SCALAR_CONVERSIONS and self._is_dynamic_scalar(args[0]):
            return _SCALAR_CONVERSIONS[func](self._context.wrap_tensor(args[0]))
        return super().__torch_function__(func, types, args, kwargs)

    def _is_dynamic_scalar(self, tensor: Tensor) -> bool:
        return tensor.numel() == 1 and self.tracer.get_variability(tensor) == Variability.DYNAMIC

    def _exceeds_unroll_limit(self, tensor: Tensor, index: Any) -> bool:
        env_index = index[0] if isinstance(index, tuple) and index else index
        return isinstance(env_index, int) and env_index >= MAX_UNROLLED_ENVS and tensor.shape[:1] == (self._num_envs,)

    def _evaluate_condition(self, condition: Tensor) -> bool:
        """Handle `bool(condition)` in code that has not been rewritten."""
        frame = _find_evaluating_frame()
        if self._collision_test.intercept_condition(frame, condition):
            return True
        assertion = _find_running_assertion(frame)
        if assertion is not None:
            # In `assert a or b`, guards on each operand would be stricter than the assertion, so prefer a rewrite.
            is_compound = any(isinstance(node, ast.BoolOp) for node in ast.walk(assertion.test))
            is_scenario_code = frame is find_user_frame() and not is_simulator_namespace(frame.f_globals)
            if not (is_compound and is_scenario_code and self._context.request_rewrite(frame)):
                self.tracer.guard_host_read(condition, allow_dynamic=True)
                with self.tracer.pause_tracing():
                    return bool(condition)
        return bool(self._context.wrap_tensor(condition))


def _find_evaluating_frame() -> FrameType:
    """Return the frame that converts a tensor to `bool`."""
    frame = sys._getframe(1)
    while frame.f_back is not None and (
        get_file_owner(frame.f_code.co_filename) == "marl" or frame.f_code.co_name in _FORWARDING_FUNCTION_NAMES
    ):
        frame = frame.f_back
    return frame


def _find_running_assertion(frame: FrameType) -> ast.If | ast.Assert | None:
    """Return the `assert` or `if ...: raise` statement whose test `frame` is evaluating, if any."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    candidates = [
        statement
        for statement in _find_conditional_statements(source)
        if statement.lineno <= frame.f_lineno <= (statement.test.end_lineno or 0)
    ]
    # If two statements share the line, the line number does not determine which one is running.
    return candidates[0] if len(candidates) == 1 and ast_rewriter.is_assertion(candidates[0]) else None


@functools.lru_cache(maxsize=16)
def _find_conditional_statements(source: str) -> list[ast.If | ast.Assert]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.If | ast.Assert)]
    except SyntaxError:
        return []
