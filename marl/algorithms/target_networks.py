"""Target networks, Polyak averaging, and the weight average that a run returns as its policy."""

import copy

import torch
from torch import Tensor, nn

from marl.algorithms.adam import Adam
from marl.models.attribute_state import get_attributes, set_attributes
from marl.models.encoders import Normalizer
from marl.models.user_modules import find_user_modules


def make_target_network[Module: nn.Module](source: Module) -> Module:
    """Return a deep copy of `source` in evaluation mode, with `requires_grad=False`.

    `Normalizer` modules are shared with `source`, not copied, so only the weights lag behind.
    """
    normalizers = {id(module): module for module in source.modules() if isinstance(module, Normalizer)}
    return copy.deepcopy(source, memo=normalizers).requires_grad_(False).eval()


@torch.no_grad()
def polyak_update(target: nn.Module, source: nn.Module, tau: Tensor | float) -> None:
    """Soft target update: set each parameter of `target` to `(1 - tau) * target + tau * source`.

    Floating-point buffers, such as batch normalisation statistics, are averaged likewise. The other buffers and the
    plain attributes of user-defined modules are copied.

    Args:
        target: A result of `make_target_network(source)`.
        source: The network that is trained.
        tau: The Polyak averaging coefficient, from 0 to 1.
    """
    for target_parameter, source_parameter in zip(target.parameters(), source.parameters(), strict=True):
        target_parameter.lerp_(source_parameter, tau)
    user_modules = find_user_modules(source).values()
    user_buffer_ids = {id(buffer) for module in user_modules for buffer in module.buffers()}
    for target_buffer, source_buffer in zip(target.buffers(), source.buffers(), strict=True):
        if target_buffer is source_buffer:
            continue
        if source_buffer.is_floating_point():
            target_buffer.lerp_(source_buffer, tau)
        elif id(source_buffer) in user_buffer_ids:
            target_buffer.copy_(source_buffer)
    if user_modules:
        set_attributes(target, get_attributes(source))


def update_weight_average(averaged: nn.Module, source: nn.Module, fraction: Tensor, optimizer: Adam) -> None:
    """Update a moving average of the weights, whose horizon grows with the number of gradient steps.

    Args:
        averaged: A result of `make_target_network(source)`, which holds the average.
        source: The network that is trained.
        fraction: The average covers approximately this last fraction of all steps. With 0 it equals `source`.
        optimizer: Supplies the step count. Call this function after each of its steps.
    """
    polyak_update(averaged, source, tau=1 / (1 + fraction * (optimizer.steps - 1)))
