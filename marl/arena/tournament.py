"""Round-robin cross-play: lists the pairings, evaluates those that are not cached, and builds the payoff table."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from marl.arena.batched_evaluation import MAX_BLOCK_SIZE, BatchedEvaluator, make_random_pairing
from marl.arena.entrants import Entrant, Lineup, SidesArgument, make_team, resolve_entrants, resolve_sides
from marl.arena.payoff_table import Table
from marl.arena.result_cache import ResultCache, compute_pairing_key
from marl.arena.seed_grouping import check_labels
from marl.arena.win_rules import WinArgument, check_win, resolve_win_rule
from marl.envs.base import Env
from marl.envs.shared_randomness import detect_shared_randomness
from marl.envs.task import CompileMode, TaskLike, as_task, resolve_device
from marl.errors import UsageError
from marl.rng import MAX_SEED, RandomStream, SeedStream, derive_evaluation_seed, derive_seed
from marl.training.action_mode import ActionMode, check_deterministic
from marl.training.actors import PolicySource, expand_to_groups
from marl.training.evaluation import Evaluation, describe_actors
from marl.training.task_preparation import prepare_evaluation_task
from marl.validation import check_choice, check_number

MAX_EPISODES_PER_PAIRING = 100_000
MAX_TOTAL_EPISODES = 20_000_000
"""The results of all episodes are kept in memory."""
PROBE_NUM_ENVS = 7
TILE_ROWS = 6
"""Pairings are batched in tiles of this many rows, because a square tile needs the fewest policy calls per step."""


@dataclass(frozen=True)
class EvaluationConfig:
    """How pairings are evaluated and where results are cached. `marl.crossplay` documents the fields."""

    episodes: int
    seed: int
    output_directory: Path | None
    device: torch.device | str
    compile: CompileMode
    progress: bool
    workers: int = 0
    deterministic: bool | None = None

    def __post_init__(self) -> None:
        check_number("episodes", self.episodes, 1, MAX_EPISODES_PER_PAIRING, integer=True)
        check_number("seed", self.seed, 0, MAX_SEED, integer=True)
        check_choice("compile", self.compile, (True, False, "auto"))
        check_deterministic(self.deterministic)
        resolve_device(self.device)


def run_tournament(
    task: TaskLike,
    entrants: Mapping[Any, Any],
    config: EvaluationConfig,
    *,
    sides: SidesArgument = None,
    win: WinArgument = "auto",
    labels: Mapping[str, str] | None = None,
    table_class: type[Table] = Table,
) -> Table:
    """Run the tournament of `marl.crossplay`, which documents the arguments, without writing a report.

    Returns:
        An instance of `table_class`. `marl.reports` passes a subclass that adds text and HTML display.
    """
    check_win(win)
    policy_sources = list(entrants.values()) if isinstance(entrants, Mapping) else []
    task = prepare_evaluation_task(task, policy_sources, workers=config.workers)
    with _open_evaluator(task, config) as (probe_env, evaluator):
        resolved_sides = resolve_sides(sides, probe_env)
        action_mode = ActionMode(evaluator.task, config.deterministic)
        resolved_entrants = resolve_entrants(entrants, sides=resolved_sides, env=probe_env, action_mode=action_mode)
        check_labels(resolved_entrants, labels or {})
        pairings_by_cell = _list_pairings(resolved_entrants)
        _check_total_episodes(len(pairings_by_cell), evaluator.episodes)
        pairings = list(pairings_by_cell.values())

        if win == "auto" and not evaluator.task.opposed:
            win = "none"
        needs_random_baseline = win in ("auto", "par") and not probe_env.symmetric
        if needs_random_baseline:
            pairings.append(make_random_pairing(probe_env, action_mode))
        evaluations, is_cached = _load_or_evaluate(evaluator, pairings, groups=list(probe_env.groups), config=config)

    random_baseline = evaluations.pop() if needs_random_baseline else None
    return table_class(
        task=evaluator.task,
        sides=resolved_sides,
        entrants=resolved_entrants,
        evaluations=dict(zip(pairings_by_cell, evaluations, strict=True)),
        rule=resolve_win_rule(win, resolved_sides, evaluations, random_baseline=random_baseline),
        seed=evaluator.seed,
        reused=sum(is_cached[: len(evaluations)]),
        labels=labels,
    )


def evaluate_matchups(
    task: TaskLike, matchups: Sequence[Mapping[str, PolicySource]], config: EvaluationConfig
) -> list[Evaluation]:
    """Evaluate each `{group: policy source}` with the initial states and the cache of a tournament.

    Unlike `run_tournament`, this accepts a task with any number of groups.
    """
    _check_total_episodes(len(matchups), config.episodes)
    with _open_evaluator(task, config) as (probe_env, evaluator):
        probe_env.reset()
        action_mode = ActionMode(evaluator.task, config.deterministic)
        pairings = [
            {
                group: make_team(source, probe_env, group, action_mode=action_mode)
                for group, source in expand_to_groups(matchup, probe_env).items()
            }
            for matchup in matchups
        ]
        evaluations, _ = _load_or_evaluate(evaluator, pairings, groups=list(probe_env.groups), config=config)
    return evaluations


def _list_pairings(entrants: Sequence[Entrant]) -> dict[tuple[int, int], Lineup]:
    """Return the pairings by `(row, column)` index into `entrants`, in evaluation order."""
    cells = sorted(product(range(len(entrants)), repeat=2), key=lambda cell: (cell[0] // TILE_ROWS, cell[1]))
    pairings = {}
    for row, column in cells:
        first_lineup = entrants[row].lineups[0]
        second_lineup = entrants[column].lineups[1]
        if first_lineup and second_lineup:
            pairings[row, column] = first_lineup | second_lineup
    return pairings


def _check_total_episodes(pairing_count: int, episodes: int) -> None:
    if pairing_count * episodes > MAX_TOTAL_EPISODES:
        raise UsageError(
            f"{pairing_count:,} pairings with episodes={episodes:,} exceed the limit of {MAX_TOTAL_EPISODES:,} "
            f"episodes in total. Decrease episodes to {MAX_TOTAL_EPISODES // pairing_count:,}."
        )


@contextmanager
def _open_evaluator(task: TaskLike, config: EvaluationConfig) -> Iterator[tuple[Env, BatchedEvaluator]]:
    """Yield a small env for validating actors and `workers`, and the evaluator. The caller's RNG state is preserved."""
    task = as_task(task)
    device = resolve_device(config.device)
    episodes = int(config.episodes)
    seed = int(config.seed)
    probe_seed = derive_evaluation_seed(seed)
    with (
        RandomStream(derive_seed(seed, SeedStream.ROLLOUT), device),
        torch.no_grad(),
        task.make(PROBE_NUM_ENVS, seed=probe_seed, device=device, compile=False, workers=config.workers) as probe_env,
    ):
        shared_randomness = detect_shared_randomness(task)
        evaluator = BatchedEvaluator(
            task=task,
            episodes=episodes,
            seed=seed,
            block_size=shared_randomness.choose_batch_size(probe_env, episodes, MAX_BLOCK_SIZE),
            device=device,
            shared_randomness=shared_randomness,
            workers=config.workers,
        )
        yield probe_env, evaluator


