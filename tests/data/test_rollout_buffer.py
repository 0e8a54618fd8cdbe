import torch

from marl import MAPPO, Task
from tests.support.small_configs import make_small_algorithm, run_trainer
from tests.support.toy_scenarios import DelayedCue


def test_recomputed_hidden_states_equal_those_of_collection(monkeypatch):
    monkeypatch.setattr("marl.data.rollout_buffer.CHUNK_FRAMES", 12)
    monkeypatch.setattr("marl.data.rollout_buffer.MINIBATCHES_PER_CHUNK", 0)
    algorithm = make_small_algorithm(MAPPO, memory=5, window=2, rollout_frames=40, epochs=1)
    trainer = run_trainer(Task(DelayedCue), algorithm, frames=0, num_envs=4)
    learner = trainer.learners["agent"]
    collected_states = []

    def record_hidden_state(policy, arguments):
        collected_states.append(policy.get_hidden_state(4, arguments[0]["first"]).clone())

    learner.policy.register_forward_pre_hook(record_hidden_state)
    for _ in range(20):
        trainer.step()
    torch.testing.assert_close(learner.rollout.extra_fields["memory"], torch.cat(collected_states[10:]))


def test_each_epoch_is_a_different_permutation_of_the_rollout():
    algorithm = make_small_algorithm(MAPPO, rollout_frames=40, batch_size=10, epochs=3)
    rollout = run_trainer(Task(DelayedCue), algorithm, frames=40, num_envs=4).learners["agent"].rollout
    rollout.extra_fields["return"][:, 0, 0] = torch.arange(40)
    minibatches = [rollout.get_next_minibatch()["agent", "return"][:, 0, 0] for _ in range(rollout.minibatch_count)]
    epochs = torch.cat(minibatches).view(3, 40)
    assert torch.equal(epochs.sort().values, torch.arange(40.0).expand(3, -1))
    assert len(epochs.unique(dim=0)) == 3
