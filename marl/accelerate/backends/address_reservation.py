"""Keeps the ids of a tensor and its storage unique after its data has been freed."""

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef


def reserve_addresses(tensor: Tensor) -> object:
    """Return weak references, during whose lifetime `get_tensor_id` and `get_storage_id` of `tensor` are not reused."""
    with torch._C.DisableTorchFunction():
        return torch._C._WeakTensorRef(tensor), StorageWeakRef(tensor.untyped_storage())  # type: ignore[attr-defined]