def _load_or_evaluate(
    evaluator: BatchedEvaluator, pairings: Sequence[Lineup], groups: list[str], config: EvaluationConfig
) -> tuple[list[Evaluation], list[bool]]:
    """Return each pairing's result, and whether it was cached. Equal pairings get the same `Evaluation` object."""
    keys = [compute_pairing_key(pairing) for pairing in pairings]
    pairings_by_key = dict(zip(keys, pairings, strict=True))
    cache = None if config.output_directory is None else ResultCache(config.output_directory, evaluator, groups)
    cached = {}
    missing = {}
    for key, pairing in pairings_by_key.items():
        evaluation = None if cache is None else cache.read(pairing)
        if evaluation is None:
            missing[key] = pairing
        else:
            cached[key] = evaluation

    evaluations = cached | _evaluate_and_cache(evaluator, missing, cache=cache, config=config)
    for key, pairing in pairings_by_key.items():
        evaluations[key] = replace(
            evaluations[key],
            clusters=evaluator.compute_clusters(pairing),
            action_mode=describe_actors(team.actor for team in pairing.values()),
        )
    return [evaluations[key] for key in keys], [key in cached for key in keys]


def _evaluate_and_cache(
    evaluator: BatchedEvaluator, pairings: dict[str, Lineup], cache: ResultCache | None, config: EvaluationConfig
) -> dict[str, Evaluation]:
    if not pairings:
        return {}
    console = Console(stderr=True)
    show_progress = config.progress and (console.is_terminal or console.is_jupyter)
    evaluations = {}
    with evaluator.make_batch_env(len(pairings), config.compile) as env:
        for key, evaluation in track(
            evaluator.evaluate_pairings(env, pairings),
            description="Evaluating",
            total=len(pairings),
            console=console,
            transient=True,
            disable=not show_progress,
        ):
            evaluations[key] = evaluation
            if cache is not None:
                cache.write(pairings[key], evaluation)
    return evaluations
