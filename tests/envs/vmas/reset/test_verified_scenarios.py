"""Verifies `VERIFIED_RESETS`.

With the same random samples, and after any previous episode, a row of a full reset must equal a one-env reset.
"""

import importlib
import inspect
import re

import pytest
import torch
from vmas.scenarios.navigation import Scenario as Navigation
from vmas.simulator.utils import ScenarioUtils

from marl import Task, UsageError
from marl.accelerate.guards.state_snapshot import StateSnapshot
from marl.envs.vmas.reset.direct_reset import reset_envs_individually
from marl.envs.vmas.reset.dispatch_modes import PerEnvSampling, SampleRecorder
from marl.envs.vmas.reset.verified_scenarios import VERIFIED_RESETS, find_verified_reset
from marl.rng import RandomStream

pytestmark = pytest.mark.filterwarnings("ignore:Force limits not specified")
ENV_COUNT = 13
RESET_INDEX = 5
CRYPTO_MODULE = "vmas.scenarios.mpe.simple_crypto"
UNUSED_PATH_FRAGMENTS = {CRYPTO_MODULE: "._state._pos", "vmas.scenarios.dropout": ".any_eaten"}
"""Tensors that differ between the two resets, but whose initial values affect no observation or reward."""


def generate_cases():
    """Yield each verified scenario with its default options, and with each boolean option inverted."""
    for module_name in VERIFIED_RESETS:
        yield pytest.param(module_name, {}, marks=pytest.mark.medium, id=module_name)
        source = inspect.getsource(importlib.import_module(module_name))
        for option, default in re.findall(r'kwargs\.pop\(\s*"(\w+)",\s*(True|False)', source):
            options = {option: default == "False"}
            yield pytest.param(module_name, options, marks=pytest.mark.slow, id=f"{module_name}-{option}")


@pytest.fixture
def no_rejection_sampling(monkeypatch):
    """The number of rounds of rejection sampling depends on the batch size, which would misalign later samples."""

    def sample_position(occupied_positions, env_index, world, *_, **__):
        return torch.rand(world.batch_dim if env_index is None else 1, 1, 2)

    monkeypatch.setattr(ScenarioUtils, "find_random_pos_for_entity", sample_position)


def has_env_axis(tensor):
    return tensor.shape[:1] == (ENV_COUNT,)


def make_env_in_episode(task, perturb_state):
    """Return an env after one step, and the samples of its full reset. `perturb_state` changes what the step wrote."""
    env = task.make(ENV_COUNT, compile=False)
    with SampleRecorder() as recorder:
        env._resetter.reset_all_envs()
    tensor_versions = StateSnapshot(env._simulator).get_tensor_versions()
    with RandomStream(0):
        env._scratch_factory.step_with_zero_actions(env._simulator)
    if perturb_state:
        snapshot = StateSnapshot(env._simulator)
        for path in snapshot.find_written_paths(tensor_versions):
            tensor = snapshot.get_tensor(path)
            if has_env_axis(tensor):
                snapshot.set_tensor(path, ~tensor if tensor.dtype == torch.bool else tensor + 1)
    return env, recorder.samples


def run_full_reset(env, verified_reset, previous_samples):
    """Run a full reset as the cache does, and return the paths that it wrote and the samples that it did not keep."""
    kept_samples = {}
    if verified_reset.keeps_shared_samples:
        kept_samples = {index: sample for index, sample in enumerate(previous_samples) if ENV_COUNT not in sample.shape}
    per_env_sampling = PerEnvSampling(ENV_COUNT, call_sites=None if verified_reset.resamples_shared_samples else set())
    tensor_versions = StateSnapshot(env._simulator).get_tensor_versions()
    with RandomStream(1), SampleRecorder(replacements=kept_samples) as recorder, per_env_sampling:
        env._simulator._reset(return_observations=False)
    new_samples = [sample for index, sample in enumerate(recorder.samples) if index not in kept_samples]
    return StateSnapshot(env._simulator).find_written_paths(tensor_versions), new_samples


def run_one_env_reset(env, samples):
    """Reset the env `RESET_INDEX` with `samples` as its random samples, and return the paths that this wrote."""
    snapshot = StateSnapshot(env._simulator)
    env_axes = {path: 0 for path, tensor in snapshot.get_tensors().items() if has_env_axis(tensor)}
    tensor_versions = snapshot.get_tensor_versions()
    with RandomStream(2), SampleRecorder(replacements=dict(enumerate(samples))):
        reset_envs_individually(snapshot, env_indices=[RESET_INDEX], env_axes=env_axes)
    return StateSnapshot(env._simulator).find_written_paths(tensor_versions)


def select_sample_row(sample):
    return sample.select(sample.shape.index(ENV_COUNT), RESET_INDEX) if ENV_COUNT in sample.shape else sample


def read_env_state(env):
    """Return row `RESET_INDEX` of each tensor by its path, and of each observation by its key."""
    with RandomStream(3):
        observations = env._agent_mapping.observe(env._simulator)
    tensors = StateSnapshot(env._simulator).get_tensors() | observations
    return {location: tensor[RESET_INDEX].clone() for location, tensor in tensors.items() if has_env_axis(tensor)}


@pytest.mark.parametrize(("module_name", "options"), list(generate_cases()))
def test_full_reset_row_equals_one_env_reset(module_name, options, no_rejection_sampling):
    verified_reset = VERIFIED_RESETS[module_name]
    task = Task(importlib.import_module(module_name).Scenario, **options)
    # The two envs have different previous episodes, unless the reset is known to read the previous episode.
    try:
        full_env, previous_samples = make_env_in_episode(task, perturb_state=verified_reset.reads_previous_episode)
    except (UsageError, IndexError) as error:
        if not options:
            raise
        pytest.skip(f"The scenario cannot be built with this option alone: {error}")
    one_env, _ = make_env_in_episode(task, perturb_state=True)
    assert find_verified_reset(full_env.scenario) is verified_reset

    full_written_paths, samples = run_full_reset(full_env, verified_reset, previous_samples)
    if module_name != CRYPTO_MODULE:  # Its one-env reset samples for the whole batch, and selects one row.
        samples = list(map(select_sample_row, samples))
    written_paths = {*full_written_paths, *run_one_env_reset(one_env, samples)}

    expected = read_env_state(one_env)
    actual = read_env_state(full_env)
    unused_fragment = UNUSED_PATH_FRAGMENTS.get(module_name)
    for location in expected.keys() & actual.keys():
        is_observation = not isinstance(location, str)
        is_unused = unused_fragment is not None and unused_fragment in location
        if is_observation or (location in written_paths and not is_unused):
            is_close = torch.allclose(expected[location].double(), actual[location].double(), atol=1e-5, equal_nan=True)
            assert is_close, location


class SubclassedNavigation(Navigation):
    pass


def test_subclasses_and_scenarios_with_replaced_methods_are_not_verified(monkeypatch):
    assert find_verified_reset(Task(SubclassedNavigation).make(2).scenario) is None
    scenario = Task("vmas/navigation").make(2).scenario
    assert find_verified_reset(scenario) is not None
    scenario.reset_world_at = lambda env_index: None
    assert find_verified_reset(scenario) is None
    monkeypatch.setattr(Navigation, "reset_world_at", lambda self, env_index: None)
    assert find_verified_reset(Navigation()) is None
