"""Inspects users' modules for properties that `state_dict` and `parameters` do not reveal."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from marl.code_origin import is_user_class
from marl.errors import UsageError

_PROBE_SCALES = (1e-2, 1.0, 1e2)


def find_user_modules(module: nn.Module) -> dict[str, nn.Module]:
    """Return the submodules of `module`, including itself, whose class is user-defined, by path."""
    return {path: submodule for path, submodule in module.named_modules() if is_user_class(type(submodule))}


def check_registered(module: nn.Module) -> None:
    """Raise `UsageError` if `module` holds trainable weights that `module.parameters()` misses, as in a plain list."""
    registered = set(module.parameters())
    for submodule in find_user_modules(module).values():
        for name, value in vars(submodule).items():
            if any(tensor.requires_grad and tensor not in registered for tensor in _iterate_parameters(value)):
                raise UsageError(
                    f"{type(submodule).__name__}.{name} holds trainable weights that are not registered with torch, so "
                    "they would be neither trained nor saved. Use nn.ModuleList, nn.ModuleDict, nn.ParameterList or "
                    "nn.Parameter."
                )


def _iterate_parameters(value: object) -> Iterator[Tensor]:
    if isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(value, Tensor) and value.is_leaf:
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_parameters(item)


@torch.no_grad()
def mixes_agents(network: nn.Module, input_size: int, num_agents: int) -> bool:
    """Return whether the output of `network` for one agent depends on the input of another.

    It replaces some agents' inputs and checks the other agents' outputs. Replacement by NaN detects a dependency even
    through a zero-initialised gate. Replacement by finite values at several scales detects one through a mask that
    depends on the input. The random number generator and `network` are left unchanged.

    Args:
        network: A module on `[batch, agent, input_size]`, whose output is `[..., batch, agent, feature]`.
        input_size: The size of one agent's input.
        num_agents: The size of the agent axis.
    """
    if num_agents == 1:
        return False
    # Each bit of the agent index defines two subsets. For any two agents, some subset contains only the first.
    bit_positions = torch.arange((num_agents - 1).bit_length())
    index_bits = (torch.arange(num_agents) >> bit_positions[:, None]) & 1
    subsets = torch.cat([index_bits == 0, index_bits == 1])
    is_replaced = subsets.repeat(len(_PROBE_SCALES), 1)  # [batch, agent]
    scales = torch.tensor(_PROBE_SCALES).repeat_interleave(len(subsets))[:, None, None]
    probe = copy.deepcopy(network).eval()
    with torch.random.fork_rng(devices=[]):
        inputs, replacements = scales * torch.randn(2, *is_replaced.shape, input_size)
        changed_inputs = torch.where(is_replaced[..., None], replacements, inputs)
        outputs = probe(torch.cat([inputs, changed_inputs]))
        before, after = outputs.chunk(2, -3)
        if not torch.allclose(before[..., ~is_replaced, :], after[..., ~is_replaced, :], rtol=1e-4, atol=1e-5):
            return True
        try:
            outputs = probe(inputs.masked_fill(is_replaced[..., None], torch.nan))
        except (AssertionError, ValueError, RuntimeError):  # The network rejects NaN, so mixing cannot be ruled out.
            return True
        return bool(outputs[..., ~is_replaced, :].isnan().any())
