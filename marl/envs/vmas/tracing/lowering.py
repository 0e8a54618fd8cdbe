"""Passes symbolic numbers to torch functions as scalar tensors, with the type promotion of Python numbers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from marl.accelerate.backends.torch_internals import DisableTorchFunction, pytree
from marl.envs.vmas.tracing.symbolic import (
    SymbolicContext,
    SymbolicNumber,
    get_number_type,
    make_example_value,
    replace_operand,
    specialize_value,
)

_BINARY_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_ELEMENTWISE_NAMES = {
    *(prefix + name for name in _BINARY_OPERATORS for prefix in ("", "r", "i")),
    *("lt", "le", "gt", "ge", "eq", "ne", "less", "greater", "remainder", "fmod", "floor_divide", "true_divide"),
    *("clamp", "clip", "clamp_min", "clamp_max", "multiply", "divide", "where", "broadcast_tensors"),
}
_OPERAND_KEYWORDS = ("input", "other", "min", "max", "exponent")
_DEFAULT_DTYPES: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64}


def lower_call(
    context: SymbolicContext, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Trace `func(*args, **kwargs)`, where some arguments are symbolic numbers.

    Numbers that cannot become tensors, such as sizes, are specialized.
    """
    name = func.__name__.strip("_")
    if (name in ("tensor", "as_tensor") and len(args) == 1) or (name == "new_tensor" and len(args) == 2):
        with context.tracer.pause_tracing(), DisableTorchFunction():
            example = func(*pytree.tree_map(make_example_value, args), **kwargs)
        return _stack_nested_numbers(context, args[-1], example.dtype).clone()
    if name in ("full", "full_like", "new_full"):
        fill_value = kwargs.get("fill_value", args[-1] if args else None)
        if isinstance(fill_value, SymbolicNumber):
            args, kwargs = replace_operand((args, kwargs), fill_value, make_example_value(fill_value))
            return func(*args, **kwargs).copy_(fill_value.tensor)
    if func in (Tensor.uniform_, Tensor.normal_) and len(args) == 3 and not kwargs:
        tensor, low_or_mean, high_or_std = args
        scale = high_or_std - low_or_mean if func is Tensor.uniform_ else high_or_std
        return func(tensor).mul_(scale).add_(low_or_mean)
    if name in ("getitem", "setitem") and args[0].device.type == context.device.type:
        components = args[1] if isinstance(args[1], tuple) else (args[1],)
        if _has_one_symbolic_integer(components):
            return _index_symbolically(context, args[0], components, *args[2:])
    if name in ("setitem", "fill", "masked_fill") and isinstance(args[-1], SymbolicNumber):
        args = (*args[:-1], context.to_tensor(args[-1], args[0].dtype))
    elif name in _ELEMENTWISE_NAMES:
        args, kwargs = _lower_operands(context, args, kwargs, has_condition=func is torch.where)
    args, kwargs = pytree.tree_map(specialize_value, (args, kwargs))
    return func(*args, **kwargs)


def _has_one_symbolic_integer(components: tuple[Any, ...]) -> bool:
    """Return whether the components of an index are one symbolic integer and otherwise integers and slices."""
    others = [component for component in components if type(component) not in (int, slice)]
    return len(others) == 1 and isinstance(others[0], SymbolicNumber) and others[0].number_type is int


def _index_symbolically(
    context: SymbolicContext, tensor: Tensor, components: tuple[Any, ...], *assigned_value: Any
) -> Tensor | None:
    """Trace `tensor[components]`, or an assignment to it, as for a ring buffer that a step counter indexes."""
    symbol_index = next(index for index, component in enumerate(components) if type(component) is SymbolicNumber)
    leading_components = components[:symbol_index]
    view = tensor[(*leading_components, slice(None), *components[symbol_index + 1 :])]
    indexed_dim = sum(isinstance(component, slice) for component in leading_components)
    rows = view.movedim(indexed_dim, 0)
    row_index = components[symbol_index].tensor
    context.tracer.add_guard((row_index >= -len(rows)) & (row_index < len(rows)))
    row_index = (row_index % len(rows)).reshape(1)
    row = rows.index_select(0, row_index)[0]
    if not assigned_value:
        return context.tracer.mark_as_alias(row, tensor)
    row[...] = assigned_value[0]
    rows.index_copy_(0, row_index, row[None])
    return None


def _stack_nested_numbers(context: SymbolicContext, data: Any, dtype: torch.dtype) -> Tensor:
    """Trace `torch.tensor(data)` for nested lists of numbers and one-element tensors."""
    if isinstance(data, list | tuple):
        return torch.stack([_stack_nested_numbers(context, item, dtype) for item in data])
    return data.reshape(()).to(dtype) if isinstance(data, Tensor) else context.to_tensor(data, dtype)


def _lower_operands(
    context: SymbolicContext, args: tuple[Any, ...], kwargs: dict[str, Any], *, has_condition: bool
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Convert the numbers among the operands of an element-wise function to tensors of the result's dtype.

    With `has_condition`, the first argument does not affect that dtype.
    """
    operands = list(args[1:] if has_condition else args)
    operands += [kwargs[name] for name in _OPERAND_KEYWORDS if name in kwargs]
    tensor = next((operand for operand in operands if isinstance(operand, Tensor)), None)
    number_types = [number_type for number_type in map(get_number_type, operands) if number_type]
    if tensor is None:
        dtypes = [_DEFAULT_DTYPES.get(number_type, torch.get_default_dtype()) for number_type in number_types]
    else:
        dtypes = [torch.result_type(tensor, number_type(1)) for number_type in number_types]
    dtype = functools.reduce(torch.promote_types, dtypes, torch.bool)

    def lower_operand(operand: Any) -> Any:
        return context.to_tensor(operand, dtype) if get_number_type(operand) else operand

    lowered_kwargs = {
        name: lower_operand(value) if name in _OPERAND_KEYWORDS else value for name, value in kwargs.items()
    }
    return tuple(map(lower_operand, args)), lowered_kwargs
