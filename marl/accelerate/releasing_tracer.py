"""A tracer for large graphs, whose memory is that of an eager call instead of the sum of all intermediate results."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from marl.accelerate.backends.address_reservation import reserve_addresses
from marl.accelerate.backends.torch_internals import DisableTorchFunction, get_tensor_id
from marl.accelerate.tracer import Tracer, Variability

MIN_RELEASED_BYTES = 2**14


class ReleasingTracer(Tracer):
    """A `Tracer` that does not keep large results alive. Use it without autograd, which inspects reference counts."""

    def __init__(self, guarded_tensors: Iterable[Tensor] = ()) -> None:
        super().__init__(guarded_tensors)
        self._reserved_addresses: list[object] = []

    def declare_tensors(self, *, inputs: Iterable[Tensor], constants: Iterable[Tensor]) -> None:
        """Fix the order of the graph's inputs, including unused ones, and embed `constants`. Call it before tracing."""
        for tensor in inputs:
            self._add_input(tensor)
        for tensor in constants:
            self._add_constant(tensor)

    def trace_operation(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().trace_operation(func, *args, **kwargs)
        with DisableTorchFunction():
            is_large = isinstance(result, Tensor) and result.nbytes >= MIN_RELEASED_BYTES
            if is_large and self.get_variability(result) != Variability.CONSTANT:
                self._reserved_addresses.append(reserve_addresses(result))
                node, _ = self._nodes_by_tensor_id[get_tensor_id(result)]
                # `build_graph` reads the device of each entry.
                self._nodes_by_tensor_id[get_tensor_id(result)] = (node, result.new_empty(0))
        return result
