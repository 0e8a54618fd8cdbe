"""Assigns agents to groups. The agents of a group have equal spaces and one learner."""

import re
from collections.abc import Callable, Mapping, Sequence

from marl.errors import UsageError, make_unknown_name_error

RESERVED_NAMES = ("next", "first", "state", "terminated", "truncated")
"""The other top-level keys of an env's data."""
DEFAULT_GROUP = "agent"
AGENT_INDEX = re.compile(r"[-_ .:#/]*(\d+|\[\d+\]|\(\d+\))$")
"""The index at the end of an agent's name, as in `red_0`, `red0` or `red[0]`."""

Grouping = Mapping[str, Sequence[str]] | frozenset[str] | None
"""The agents of each group, or the group names that the caller's policies refer to, or None for the default."""


def check_groups(groups: object) -> None:
    """Raise `UsageError` unless `groups` maps strings to lists or tuples of strings."""
    is_valid = isinstance(groups, Mapping) and all(
        isinstance(agents, list | tuple) and all(isinstance(name, str) for name in (group, *agents))
        for group, agents in groups.items()
    )
    if not is_valid:
        raise UsageError(f"groups must be like {{'red': ['agent_0', 'agent_1']}}, not {groups!r}.")


def group_agents(spaces: Mapping[str, object], grouping: Grouping = None) -> dict[str, list[str]]:
    """Return the agents of each group.

    By default, agents are grouped by their name without its trailing index. If agents of one name have different
    spaces, each set with equal spaces becomes a group that is named after its first agent.

    Args:
        spaces: For each agent, an object that compares equal between agents with equal spaces.
        grouping: A mapping is validated and used as it is. A set of group names selects the default grouping, unless
            those names exist only if agents such as `player1` and `player2` are separate groups. Runs of task
            revision 1 were trained with such groups.
    """
    if isinstance(grouping, Mapping):
        _check_explicit_groups(spaces, grouping)
        groups = {group: list(agents) for group, agents in grouping.items()}
    else:
        groups = _group_by_name(spaces, _strip_index)
        if grouping and not grouping <= groups.keys():
            revision_1_groups = _group_by_name(spaces, _strip_separated_index)
            if grouping <= revision_1_groups.keys():
                groups = revision_1_groups
    for group in groups:
        if group in RESERVED_NAMES or not group or not group.isprintable():
            raise UsageError(f"A group cannot be named {group!r}. Rename it with Task(..., groups={{name: agents}}).")
    return groups


def _strip_index(agent: str) -> str:
    name = AGENT_INDEX.sub("", agent) or DEFAULT_GROUP
    return _strip_separated_index(agent) if name in RESERVED_NAMES else name


def _strip_separated_index(agent: str) -> str:
    """Remove a trailing index only if an underscore or a space precedes it."""
    return re.sub(r"[_ ]\d+$", "", agent) or agent


def _group_by_name(spaces: Mapping[str, object], get_group_name: Callable[[str], str]) -> dict[str, list[str]]:
    subgroups_by_name: dict[str, list[list[str]]] = {}
    for agent, space in spaces.items():
        subgroups = subgroups_by_name.setdefault(get_group_name(agent), [])
        matching_subgroup = next((agents for agents in subgroups if spaces[agents[0]] == space), None)
        if matching_subgroup is None:
            subgroups.append([agent])
        else:
            matching_subgroup.append(agent)
    groups = {}
    for name, subgroups in subgroups_by_name.items():
        for agents in subgroups:
            groups[name if len(subgroups) == 1 else agents[0]] = agents
    return groups


def _check_explicit_groups(spaces: Mapping[str, object], groups: Mapping[str, Sequence[str]]) -> None:
    listed_agents = [agent for agents in groups.values() for agent in agents]
    for agent in listed_agents:
        if agent not in spaces:
            raise make_unknown_name_error("The task", "agent", agent, valid_names=spaces)
    for agent in spaces:
        count = listed_agents.count(agent)
        if count != 1:
            raise UsageError(f"groups must list each agent once, but lists {agent!r} {count} times.")
    for group, agents in groups.items():
        if not agents:
            raise UsageError(f"Group {group!r} has no agents. Remove it from groups.")
        for agent in agents:
            if spaces[agent] != spaces[agents[0]]:
                raise UsageError(f"{agents[0]!r} and {agent!r} have different spaces, so they need separate groups.")
