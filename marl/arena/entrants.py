"""The participants of a tournament: its two sides, and the actors that each entrant supplies for them."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from marl.arena.ratings import MAX_ENTRANTS
from marl.envs.base import Env
from marl.errors import UsageError, make_unknown_name_error
from marl.identity import compute_identity
from marl.models.policy import Policy
from marl.training.action_mode import ActionMode
from marl.training.actors import Actor, PolicySource, make_actor
from marl.training.config_parsing import load_if_path
from marl.training.runs.run import BUILTIN_POLICIES, Run
from marl.training.runs.settings import normalize_settings

type Side = tuple[str, ...]
"""The names of allied groups."""
type SidesArgument = Sequence[str | Sequence[str]] | None
"""The argument `sides` of `marl.crossplay`."""


@dataclass(frozen=True)
class Team:
    """The actor of one group, with its identity and its training history."""

    actor: Actor
    key: str
    """Equal for teams that act identically: `"random"`, `"scripted"`, a function's `id`, or a policy's digest.

    A digest is followed by the sampling mode, if any, and the digest of the user's code, if any, separated by spaces.
    The names of cached result files are derived from this key.
    """
    is_cacheable: bool = True
    """Whether `key` identifies the same actor in a later call. That is false for a function."""
    run_key: str | None = None
    """The JSON settings of the run that trained the policy, which are equal for all snapshots of that run."""
    frames: int = 0
    """The number of frames that the policy was trained for."""
    algorithm_settings: Mapping[str, Any] = field(default_factory=dict)
    """The name and hyperparameters of the algorithm, including those of self-play."""
    training_teams: Mapping[tuple[str, str], bool] = field(default_factory=dict)
    """Maps the `(group, base_key)` of each team in the policy's run to whether that run trained it."""

    @property
    def base_key(self) -> str:
        """`key` without the suffixes that follow a policy's digest."""
        return self.key.partition(" ")[0]


type Lineup = dict[str, Team]
"""A team for each group of a side, or for each group of a pairing."""


@dataclass(frozen=True)
class Entrant:
    """A named participant of a tournament."""

    name: str
    lineups: tuple[Lineup, ...]
    """One for each side. It is empty for a side that the entrant does not play."""


def resolve_sides(sides: SidesArgument, env: Env) -> tuple[Side, Side]:
    """Validate that `sides` partitions the groups of `env` into two sides. The default is one side per group."""
    groups = list(env.groups)
    if len(groups) == 1:
        raise UsageError(
            f"{env.name} has one group, {groups[0]!r}, and cross-play needs two sides. Use evaluate to score each run, "
            "or split the agents into groups with Task(..., groups=...) and train on that task."
        )
    example = f"sides={[groups[0], groups[1:]]} or --sides {shlex.join([groups[0], ','.join(groups[1:])])}"
    if sides is None:
        if len(groups) > 2:
            raise UsageError(f"{env.name} has the groups {', '.join(groups)}. Specify the allies, as in {example}.")
        sides = groups
    if not isinstance(sides, list | tuple) or len(sides) != 2 or not all(sides):
        raise UsageError(f"sides must be two groups or lists of groups, as in {example}, not {sides!r}.")
    first_side, second_side = (tuple(side) if isinstance(side, list | tuple) else (side,) for side in sides)
    assigned_groups = first_side + second_side
    _check_group_names(assigned_groups, env)
    for group in groups:
        if assigned_groups.count(group) != 1:
            raise UsageError(f"Group {group!r} must be on exactly one side, as in {example}.")
    return first_side, second_side


def format_side(side: Sequence[str]) -> str:
    """Return the name of a side, such as `"leader+chaser"`."""
    return "+".join(side)


def resolve_entrants(
    entrants: Mapping[Any, Any], sides: Sequence[Side], env: Env, action_mode: ActionMode
) -> list[Entrant]:
    """Resolve the argument `entrants` of `marl.crossplay`.

    Each actor is called on one observation of `env`, so that an incompatible entrant fails before any episode.
    """
    if not isinstance(entrants, Mapping) or not entrants:
        raise UsageError(f"entrants must be a dict such as {{'maddpg': run, 'random': 'random'}}, not {entrants!r}.")
    named_sources = list(_expand_snapshots(entrants))
    check_entrant_count(len(named_sources))
    resolved: dict[str, Entrant] = {}
    env.reset()
    for name, source in named_sources:
        if not name.strip() or not name.isprintable() or name in resolved:
            raise UsageError(f"Each entrant needs a unique, non-empty and printable name, but one is named {name!r}.")
        try:
            resolved[name] = Entrant(name, _make_lineups(source, sides=sides, env=env, action_mode=action_mode))
        except UsageError as error:
            raise UsageError(f"Entrant {name!r} cannot take part. {error}") from None
        except Exception as error:
            error.add_note(f"Raised while calling entrant {name!r} on an observation of {env.name}.")
            raise
    for side_index, side in enumerate(sides):
        if not any(entrant.lineups[side_index] for entrant in resolved.values()):
            raise UsageError(f"No entrant can play {format_side(side)}. Add one that can, such as 'random'.")
    return list(resolved.values())


def check_entrant_count(entrant_count: int) -> None:
    """Raise `UsageError` if `entrant_count` exceeds `MAX_ENTRANTS`."""
    if entrant_count > MAX_ENTRANTS:
        raise UsageError(
            f"There are {entrant_count:,} entrants, and the limit is {MAX_ENTRANTS}. Pass fewer runs or snapshots."
        )


