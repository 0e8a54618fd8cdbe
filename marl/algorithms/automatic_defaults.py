"""The defaults that depend on the task: `buffer_size`, and `critic_layout="auto"`.

`settings.json` stores their resolved values, and a run resumes only with those. A change to how they are resolved must
therefore still give a stored run its stored values.
"""

import copy
from collections.abc import Mapping
from typing import Any

from marl.algorithms.base import Algorithm
from marl.algorithms.hyperparameters import DEFAULT_BUFFER_SIZE, ActorCriticHyperparameters, AutomaticSize
from marl.data.replay_buffer import compute_transition_bytes
from marl.envs.base import Env
from marl.models.critic import select_layout

REPLAY_BUDGET_BYTES = 4 * 10**9
MIN_REPLAY_STEPS = 16
"""The default replay buffer holds this many steps of each env, even above the budget, for n-step returns."""
_FIRST_RELEASE_DEFAULTS = {"buffer_size": DEFAULT_BUFFER_SIZE, "critic_layout": "rows"}
TASK_DEPENDENT_NAMES = frozenset(_FIRST_RELEASE_DEFAULTS)


def compute_default_buffer_size(env: Env) -> int:
    """Return `DEFAULT_BUFFER_SIZE`, or fewer frames if those would exceed `REPLAY_BUDGET_BYTES`."""
    budget_frames = REPLAY_BUDGET_BYTES // compute_transition_bytes(env)
    return min(max(budget_frames, MIN_REPLAY_STEPS * env.num_envs), DEFAULT_BUFFER_SIZE)


def resolve_defaults(algorithm: Algorithm, env: Env, group: str, stored_settings: object = None) -> Algorithm:
    """Return `algorithm` with a concrete value for each hyperparameter whose default depends on the task.

    Args:
        algorithm: The group's algorithm.
        env: The environment, which supplies the specs.
        group: The name of the group.
        stored_settings: The group's entry in `teams` of the run that is resumed, if there is one. The first release
            had the same defaults for every task, and a run that stored one of those keeps it.
    """
    values: dict[str, Any] = {}
    if isinstance(getattr(algorithm, "buffer_size", None), AutomaticSize):
        values["buffer_size"] = compute_default_buffer_size(env)
    if isinstance(algorithm, ActorCriticHyperparameters) and algorithm.critic_layout == "auto":
        values["critic_layout"] = select_layout(
            group, env.observation_spec, scope=algorithm.critic_scope, network=algorithm.get_critic_network()
        )
    if isinstance(stored_settings, Mapping):
        for name in values:
            if stored_settings.get(name) == _FIRST_RELEASE_DEFAULTS[name]:
                values[name] = _FIRST_RELEASE_DEFAULTS[name]
    if not values:
        return algorithm
    # dataclasses.replace would run a user's __post_init__ again, on its own results.
    resolved = copy.copy(algorithm)
    vars(resolved).update(values)
    return resolved
