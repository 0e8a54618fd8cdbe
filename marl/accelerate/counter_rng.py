"""Counter-based random numbers: each is a hash of a key tensor and of its own index in the call.

They are ordinary tensor arithmetic, so they fuse into compiled kernels, and a vectorised graph gives each member of a
population the numbers that it would get alone.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from marl.accelerate.backends.torch_internals import TorchDispatchMode

aten = torch.ops.aten
_WORD_MASK = 2**32 - 1
_KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
"""Each call adds these odd numbers to the key's two words: the fractional parts of the golden ratio and of sqrt(3)."""
_HASH_ROUNDS = ((16, 0x21F0AAAD), (15, 0x735A2D97))
"""The shifts and multipliers of a low-bias 32-bit integer hash, found by C. Wellons's Hash Prospector project.

Each multiplier is below 2**31, so no product overflows int64.
"""
_FINAL_SHIFT = 15
_MANTISSA_BITS = 24


@contextmanager
def use_counter_rng(key: Tensor | None) -> Iterator[None]:
    """Derive the samples of torch's common random operations in the `with` block from `key`, and then advance `key`.

    Other operations, such as `multinomial`, still use torch's generator.

    Args:
        key: Two integers below 2**32, as int64. With None, nothing changes.
    """
    if key is None:
        yield
        return
    with _CounterRngMode(key) as mode:
        yield
    if mode.used_count:
        key.copy_((key + torch.tensor(_KEY_INCREMENTS, device=key.device)) & _WORD_MASK)


def _hash_words(words: Tensor) -> Tensor:
    """A bijection of 32-bit integers, which are stored as int64."""
    for shift, multiplier in _HASH_ROUNDS:
        words = ((words ^ words.bitwise_right_shift(shift)) * multiplier) & _WORD_MASK
    return words ^ words.bitwise_right_shift(_FINAL_SHIFT)


class _CounterRngMode(TorchDispatchMode):
    def __init__(self, key: Tensor) -> None:
        super().__init__()
        self._key = key
        self.used_count = 0
        self._samplers: dict[object, Callable[..., Any]] = {
            aten.rand: self._sample_rand,
            aten.randn: self._sample_randn,
            aten.randint: self._sample_randint,
            aten.rand_like: _make_like_sampler(self._sample_rand),
            aten.randn_like: _make_like_sampler(self._sample_randn),
            aten.uniform_: self._fill_uniform,
            aten.normal_: self._fill_normal,
            aten.exponential_: self._fill_exponential,
            aten.bernoulli_: self._fill_bernoulli,
            aten.bernoulli.default: lambda p: self._fill_bernoulli(torch.empty_like(p), p),
            aten.normal.Tensor_Tensor: self._sample_normal,
            aten.normal.Tensor_float: self._sample_normal,
            aten.normal.float_Tensor: self._sample_normal,
            aten.native_dropout: self._apply_dropout,
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        sampler = self._samplers.get(func) or self._samplers.get(func.overloadpacket)
        if sampler is None or kwargs.get("generator") is not None or "out" in kwargs:
            return func(*args, **kwargs)
        input_device = next((argument.device for argument in args if isinstance(argument, Tensor)), "cpu")
        if torch.device(kwargs.get("device") or input_device).type != self._key.device.type:
            return func(*args, **kwargs)
        return sampler(*args, **{"dtype": kwargs["dtype"]} if kwargs.get("dtype") else {})

    def _sample_words(self, shape: Sequence[int]) -> Tensor:
        """Return uniform integers below 2**32."""
        start = self.used_count
        self.used_count += math.prod(shape)
        counters = torch.arange(start, self.used_count, device=self._key.device).view(tuple(shape))
        first_key, second_key = self._key.unbind()
        # Without the addition, two keys that differ only in low bits would give permutations of the same samples.
        words = (_hash_words(counters ^ first_key) + first_key) & _WORD_MASK
        return _hash_words(words ^ second_key)

    def _sample_rand(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        # Keeping only the bits that `dtype` can represent prevents rounding up to 1.
        bit_count = min(_MANTISSA_BITS, 1 - int(math.log2(torch.finfo(dtype).eps)))
        return self._sample_words(shape).bitwise_right_shift(32 - bit_count).to(dtype) * 2.0**-bit_count

    def _sample_randn(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """The Box-Muller transform."""
        radius = (-2 * (1 - self._sample_rand(shape)).log()).sqrt()
        return (radius * (math.tau * self._sample_rand(shape)).cos()).to(dtype)

    def _sample_randint(self, *arguments: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        *bounds, shape = arguments
        low, high = bounds if len(bounds) == 2 else (0, *bounds)
        integers = self._sample_words(shape) * 2**30 + self._sample_words(shape).bitwise_right_shift(2)
        return (integers % (high - low) + low).to(dtype)

    def _fill_uniform(self, tensor: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
        return tensor.copy_(self._sample_rand(tensor.shape, tensor.dtype) * (high - low) + low)

    def _fill_normal(self, tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return tensor.copy_(self._sample_randn(tensor.shape) * std + mean)

    def _fill_exponential(self, tensor: Tensor, rate: float = 1.0) -> Tensor:
        # Like torch's samples, these are positive, since callers take their logarithm.
        uniform = self._sample_rand(tensor.shape).clamp(min=2.0**-_MANTISSA_BITS)
        return tensor.copy_(uniform.log() / -rate)

    def _fill_bernoulli(self, tensor: Tensor, probability: Tensor | float = 0.5) -> Tensor:
        return tensor.copy_(self._sample_rand(tensor.shape) < probability)

    def _sample_normal(self, mean: Tensor | float, std: Tensor | float = 1.0) -> Tensor:
        shapes = [operand.shape for operand in (mean, std) if isinstance(operand, Tensor)]
        return self._sample_randn(torch.broadcast_shapes(*shapes)) * std + mean

    def _apply_dropout(self, source: Tensor, probability: float, is_training: bool | None) -> tuple[Tensor, Tensor]:
        probability = 0.0 if is_training is False else probability
        is_kept = self._sample_rand(source.shape) >= probability
        return source * is_kept * (1 / (1 - probability) if probability < 1 else 0.0), is_kept


def _make_like_sampler(sample: Callable[[Sequence[int], torch.dtype], Tensor]) -> Callable[..., Tensor]:
    return lambda like, dtype=None: sample(like.shape, dtype or like.dtype)