def _expand_snapshots(entrants: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each name and policy source. The result of `run.snapshots()` becomes one entrant per snapshot."""
    for name, source in entrants.items():
        if isinstance(source, Mapping) and source and all(isinstance(frames, int) for frames in source):
            for frames, snapshot in source.items():
                yield f"{name}@{frames}", snapshot
        else:
            yield str(name), source


def _make_lineups(
    source: PolicySource | Mapping[str, PolicySource], sides: Sequence[Side], env: Env, action_mode: ActionMode
) -> tuple[Lineup, ...]:
    """Return one entrant's lineup for each side."""
    source = load_if_path(source)
    if isinstance(source, Mapping):
        sources_by_group = source
    else:
        sources_by_group = dict.fromkeys(_find_playable_groups(source, env), source)
    _check_group_names(list(sources_by_group), env)
    complete_sides = [side for side in sides if all(group in sources_by_group for group in side)]
    has_unused_group = any(all(group not in side for side in complete_sides) for group in sources_by_group)
    if not complete_sides or (has_unused_group and isinstance(source, Mapping)):
        available = f"a team for only {format_side(list(sources_by_group))}" if sources_by_group else "no team"
        raise UsageError(
            f"It has {available}, but a side is {' or '.join(map(format_side, sides))}. "
            "Pass {group: team} with every group of a side."
        )
    lineups = []
    for side in sides:
        groups = side if side in complete_sides else ()
        lineups.append(
            {group: make_team(sources_by_group[group], env, group, action_mode=action_mode) for group in groups}
        )
    return tuple(lineups)


def _find_playable_groups(source: PolicySource, env: Env) -> list[str]:
    """Return the groups that `source` can play. If there are none, return all, so that `make_team` reports why."""
    if isinstance(source, Policy) and source.group in env.groups and not env.symmetric:
        return [source.group]
    groups = []
    for group in env.groups:
        try:
            if isinstance(source, Run):
                source.team(group, mirror=env.symmetric)
            elif isinstance(source, Policy | str):
                make_actor(source, env, group)
        except UsageError:
            continue
        groups.append(group)
    return groups or list(env.groups)


def make_team(source: PolicySource, env: Env, group: str, *, action_mode: ActionMode) -> Team:
    """Make the team of `group` from a policy source, and validate its action for the current observation of `env`."""
    source = load_if_path(source)
    run = source if isinstance(source, Run) else None
    if run is not None:
        source = run.team(group, mirror=env.symmetric)
    actor = make_actor(source, env, group)
    data = env.observe()
    action_mode.apply(actor)
    actor(data)
    if validation_error := env.action_spec[group, "action"].fault(data[group, "action"]):
        raise UsageError(f"Its action for group {group!r} {validation_error}.")

    if isinstance(source, str):
        return Team(actor, key=source)
    if not isinstance(source, Policy):
        return Team(actor, key=f"function {id(source)}", is_cacheable=False)
    assert isinstance(actor, Policy)
    key = _compute_policy_key(actor)
    if run is None or not _is_trained_in(run, source.group):
        return Team(actor, key=key)
    settings = normalize_settings(run.settings)
    algorithm_settings = settings["teams"][source.group]
    if self_play := settings.get("self_play"):
        name = f"{algorithm_settings['algorithm']} with self-play"
        algorithm_settings = {**algorithm_settings, **self_play, "algorithm": name}
    return Team(
        actor,
        key=key,
        run_key=json.dumps(settings, sort_keys=True),
        frames=run.frames,
        algorithm_settings=algorithm_settings,
        training_teams=_get_training_teams(run),
    )


def _compute_policy_key(policy: Policy) -> str:
    fields = [policy.digest()]
    if policy.sampling:
        fields.append(f"sampling={policy.sampling}")
    code_identity = compute_identity([type(policy), policy.architecture])
    if code_identity.definitions:
        fields.append(f"code={code_identity.digest}")
    return " ".join(fields)


def _get_training_teams(run: Run) -> dict[tuple[str, str], bool]:
    policies = {(group, policy.digest()): _is_trained_in(run, group) for group, policy in run.policies.items()}
    builtin = {(group, team): False for group, team in run.settings["teams"].items() if team in BUILTIN_POLICIES}
    return policies | builtin


def _is_trained_in(run: Run, group: str) -> bool:
    return is_algorithm_settings(run.settings["teams"].get(group))


def is_algorithm_settings(team_settings: object) -> bool:
    """Return whether a value of `Run.settings["teams"]` describes an algorithm, as opposed to a fixed policy."""
    return isinstance(team_settings, Mapping) and "algorithm" in team_settings


def _check_group_names(groups: Sequence[object], env: Env) -> None:
    for group in groups:
        if not isinstance(group, str) or group not in env.groups:
            raise make_unknown_name_error(env.name, "group", group, env.groups)


def are_from_same_run(first: Lineup, second: Lineup) -> bool:
    """Return whether one run trained a team of `first` and a team of `second`."""
    first_run_keys = {team.run_key for team in first.values() if team.run_key}
    return any(team.run_key in first_run_keys for team in second.values())


def have_trained_together(first: Lineup, second: Lineup) -> bool:
    """Return whether two lineups are from the same run, or one was trained against a team of the other."""
    return (
        are_from_same_run(first, second) or _was_trained_against(first, second) or _was_trained_against(second, first)
    )


def _was_trained_against(learners: Lineup, opponents: Lineup) -> bool:
    for learner in learners.values():
        for group, opponent in opponents.items():
            key = (group, opponent.base_key)
            if key not in learner.training_teams:
                continue
            # Two runs with the same seed have equal weights until their first update. If each run trained its own copy
            # of the opponent's policy, equal digests do not mean that the runs met.
            is_independent_copy = learner.training_teams[key] and opponent.run_key is not None
            if not is_independent_copy:
                return True
    return False
