"""Propagates the labels of `dependency_labels` through the tensor operations of a reset."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from vmas.simulator.core import World
from vmas.simulator.utils import ScenarioUtils

from marl.accelerate.backends.torch_internals import (
    UNSAFE_VIEW,
    DisableTorchFunction,
    OpOverload,
    TorchDispatchMode,
    get_schema,
    get_storage_id,
    pytree,
)
from marl.accelerate.stack_frames import get_current_location
from marl.accelerate.tracer import find_mutated_tensors, find_tensors
from marl.envs.vmas.reset.dependency_labels import (
    FIRST_ENV,
    LITERAL,
    UNKNOWN,
    combine_labels,
    get_owners,
    label_env_rows,
    label_literals,
    label_symbols,
    reduce_labels,
)
from marl.envs.vmas.reset.symbolic_index import resolve_symbolic_index

Arguments = dict[str, Any]
"""The arguments of an ATen operator, by the parameter names of its schema."""

# The names of ATen operators, without the trailing underscore of their in-place variants.
_COPY_OPERATORS = {"clone", "_to_copy", "copy", "fill", "lift_fresh_copy"}
_REARRANGING_OPERATORS = {"cat", "stack", "repeat", "flip", "roll", "unbind_copy"}
_INDEXING_OPERATORS = {"index", "index_put", "index_select", "gather"}
_AXIS_OPERATORS = {
    *("sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all", "std", "var"),
    *("linalg_vector_norm", "norm", "logsumexp", "sort", "topk", "cumsum", "_softmax", "linalg_cross"),
}
"""Each output element may depend on all input elements along the axes in the argument `dim`."""
_ELEMENTWISE_SAMPLERS = {"uniform", "normal", "rand", "randn", "randint", "random", "exponential", "bernoulli"}
"""The random operators whose output elements are independent."""

_LAYOUT_PARAMETERS = {"size", "dtype", "layout", "device", "pin_memory", "memory_format", "dim", "keepdim"}
"""They may differ between a full reset and a one-env reset that compute the same expression for each element."""
_METADATA_ACCESSORS = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "__hash__"),
    *("dtype", "type", "device", "layout", "requires_grad", "is_floating_point", "is_cuda", "is_cpu"),
}
"""The attributes and methods of a tensor that return a Python value without reading its elements."""


class NotEquivalentError(Exception):
    """A row of a full reset cannot replace a one-env reset. The message gives the source line and the reason."""


class DependencyTracker(TorchDispatchMode):
    """Labels every tensor element that the code inside `track_operations` computes.

    Code that reads any value but a literal into Python is rejected. Its control flow therefore cannot depend on the
    state or on random samples, and every run performs the same operations as the tracked one.

    Args:
        num_envs: The batch size of the simulator.
        env_index: The env that is being reset, or None for a full reset.
        full_reset_shapes: For a one-env reset, the `sample_shapes` of the full reset. The random samples of the two
            resets are paired in execution order.

    Attributes:
        sample_shapes: The shape of each random sample so far.
        read_storage_ids: The storages whose values some operation has read.
    """

    def __init__(self, num_envs: int, env_index: int | None, full_reset_shapes: Sequence[torch.Size] = ()) -> None:
        super().__init__()
        self.num_envs = num_envs
        self.env_index = env_index
        self.sample_shapes: list[torch.Size] = []
        self.read_storage_ids: set[int] = set()
        self._full_reset_shapes = full_reset_shapes
        self._labels_by_storage = WeakIdKeyDictionary()
        self._is_paused = False
        self._error: NotEquivalentError | None = None

    def reject_reset(self, reason: str) -> NoReturn:
        """Raise `NotEquivalentError`. `track_operations` raises it again if the tracked code catches it."""
        self._error = self._error or NotEquivalentError(f"{get_current_location()} {reason}")
        raise self._error

    @contextmanager
    def track_operations(self) -> Iterator[None]:
        """Label the results of the tensor operations in the block. All their inputs must have labels."""
        original_sampler = vars(ScenarioUtils)["find_random_pos_for_entity"]
        ScenarioUtils.find_random_pos_for_entity = staticmethod(self._wrap_position_sampler(original_sampler.__func__))
        try:
            with _PythonAccessMonitor(self), self:
                yield
        finally:
            ScenarioUtils.find_random_pos_for_entity = original_sampler
        if self._error is not None:
            raise self._error

    @contextmanager
    def pause_tracking(self) -> Iterator[None]:
        """Run the block untracked, as the operations on the labels themselves must be."""
        was_paused = self._is_paused
        self._is_paused = True
        try:
            with DisableTorchFunction():
                yield
        finally:
            self._is_paused = was_paused

    def add_storage(self, tensor: Tensor, name: object, owner: int) -> None:
        """Label each element in the storage of `tensor` with a distinct symbol, derived from `name`, and `owner`."""
        storage = tensor.untyped_storage()
        element_count = storage.nbytes() // tensor.element_size()
        self._labels_by_storage[storage] = label_symbols(name, shape=[element_count], owner=owner)

    def get_labels(self, tensor: Tensor) -> Tensor:
        """Return a writable view with the shape of `tensor`. Labels belong to storages, so aliases share them."""
        storage = tensor.untyped_storage()
        storage_labels = self._labels_by_storage.get(storage)
        if storage_labels is None or len(storage_labels) * tensor.element_size() != storage.nbytes():
            self.reject_reset("uses a tensor that neither the scenario nor its globals hold")
        return storage_labels.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def check_python_access(self, tensors: Sequence[Tensor]) -> None:
        """Reject the reset unless `tensors`, whose values Python code reads, are literals."""
        with self.pause_tracking():
            if not all(map(self._is_literal, tensors)):
                self.reject_reset("reads a tensor's value into Python")

    def _is_literal(self, tensor: Tensor) -> bool:
        return bool((get_owners(self.get_labels(tensor)) == LITERAL).all())

    def _set_labels(self, tensor: Tensor, labels: Tensor) -> None:
        """Elements with the owner `LITERAL` are labelled by their values, however they were computed."""
        storage = tensor.untyped_storage()
        if storage not in self._labels_by_storage:
            if tensor.is_contiguous() and tensor.nbytes == storage.nbytes():  # All labels are overwritten below.
                self._labels_by_storage[storage] = torch.empty(tensor.numel(), dtype=torch.int64)
            else:
                self.add_storage(tensor, name="uninitialized", owner=UNKNOWN)
        is_literal = get_owners(labels) == LITERAL
        if is_literal.any():
            labels = torch.where(is_literal, label_literals(tensor), labels)
        self.get_labels(tensor).copy_(labels.clone())

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_paused or _shares_input_labels(func):
            return func(*args, **kwargs)
        with self.pause_tracking():
            arguments = _bind_read_arguments(func, args, kwargs)
            inputs = find_tensors(arguments)
            self.read_storage_ids.update(map(get_storage_id, inputs))
            is_random = _is_random(func)
            is_literal = not is_random and all(map(self._is_literal, inputs))
            result = func(*args, **kwargs)
            outputs = find_mutated_tensors(func, args, kwargs) or find_tensors(result)
            if not outputs and not is_literal:
                self.reject_reset("reads a tensor's value into Python")
            name = _get_operator_name(func)
            for output_index, output in enumerate(outputs):
                if "empty" in name:
                    labels = torch.tensor(UNKNOWN)
                elif is_literal:
                    labels = torch.tensor(LITERAL)
                elif is_random:
                    labels = self._label_random_output(name.removesuffix("_like"), arguments, output)
                else:
                    labels = self._label_output(func, arguments, output=output, output_index=output_index)
                self._set_labels(output, labels)
        return result

    def _label_output(self, func: OpOverload, arguments: Arguments, *, output: Tensor, output_index: int) -> Tensor:
        """Return the labels of one output of a deterministic operator, or reject an operator that has no rule."""
        name = _get_operator_name(func)
        inputs = find_tensors(arguments)
        operands = list(map(self.get_labels, inputs))
        operation = (name, output_index, output.dtype, _get_scalar_arguments(arguments))
        if name in _COPY_OPERATORS:
            return operands[0] if inputs[0].dtype == output.dtype else combine_labels(output.dtype, operands)
        if name == "where":
            return self._label_selection(condition=inputs[0], if_true=operands[1], if_false=operands[2])
        if name == "masked_fill":
            has_tensor_value = len(inputs) > 2
            value_labels = operands[2] if has_tensor_value else label_literals(output.new_tensor(arguments["value"]))
            return self._label_selection(condition=inputs[1], if_true=value_labels, if_false=operands[0])
        if name in _REARRANGING_OPERATORS:
            return func(*pytree.tree_map_only(Tensor, self.get_labels, list(arguments.values())))
        if name in _INDEXING_OPERATORS:
            return self._label_indexing(func, arguments)
        if torch.Tag.pointwise in func.tags or name in ("floor_divide", "rsub"):
            return combine_labels(operation, operands)
        if name in _AXIS_OPERATORS:
            dim = arguments.get("dim")
            axes = [dim] if isinstance(dim, int) else dim or range(inputs[0].ndim)
            reduced = combine_labels(name, [reduce_labels(operation, operand, axes) for operand in operands])
            if reduced.numel() == output.numel():
                return reduced.view(output.shape)
            # An operator such as `sort` keeps the axes. Its outputs along them are distinguished by their indices.
            index_shape = [size if reduced.shape[axis] == 1 else 1 for axis, size in enumerate(output.shape)]
            return combine_labels(name, [reduced, label_symbols("output index", index_shape, owner=LITERAL)])
        if name in ("mm", "bmm", "_cdist_forward"):
            second_operand = operands[1].mT if name == "_cdist_forward" else operands[1]
            row_labels = reduce_labels(name, operands[0], axes=[-1])
            column_labels = reduce_labels(name, second_operand, axes=[-2])
            return combine_labels(operation, [row_labels, column_labels])
        return self.reject_reset(f"calls {name}, whose dependencies are not tracked")

    def _label_selection(self, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
        """Return the labels of `torch.where`, for the values of `condition` and the labels of the two alternatives.

        Where the condition is a literal, the result depends only on the selected alternative.
        """
        condition_labels = self.get_labels(condition)
        return torch.where(
            get_owners(condition_labels) == LITERAL,
            torch.where(condition.cpu(), if_true, if_false),
            combine_labels("where", [condition_labels, if_true, if_false]),
        )

    def _label_indexing(self, func: OpOverload, arguments: Arguments) -> Tensor:
        name = _get_operator_name(func)
        source_labels = self.get_labels(arguments["self"])
        indices = arguments.get("indices") or [arguments["index"]]
        accumulates = arguments.get("accumulate")
        if not accumulates and all(map(self._is_literal, find_tensors(indices))):
            # The indices are constants, so the operator rearranges the labels as it does the values.
            label_arguments = pytree.tree_map_only(Tensor, Tensor.cpu, arguments | {"self": source_labels.clone()})
            if name == "index_put":
                label_arguments["values"] = self.get_labels(arguments["values"])
            return func(**label_arguments)

        # The result of a lookup depends on its index, and on every element that the index could select.
        index = indices[0]
        if name == "gather":
            table_labels = reduce_labels(name, source_labels, axes=[arguments["dim"]])
            return combine_labels(name, [table_labels, self.get_labels(index)])
        if len(indices) == 1 and not accumulates:
            is_mask = index.dtype == torch.bool
            trailing_axis_count = source_labels.ndim - (index.ndim if is_mask else 1)
            if name == "index" and not is_mask:
                index_labels = self.get_labels(index).reshape((*index.shape, *[1] * trailing_axis_count))
                return combine_labels(name, [reduce_labels(name, source_labels, axes=[0])[0], index_labels])
            if name == "index_put" and is_mask and arguments["values"].ndim == 0:
                # `tensor[mask] = scalar` is a `torch.where`.
                mask = index[(..., *[None] * trailing_axis_count)]
                value_labels = self.get_labels(arguments["values"])
                return self._label_selection(condition=mask, if_true=value_labels, if_false=source_labels)
        return self.reject_reset("indexes a tensor with values that are not known in advance")

    def _label_random_output(self, name: str, arguments: Arguments, output: Tensor) -> Tensor:
        if arguments.get("generator") is not None:
            self.reject_reset("samples from a torch.Generator of its own")
        if name not in _ELEMENTWISE_SAMPLERS:
            self.reject_reset(f"samples with {name}, whose dependencies are not tracked")
        operands = [self._label_next_sample(output.shape), *map(self.get_labels, find_tensors(arguments))]
        return combine_labels((name, output.dtype, _get_scalar_arguments(arguments)), operands)

    def _label_next_sample(self, shape: torch.Size) -> Tensor:
        """Return symbols for the random numbers of the next sample, which are equal in the two resets for one env."""
        sample_index = len(self.sample_shapes)
        self.sample_shapes.append(shape)
        name = f"sample {sample_index}"
        if self.env_index is None:
            if self.num_envs not in shape:
                self.reject_reset("samples one value for all envs in a full reset")
            return label_env_rows(name, shape, env_axis=shape.index(self.num_envs))
        full_shape = self._full_reset_shapes[sample_index] if sample_index < len(self._full_reset_shapes) else None
        if full_shape == shape:  # The one-env reset samples for all envs, and will select its row.
            return label_env_rows(name, shape, env_axis=shape.index(self.num_envs))
        if full_shape is None or full_shape.numel() != shape.numel() * self.num_envs:
            self.reject_reset("samples a value that the full reset does not sample")
        return label_symbols(name, shape, owner=FIRST_ENV + self.env_index)

    def _wrap_position_sampler(self, original_sampler: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Return a version of VMAS's `find_random_pos_for_entity` that is tracked as a single random operation.

        Its rejection sampling reads tensors into Python, but each env's result depends only on that env's
        `occupied_positions`.
        """

        def sample_position(
            occupied_positions: Tensor,
            env_index: object,
            world: World,
            min_dist_between_entities: float,
            x_bounds: Sequence[float],
            y_bounds: Sequence[float],
            disable_warn: bool = False,
        ) -> Tensor:
            limits = [min_dist_between_entities, *x_bounds, *y_bounds]
            self.check_python_access(find_tensors(limits))
            with self.pause_tracking():
                positions = original_sampler(
                    occupied_positions, env_index, world, min_dist_between_entities, x_bounds, y_bounds, disable_warn
                )
                self.read_storage_ids.add(get_storage_id(occupied_positions))
                occupied_labels = reduce_labels("occupied", self.get_labels(occupied_positions), axes=[-2, -1])
                operands = [self._label_next_sample(positions.shape), occupied_labels]
                self._set_labels(positions, combine_labels(list(map(float, limits)), operands))
            return positions

        return sample_position


