"""Exploitability of a frozen policy, estimated by training an approximate best response to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from marl import validation
from marl.accelerate.compiler import raise_compiler_errors
from marl.algorithms import MADDPG, Algorithm
from marl.arena.entrants import format_side
from marl.arena.intervals import Interval, compute_effective_games, compute_rate_interval, mean_interval
from marl.arena.win_rules import compute_outcome_lead, compute_side_return
from marl.envs.base import Env
from marl.envs.task import CompileMode, TaskLike
from marl.errors import UsageError, make_unknown_name_error
from marl.rng import SeedStream, derive_seed
from marl.training.action_mode import ActionMode, find_policies, format_action_mode
from marl.training.actors import PolicySource, make_actor
from marl.training.evaluation import MAX_EPISODES, Evaluation, evaluate
from marl.training.runs.layout import BEST_RESPONSE_MARKER
from marl.training.runs.run import BUILTIN_POLICIES, Run, load
from marl.training.task_preparation import prepare_evaluation_task
from marl.training.train import train

DEFAULT_FRAMES = 500_000
DEFAULT_EPISODES = 500
TRAINING_OPPONENT_LABEL = "the run's own"
RESPONSE_LABEL = "the response"


@dataclass(frozen=True)
class Exploit:
    """The result of `marl.exploit`. Both evaluations use the same initial states. Print it for a summary."""

    frozen: list[str]
    """The frozen groups."""
    opponents: list[str]
    """The other groups, which the best response plays."""
    response: Run
    """The training run of the best response."""
    before: Evaluation
    """The frozen groups against their original opponent."""
    after: Evaluation
    """The frozen groups against the best response."""
    usual: str = TRAINING_OPPONENT_LABEL
    """A short description of the original opponent."""

    @property
    def gains(self) -> Tensor:
        """The best response's return minus the original opponent's, of shape `[episodes]`."""
        return compute_side_return(self.after, self.opponents) - compute_side_return(self.before, self.opponents)

    @property
    def gain(self) -> float:
        """The mean of `gains`. A better response may exist, so `max(gain, 0)` is a lower bound on exploitability."""
        return self.gains.mean().item()

    def __str__(self) -> str:
        gain_interval = mean_interval(self.gains.numpy(), self.after.clusters)
        lines = [
            f"A response to {format_side(self.frozen)}, trained for {self.response.frames:,} frames, "
            f"over {len(self.gains):,} episodes:",
            self._describe_evaluation(self.usual, self.before),
            self._describe_evaluation(RESPONSE_LABEL, self.after),
            f"Gain: {self.gain:.3g} (95% interval {gain_interval.low:.3g} to {gain_interval.high:.3g}).",
            self._describe_conclusion(has_significant_gain=bool(gain_interval.low > 0)),
        ]
        return "\n".join(lines)

    def _compute_opponent_win_rate(self, evaluation: Evaluation) -> Interval | None:
        """Return the win rate of `opponents`, or `None` if the task reports no outcome."""
        if not any("outcome" in info for info in evaluation.info.values()):
            return None
        wins = (compute_outcome_lead(evaluation, [self.opponents, self.frozen]) > 0).double().numpy()
        return compute_rate_interval(wins.mean(), compute_effective_games(wins, evaluation.clusters))

    def _describe_evaluation(self, label: str, evaluation: Evaluation) -> str:
        opponent_return = compute_side_return(evaluation, self.opponents).mean()
        frozen_return = compute_side_return(evaluation, self.frozen).mean()
        win_rate = self._compute_opponent_win_rate(evaluation)
        win_rate_text = "" if win_rate is None else f" and wins {win_rate.mean:.0%}"
        return (
            f"  {label + ':':18} {format_side(self.opponents)} earns {opponent_return:.3g}{win_rate_text}; "
            f"{format_side(self.frozen)} earns {frozen_return:.3g}{format_action_mode(evaluation.action_mode)}"
        )

    def _describe_conclusion(self, has_significant_gain: bool) -> str:
        # The gain misses a weakness that the original opponent exploits too, so the win rates are checked as well.
        frozen = format_side(self.frozen)
        original_label = f"{self.usual} opponent" if self.usual == TRAINING_OPPONENT_LABEL else self.usual
        win_rates = {}
        for label, evaluation in ((RESPONSE_LABEL, self.after), (original_label, self.before)):
            win_rate = self._compute_opponent_win_rate(evaluation)
            if win_rate is not None:
                win_rates[label] = win_rate

        unbeaten = [label for label, rate in win_rates.items() if rate.mean == 1]
        if unbeaten:
            caveat = " The gain is a lower bound: more frames may increase it." if has_significant_gain else ""
            return f"{frozen} is fully exploitable: it lost every game against {' and '.join(unbeaten)}.{caveat}"
        if has_significant_gain:
            return f"The gain is a lower bound on the exploitability of {frozen}: more frames may increase it."
        losses = [f"{rate.mean:.0%} against {label}" for label, rate in win_rates.items() if rate.low > 0.5]
        if losses:
            return f"{frozen} is exploitable even without a clear gain: of its games, it lost {' and '.join(losses)}."
        return (
            f"Training found no clear way to exploit {frozen} more than {original_label} does. That does not show that "
            "there is none: more frames may find one."
        )


@raise_compiler_errors
def exploit(
    run: Run | str | Path,
    group: str | Sequence[str],
    frames: int = DEFAULT_FRAMES,
    seed: int = 0,
    out: str | Path | None = None,
    *,
    algorithm: Algorithm | None = None,
    episodes: int = DEFAULT_EPISODES,
    deterministic: bool | None = None,
    task: TaskLike | None = None,
    teams: Mapping[str, PolicySource] | None = None,
    num_envs: int | None = None,
    log_frames: int | None = None,
    device: torch.device | str = "auto",
    compile: CompileMode = "auto",
    progress: bool = True,
    allow_code_changes: bool = False,
) -> Exploit:
    """Estimate exploitability: freeze `group` of `run`, and train all other groups from scratch as a best response.

    Args:
        run: A run, or its directory.
        group: The group to freeze, or several allied groups.
        frames: The training budget of the best response.
        seed: The seed of training and evaluation.
        out: The run directory of the best response. It resumes like any other run.
        algorithm: The algorithm of the best response. The default is `MADDPG()`.
        episodes: The number of evaluation episodes, both for the original opponent and for the best response.
        deterministic: As in `evaluate`. The frozen groups also act in this mode during training.
        task: The task. The default is that of `run`.
        teams: `{group: team}` for each group that your own code played in `run`.
        num_envs: As in `train`.
        log_frames: As in `train`.
        device: As in `train`.
        compile: As in `train`.
        progress: As in `train`.
        allow_code_changes: As in `train`, for resuming the best response in `out`.

    Returns:
        The best response, both evaluations, and the gain in return.

    Raises:
        UsageError: If `group` names an unknown group, no group, or all groups.
    """
    validation.check_number("episodes", episodes, 2, MAX_EPISODES, integer=True)
    run = run if isinstance(run, Run) else load(run)
    task = prepare_evaluation_task(run.task if task is None else task, run)
    frozen_groups = [group] if isinstance(group, str) else list(dict.fromkeys(group))
    action_mode = ActionMode(task, deterministic)
    with task.make(compile=False) as env:
        for name in frozen_groups:
            if name not in env.groups:
                raise make_unknown_name_error(task.name, "group", name, env.groups)
        opponent_groups = [name for name in env.groups if name not in frozen_groups]
        if not opponent_groups or not frozen_groups:
            raise UsageError(
                f"group must name some groups of {task.name} but not all, because the best response plays the others. "
                f"It names {frozen_groups}."
            )
        original_teams: dict[str, PolicySource] = dict.fromkeys(frozen_groups + opponent_groups, run)
        original_teams.update(teams or {})
        frozen_teams = {
            name: _apply_action_mode(original_teams[name], env=env, group=name, action_mode=action_mode)
            for name in frozen_groups
        }
    train_response = partial(
        train,
        task,
        original_teams | frozen_teams | dict.fromkeys(opponent_groups, algorithm or MADDPG()),
        frames=frames,
        seed=seed,
        out=out,
        num_envs=num_envs,
        log_frames=log_frames,
        device=device,
        compile=compile,
        progress=progress,
        allow_code_changes=allow_code_changes,
    )
    train_response(dry_run=True)  # Validates the arguments before anything is evaluated or written.
    evaluation_seed = derive_seed(seed, SeedStream.SCORING)
    evaluate_teams = partial(evaluate, task, episodes=episodes, seed=evaluation_seed, deterministic=deterministic)
    before = evaluate_teams(original_teams)
    if out is not None:
        run_directory = Path(out).expanduser()
        run_directory.mkdir(parents=True, exist_ok=True)
        validation.check_path_within(run_directory / BEST_RESPONSE_MARKER, run_directory).touch()
    response = train_response()
    after = evaluate_teams(original_teams | dict.fromkeys(opponent_groups, response))
    opponent_labels = dict.fromkeys(
        _describe_opponent(original_teams[name], run=run, group=name, mirror=env.symmetric) for name in opponent_groups
    )
    return Exploit(
        frozen=frozen_groups,
        opponents=opponent_groups,
        response=response,
        before=before,
        after=after,
        usual=" and ".join(opponent_labels),
    )


def _apply_action_mode(source: PolicySource, env: Env, group: str, action_mode: ActionMode) -> PolicySource:
    """Return a copy of `source` whose policies follow `action_mode`, or `source` itself if it contains no policy."""
    actor = make_actor(source, env, group)
    action_mode.apply(actor)
    return actor if find_policies(actor) else source


def _describe_opponent(source: PolicySource, run: Run, group: str, mirror: bool) -> str:
    team = run.team(group, mirror=mirror) if source is run else source
    if isinstance(team, str) and team in BUILTIN_POLICIES:
        return f"the {team} team"
    return TRAINING_OPPONENT_LABEL if source is run else "your team"
