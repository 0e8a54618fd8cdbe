"""Builds a VMAS simulator from a scenario class and its options."""

import copy
import functools
import inspect
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from vmas.simulator.core import Agent
from vmas.simulator.environment import Environment
from vmas.simulator.scenario import BaseScenario

from marl.envs.vmas import registry, scenario_patches
from marl.envs.vmas.agent_mapping import add_vectorization_note
from marl.envs.vmas.option_sharing import OptionSnapshot, is_shareable
from marl.envs.vmas.options import SIMULATOR_OPTIONS, get_scenario_options
from marl.errors import UsageError
from marl.rng import RandomStream

DEFAULT_MAX_STEPS = 100
SPAWN_FAILURE_WARNING = "It is taking many iterations to spawn"
"""The start of VMAS's warning after 50,000 attempts to spawn an entity. Its rejection sampling would never stop."""
UNUSED_OPTIONS_WARNING = "Scenario kwargs"
"""The start of the warning from VMAS's `check_kwargs_consumed`."""


@torch.inference_mode(False)  # In-place writes are detected by version counters, which inference tensors do not have.
def build_simulator(
    num_envs: int,
    *,
    task_name: str,
    source: registry.ScenarioSource,
    options: Mapping[str, Any],
    device: torch.device,
    max_steps: int | None,
    seed: int,
    share_options: bool = False,
) -> tuple[Environment, RandomStream]:
    """Build a simulator without affecting the global random generators.

    Args:
        num_envs: The batch size.
        task_name: The name of the task, for messages.
        source: A scenario class, or a `partial` of one, whose keywords are defaults for `options`.
        options: The keyword arguments for the scenario's `__init__` and `make_world`, and for the simulator.
        device: The device of the simulator.
        max_steps: The time limit. With None it is the scenario's `max_steps` attribute, or 100.
        seed: The seed of the random stream.
        share_options: Whether the scenario gets the caller's mutable options by reference, and so sees later changes
            to them. Otherwise it gets deep copies.

    Returns:
        The simulator and its random stream, which is in the same state as after `vmas.make_env(seed=seed)`.

    Raises:
        UsageError: If the scenario does not accept `options`.
    """
    builder = _ScenarioBuilder(task_name, source, options)
    simulator = Environment.__new__(Environment)
    stream = RandomStream(seed, device)
    # VMAS calls `_seed` between `make_world` and the first reset. Its own version would also seed every GPU.
    simulator._seed = lambda seed: stream.restart()
    with torch.no_grad(), builder.translate_errors():
        with RandomStream(seed, device):
            shared_names = builder.find_shareable_options(device) if share_options else set()
        with stream:
            scenario, world_options = builder.instantiate_scenario(builder.copy_options(shared_names))
            inspect.unwrap(Environment.__init__)(
                simulator,
                scenario,
                num_envs=num_envs,
                device=device,
                max_steps=max_steps,
                seed=seed,
                terminated_truncated=True,
                **world_options,
            )
    del simulator._seed
    scenario_limit = None if max_steps else _read_max_steps(task_name, scenario)
    simulator.max_steps = max_steps or scenario_limit or DEFAULT_MAX_STEPS
    follows_scenario_limit = scenario_limit is not None and not registry.is_bundled(source)
    if follows_scenario_limit or any(_needs_message_offset(simulator, agent) for agent in simulator.agents):
        simulator.__class__ = _AdjustedEnvironment
        simulator.follows_scenario_limit = follows_scenario_limit
    return simulator, stream


def get_class_max_steps(source: registry.ScenarioSource) -> int:
    """Return the time limit of task revision 1, which ignores a `max_steps` that is set on the scenario instance."""
    return getattr(source, "max_steps", None) or DEFAULT_MAX_STEPS


def _read_max_steps(task_name: str, scenario: BaseScenario) -> int | None:
    """Return `scenario.max_steps` rounded up, or None if it is missing, not positive or infinite."""
    limit = getattr(scenario, "max_steps", None)
    if isinstance(limit, torch.Tensor) and limit.numel() == 1:
        limit = limit.item()
    if limit is not None and not isinstance(limit, Real):
        raise UsageError(
            f"The attribute max_steps of {task_name} is a {type(limit).__name__}, but a time limit is one number. "
            "Pass Task(..., max_steps=N) (--max-steps N) with the length of the longest episode."
        )
    return math.ceil(float(limit)) if limit is not None and 0 < float(limit) < math.inf else None


