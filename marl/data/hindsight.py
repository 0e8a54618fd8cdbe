"""Hindsight experience replay (HER; Andrychowicz et al., 2017; arXiv:1707.01495).

A sampled transition is relabelled as if its goal had been one that was achieved in the same episode.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor

from marl.data.replay_buffer import TERMINATED, Replay
from marl.envs.base import Env, GoalFunction
from marl.errors import UsageError
from marl.specs import Composite, Key

GoalStrategyName = Literal["future", "final", "episode"]
GoalStrategy = Callable[[Tensor, Tensor], Tensor]
"""Maps each transition's step and its episode's last step, both `[batch]`, to the step whose achieved goal is used."""
GoalAssignment = Callable[[TensorDictBase, Tensor], TensorDictBase]
"""Maps a group's observation and a goal, both `[batch, agent, ...]`, to the observation under that goal."""


def _sample_integers(low: Tensor, high: Tensor) -> Tensor:
    """Sample uniformly from `[low, high]`, elementwise."""
    return low + torch.randint(2**62, low.shape, device=low.device) % (high - low + 1)


GOAL_STRATEGIES: dict[GoalStrategyName, GoalStrategy] = {
    "future": _sample_integers,
    "final": lambda step, last_step: last_step,
    "episode": lambda step, last_step: _sample_integers(torch.zeros_like(step), last_step),
}


def set_desired_goal(observation: TensorDictBase, goal: Tensor) -> TensorDictBase:
    """The default `GoalAssignment`. It is correct if no other part of the observation depends on the goal."""
    return observation.set("desired_goal", goal)


