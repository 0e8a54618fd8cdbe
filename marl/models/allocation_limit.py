"""Limits the memory that the header of a policy file can make `Policy.load` allocate.

Building the policy on the meta device first would not do. Specs and users' networks read tensor values while they are
constructed, and the bounds of a spec are as large as the header says.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from marl.errors import UsageError

MAX_EXTRA_ELEMENTS = 2**26
"""The budget for tensors that are not in the file, which are mostly the bounds of the specs."""
MIN_ELEMENTS_PER_TENSOR = 2**12
"""Every tensor counts as at least this large, which also limits the number of layers."""
_ALLOCATING_FUNCTIONS = (torch.empty, torch.zeros, torch.ones, Tensor.expand)


class AllocationLimit(TorchFunctionMode):
    """A context that raises `UsageError` before an allocation that would exceed its budget.

    Args:
        weight_count: The number of tensor elements in the file. The budget is that plus `MAX_EXTRA_ELEMENTS`.
    """

    def __init__(self, weight_count: int) -> None:
        super().__init__()
        self._weight_count = weight_count
        self._remaining_elements = weight_count + MAX_EXTRA_ELEMENTS

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function in _ALLOCATING_FUNCTIONS:
            shape = args[1:] if function is Tensor.expand else args
            if shape and isinstance(shape[0], Sequence):  # zeros((2, 3)) as opposed to zeros(2, 3).
                shape = shape[0]
            self._remaining_elements -= max(math.prod(shape), MIN_ELEMENTS_PER_TENSOR)
            if self._remaining_elements < 0:
                raise UsageError(f"Its header describes a far larger policy than its {self._weight_count:,} weights.")
        return function(*args, **kwargs or {})
