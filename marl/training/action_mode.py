"""The `deterministic` argument of evaluation, which decides which policies sample their actions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import nn

from marl.envs.task import Task
from marl.errors import UsageError
from marl.models.policy import Policy
from marl.models.policy_type import Sampling

_SAMPLING_LABELS: dict[Sampling, str] = {True: "actions sampled", "discrete": "discrete actions sampled"}


@dataclass(frozen=True)
class ActionMode:
    """Decides which policies sample their actions in `task`. See `evaluate` for `deterministic`."""

    task: Task
    deterministic: bool | None = None

    def __post_init__(self) -> None:
        check_deterministic(self.deterministic)

    def choose_sampling(self, policy: Policy) -> Sampling:
        """Return which actions of `policy` are sampled. Modes with the same effect give the same value."""
        has_categorical = policy.action_spec.num_discrete_actions > 0 and policy.policy_type != "q_values"
        has_gaussian = policy.continuous != "deterministic"
        if self.deterministic is not None:
            return not self.deterministic and (has_categorical or has_gaussian)
        # An opponent can exploit the mode of a mixed strategy.
        if policy.policy_type == "stochastic" and has_categorical and self.task.opposed:
            return "discrete" if has_gaussian else True
        return False

    def apply(self, actor: object) -> None:
        """Set `sampling` on the policies in `actor`, which must be a copy such as `make_actor` returns."""
        for policy in find_policies(actor):
            policy.sampling = self.choose_sampling(policy)


def check_deterministic(deterministic: object) -> None:
    """Raise `UsageError` unless `deterministic` is a bool or None."""
    if deterministic is not None and not isinstance(deterministic, bool):
        raise UsageError(f"deterministic must be True, False or None, not {deterministic!r}.")


def find_policies(actor: object) -> list[Policy]:
    """Return the policies among `actor` and its submodules."""
    modules = actor.modules() if isinstance(actor, nn.Module) else ()
    return [module for module in modules if isinstance(module, Policy)]


def format_action_mode(action_mode: str | None, prefix: str = ". ") -> str:
    """Return the text that appends `action_mode` to a line of output, or `""` if it is None."""
    return f"{prefix}Policy actions: {action_mode}" if action_mode else ""


def describe_action_mode(actors: Mapping[str, Iterable[object]]) -> str | None:
    """Describe which policies sample their actions.

    Args:
        actors: The actors of each group or tournament participant, by name.

    Returns:
        A text that starts with `deterministic` or `stochastic`, or None if no actor contains a policy.
    """
    # The inner dicts are ordered sets.
    names_by_sampling: dict[Sampling, dict[str, None]] = {}
    for name, named_actors in actors.items():
        for actor in named_actors:
            for policy in find_policies(actor):
                names_by_sampling.setdefault(policy.sampling, {})[name] = None
    if not names_by_sampling:
        return None
    policies_differ = len(names_by_sampling) > 1
    details = [
        f"{label} for {', '.join(names_by_sampling[sampling])}" if policies_differ else label
        for sampling, label in _SAMPLING_LABELS.items()
        if sampling in names_by_sampling
    ]
    return f"stochastic ({'; '.join(details)})" if details else "deterministic"
