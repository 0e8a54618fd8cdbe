"""Boolean-mask indexing with static shapes.

The shape of `x[mask]` depends on data, which a graph cannot represent. While tracing, the expression returns a
`MaskedSelection`: all of `x`, with the mask attached. Element-wise operations preserve that representation,
`y[mask] = ...` becomes `torch.where`, and every other use aborts the trace.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from marl.accelerate.tracer import Tracer
from marl.code_origin import get_file_owner
from marl.envs.vmas.tracing.predication import PredicatedTracer

_BINARY_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor")
_ELEMENTWISE_NAMES = {
    *(f"__{prefix}{name}__" for name in _BINARY_OPERATORS for prefix in ("", "r")),
    *(f"__{name}__" for name in ("neg", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne")),
    *("add", "sub", "mul", "div", "pow", "neg", "abs", "sign", "sqrt", "square", "exp", "log", "sin", "cos", "tanh"),
    *("clamp", "clip", "minimum", "maximum", "clone", "float", "int", "long", "bool", "logical_not"),
}


class MaskedSelection:
    """Represents `unmasked[mask]` while tracing.

    Its own attributes are private, so that every public name is looked up as a method of `Tensor`.

    Args:
        tracer: The tracer that an unsupported use aborts.
        unmasked: `[*mask_shape, *item_shape]`.
        mask: `[*mask_shape]`, bool.
    """

    def __init__(self, tracer: Tracer, unmasked: Tensor, mask: Tensor) -> None:
        self._tracer = tracer
        self._unmasked = unmasked
        self._mask = mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> "MaskedSelection":
        return apply_elementwise(func, *args, **kwargs or {})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Abort on a type test, which would be true for a tensor. `isinstance` reads this before it returns False."""
        caller = sys._getframe(1).f_code
        is_user_test = get_file_owner(caller.co_filename) == "user" and "isinstance" in caller.co_names
        if caller.co_name == "is_tensor" or is_user_test:
            self._tracer.abort_tracing("tests the type of a masked selection")
        return MaskedSelection

    def __getattr__(self, name: str) -> Callable[..., "MaskedSelection"]:
        if name not in _ELEMENTWISE_NAMES:
            self._abort_tracing(f"uses {name} on")
        return functools.partial(apply_elementwise, getattr(Tensor, name), self)

    def __setitem__(self, index: Any, value: Any) -> None:
        """Assign a number to the same part of every item. A selection is a copy, so its source does not change."""
        first_index, *item_indices = index if isinstance(index, tuple) else (index,)
        is_basic_index = all(isinstance(component, int | slice) for component in (first_index, *item_indices))
        if not (is_basic_index and isinstance(value, int | float)) or first_index != slice(None):
            self._abort_tracing("writes into part of")
        self._unmasked[_index_items(self._mask, item_indices)] = value

    def squeeze(self, dim: int | None = None) -> "MaskedSelection":
        unmasked = self._unmasked.squeeze(self._to_unmasked_dim(dim, added_dim_count=0))
        return MaskedSelection(self._tracer, unmasked, self._mask)

    def unsqueeze(self, dim: int) -> "MaskedSelection":
        unmasked = self._unmasked.unsqueeze(self._to_unmasked_dim(dim, added_dim_count=1))
        return MaskedSelection(self._tracer, unmasked, self._mask)

    def _abort_tracing(self, action: str) -> NoReturn:
        self._tracer.abort_tracing(f"{action} a masked selection, whose size depends on data")

    def _get_ndim(self) -> int:
        """Return the number of dimensions that the selection has in eager execution."""
        return self._unmasked.ndim - self._mask.ndim + 1

    def _to_unmasked_dim(self, dim: int | None, added_dim_count: int) -> int:
        """Convert a dimension of the selection, other than the first, to one of the unmasked tensor."""
        ndim = self._get_ndim() + added_dim_count
        if dim is None or not 0 < abs(dim) < ndim:
            self._abort_tracing("reshapes the first axis of")
        return dim % ndim + self._mask.ndim - 1

    def _apply_in_place(self, func: Callable[..., Tensor], other: Any) -> Self:
        self._unmasked.copy_(apply_elementwise(func, self, other)._unmasked)
        return self

    def _to_unmasked_operand(self, operand: Any) -> Any:
        """Convert an operand of the selection to one of the unmasked tensor."""
        ndim = self._get_ndim()
        if isinstance(operand, MaskedSelection):
            if operand._mask.shape != self._mask.shape or operand._unmasked.ndim != self._unmasked.ndim:
                self._tracer.abort_tracing("combines masked selections of different shapes")
            if operand._mask is not self._mask:
                self._tracer.add_guard(operand._mask == self._mask)
            return operand._unmasked
        if isinstance(operand, Tensor) and operand.ndim >= ndim and (operand.ndim > ndim or len(operand) != 1):
            self._tracer.abort_tracing("combines a masked selection with a tensor that has to match its size")
        return operand