class HindsightRelabeler:
    """Relabels the goals of one group's transitions. Each agent gets a goal that it achieved itself.

    Args:
        env: The environment, which supplies the specs, `compute_reward` and optionally `compute_terminated`.
        group: The name of the group.
        strategy: Selects the step whose achieved goal becomes the desired goal.
        relabel_ratio: The relabelled transitions for each one that keeps its original goal.
        assign_goal: Replaces `set_desired_goal`.
        compute_reward: Replaces the task's `compute_reward`.

    Raises:
        UsageError: If the observations lack goals, there is no reward function, or a function fails on a test input.
    """

    def __init__(
        self,
        env: Env,
        group: str,
        strategy: GoalStrategyName | GoalStrategy = "future",
        relabel_ratio: float = 4,
        assign_goal: GoalAssignment | None = None,
        compute_reward: GoalFunction | None = None,
    ) -> None:
        spec = env.observation_spec[group, "observation"]
        if not isinstance(spec, Composite) or "achieved_goal" not in spec or "desired_goal" not in spec:
            raise UsageError(
                f"hindsight needs observations with 'achieved_goal' and 'desired_goal', but those of group {group!r} "
                f"of {env.name} are {spec}. Add them, or omit hindsight."
            )
        task_reward_function, self._compute_terminated = env.get_goal_functions()
        reward_function = compute_reward or task_reward_function
        if reward_function is None:
            raise UsageError(f"hindsight needs a compute_reward method on {env.name}. Add it, or set hindsight_reward.")
        self._compute_reward = reward_function
        self._assign_goal = assign_goal or set_desired_goal
        self._select_goal_step = strategy if callable(strategy) else GOAL_STRATEGIES[strategy]
        self._group = group
        self._achieved_goal_key = ("next", group, "observation", "achieved_goal")
        self._relabel_probability = torch.tensor(relabel_ratio / (relabel_ratio + 1), device=env.device)
        self._has_alive_mask = "alive" in env.observation_spec[group]
        self._validate_functions(spec)
        uses_task_functions = compute_reward is None or self._compute_terminated is not None
        self.is_traceable = env.has_tensor_goal_functions or not uses_task_functions
        """Whether `gather` can be part of a compiled update. It cannot if it calls a task's NumPy functions."""

    def _validate_functions(self, spec: Composite) -> None:
        """Call each function on a test input, so that an error is raised before the warm-up instead of after it."""
        batch_size = 2
        num_agents = spec.shape[0]
        achieved_goal = spec["achieved_goal"].rand(batch_size)
        desired_goal = spec["desired_goal"].rand(batch_size)
        requirement = "must take a batch of goals, with empty infos, and return one value for each"
        with _wrap_errors(f"compute_reward or hindsight_reward {requirement}"):
            rewards = self._compute_reward(achieved_goal, desired_goal)
            _check_output(rewards.numel() == batch_size * num_agents, argument=achieved_goal, output=rewards)
        if self._compute_terminated is not None:
            with _wrap_errors(f"compute_terminated {requirement}"):
                terminated = self._compute_terminated(achieved_goal, desired_goal)
                is_valid = terminated.numel() in (batch_size, batch_size * num_agents)
                _check_output(is_valid, argument=achieved_goal, output=terminated)
        with torch.random.fork_rng(devices=[]):
            with _wrap_errors("hindsight must take two int64 tensors of steps, and return one of the same shape"):
                steps = torch.arange(batch_size, device=achieved_goal.device)
                goal_steps = self._select_goal_step(steps, steps + 1)
                is_valid = goal_steps.shape == steps.shape and goal_steps.dtype == steps.dtype
                _check_output(is_valid, argument=steps, output=goal_steps)
            with _wrap_errors("hindsight_assign must return an observation with the original keys and shapes"):
                observation = spec.rand(batch_size)
                relabeled = self._assign_goal(observation.clone(), achieved_goal)
                for key, _ in spec.leaves():
                    is_valid = relabeled[key].shape == observation[key].shape
                    _check_output(is_valid, argument=observation[key], output=relabeled[key])

    def gather(self, replay: Replay, positions: Tensor, n_step: int = 1, gamma: Tensor | float = 1.0) -> TensorDict:
        """Return `replay.gather(positions, n_step, gamma)`, with a random subset of the transitions relabelled."""
        group = self._group
        new_goal, is_relabeled = self._sample_goals(replay, positions)
        original_goal = replay.gather_field((group, "observation", "desired_goal"), positions)
        new_goal = new_goal.to(original_goal.dtype)
        desired_goal = torch.where(expand_as_right(is_relabeled, original_goal), new_goal, original_goal)
        future_positions = replay.get_future_positions(positions, n_step)
        overrides = self._recompute_outcomes(
            replay, future_positions, desired_goal=desired_goal, is_relabeled=is_relabeled
        )
        batch = replay.gather(positions, n_step=n_step, gamma=gamma, overrides=overrides)

        if self._has_alive_mask and self._compute_terminated is not None:
            # Agents that left only because the original goal terminated the episode stay active under the new goal.
            last_positions = positions + (batch.get(("next", "steps"), 1) - 1) * replay.num_envs
            is_termination_removed = replay.gather_field(TERMINATED, last_positions) & ~batch[TERMINATED]
            batch["next", group, "alive"] |= is_termination_removed[:, None] & batch[group, "alive"]
        for group_batch in (batch[group], batch["next", group]):
            observation = group_batch["observation"]
            relabeled = self._assign_goal(observation.clone(), new_goal)
            group_batch["observation"] = relabeled.where(is_relabeled, observation)
        return batch

    def _sample_goals(self, replay: Replay, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new goals, `[batch, agent, ...]`, and the bool mask `[batch, agent]` of where they apply."""
        first_positions, last_positions = replay.get_episode_bounds(positions)
        step = (positions - first_positions) // replay.num_envs
        last_step = (last_positions - first_positions) // replay.num_envs
        goal_step = self._select_goal_step(step, last_step).clamp(min=0).minimum(last_step)
        goal_positions = first_positions + goal_step * replay.num_envs
        goal = replay.gather_field(self._achieved_goal_key, goal_positions)
        is_relabeled = torch.rand(len(positions), 1, device=goal.device) < self._relabel_probability
        is_relabeled = is_relabeled.expand(goal.shape[:2])
        if self._has_alive_mask:
            is_relabeled = is_relabeled & replay.gather_field((self._group, "alive"), goal_positions)
        return goal, is_relabeled

    def _recompute_outcomes(
        self, replay: Replay, future_positions: Tensor, desired_goal: Tensor, is_relabeled: Tensor
    ) -> dict[Key, Tensor]:
        """Return the rewards and terminations at `future_positions`, `[batch, n_step]`, under `desired_goal`."""
        batch_size, n_step = future_positions.shape
        achieved_goals = replay.gather_field(self._achieved_goal_key, future_positions).flatten(0, 1)
        desired_goals = desired_goal.repeat_interleave(n_step, 0)

        reward_key = ("next", self._group, "reward")
        rewards = self._compute_reward(achieved_goals, desired_goals).reshape(batch_size, n_step, -1, 1)
        stored_rewards = replay.gather_field(reward_key, future_positions)
        overrides: dict[Key, Tensor] = {
            reward_key: torch.where(is_relabeled[:, None, :, None], rewards, stored_rewards)
        }
        if self._compute_terminated is not None:
            # The episode terminates when the condition holds for all active agents.
            terminated = self._compute_terminated(achieved_goals, desired_goals).reshape(batch_size, n_step, -1).bool()
            if self._has_alive_mask:
                terminated = terminated | ~replay.gather_field((self._group, "alive"), future_positions)
            stored_terminated = replay.gather_field(TERMINATED, future_positions)
            is_any_relabeled = is_relabeled.any(1, keepdim=True)
            overrides[TERMINATED] = torch.where(is_any_relabeled, terminated.all(-1), stored_terminated)
        return overrides


@contextmanager
def _wrap_errors(requirement: str) -> Iterator[None]:
    """Convert any exception in the block to a `UsageError` that states `requirement`."""
    try:
        yield
    except Exception as error:
        raise UsageError(f"{requirement}. {type(error).__name__}: {error}") from error


def _check_output(is_valid: bool, argument: Tensor, output: Tensor) -> None:
    if not is_valid:
        raise ValueError(f"for an input of shape {list(argument.shape)}, it returned shape {list(output.shape)}.")