def _get_operator_name(func: OpOverload) -> str:
    return func.overloadpacket.__name__.removesuffix("_")


def _is_random(func: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags


def _shares_input_labels(func: OpOverload) -> bool:
    """Return whether `func` returns a view. `lift_fresh` is declared as one, but introduces a new constant."""
    is_view = func.is_view or torch.Tag.inplace_view in func.tags or func is UNSAFE_VIEW
    return is_view and func is not torch.ops.aten.lift_fresh.default


def _bind_read_arguments(func: OpOverload, args: Sequence[Any], kwargs: Arguments) -> Arguments:
    """Return the arguments of a call, with defaults, and without `self` if the operator does not read its values."""
    schema = get_schema(func)
    arguments = {parameter.name: parameter.default_value for parameter in schema.arguments}
    arguments |= dict(zip(arguments, args, strict=False)) | kwargs
    name = _get_operator_name(func)
    is_factory = name.endswith("_like") or name.startswith("new_") or name == "lift_fresh"
    is_overwrite = name in ("zero", "copy", "fill") or (_is_random(func) and schema.is_mutable)
    if is_factory or is_overwrite:
        arguments.pop("self", None)
    return arguments


def _get_scalar_arguments(arguments: Arguments) -> list[tuple[str, Any]]:
    """Return the arguments that are part of an operator's expression, other than tensors."""
    return [
        (name, value)
        for name, value in arguments.items()
        if name not in _LAYOUT_PARAMETERS and value is not None and not find_tensors(value)
    ]


class _PythonAccessMonitor(TorchFunctionMode):
    """Resolves a `SymbolicIndex`, and checks the calls that pass values to Python without an ATen operation."""

    def __init__(self, tracker: DependencyTracker) -> None:
        super().__init__()
        self._tracker = tracker

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_attribute_access = func.__name__ == "__get__"
        name = getattr(func.__self__, "__name__", "") if is_attribute_access else func.__name__
        if name in ("__getitem__", "__setitem__"):
            index = resolve_symbolic_index(self._tracker, args[0], args[1], is_read=name == "__getitem__")
            args = (args[0], index, *args[2:])
        if name in ("tensor", "as_tensor", "asarray", "new_tensor", "__setitem__"):
            # torch converts a list of tensors by reading each one.
            values = list(args[2:]) if name == "__setitem__" else [*args, *kwargs.values()]
            sequences = [value for value in values if isinstance(value, list | tuple)]
            self._tracker.check_python_access(find_tensors(sequences))
        if name in ("numpy", "__array__", "__set__"):
            self._tracker.reject_reset("accesses a tensor's memory directly")
        result = func(*args, **kwargs)
        has_result = result is not None and result is not NotImplemented
        if has_result and name not in _METADATA_ACCESSORS and not find_tensors(result):
            self._tracker.check_python_access(find_tensors([args, kwargs]))
        return result
