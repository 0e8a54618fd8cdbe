"""Traces one real call of a function, so that its side effects happen once whether or not it can be compiled."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from marl.accelerate.counter_rng import use_counter_rng
from marl.accelerate.tracer import HostReadMode, Tracer
from marl.accelerate.verification import RngState
from marl.rng import get_non_torch_rng_state


class _DeferredErrorTracer(Tracer):
    """Lets the call finish eagerly after an operation that cannot be traced. `build_graph` then raises the error."""

    def abort_tracing(self, reason: str, location: str | None = None) -> None:  # type: ignore[override]
        self._record_error(reason, location)

    def guard_host_read(self, tensor: Tensor, *, allow_dynamic: bool = False) -> None:
        if self._error is None:
            super().guard_host_read(tensor, allow_dynamic=allow_dynamic)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._error is not None or func.namespace == "profiler":
            return func(*args, **kwargs or {})
        return super().__torch_dispatch__(func, types, args, kwargs)


class TracedCall:
    """One traced call of a function that works in place. Tensors and generators hold its result until it is undone.

    Attributes:
        inputs: The existing tensors that the call used, which are the inputs of its graph.
        undo_log: The regions of those tensors that the call wrote.
    """

    def __init__(self) -> None:
        self._tracer = _DeferredErrorTracer()
        self._initial_rng_state = RngState()
        self.inputs = self._tracer.inputs
        self.undo_log = self._tracer.undo_log

    def trace_function(
        self,
        function: Callable[[], object],
        monitor: AbstractContextManager[object] | None = None,
        random_key: Tensor | None = None,
    ) -> None:
        """Call and trace `function`.

        Args:
            function: The function to trace.
            monitor: A context inside which `function` is called.
            random_key: The key of counter-based random numbers. Without one, torch's generator is used.
        """
        tracer = self._tracer
        non_torch_rng_state = get_non_torch_rng_state()
        # Fused attention on a GPU keeps a seed on the CPU, and a graph must stay on one device.
        attention_backend = sdpa_kernel(SDPBackend.MATH) if torch.cuda.is_initialized() else nullcontext()
        with attention_backend, HostReadMode(tracer), tracer, use_counter_rng(random_key), monitor or nullcontext():
            function()
        if get_non_torch_rng_state() != non_torch_rng_state:
            tracer.abort_tracing("draws from NumPy or from Python's random", location="it")
        if not self.inputs:
            tracer.abort_tracing("uses no existing tensor", location="it")

    def build_graph(self) -> fx.GraphModule:
        """Return the graph of the call.

        Raises:
            NotCompilableError: If the call did something that a graph cannot repeat.
        """
        device = self.inputs[0].device if self.inputs else None
        with self._tracer:
            dummy_output = torch.zeros(1, device=device)  # Inductor requires an output.
        return self._tracer.build_graph([dummy_output])

    def undo_effects(self) -> None:
        """Restore the mutated inputs and torch's generators to their state before the call."""
        self._tracer.restore_inputs()
        self._initial_rng_state.restore()
