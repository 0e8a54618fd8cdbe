"""The fallback for a step that does not compile as a whole: compiled physics and observations inside an eager step."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor
from vmas.simulator.environment import Environment

from marl.accelerate.backends.torch_internals import pytree
from marl.accelerate.errors import NotCompilableError
from marl.envs.base import Leaves
from marl.envs.vmas.tracing.guarded_function import MAX_CONSECUTIVE_FAILURES, GuardedFunction
from marl.envs.vmas.tracing.simulator_tracer import SimulatorFunction


class CompiledComponent(ABC):
    """A compiled replacement for one method of a simulator. It runs the original method when a guard fails.

    Args:
        guarded_function: The trace of `run_eagerly`, which is compiled here.
        simulator: The live simulator.
    """

    def __init__(self, guarded_function: GuardedFunction, simulator: Environment) -> None:
        guarded_function.compile()
        self.guarded_function = guarded_function
        self._simulator = simulator
        self._consecutive_failures = 0

    @staticmethod
    @abstractmethod
    def run_eagerly(simulator: Environment, arguments: Sequence[Tensor]) -> Leaves:
        """Run the original method. This is the function that is traced."""

    @abstractmethod
    def install(self) -> None:
        """Override the method with an instance attribute."""

    @abstractmethod
    def uninstall(self) -> None:
        """Undo `install`."""

    @property
    def is_outdated(self) -> bool:
        """Whether its guards have failed too many times in a row."""
        return self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES

    def _run_with_fallback(self) -> Leaves:
        self.guarded_function.invalidate_binding()
        results = self.guarded_function(self._simulator, [])
        if results is None:
            self._consecutive_failures += 1
            return self.run_eagerly(self._simulator, [])
        self._consecutive_failures = 0
        return results


class CompiledPhysics(CompiledComponent):
    """Replaces `world.step`."""

    @staticmethod
    def run_eagerly(simulator: Environment, arguments: Sequence[Tensor]) -> Leaves:
        type(simulator.world).step(simulator.world)
        return {}

    def install(self) -> None:
        self._simulator.world.step = self

    def uninstall(self) -> None:
        del self._simulator.world.step

    def __call__(self) -> None:
        self._run_with_fallback()


class CompiledObservations(CompiledComponent):
    """Replaces `_get_from_scenario`, with which a VMAS step computes rewards, observations, infos and dones in turn."""

    @staticmethod
    def run_eagerly(simulator: Environment, arguments: Sequence[Tensor]) -> Leaves:
        """Return each observation tensor by its agent's index, followed by its keys in a dict observation."""
        (observations,) = _query_scenario(simulator, observations=True)
        leaves_with_paths: list[Any] = pytree.tree_leaves_with_path(observations)
        return {
            (str(agent_entry.idx), *(entry.key for entry in dict_entries)): leaf
            for (agent_entry, *dict_entries), leaf in leaves_with_paths
        }

    def install(self) -> None:
        self._simulator._get_from_scenario = self

    def uninstall(self) -> None:
        del self._simulator._get_from_scenario

    def __call__(self, **flags: Any) -> list[Any]:
        if not flags["get_rewards"]:  # The caller is a reset.
            return Environment._get_from_scenario(self._simulator, **flags)
        (rewards,) = _query_scenario(self._simulator, rewards=True)
        observations: dict[str, Any] = {}
        for (*parent_keys, key), leaf in self._run_with_fallback().items():
            parent = functools.reduce(lambda node, name: node.setdefault(name, {}), parent_keys, observations)
            parent[key] = leaf
        done_flags_and_infos = _query_scenario(self._simulator, infos=True, dones=True)
        return [list(observations.values()), rewards, *done_flags_and_infos]


def _query_scenario(
    simulator: Environment,
    *,
    observations: bool = False,
    rewards: bool = False,
    infos: bool = False,
    dones: bool = False,
) -> list[Any]:
    """Call the original `_get_from_scenario`, which returns a list of the requested results."""
    return Environment._get_from_scenario(
        simulator, get_observations=observations, get_rewards=rewards, get_infos=infos, get_dones=dones
    )


def compile_components(
    simulator: Environment, trace_function: Callable[[SimulatorFunction, list[Tensor]], GuardedFunction]
) -> list[CompiledComponent]:
    """Install the physics if it compiles, and then the observations if they do. Return the installed components."""
    components: list[CompiledComponent] = []
    with suppress(NotCompilableError):
        for component_class in (CompiledPhysics, CompiledObservations):
            guarded_function = trace_function(component_class.run_eagerly, [])
            # Cross-play needs common random numbers, which cannot be applied to the random operations of a CUDA graph.
            if guarded_function.uses_rng and simulator.device.type == "cuda":
                break
            component = component_class(guarded_function, simulator)
            component.install()
            components.append(component)
    return components
