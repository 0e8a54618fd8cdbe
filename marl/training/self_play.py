"""The settings of self-play. `opponents.snapshot_pool` implements it."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

from marl.algorithms import Algorithm
from marl.envs.base import Env
from marl.errors import UsageError
from marl.validation import check_choice, check_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelfPlay:
    """Trains each of two groups against a pool of past snapshots of its opponent. Pass it to `train` as `self_play`."""

    sampling: Literal["pfsp", "uniform"] = "pfsp"
    """How snapshots are sampled. `"pfsp"`, prioritised fictitious self-play, weights each by (1 - score) squared,
    where score is the learner's recent win rate against it."""
    pool_share: float = 0.5
    """The fraction of envs in which the opponent is a snapshot. In the others it is the current policy."""
    pool_size: int = 32
    """The maximum number of snapshots. In a full pool, a new snapshot replaces a random one."""
    pool_frames: int = 20_000
    """The number of frames between snapshots."""
    mirror: bool | None = None
    """Whether one policy controls both groups. By default it does on a symmetric task with a single algorithm."""

    def __post_init__(self) -> None:
        check_choice("sampling", self.sampling, ("pfsp", "uniform"))
        check_number("pool_share", self.pool_share, low=0, high=1)
        check_number("pool_size", self.pool_size, low=1, high=10_000, integer=True)
        check_number("pool_frames", self.pool_frames, low=1, integer=True)
        check_choice("mirror", self.mirror, (None, True, False))

    def should_mirror(self, env: Env, teams: Mapping[str, object]) -> bool:
        """Return whether one policy will control both groups.

        Args:
            env: The training env.
            teams: The algorithm or fixed team of each group.

        Raises:
            UsageError: If `env` or `teams` do not support self-play with these settings.
        """
        if len(teams) != 2:
            raise UsageError(f"Self-play needs a task with two groups, and {env.name} has {', '.join(teams)}.")
        first_team, second_team = teams.values()
        if not isinstance(first_team, Algorithm) or not isinstance(second_team, Algorithm):
            raise UsageError("Self-play needs an algorithm for both groups. Against a fixed team, omit self_play.")
        if self.mirror is None:
            return env.symmetric and first_team == second_team
        if self.mirror and not env.symmetric:
            raise UsageError(
                f"mirror is True, but {env.name} is not marked symmetric, so one policy cannot control both groups."
            )
        if self.mirror and first_team != second_team:
            raise UsageError("mirror is True, which trains one policy, so pass one algorithm for both groups.")
        return self.mirror
