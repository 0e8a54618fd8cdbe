"""The bundled scenarios for which a row of a full reset may replace a one-env reset.

`tests/envs/vmas/reset/test_verified_scenarios.py` verifies each entry against the pinned version of VMAS, with every
boolean option. A *shared sample* is a random value that the full reset samples once for the whole batch.
"""

from dataclasses import dataclass
from types import FunctionType

from vmas.simulator.scenario import BaseScenario

from marl.envs.vmas.scenario_patches import BatchedPeakSearch


@dataclass(frozen=True)
class VerifiedReset:
    """How a scenario's one-env reset differs from a row of its full reset. By default they are equivalent."""

    reads_previous_episode: bool = False
    """The reset reads the final state of the previous episode, so initial states cannot be pre-sampled."""
    keeps_shared_samples: bool = False
    """The full reset samples a goal for the whole batch, which the one-env reset does not change."""
    resamples_shared_samples: bool = False
    """The full reset samples noise for the whole batch, which the one-env reset samples again for its env."""


_VMAS_SCENARIOS = """
    balance ball_passage ball_trajectory buzz_wire discovery dispersion dropout flocking football joint_passage
    joint_passage_size multi_give_way navigation passage reverse_transport sampling transport wheel
    mpe.simple mpe.simple_crypto mpe.simple_spread mpe.simple_tag mpe.simple_world_comm
    debug.asym_joint debug.circle_trajectory debug.diff_drive debug.drone debug.goal debug.kinematic_bicycle
    debug.line_trajectory debug.vel_control debug.waterfall
"""
_SHARED_GOAL_SCENARIOS = "simple_adversary simple_push simple_reference simple_speaker_listener"
_MARL_SCENARIOS = "capture_the_flag pursuit reach speaker_listener sumo"

VERIFIED_RESETS = {
    **{f"vmas.scenarios.{name}": VerifiedReset() for name in _VMAS_SCENARIOS.split()},
    **{
        f"vmas.scenarios.mpe.{name}": VerifiedReset(keeps_shared_samples=True)
        for name in _SHARED_GOAL_SCENARIOS.split()
    },
    **{f"marl_scenarios.{name}": VerifiedReset() for name in _MARL_SCENARIOS.split()},
    "vmas.scenarios.give_way": VerifiedReset(resamples_shared_samples=True),
    "vmas.scenarios.wind_flocking": VerifiedReset(reads_previous_episode=True),
}
"""The key is the module of the scenario class."""


def find_verified_reset(scenario: BaseScenario) -> VerifiedReset | None:
    """Return the entry of `VERIFIED_RESETS` for `scenario`.

    It is None for any other class, for a subclass, and if a method has been replaced on the class or on the instance.
    """
    scenario_class = type(scenario)
    if scenario_class.__module__ not in VERIFIED_RESETS:
        return None
    for method in vars(scenario_class).values():
        if isinstance(method, FunctionType) and method.__module__ != scenario_class.__module__:
            return None
    for name, value in vars(scenario).items():
        if callable(getattr(scenario_class, name, None)) and not isinstance(value, BatchedPeakSearch):
            return None
    return VERIFIED_RESETS[scenario_class.__module__]


def samples_goal_in_full_reset(scenario: BaseScenario) -> bool:
    """Return whether `scenario` defines or inherits the reset of a scenario with `keeps_shared_samples`."""
    verified_reset = VERIFIED_RESETS.get(getattr(scenario.reset_world_at, "__module__", ""))
    return verified_reset is not None and verified_reset.keeps_shared_samples
