"""Torch modes that record or modify the random operations of a reset, and record which tensors it reads."""

from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vmas.simulator.environment import Environment

from marl.accelerate.backends.torch_internals import OpOverload, TorchDispatchMode, get_storage_id
from marl.accelerate.stack_frames import find_user_frame
from marl.accelerate.tracer import find_mutated_tensors, find_tensors
from marl.rng import get_non_torch_rng_state

CallSite = tuple[CodeType, int]
"""The code object and the bytecode offset of a call."""
_OVERWRITING_OPERATORS = ("fill_", "zero_", "copy_", "uniform_", "normal_", "random_")


def samples_shared_values(simulator: Environment) -> bool:
    """Run a full reset of `simulator`, and return whether it sampled a random value that all envs share.

    Any sample from NumPy or `random` counts as shared, as does a torch sample without an env axis.
    """
    non_torch_rng_state = get_non_torch_rng_state()
    with SampleRecorder() as recorder:
        simulator._reset(return_observations=False)
    if get_non_torch_rng_state() != non_torch_rng_state:
        return True
    return any(simulator.num_envs not in sample.shape for sample in recorder.samples)


class SampleRecorder(TorchDispatchMode):
    """Records the results of torch's random operations, and optionally replaces some of them.

    Args:
        replacements: The values that replace the samples with these indices, if they have as many elements.

    Attributes:
        samples: A copy of each result after any replacement, in execution order.
    """

    def __init__(self, replacements: Mapping[int, Tensor] | None = None) -> None:
        super().__init__()
        self.samples: list[Tensor] = []
        self._replacements = replacements or {}

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags:
            for sample in find_tensors(result):
                replacement = self._replacements.get(len(self.samples))
                if replacement is not None and replacement.numel() == sample.numel():
                    sample.copy_(replacement.reshape(sample.shape))
                self.samples.append(sample.clone())
        return result


class PerEnvSampling(TorchFunctionMode):
    """Adds an env axis to samples that all envs would share: `torch.zeros(2).uniform_()` returns `[num_envs, 2]`.

    Args:
        num_envs: The size of the added axis.
        call_sites: The calls of `uniform_` and `normal_` to modify. With None, every call on a tensor without an env
            axis is modified, and added to the attribute `call_sites`.
    """

    def __init__(self, num_envs: int, call_sites: set[CallSite] | None = None) -> None:
        super().__init__()
        self._num_envs = num_envs
        self._discovers_call_sites = call_sites is None
        self.call_sites = call_sites or set()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        frame = find_user_frame() if func in (Tensor.uniform_, Tensor.normal_) else None
        if frame is not None:
            call_site = (frame.f_code, frame.f_lasti)
            destination = args[0]
            if self._discovers_call_sites and self._num_envs not in destination.shape:
                self.call_sites.add(call_site)
            if call_site in self.call_sites:
                args = (destination.new_empty(self._num_envs, *destination.shape), *args[1:])
        return func(*args, **kwargs or {})


class ReadRecorder(TorchDispatchMode):
    """Records which tensors are inputs of the code in the `with` block.

    Attributes:
        storage_ids: The storages that an operation read before any operation had completely overwritten them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.storage_ids: set[int] = set()
        self._overwritten_storage_ids: set[int] = set()

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not _reads_only_metadata(func):
            is_overwrite = func.overloadpacket.__name__ in _OVERWRITING_OPERATORS
            if is_overwrite and args[0].nbytes == args[0].untyped_storage().nbytes():
                self._overwritten_storage_ids.update(map(get_storage_id, find_mutated_tensors(func, args, kwargs)))
            input_storage_ids = set(map(get_storage_id, find_tensors([args, kwargs])))
            self.storage_ids.update(input_storage_ids - self._overwritten_storage_ids)
        return func(*args, **kwargs)


def _reads_only_metadata(func: OpOverload) -> bool:
    name = func.overloadpacket.__name__
    return func.is_view or name.endswith("_like") or name.startswith("new_")
