import pytest
import torch

from marl import Task
from marl.data.sequence_sampler import SequenceSampler
from tests.support import toy_envs
from tests.support.small_configs import make_filled_replay


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_sequences_continue_across_batches_and_include_both_ends_of_episodes(ending):
    torch.manual_seed(0)
    replay = make_filled_replay(Task(toy_envs.CountingEnv, length=3, ending=ending).make(7), steps=140)
    sampler = SequenceSampler(replay, "agent", num_sequences=16, sequence_length=5, buffer_size=1000)
    batch = torch.cat([sampler() for _ in range(20)])
    step = batch["observation"][..., 0]
    is_first = batch["first"]
    is_valid = batch["valid"]
    assert (step[1:] == step[:-1] + 1)[(is_valid & ~is_first)[1:]].all()
    assert is_first[0].all()
    assert is_first[is_valid & (step == 0)].all()
    assert not is_valid.all()
    assert torch.equal(batch["terminated"][is_valid], ((step == 3) & (ending == "terminated"))[is_valid])
    assert (step[is_valid & ~is_first] == 3).float().mean() == pytest.approx(1 / 3, abs=0.03)
    jumped_between_batches = (is_first & (step > 0))[5::5]
    assert 0.05 < jumped_between_batches.float().mean() < 0.2


def test_sequences_come_from_newest_buffer_size_frames():
    torch.manual_seed(0)
    replay = make_filled_replay(Task(toy_envs.CountingEnv, length=99).make(2), steps=50)
    sampler = SequenceSampler(replay, "agent", num_sequences=16, sequence_length=5, buffer_size=20)
    assert min(sampler()["observation"].min() for _ in range(10)) == 40
