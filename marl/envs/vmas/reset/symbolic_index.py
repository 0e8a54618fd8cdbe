"""The symbolic `env_index` with which the equivalence proof runs a one-env reset."""

from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from marl.accelerate.tracer import find_tensors
from marl.envs.vmas.reset.dependency_labels import UNKNOWN, get_expressions, get_owners

if TYPE_CHECKING:
    from marl.envs.vmas.reset.dependency_tracker import DependencyTracker


class SymbolicIndex:
    """An `env_index` whose value Python code cannot read, so that the tracked operations are the same for every env.

    It supports indexing a tensor, adding an int, and comparisons that have the same result for every env. Any other
    use makes `tracker` reject the reset.

    Args:
        tracker: The tracker of the one-env reset. Its `env_index` is the concrete value.
        offset: The int that has been added, as in the stop of `env_index : env_index + 1`.
    """

    def __init__(self, tracker: "DependencyTracker", offset: int = 0) -> None:
        self._tracker = tracker
        self.offset = offset

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(env_index, int)` true."""
        return int

    def _reject_use(self, *_: object) -> NoReturn:
        self._tracker.reject_reset("uses the value of env_index")

    __index__ = __int__ = __float__ = __bool__ = __hash__ = __format__ = __repr__ = _reject_use
    __sub__ = __mul__ = __rmul__ = __mod__ = __floordiv__ = __truediv__ = _reject_use

    def __add__(self, other: object) -> "SymbolicIndex":
        if type(other) is not int:
            self._reject_use()
        return SymbolicIndex(self._tracker, self.offset + other)

    def _compare_for_all_envs(self, method_name: str, other: object) -> bool:
        if type(other) is not int:
            self._reject_use()
        outcomes = {getattr(index + self.offset, method_name)(other) for index in range(self._tracker.num_envs)}
        if len(outcomes) > 1:
            self._reject_use()
        return outcomes.pop()

    def __eq__(self, other: object) -> bool:
        return other is not None and self._compare_for_all_envs("__eq__", other)

    def __lt__(self, other: object) -> bool:
        return self._compare_for_all_envs("__lt__", other)

    def __ge__(self, other: object) -> bool:
        return self._compare_for_all_envs("__ge__", other)


def resolve_symbolic_index(tracker: "DependencyTracker", tensor: Tensor, index: Any, *, is_read: bool) -> Any:
    """Return the `index` of `tensor[index]` with each `SymbolicIndex` replaced by `tracker.env_index`.

    The reset is rejected if a `SymbolicIndex` indexes any axis but the env axis, or if `is_read` and the result would
    differ by env.
    """
    axis_indices = list(index) if isinstance(index, tuple) else [index]
    for axis, axis_index in enumerate(axis_indices):
        if isinstance(axis_index, list):
            tracker.check_python_access(find_tensors(axis_index))
        concrete_index = _resolve_axis_index(axis_index, env_index=tracker.env_index or 0)
        if concrete_index is None:
            continue
        # After `...`, None or an advanced index, the position in the tuple need not be the tensor's axis.
        is_axis_known = all(type(earlier) in (int, slice) for earlier in axis_indices[:axis])
        if not is_axis_known or tensor.shape[axis] != tracker.num_envs:
            tracker.reject_reset("uses env_index on an axis that is not the env axis")
        if is_read:
            _check_rows_have_equal_expressions(tracker, tensor, axis)
        axis_indices[axis] = concrete_index
    return tuple(axis_indices) if isinstance(index, tuple) else axis_indices[0]


def _resolve_axis_index(axis_index: object, env_index: int) -> int | list[int] | slice | None:
    """Return the concrete form of `i`, `[i]` or `i : i + 1` for a symbolic `i`, or None for any other `axis_index`."""
    if _get_offset(axis_index) == 0:
        return env_index
    if isinstance(axis_index, list) and list(map(_get_offset, axis_index)) == [0]:
        return [env_index]
    if isinstance(axis_index, slice):
        offsets = (_get_offset(axis_index.start), _get_offset(axis_index.stop))
        if offsets == (0, 1) and axis_index.step is None:
            return slice(env_index, env_index + 1)
    return None


def _get_offset(value: object) -> int | None:
    return value.offset if type(value) is SymbolicIndex else None


def _check_rows_have_equal_expressions(tracker: "DependencyTracker", tensor: Tensor, axis: int) -> None:
    """Reject a lookup in a table such as `torch.arange(batch_dim)`, which would reveal the value of `env_index`."""
    with tracker.pause_tracking():
        rows = tracker.get_labels(tensor).movedim(axis, 0)
        other_rows = rows[torch.arange(tracker.num_envs) != tracker.env_index]
        expressions = get_expressions(other_rows).masked_fill(get_owners(other_rows) == UNKNOWN, 0)
        if not (expressions == expressions[:1]).all():
            tracker.reject_reset("uses the value of env_index")
