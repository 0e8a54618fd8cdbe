"""The protocol of an off-policy loss, the TD target, and the reductions that losses share.

In each function, `alive` is a bool tensor `[batch, agent]`, or None if the task's agents are always active.
"""

from collections.abc import Mapping
from typing import Protocol

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from marl.algorithms.adam import Adam
from marl.models.critic import Critic
from marl.models.encoders import mask_inactive_agents, masked_mean
from marl.models.policy import Policy

LossTerms = dict[str, Tensor]
"""Scalar tensors, by the names under which they are logged."""


class OffPolicyLoss(Protocol):
    """What `OffPolicyLearner` needs of a loss: an `nn.Module` with one group's networks, such as `DDPGLoss`.

    Each `batch` is a batch of transitions from `Replay.sample`.
    """

    policy: Policy
    """The actor that is trained."""
    target_policy: Policy
    """The actor's target network."""
    gamma: Tensor
    """The discount factor."""
    logged: tuple[str, ...]
    """The names of all terms that `update_critic` and `update_actor` return."""
    trained: dict[str, list[nn.Parameter]]
    """The parameters of each optimiser, by the optimiser's name in checkpoints. The critic's comes first."""

    @property
    def critic(self) -> Critic | None:
        """The network that may read other groups' data, if there is one."""

    def update_normalizers(self, batch: TensorDictBase) -> None:
        """Update the running statistics of observations and rewards from `batch`."""

    def update_critic(
        self, batch: TensorDictBase, target_policies: Mapping[str, Policy], optimizer: Adam
    ) -> tuple[LossTerms, Tensor]:
        """Take one gradient step on the critic.

        Args:
            batch: The transitions.
            target_policies: As in `Learner.connect`.
            optimizer: The optimiser of the first entry of `trained`.

        Returns:
            The terms to log, and the absolute TD error `[batch]`, which prioritised replay uses.
        """

    def update_actor(self, batch: TensorDictBase, optimizers: list[Adam]) -> LossTerms:
        """Take one gradient step on the actor, and return the terms to log.

        Args:
            batch: The transitions.
            optimizers: The optimisers of the remaining entries of `trained`.
        """

    def update_targets(self, tau: Tensor | float) -> None:
        """Update the target networks by Polyak averaging with the coefficient `tau`."""


def compute_td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, gamma: Tensor | float) -> Tensor:
    """Return the TD target, `reward + gamma * next_value`, without the second term in a terminal state.

    Truncation by a time limit is not termination, so the target still bootstraps there.

    Args:
        reward: `[batch, agent, 1]`. For an n-step return, the discounted sum of the rewards.
        next_value: `[batch, agent, 1]`, the value of the successor state.
        terminated: Bool, from `get_terminal_mask`.
        gamma: The discount of `next_value`, from `compute_discount`.
    """
    return reward + gamma * torch.where(terminated, 0.0, next_value)


def get_terminal_mask(next_batch: TensorDictBase, alive: Tensor | None) -> Tensor:
    """Return where the task terminated or the agent left, as a bool that broadcasts to `[batch, agent, 1]`.

    Args:
        next_batch: The entry `"next"` of a batch.
        alive: The group's mask in `next_batch`.
    """
    terminated = next_batch["terminated"][:, None, None]
    return terminated if alive is None else terminated | ~alive.unsqueeze(-1)


def compute_discount(next_batch: TensorDictBase, gamma: Tensor) -> Tensor:
    """Return `gamma ** n` as `[batch, 1, 1]` for n-step transitions, and `gamma` itself for one-step transitions."""
    return gamma ** next_batch["steps"][:, None, None] if "steps" in next_batch else gamma


def compute_batch_mean(losses: Tensor, batch: TensorDictBase, alive: Tensor | None) -> Tensor:
    """Return the scalar mean of `losses`, `[batch, agent, 1]`, over active agents, weighted by `batch["weight"]`."""
    if "weight" in batch:
        losses = losses * batch["weight"][:, None, None]
    return masked_mean(losses, alive).sum()


def compute_max_td_errors(td_errors: Tensor, alive: Tensor | None) -> Tensor:
    """Reduce `td_errors`, `[batch, agent, 1]`, to the largest absolute error of any active agent, `[batch]`."""
    return mask_inactive_agents(td_errors.detach().abs(), alive).amax((1, 2))
