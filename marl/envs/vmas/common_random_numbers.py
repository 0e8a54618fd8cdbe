"""Common random numbers for the blocks of one batch.

Common random numbers reduce the variance of a comparison: each alternative is evaluated with the same random samples,
so the noise that they share cancels in the differences. Cross-play evaluates many matchups in one batch of envs, as
consecutive blocks of `period` envs. `CommonRandomNumbers` gives every block the same samples:

    batch_size=6, period=3:    torch.rand(6) -> [a, b, c, a, b, c], where torch.rand(3) would return [a, b, c]
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from marl.accelerate.backends.torch_internals import OpOverload, TorchDispatchMode, get_schema
from marl.accelerate.tracer import find_tensors


class CommonRandomNumbers(TorchDispatchMode):
    """A context manager in which torch's random operations give row `i` the random numbers of row `i % period`.

    The batch axis of an operation is the first axis of size `batch_size`. An operation without one is not changed.

    The generator advances as it would for a batch of `period` rows. The results therefore equal those of that smaller
    batch, also for a value that is sampled once for all rows and for rejection sampling.

    Args:
        batch_size: The number of rows in the batch.
        period: The number of rows in one block.
        device: The device whose default generator the operations use.

    Attributes:
        has_sampled: Whether a random operation ran in the latest `with` block.
    """

    def __init__(self, batch_size: int, period: int, device: torch.device) -> None:
        super().__init__()
        self._batch_size = batch_size
        self._period = period
        self._default_generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        self.has_sampled = False

    def __enter__(self) -> Self:
        self.has_sampled = False
        return super().__enter__()

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if not is_random or len(get_schema(func).returns) != 1 or "out" in kwargs:
            return func(*args, **kwargs)
        self.has_sampled = True
        batch_axis = next((axis for axis in map(self._find_batch_axis, args) if axis is not None), None)
        if batch_axis is None:
            return func(*args, **kwargs)

        # The first argument of `uniform_` or `rand_like` only gives the shape. Any other tensor is a parameter of the
        # distribution, such as probabilities or means. Those may differ between blocks, so each block is then sampled
        # separately, from the same generator state. Otherwise the first block is sampled, and repeated.
        is_in_place = get_schema(func).is_mutable
        has_shape_argument = is_in_place or func.overloadpacket.__name__.endswith("_like")
        has_tensor_parameters = bool(find_tensors(args[1:] if has_shape_argument else args))
        block_starts = range(0, self._batch_size, self._period) if has_tensor_parameters else [0]

        generator = kwargs.get("generator") or self._default_generator
        generator_state = generator.get_state()
        block_samples = []
        for start in block_starts:
            generator.set_state(generator_state)
            block_args = [self._select_block(argument, start) for argument in args]
            block_samples.append(func(*block_args, **kwargs))
        samples = torch.cat(block_samples, dim=batch_axis)
        samples = _select_cyclically(samples, axis=batch_axis, start=0, length=self._batch_size)
        return args[0].copy_(samples) if is_in_place else samples

    def _find_batch_axis(self, argument: object) -> int | None:
        """Return the batch axis of a tensor or of a shape, or None for any other `argument`."""
        shape = argument.shape if isinstance(argument, Tensor) else argument
        if isinstance(shape, list | tuple) and self._batch_size in shape:
            return shape.index(self._batch_size)
        return None

    def _select_block(self, argument: Any, start: int) -> Any:
        """Return `argument`, if it is a batched tensor or shape, for the block of rows that begins at `start`."""
        axis = self._find_batch_axis(argument)
        if axis is None:
            return argument
        if isinstance(argument, Tensor):
            return _select_cyclically(argument, axis=axis, start=start, length=self._period)
        return [*argument[:axis], self._period, *argument[axis + 1 :]]


def _select_cyclically(tensor: Tensor, *, axis: int, start: int, length: int) -> Tensor:
    """Return `length` entries along `axis` from index `start`, with indices taken modulo the size of the axis."""
    indices = torch.arange(start, start + length, device=tensor.device) % tensor.shape[axis]
    return tensor.index_select(axis, indices)
