"""Checkpoints the `torch.optim` objects in a user-defined learner, which its own `state_dict` does not include."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from marl import serialization
from marl.errors import UsageError

_LIBRARY_PACKAGES = ("builtins", "marl", "tensordict", "torch", "vmas")
"""Objects from these packages are searched for optimisers only if they are an `nn.Module` or a container."""


class TorchOptimizerState:
    """The state of all optimisers and schedulers in `learner`, at any depth of attributes, lists and dicts."""

    def __init__(self, learner: nn.Module) -> None:
        self._learner = learner

    def state_dict(self) -> dict[str, Tensor]:
        """Return the optimisers' tensors, and their structure as JSON under `"states"`. Empty if there are none."""
        tensors: dict[str, Tensor] = {}
        encoded_states = {
            path: _encode_state(optimizer.state_dict(), tensors) for path, optimizer in self._get_optimizers().items()
        }
        if not encoded_states:
            return {}
        return tensors | {"states": serialization.encode_json_tensor(encoded_states)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore a `state_dict`, or raise `UsageError` if the learner lacks one of its optimisers."""
        if not state:
            return
        optimizers = self._get_optimizers()
        for path, encoded_state in serialization.decode_json_tensor(state["states"]).items():
            if path not in optimizers:
                raise UsageError(f"The run was saved with {path}, which is now missing. Create it in __init__.")
            optimizers[path].load_state_dict(_decode_state(encoded_state, state))

    def _get_optimizers(self) -> dict[str, Optimizer | LRScheduler]:
        return dict(_find_optimizers(self._learner, "learner", visited_ids=set()))


def _find_optimizers(value: object, path: str, visited_ids: set[int]) -> Iterator[tuple[str, Optimizer | LRScheduler]]:
    """Yield each optimiser and scheduler that is reachable from `value`, with its attribute path."""
    if id(value) in visited_ids:
        return
    visited_ids.add(id(value))
    children: Mapping[Any, object] = {}
    if isinstance(value, Optimizer | LRScheduler):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        # Keys other than strings are replaced by their index, because their text may differ between processes.
        items = value.items() if isinstance(value, dict) else enumerate(value)
        children = {key if isinstance(key, str) else index: child for index, (key, child) in enumerate(items)}
    elif isinstance(value, nn.Module) or type(value).__module__.partition(".")[0] not in _LIBRARY_PACKAGES:
        children = getattr(value, "__dict__", {})
    for name, child in children.items():
        yield from _find_optimizers(child, f"{path}.{name}", visited_ids)


def _encode_state(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Encode `value` as JSON that preserves key and container types. Its tensors are moved to `tensors`."""
    if isinstance(value, Tensor):
        tensor_name = str(len(tensors))
        tensors[tensor_name] = value.detach()
        return {"tensor": tensor_name}
    if isinstance(value, dict):
        # Functions among a scheduler's attributes are skipped, so they stay as the learner's constructor set them.
        items = [[key, _encode_state(item, tensors)] for key, item in value.items() if not callable(item)]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_encode_state(item, tensors) for item in value]}
    return serialization.to_builtin(value)


def _decode_state(encoded: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Invert `_encode_state`."""
    if not isinstance(encoded, dict):
        return encoded
    [(type_name, content)] = encoded.items()
    if type_name == "tensor":
        return tensors[content].clone()
    if type_name in ("list", "tuple"):
        elements = [_decode_state(item, tensors) for item in content]
        return elements if type_name == "list" else tuple(elements)
    items = {key: _decode_state(item, tensors) for key, item in content}
    return Counter(items) if type_name == "counter" else items
