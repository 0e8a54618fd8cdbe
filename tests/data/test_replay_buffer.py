import pytest
import torch

from marl import Replay, Task, UsageError
from tests.support import toy_envs
from tests.support.small_configs import make_filled_replay
from tests.support.toy_scenarios import Counting


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def get_step_numbers(batch, agent=0):
    return batch["agent", "observation"][:, agent, 0].int().tolist()


def test_full_buffer_keeps_newest_transitions_and_samples_them_uniformly():
    env = Task(Counting).make(3)
    replay = Replay(env, capacity=10)
    steps = toy_envs.collect_random_steps(env, 5)
    for data in steps:
        replay.extend(data)
    assert len(replay) == 10
    expected = torch.cat(steps)[-10:]
    for key, value in replay[:].items(include_nested=True, leaves_only=True):
        assert torch.equal(value, expected[key])

    batch = replay.sample(5000)
    assert torch.equal(batch["next", "agent", "observation"][..., 0], batch["agent", "observation"][..., 0] + 1)
    frequencies = torch.tensor(get_step_numbers(batch)).bincount() / 5000
    assert frequencies.tolist() == pytest.approx([0, 0.1, 0.3, 0.3, 0.3], abs=0.03)
    assert set(get_step_numbers(replay.sample(200, newest=4))) == {3, 4}


def test_only_stored_transitions_are_sampled():
    env = Task(Counting).make(3)
    replay = Replay(env, capacity=1000)
    with pytest.raises(UsageError, match="empty"):
        replay.sample(1)
    replay.extend(toy_envs.collect_random_steps(env, 4)[-1])
    assert set(get_step_numbers(replay.sample(100))) == {3}


def test_images_are_stored_as_bytes_and_dtypes_are_restored():
    env = Task(toy_envs.ImageObservations, shape=(40, 50, 3)).make(2)
    replay = Replay(env, capacity=10)
    (data,) = toy_envs.collect_random_steps(env, 1)
    replay.extend(data)
    assert replay.nbytes == pytest.approx(10 * 2 * 2 * 40 * 50 * 3, rel=0.01)
    for key in (("agent", "observation"), ("agent", "action"), ("next", "terminated")):
        torch.testing.assert_close(replay[:][key], data[key])


def test_capacity_beyond_available_memory_raises_usage_error():
    with pytest.raises(UsageError, match=r"needs [\d,.]+ GB.*Lower buffer_size"):
        Replay(Task(Counting).make(), capacity=10**12)


def test_n_step_return_stops_at_episode_end_and_at_newest_transition():
    replay = make_filled_replay(Task(Counting, lengths=(4, 100)).make(2), steps=10, capacity=15)
    batch = replay.sample(500, n_step=3, gamma=0.5)
    next_batch = batch["next"]
    actual = zip(
        get_step_numbers(batch),
        get_step_numbers(next_batch),
        next_batch["steps"].tolist(),
        next_batch["agent", "reward"][:, 1, 0].tolist(),
        next_batch["terminated"].tolist(),
        strict=True,
    )
    short_episode = {(0, 3, 3, 1.75, False), (1, 4, 3, 1.75, True), (2, 4, 2, 1.5, True), (3, 4, 1, 1, True)}
    long_episode = {(start, start + 3, 3, 1.75, False) for start in range(2, 8)}
    near_newest = {(0, 2, 2, 1.5, False), (1, 2, 1, 1, False), (8, 10, 2, 1.5, False), (9, 10, 1, 1, False)}
    assert set(actual) == short_episode | long_episode | near_newest


def test_n_step_return_stops_where_agent_leaves_or_episodes_are_truncated():
    env = Task(toy_envs.DeadAgents, truncated=("agent_0",)).make(1)
    replay = Replay(env, capacity=100)
    for _ in range(2):
        for data in toy_envs.collect_random_steps(env, 7):
            replay.extend(data)
        replay.truncate_episodes()
    batch = replay.sample(500, n_step=3)
    spans = zip(get_step_numbers(batch, agent=2), get_step_numbers(batch["next"], agent=2), strict=True)
    assert set(spans) == {(0, 2), (1, 2), (2, 5), (3, 5), (4, 5), (5, 7), (6, 7)}


def test_n_step_return_stops_where_agent_joins():
    replay = make_filled_replay(Task(toy_envs.LateArrival).make(1), steps=6)
    assert replay.gather(torch.arange(6), n_step=4)["next", "steps"].tolist() == [2, 1, 2, 1, 2, 1]
