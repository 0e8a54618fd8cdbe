"""Recording, saving and mixing datasets, and validating them against a task."""

import numpy as np
import pytest
import torch

import marl
from marl import Dataset, Task, UsageError
from tests.support import toy_envs, toy_scenarios
from tests.support.datasets import make_d4rl_arrays

COUNTING = Task(toy_envs.CountingGym)
TAG = Task("vmas/simple_tag", max_steps=4, num_adversaries=2)


def load_transitions(source, task=COUNTING):
    with task.make(compile=False) as env:
        return Dataset.load(source).to_transitions(env)


def test_recording_holds_same_episodes_as_evaluation_with_same_seed(tmp_path):
    path = tmp_path / "tag.safetensors"
    dataset = marl.record(TAG, "random", episodes=5, out=path, seed=3, num_envs=2)
    evaluation = marl.evaluate(TAG, "random", episodes=5, seed=3, num_envs=2)
    loaded = Dataset.load(path)
    assert (loaded.digest(), loaded.episodes, len(loaded)) == (dataset.digest(), 5, 20)
    torch.testing.assert_close(loaded.agent_returns, evaluation.agent_returns)
    assert "5 episodes, 20 frames; 0% terminated\nadversary: return" in str(loaded)


def test_episodes_of_unequal_length_are_complete_and_end_in_true_successor():
    task = Task(toy_scenarios.Counting, max_steps=4, lengths=(2, 9, 3))
    dataset = marl.record(task, "random", episodes=3, num_envs=3)
    transitions = load_transitions(dataset, task)
    assert dataset.lengths.tolist() == [2, 4, 3]
    assert transitions["next", "agent", "observation"][:, 0, 0].tolist() == [1, 2, 1, 2, 3, 4, 1, 2, 3]
    assert transitions["next", "terminated"].nonzero().flatten().tolist() == [1, 8]


def test_alive_and_action_masks_are_recorded_and_enforced():
    task = Task(toy_envs.DeadAgents, masks="info")
    dataset = marl.record(task, "random", episodes=2, noise=0.5)
    transitions = load_transitions(dataset, task)
    assert dataset.agent_returns["agent"].tolist() == [[2, 10, 27]] * 2
    assert transitions["agent", "alive"].sum(0).tolist() == [4, 10, 18]
    assert transitions["agent", "action_mask"][1, 2].tolist() == [True, False, True]
    dataset.columns["agent", "action"][1, 2] = 1
    with pytest.raises(UsageError, match="'agent/action' violates 'agent/action_mask' at frame 1"):
        load_transitions(dataset, task)


@pytest.mark.parametrize("env_class", [toy_envs.XorObservations, toy_envs.ImageObservations, toy_envs.NestedActions])
def test_nested_and_image_spaces_round_trip_through_file(env_class, tmp_path):
    path = tmp_path / "data.safetensors"
    dataset = marl.record(env_class, "random", episodes=6, out=path, noise=0.2)
    transitions = load_transitions(path, Task(env_class))
    assert set(transitions.keys(include_nested=True, leaves_only=True)) == set(dataset.columns)
    for key, column in dataset.columns.items():
        torch.testing.assert_close(transitions[key], column, rtol=0, atol=0)


def test_noise_is_added_only_to_named_group():
    dataset = marl.record(TAG, lambda observation: 0 * observation[..., :2], episodes=50, noise={"adversary": 0.2})
    assert dataset.columns["adversary", "action"].std() == pytest.approx(0.2, rel=0.1)
    assert not dataset.columns["agent", "action"].any()


def test_recorded_action_is_the_clipped_one():
    task = Task("gym/Pendulum-v1", max_steps=2)
    dataset = marl.record(task, lambda observation: 0 * observation[..., :1] + 7, episodes=1)
    assert (dataset.columns["agent", "action"] == 2).all()


def test_existing_file_is_replaced_only_with_overwrite(tmp_path):
    path = tmp_path / "data.safetensors"
    marl.record(COUNTING, "random", episodes=1, out=path)
    with pytest.raises(UsageError, match="already exists"):
        marl.record(COUNTING, lambda _: pytest.fail("The error must precede the first step."), episodes=2, out=path)
    assert Dataset.load(path).episodes == 1
    marl.record(COUNTING, "random", episodes=2, out=path, overwrite=True)
    assert Dataset.load(path).episodes == 2


def test_recordings_and_arrays_are_concatenated_if_shapes_match():
    recording = marl.record(COUNTING, "random", episodes=2)
    mixture = Dataset.load([recording, make_d4rl_arrays()])
    assert mixture.lengths.tolist() == [5, 5, 3, 3, 1]
    assert len(load_transitions(mixture)) == 17
    with pytest.raises(UsageError, match="cannot be mixed: 'agent/observation'"):
        Dataset.load([recording, make_d4rl_arrays(observations=np.zeros((9, 2)))])


def test_arrays_may_hold_several_agents_with_action_masks():
    observations = {"observation": np.zeros((9, 2, 1)), "action_mask": np.ones((9, 2, 4), np.int8)}
    arrays = make_d4rl_arrays(observations=observations, actions=np.ones((9, 2)), rewards=np.ones((9, 2)))
    transitions = load_transitions(arrays, Task(toy_envs.MaskedActions))
    assert transitions["agent"].batch_size == (7, 2)
    assert transitions["agent", "action"].dtype == torch.int64
    assert transitions["next", "agent", "action_mask"].shape == (7, 2, 4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"observations": np.zeros((9, 3))}, r"'agent/observation' has shape \[1, 3\], and its space has \[1, 1\]"),
        ({"observations": {"left": np.zeros(9)}}, "it lacks 'agent/observation'"),
        ({"actions": np.arange(9)}, "'agent/action' holds 2, outside 0 to 1"),
        ({"actions": np.full(9, 0.5)}, "'agent/action' holds fractions"),
    ],
)
def test_column_that_does_not_match_task_raises_usage_error(overrides, message):
    with pytest.raises(UsageError, match=message):
        load_transitions(make_d4rl_arrays(**overrides))


def test_actions_may_exceed_bounds_only_by_rounding_error():
    def load_actions(value):
        arrays = make_d4rl_arrays(observations=np.zeros((9, 3)), actions=np.full(9, value))
        return load_transitions(arrays, Task("gym/Pendulum-v1"))["agent", "action"]

    assert (load_actions(2.0001) == 2).all()
    with pytest.raises(UsageError, match=r"'agent/action' holds 2\.5, outside -2 to 2"):
        load_actions(2.5)


@pytest.mark.parametrize(
    ("source", "message"),
    [([], "list of datasets is empty"), ("nowhere.npz", "There is no dataset file"), (7, "not an object of type int")],
)
def test_invalid_source_raises_usage_error(source, message):
    with pytest.raises(UsageError, match=message):
        Dataset.load(source)