def _define_operators() -> None:
    """Define the special methods of `MaskedSelection`, since Python does not look them up through `__getattr__`."""

    def make_forwarding_method(name: str) -> Callable[..., Any]:
        return lambda selection, *args: selection.__getattr__(name)(*args)

    def make_in_place_method(name: str) -> Callable[..., Any]:
        return lambda selection, other: selection._apply_in_place(getattr(Tensor, f"__{name}__"), other)

    supported_names = [name for name in _ELEMENTWISE_NAMES if name.startswith("__")]
    for name in (*supported_names, "__len__", "__bool__", "__getitem__"):
        setattr(MaskedSelection, name, make_forwarding_method(name))
    for name in _BINARY_OPERATORS:
        setattr(MaskedSelection, f"__i{name}__", make_in_place_method(name))


_define_operators()


def apply_elementwise(func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> MaskedSelection:
    """Call the element-wise torch function `func`, of which at least one operand is a `MaskedSelection`."""
    operands = flatten_sequences([*args, *kwargs.values()])
    selection = next(operand for operand in operands if isinstance(operand, MaskedSelection))
    if func.__name__ not in _ELEMENTWISE_NAMES | {"__rdiv__"}:
        selection._abort_tracing(f"uses {func.__name__} on")
    unmasked_args = [selection._to_unmasked_operand(operand) for operand in args]
    unmasked_kwargs = {name: selection._to_unmasked_operand(operand) for name, operand in kwargs.items()}
    return MaskedSelection(selection._tracer, func(*unmasked_args, **unmasked_kwargs), selection._mask)


def flatten_sequences(value: Any) -> list[Any]:
    """Return the leaves of nested lists and tuples."""
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flatten_sequences(item)]
    return [value]


def is_mask_index(index: Any) -> bool:
    """Return whether `index` is a boolean mask, alone or followed by integers, slices and `...`."""
    mask, *item_indices = index if isinstance(index, tuple) and index else (index,)
    is_mask = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.ndim > 0
    return is_mask and all(isinstance(component, int | slice) or component is Ellipsis for component in item_indices)


def select_masked(tracer: PredicatedTracer, tensor: Tensor, index: Any) -> MaskedSelection:
    """Trace `tensor[index]` for an index that satisfies `is_mask_index`."""
    view, mask = _split_index(tensor, index)
    return MaskedSelection(tracer, view.clone(), tracer.freeze_tensor(mask))


def assign_masked(tracer: PredicatedTracer, tensor: Tensor, index: Any, value: Any) -> None:
    """Trace `tensor[index] = value` for an index that satisfies `is_mask_index`."""
    view, mask = _split_index(tensor, index)
    value = MaskedSelection(tracer, view, tracer.freeze_tensor(mask))._to_unmasked_operand(value)
    if not isinstance(value, Tensor):
        value = torch.tensor(value, device=view.device)
    value = value.to(view.dtype)
    broadcast_mask = mask.reshape(*mask.shape, *[1] * (view.ndim - mask.ndim))
    view.copy_(torch.where(broadcast_mask, value, view))


def _split_index(tensor: Tensor, index: Any) -> tuple[Tensor, Tensor]:
    """Return the view of `tensor` that the components of `index` after the mask select, and the mask."""
    mask, *item_indices = index if isinstance(index, tuple) else (index,)
    if mask.shape != tensor.shape[: mask.ndim]:
        raise IndexError(f"a mask of shape {list(mask.shape)} cannot index a tensor of shape {list(tensor.shape)}")
    return tensor[_index_items(mask, item_indices)], mask


def _index_items(mask: Tensor, item_indices: list[Any]) -> tuple[Any, ...]:
    """Return an index that keeps all the dimensions of `mask` and applies `item_indices` to those after them."""
    return (*[slice(None)] * mask.ndim, *item_indices)
