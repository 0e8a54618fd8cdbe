"""A network's input as blocks of features, so that its first layer can skip the work that concatenation would add.

Each block is `[batch, agent, feature]`. A batch or agent axis of size 1 is broadcast.
"""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

InputBlocks = Sequence[Tensor]


def get_leading_shape(blocks: InputBlocks) -> tuple[int, int]:
    """Return the broadcast size of the batch axis and of the agent axis. The first block has the full batch axis."""
    return blocks[0].shape[0], max(block.shape[1] for block in blocks)


def concatenate_blocks(blocks: InputBlocks) -> Tensor:
    """Return the input that `blocks` represent, `[batch, agent, feature]`. A single block is not copied."""
    if len(blocks) == 1:
        return blocks[0]
    leading_shape = get_leading_shape(blocks)
    return torch.cat([block.expand(*leading_shape, -1) for block in blocks], -1)


def apply_blockwise_linear(blocks: InputBlocks, weight: Tensor, bias: Tensor, num_parameter_sets: int) -> Tensor:
    """Apply a linear layer to `concatenate_blocks(blocks)`, as a sum of products with slices of `weight`.

    With parameter sharing, a block that all agents read is multiplied once instead of once per agent. The backward
    pass computes input gradients only for the blocks that require them.

    Args:
        blocks: The input.
        weight: `[member * parameter_set, input, output]`.
        bias: `[member * parameter_set, 1, output]`.
        num_parameter_sets: 1 with parameter sharing, and otherwise the number of agents.

    Returns:
        `[member * parameter_set, row, output]`. With parameter sharing, the rows are flattened from `[batch, agent]`.
    """
    if num_parameter_sets > 1:
        leading_shape = get_leading_shape(blocks)
        blocks = [block.expand(*leading_shape, -1) for block in blocks]
    groups = groupby(blocks, key=lambda block: (block.shape[:2], block.requires_grad))
    merged_blocks = [concatenate_blocks(list(group)) for _, group in groups]
    weight_slices = weight.split([block.shape[-1] for block in merged_blocks], 1) if merged_blocks[1:] else [weight]
    member_count = len(weight) // num_parameter_sets
    output = bias.unsqueeze(1)
    for block, weight_slice in zip(merged_blocks, weight_slices, strict=True):
        rows = block.reshape(-1, num_parameter_sets, block.shape[-1]).transpose(0, 1)
        rows = rows.expand(member_count, -1, -1, -1).flatten(0, 1)
        product = rows @ (weight_slice.squeeze(0) if len(weight) == 1 else weight_slice)
        output = output + product.unflatten(1, (len(block), block.shape[1] // num_parameter_sets))
    return output.flatten(1, 2)