class _ScenarioBuilder:
    """Instantiates a scenario class with the options that its constructor reads."""

    def __init__(self, task_name: str, source: registry.ScenarioSource, options: Mapping[str, Any]) -> None:
        self._task_name = task_name
        self._scenario_class = registry.get_scenario_class(source)
        self._positional_arguments = source.args if isinstance(source, functools.partial) else ()
        self._options = {**source.keywords, **options} if isinstance(source, functools.partial) else options
        self._scenario_options = get_scenario_options(self._scenario_class)

    def copy_options(self, shared_names: set[str]) -> dict[str, Any]:
        """Return deep copies of the options, except for those in `shared_names`, which are not copied."""
        shared = {name: self._options[name] for name in shared_names}
        unshared = {name: value for name, value in self._options.items() if name not in shared}
        return copy.deepcopy(unshared) | shared

    def find_shareable_options(self, device: torch.device) -> set[str]:
        """Return the names of the mutable options that `make_world` does not modify.

        If any other were shared, the next simulator would be built from its modified value.
        """
        names = [name for name, value in self._options.items() if is_shareable(value)]
        if not names:
            return set()
        options = self.copy_options(shared_names=set())
        snapshots = {name: OptionSnapshot(options[name]) for name in names}
        scenario, world_options = self.instantiate_scenario(options)
        make_world_options = {name: value for name, value in world_options.items() if name not in SIMULATOR_OPTIONS}
        scenario.env_make_world(1, device, **make_world_options)
        return {name for name, snapshot in snapshots.items() if snapshot.is_preserved()}

    def instantiate_scenario(self, options: Mapping[str, Any]) -> tuple[BaseScenario, dict[str, Any]]:
        """Return a scenario instance, and the options for the simulator and `make_world`."""
        constructor_options, world_options = self._scenario_options.split_options(self._task_name, options)
        arguments = copy.deepcopy(self._positional_arguments)
        try:
            inspect.signature(self._scenario_class).bind(*arguments, **constructor_options)
        except TypeError as error:
            raise UsageError(
                f"{self._task_name}.__init__ cannot be called: {error}. Its arguments are options of the task, "
                "as in Task(..., name=value) or --set name=value."
            ) from None
        scenario = self._scenario_class(*arguments, **constructor_options)
        if not hasattr(scenario, "_world"):  # Its constructor does not call `super().__init__()`.
            BaseScenario.__init__(scenario)
        if self._scenario_class.__module__ == scenario_patches.SAMPLING_MODULE:
            scenario.nomrlize_pdf = scenario_patches.BatchedPeakSearch(scenario)
        return scenario, world_options

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert VMAS's warnings, and a scenario's rejection of its options, to `UsageError`."""
        options = dict(self._options)
        # These options are certainly unused if `check_kwargs_consumed` reports them.
        checked_names = [name for name in options if not self._scenario_options.may_read_after_check(name)]
        with warnings.catch_warnings():
            warnings.filterwarnings("error", SPAWN_FAILURE_WARNING)
            warnings.filterwarnings("ignore", UNUSED_OPTIONS_WARNING)
            for name in checked_names:
                warnings.filterwarnings("error", f"(?s){UNUSED_OPTIONS_WARNING}.*{re.escape(repr(name))}: ")
            try:
                yield
            except UsageError:
                raise
            except UserWarning as warning:
                if str(warning).startswith(SPAWN_FAILURE_WARNING):
                    raise UsageError(
                        f"{self._task_name} cannot spawn its entities without overlap with the options {options}. "
                        "Use fewer or smaller entities, or a larger world."
                    ) from None
                for name in checked_names:
                    if f"{name!r}: " in str(warning):
                        raise self._scenario_options.make_unused_error(self._task_name, name) from None
                raise
            except Exception as error:
                if add_vectorization_note(error) or not options:
                    raise
                if isinstance(error, AssertionError | TypeError | ValueError):
                    reason = str(error) or "an assertion failed"
                    raise UsageError(f"{self._task_name} rejects the options {options}: {reason}") from error
                raise


def _needs_message_offset(simulator: Environment, agent: Agent) -> bool:
    """Return whether VMAS would read the continuous message of `agent` from the wrong index of its action."""
    sends_message = simulator.continuous_actions and simulator.world.dim_c > 0 and not agent.silent
    return sends_message and agent.action_size != simulator.world.dim_p


# The names of this class and of its attribute are part of the digest of the simulator in a checkpoint.
class _AdjustedEnvironment(Environment):
    """VMAS's simulator, for scenarios whose time limit can change or whose messages VMAS would read incorrectly."""

    follows_scenario_limit: bool
    """Whether the time limit is the current value of the scenario's `max_steps`, which a curriculum may change."""

    def _done(self) -> tuple[torch.Tensor, torch.Tensor]:
        terminated, truncated = super()._done()
        if self.follows_scenario_limit:
            truncated = self.steps >= self.scenario.max_steps
        return terminated, truncated

    def _set_action(self, action: torch.Tensor, agent: Agent) -> None:
        # VMAS 1.5.2 reads a continuous message from index world.dim_p of an action, not from action_size.
        if not _needs_message_offset(self, agent):
            super()._set_action(action, agent)
            return
        position_size = self.world.dim_p
        self.world._dim_p = agent.action_size
        try:
            super()._set_action(action, agent)
        finally:
            self.world._dim_p = position_size
