"""Compares the first result of a compiled graph with the eager result from the same state and random numbers."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from marl.accelerate.errors import NotCompilableError

log = logging.getLogger("marl")
PureFunction = Callable[[list[Tensor]], Sequence[Tensor]]
RELATIVE_TOLERANCE = 1e-2
ABSOLUTE_TOLERANCE = 1e-3
MAX_MISMATCH_FRACTION = 0.02
"""The fraction of a tensor's elements that may exceed the tolerances.

Rounding can flip a contact or a ReLU, and Adam's first step magnifies the sign of a gradient that is near zero.
"""


class RngState:
    """A snapshot of torch's generators, on the CPU and on every GPU once CUDA is in use."""

    def __init__(self) -> None:
        self._cpu_state = torch.get_rng_state()
        self._cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore(self) -> None:
        """Set the generators to the state that they had when this snapshot was created."""
        torch.set_rng_state(self._cpu_state)
        torch.cuda.set_rng_state_all(self._cuda_states)


def needs_verification(device: torch.device) -> bool:
    """Return whether kernels for `device` are verified at run time.

    The test suite covers the CPU backend, whereas GPU kernels depend on the card, the driver and Triton.
    """
    return device.type == "cuda"


def check_results(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Raise `NotCompilableError` if a tensor of `actual` differs from `expected` by more than rounding."""
    for compiled, eager in zip(actual, expected, strict=True):
        if eager.is_floating_point():
            matches = compiled.isclose(eager, rtol=RELATIVE_TOLERANCE, atol=ABSOLUTE_TOLERANCE, equal_nan=True)
        else:
            matches = compiled == eager
        mismatch_count = int((~matches).count_nonzero())
        if mismatch_count > MAX_MISMATCH_FRACTION * eager.numel():
            raise NotCompilableError(
                f"its first result on {eager.device} differs from the eager one, in {mismatch_count:,} elements of a "
                f"{eager.dtype} tensor of shape {list(eager.shape)}"
            )


class VerifiedKernel:
    """Runs `kernel` if its first result matches that of `graph`, a pure function. Otherwise runs `graph` eagerly."""

    def __init__(self, kernel: PureFunction, graph: fx.GraphModule) -> None:
        self._kernel = kernel
        self._graph = graph
        self._implementation: PureFunction = self._run_and_verify

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        return self._implementation(inputs)

    @torch.no_grad()
    def _run_eagerly(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        # Like the outputs of a kernel, these must not alias the inputs or each other.
        return [output.clone() for output in self._graph(*inputs)]

    def _run_and_verify(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        rng_state = RngState()
        expected = self._run_eagerly(inputs)
        rng_state.restore()
        try:
            actual = self._kernel(inputs.copy())
            check_results(actual, expected)
        except (NotCompilableError, RuntimeError) as reason:
            log.warning("The simulator runs uncompiled: %s.", reason)
            self._implementation = self._run_eagerly
            rng_state.restore()
            return self._run_eagerly(inputs)
        self._implementation = self._kernel
        return actual
