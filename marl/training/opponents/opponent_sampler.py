"""Replaces the learners' actions in some envs with those of past snapshots or of a random policy."""

from collections.abc import Collection, Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from marl.algorithms import Algorithm
from marl.envs.base import Env
from marl.models.policy import Policy
from marl.training.actors import Actor, make_actor, override_actions
from marl.training.opponents.snapshot_pool import create_pools
from marl.training.self_play import SelfPlay


class OpponentSampler(nn.Module):
    """Diversifies the opponents that the learning groups meet.

    The batch is laid out as `[snapshot pool envs | current policies only | random opponent envs]`.

    Args:
        env: The training env.
        algorithms: The algorithm of each group that learns. In mirror self-play, that is only the first group.
        policies: The current policies. Self-play needs one for each group.
        self_play: The settings of the pools, or None for no pools.
        random_share: The fraction of envs in which one of the opponent groups acts at random.
    """

    def __init__(
        self,
        env: Env,
        *,
        algorithms: Mapping[str, Algorithm],
        policies: Mapping[str, Policy],
        self_play: SelfPlay | None,
        random_share: float,
    ) -> None:
        super().__init__()
        mirror = self_play is not None and len(algorithms) == 1
        self._policy_owners: dict[str, str] = {}
        """For each group that is a learner's opponent, the learning group whose policy it uses."""
        if mirror:
            [learning_group] = algorithms
            self._policy_owners = {group: learning_group for group in env.groups if group != learning_group}
        elif len(algorithms) > 1:
            self._policy_owners = {group: group for group in algorithms}
        self.pools = create_pools(self_play, env, policies, mirror=mirror) if self_play else []

        # Mirrored policies and snapshots get the learner's exploration noise. Otherwise the learner would overfit to
        # their exact, deterministic actions.
        if mirror:
            self._noise_slices = dict.fromkeys(self._policy_owners, slice(None))
        else:
            self._noise_slices = {pool.group: pool.env_slice for pool in self.pools}
        self._noise_modules = {
            group: algorithms[self._policy_owners[group]].exploration(env, group) for group in self._noise_slices
        }
        # The name `parts` and the order of its modules are stored in checkpoints.
        self.parts = nn.ModuleList(self.pools)
        for modules in self._noise_modules.values():
            self.parts.extend(modules)

        # Learners that only ever meet each other forget how to beat weak opponents.
        random_fraction = min(random_share, 1 - self_play.pool_share) if self_play else random_share
        envs_per_group = int(env.num_envs * random_fraction) // max(len(self._policy_owners), 2)
        self.num_logged_envs = env.num_envs - envs_per_group * len(self._policy_owners)
        """The number of envs, from the first, that have no random opponent."""
        self._random_slices: dict[str, slice] = {}
        self._random_actors: dict[str, Actor] = {}
        if envs_per_group:
            for index, group in enumerate(self._policy_owners):
                stop = env.num_envs - index * envs_per_group
                self._random_slices[group] = slice(stop - envs_per_group, stop)
                self._random_actors[group] = make_actor("random", env, group)

    def get_on_policy_mask(self, group: str, env: Env) -> Tensor:
        """Return a bool `[env]` tensor that is true where the action of the learning `group` is never replaced."""
        mask = torch.ones(env.num_envs, dtype=torch.bool, device=env.device)
        for pool in self.pools:
            if pool.group == group:
                mask[pool.env_slice] = False
        if group in self._random_slices:
            mask[self._random_slices[group]] = False
        return mask

    def forward(self, data: TensorDictBase, active_groups: Collection[str]) -> None:
        """Replace actions in `data` in place.

        Args:
            data: The observations and all groups' actions, with batch size `[env]`.
            active_groups: The groups that still learn. A frozen policy gets neither noise nor random actions.
        """
        for pool in self.pools:
            pool(data)
        for group, env_slice in self._noise_slices.items():
            if self._policy_owners[group] in active_groups:
                for module in self._noise_modules[group]:
                    override_actions(module, data, group=group, env_slice=env_slice)
                    module.step(len(data))
        for group, env_slice in self._random_slices.items():
            if self._policy_owners[group] in active_groups:
                override_actions(self._random_actors[group], data, group=group, env_slice=env_slice)
