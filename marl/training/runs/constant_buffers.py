"""Separates the constant buffers of user-defined modules from their state, so that resuming does not undo an edit."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from marl import serialization
from marl.models.policy import Policy
from marl.models.user_modules import find_user_modules


def find_user_buffers(components: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the tensors of the user's modules that no optimizer updates, by checkpoint key.

    Args:
        components: The result of `get_components`: the components of a trainer, by the prefix of their checkpoint keys.
    """
    buffers: dict[str, dict[str, Tensor]] = {}
    for prefix, component in components.items():
        if not isinstance(component, nn.Module):
            continue
        user_modules = set(find_user_modules(component).values())
        if not user_modules:
            continue
        if any(isinstance(module, Policy) for module in component.modules()):
            saved_names = component.state_dict().keys()
            buffers[prefix] = {
                name: buffer
                for path, module in component.named_modules(remove_duplicate=False)
                if module in user_modules
                for name, buffer in module.named_buffers(prefix=path, recurse=False)
                if name in saved_names
            }
        else:  # A fixed team, whose parameters are constants too.
            buffers[prefix] = component.state_dict()
    return serialization.flatten_state_dicts(buffers)


def compute_buffer_checksum(buffer: Tensor) -> str:
    """Return a checksum of the values of `buffer`, independent of its device and memory layout."""
    return serialization.compute_checksum({"buffer": buffer.detach().cpu().contiguous()}, {})


def select_constants(
    buffers: Mapping[str, Tensor], checkpoint: Mapping[str, Tensor], initial_checksums: Mapping[str, list[str]]
) -> dict[str, Tensor]:
    """Return copies of those `buffers` that are new, or whose value in `checkpoint` is still an initial one.

    Args:
        buffers: The initial values under the current code, by checkpoint key.
        checkpoint: The stored tensors.
        initial_checksums: For each key, the checksum of its initial value under each version of the code.
    """
    return {
        key: buffer.clone()
        for key, buffer in buffers.items()
        if key not in checkpoint or compute_buffer_checksum(checkpoint[key]) in initial_checksums.get(key, ())
    }
