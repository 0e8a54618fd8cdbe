"""Saves the state of the live simulator in a checkpoint, and restores it."""

import hashlib
import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from marl import serialization
from marl.accelerate.guards.state_snapshot import StateSnapshot
from marl.envs.vmas.scenario_state import CHANGES_KEY
from marl.envs.vmas.scratch_simulator import ScratchSimulatorFactory
from marl.rng import RandomStream

log = logging.getLogger("marl")


def save_simulator(factory: ScratchSimulatorFactory) -> dict[str, Tensor]:
    """Return the state of `factory.live_simulator`, under keys that are part of the checkpoint format.

    Returns:
        `world/*` holds every tensor by its attribute path, `scenario/*` all changes since construction, `step/python`
        a digest of the Python values, and `step/stepped` whether the simulator has taken a step.
    """
    snapshot = StateSnapshot(factory.live_simulator)
    return serialization.flatten_state_dicts(
        {
            "world": snapshot.get_tensors(),
            "scenario": factory.live_state.state_dict(),
            "step": {"python": _compute_python_digest(snapshot), "stepped": torch.tensor(factory.is_live_stepped)},
        }
    )


def load_simulator(factory: ScratchSimulatorFactory, state: Mapping[str, Tensor], is_source_edited: bool) -> bool:
    """Load as much of `state` into `factory.live_simulator` as applies to it.

    Args:
        factory: The factory of the simulator to restore.
        state: A result of `VmasEnv.state_dict`, or of `get_state_without_episodes` after an error.
        is_source_edited: Whether the scenario's code has changed since `state` was saved.

    Returns:
        Whether the saved episodes can continue exactly. Otherwise the caller must reset the envs.
    """
    simulator = factory.live_simulator
    is_saved_after_error = "step/first" not in state
    can_continue_episodes = not is_saved_after_error and not is_source_edited
    scenario_state = serialization.extract_state_dict(state, "scenario")
    if is_saved_after_error and _fails_from_state(factory, scenario_state):
        log.warning(
            "The scenario fails again from its saved state, so that state is discarded. Any curriculum restarts."
        )
        return False
    with RandomStream(0, simulator.device):
        if state.get("step/stepped", True):
            # A step creates the lazy attributes. The shared state that it changes is reverted or overwritten below.
            factory.step_with_zero_actions(simulator)
            factory.live_state.record_lazy_tensors()
        if CHANGES_KEY in scenario_state:
            factory.live_state.load_state_dict(scenario_state, is_exact=can_continue_episodes)
        elif can_continue_episodes and bool(state["step/first"].all()):
            # Earlier releases saved no Python values. If all episodes had just started, a reset reproduces them.
            simulator._reset()
    if not can_continue_episodes:
        return False

    snapshot = StateSnapshot(simulator)
    current_tensors = snapshot.get_tensors()
    compatible_tensors = {}
    for path, saved in serialization.extract_state_dict(state, "world").items():
        current = current_tensors.get(path)
        if current is not None and current.shape == saved.shape and current.dtype == saved.dtype:
            compatible_tensors[path] = saved.to(current.device)
    snapshot.restore_tensors(compatible_tensors)
    return torch.equal(_compute_python_digest(snapshot), state["step/python"].cpu())


def _fails_from_state(factory: ScratchSimulatorFactory, scenario_state: Mapping[str, Tensor]) -> bool:
    """Return whether a reset and one step from `scenario_state` raise an exception, or give NaN or infinity."""
    try:
        with factory.isolate_side_effects():
            simulator = factory.build_from_state(scenario_state, is_stepped=True, is_exact=False)
            try:
                for index in range(simulator.num_envs):
                    simulator._reset_at(index, return_observations=False)
            except Exception:
                # `MaskedResetter` has the same fallback when all envs finish together.
                simulator._reset(return_observations=False)
            observations = factory.agent_mapping.observe(simulator)
            step_results = factory.step_with_zero_actions(simulator)
    except Exception:
        return True
    results = [*observations.items(), *step_results.items()]
    return not all(tensor.isfinite().all() for key, tensor in results if key[1:2] != ("info",))


def _compute_python_digest(snapshot: StateSnapshot) -> Tensor:
    """Return the SHA-256 of the Python values as uint8 `[32]`. It does not depend on the simulator's device."""
    text = repr(snapshot.python_values).replace(repr(snapshot.root.device), repr(torch.device("cpu")))
    return torch.tensor(list(hashlib.sha256(text.encode()).digest()), dtype=torch.uint8)
