"""The type of a policy, which determines whether evaluation samples its actions by default."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from marl import serialization
from marl.errors import UsageError
from marl.validation import check_choice

type PolicyType = Literal["deterministic", "stochastic", "q_values"]
"""`"stochastic"` policies (PPO, SAC) maximise the return of sampled actions. `"q_values"` are not a distribution."""

type Sampling = bool | Literal["discrete"]
"""Which actions are sampled: all, none, or only the discrete ones. The others take their distribution's mode."""

_TYPES_BY_HYPERPARAMETER: dict[str, PolicyType] = {
    "gae_lambda": "stochastic",
    "target_choice_entropy": "stochastic",
    "mixer": "q_values",
}
"""Hyperparameters that only one algorithm family has. Unlike its name, they also identify users' subclasses."""


def read_policy_type(path: Path, header: Mapping[str, Any]) -> PolicyType:
    """Return the type of the policy in the file `path`, whose metadata is `header`.

    Early format-1 files do not store it. It is then inferred from a Gaussian action distribution, or from the
    hyperparameters of the run that contains the file.
    """
    if "policy_type" in header:
        check_choice("Its policy_type", header["policy_type"], get_args(PolicyType.__value__))
        return header["policy_type"]
    if header["class"] is None and header["continuous"] != "deterministic":
        return "stochastic"
    hyperparameters = _read_hyperparameters(path, header["group"])
    for name, policy_type in _TYPES_BY_HYPERPARAMETER.items():
        if name in hyperparameters:
            return policy_type
    return "deterministic"


def find_run_directory(policy_path: Path) -> Path | None:
    """Return `RUN` for a path of the form `RUN/policies/FILE` or `RUN/snapshots/FRAMES/FILE`, and otherwise None."""
    directory = policy_path.absolute().parent
    if directory.parent.name == "snapshots":
        return directory.parent.parent
    return directory.parent if directory.name == "policies" else None


def _read_hyperparameters(policy_path: Path, group: str) -> Mapping[str, Any]:
    """Return the hyperparameters of `group` in the run that contains `policy_path`, or `{}` if there is none."""
    run_directory = find_run_directory(policy_path)
    if run_directory is None:
        return {}
    try:
        settings = serialization.read_json(run_directory / "settings.json", "settings")
    except UsageError:
        return {}
    teams = settings.get("teams")
    hyperparameters = teams.get(group) if isinstance(teams, dict) else None
    return hyperparameters if isinstance(hyperparameters, dict) else {}
