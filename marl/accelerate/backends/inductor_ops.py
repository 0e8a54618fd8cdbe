"""The TorchInductor operators and state that graph passes use.

Each function imports TorchInductor when called. That takes seconds, and a run with a warm cache never needs it.
"""

from contextlib import AbstractContextManager

from marl.accelerate.backends.torch_internals import OpOverload

EAGER_RNG_OPTIONS = {"fallback_random": True}
"""Random operations use torch's generator as they do eagerly, so that seeds and checkpoints cover them."""


def get_fma_operator() -> OpOverload:
    """Return the fused multiply-add `fma(a, b, c) = a * b + c`, which rounds once."""
    from torch._inductor.inductor_prims import fma

    return fma


def get_force_stride_order_operator() -> OpOverload:
    """Return `force_stride_order(tensor, strides)`, which stores `tensor` in a buffer with that order of strides."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order


def get_fake_mode() -> AbstractContextManager[object]:
    """Return the mode that creates the fake tensors of the running compilation."""
    from torch._inductor.virtualized import V

    return V.fake_mode
