"""Permutation-invariant pooling over a set of agents, with a size that does not depend on their number."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EMBEDDING_SIZE = 64
NUM_HEADS = 4


class SetPooling(nn.Module):
    """Embeds each element of a set with shared weights, and averages the embeddings for each querying agent.

    The plain mean is that of Deep Sets (Zaheer et al., 2017; arXiv:1703.06114).

    Args:
        query_size: The size of a querying agent's features.
        element_size: The size of an element's features.
        use_attention: Weight the mean by multi-head attention, as in the critic of Iqbal and Sha (2019;
            arXiv:1810.02912).
    """

    def __init__(self, query_size: int, element_size: int, use_attention: bool) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(element_size, EMBEDDING_SIZE), nn.ReLU())
        self.queries = nn.Linear(query_size, EMBEDDING_SIZE) if use_attention else None
        self.keys = nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE, bias=False) if use_attention else None

    def forward(self, query_features: Tensor, elements: Tensor, *, alive: Tensor | None, exclude_self: bool) -> Tensor:
        """Return the pooled embeddings, `[batch, agent, EMBEDDING_SIZE]`.

        Args:
            query_features: `[batch, agent, query_size]`.
            elements: `[batch, element, element_size]`.
            alive: Bool `[batch, element]`. Elements where it is false are excluded.
            exclude_self: The elements are the querying agents themselves, and each agent pools only the others.
        """
        values = self.embed(elements)
        if alive is None:
            alive = torch.ones_like(values[..., 0], dtype=torch.bool)
        if self.queries is None or self.keys is None:
            return _compute_mean(values, alive, exclude_self).expand(-1, query_features.shape[1], -1)
        attention_mask = alive[:, None, None, :]
        if exclude_self:
            attention_mask = attention_mask & ~torch.eye(elements.shape[1], dtype=torch.bool, device=elements.device)
        queries = self.queries(query_features)
        keys = self.keys(values)
        attended = F.scaled_dot_product_attention(
            split_heads(queries, NUM_HEADS),
            split_heads(keys, NUM_HEADS),
            split_heads(values, NUM_HEADS),
            attn_mask=attention_mask,
        )
        return attended.transpose(1, 2).flatten(2)


def split_heads(features: Tensor, num_heads: int) -> Tensor:
    """Reshape `[batch, token, feature]` to `[batch, head, token, feature / num_heads]`."""
    return features.unflatten(-1, (num_heads, -1)).transpose(1, 2)


def _compute_mean(values: Tensor, alive: Tensor, exclude_self: bool) -> Tensor:
    weights = alive.unsqueeze(-1).float()
    total = (values * weights).sum(1, keepdim=True)
    count = weights.sum(1, keepdim=True)
    if exclude_self:
        total = total - values * weights
        count = count - weights
    return total / count.clamp(min=1)
