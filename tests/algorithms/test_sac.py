import math

import pytest
import torch

from marl import MASAC, REDQ, Task
from tests.support import toy_envs
from tests.support.algorithm_cases import advance_trainer, make_slow_case
from tests.support.small_configs import collect_batch, make_small_algorithm, run_trainer
from tests.support.toy_scenarios import ConstantObservation, OpposedRewards


def test_each_loss_has_gradients_only_for_its_own_parameters():
    env = Task(toy_envs.NestedActions).make(3)
    loss = MASAC().loss(env, "agent")
    expected_parameters = {
        "actor": set(loss.policy.parameters()),
        "critic": set(loss.critic.parameters()),
        "temperature": {loss.log_temperature},
    }
    for name, expected in expected_parameters.items():
        loss.zero_grad()
        loss(collect_batch(env, 2))[name].backward()
        assert {parameter for parameter in loss.parameters() if parameter.grad is not None} == expected


def test_q_value_of_action_probabilities_is_expected_q_value():
    env = Task(toy_envs.MaskedActions).make(5)
    critic = MASAC().loss(env, "agent").critic
    batch = collect_batch(env, 1)
    probabilities = torch.rand(5, 2, 4).softmax(-1)
    q_values = torch.cat([critic(batch, own=torch.full((5, 2), action)) for action in range(4)], -1)
    torch.testing.assert_close(critic(batch, own=probabilities), (q_values * probabilities).sum(-1, keepdim=True))


@pytest.mark.slow
@pytest.mark.parametrize(("continuous", "expected_entropy"), [(True, -0.6), make_slow_case(False, 0.7 * math.log(9))])
def test_entropy_converges_to_target_entropy(continuous, expected_entropy):
    algorithm = make_small_algorithm(
        MASAC, target_entropy=-0.3, target_choice_entropy=0.7, lr=1e-2, temperature_init=0.3
    )
    task = Task(OpposedRewards, lengths=(1,), continuous_actions=continuous, u_range=5.0)
    trainer = run_trainer(task, algorithm, 1600)
    trainer.clear_metrics()
    advance_trainer(trainer, 1840)
    assert trainer.get_metrics()["agent/entropy"] == pytest.approx(expected_entropy, abs=0.15)


def test_temperature_is_frozen_during_critic_warmup():
    task = Task(ConstantObservation)
    pretrained_policy = MASAC(hidden=(4,)).loss(task.make(1), "agent").policy
    trainer = run_trainer(task, make_small_algorithm(MASAC, start_from=pretrained_policy), 96)
    assert trainer.get_metrics()["agent/temperature"] == pytest.approx(0.1)


@pytest.mark.medium
def test_redq_has_distinct_critics_random_target_subsets_and_update_to_data_ratio_20():
    trainer = run_trainer(Task(OpposedRewards), REDQ(warmup_frames=2, batch_size=4, hidden=(8,)), 2, num_envs=1)
    learner = trainer.learners["agent"]
    assert len(learner.loss.critic(trainer.replay[:1])[:, 0, 0].unique()) == 10
    subsets = []
    learner.loss.target_critic.register_forward_pre_hook(
        lambda _, arguments, keywords: subsets.append(frozenset(keywords["members"].tolist())), with_kwargs=True
    )
    advance_trainer(trainer, 5)
    assert learner.critic_optimizer.steps == 60
    assert learner.actor_optimizer.steps == 3
    assert {len(subset) for subset in subsets} == {2}
    assert len(set(subsets)) > 20


def test_gsde_noise_is_deterministic_in_state_until_resampled():
    def collect_actions(sde_steps):
        algorithm = MASAC(warmup_frames=0, updates_per_frame=1e-9, buffer_size=2400, sde_steps=sde_steps)
        return run_trainer(Task(ConstantObservation), algorithm, 2400, num_envs=200).replay[:]["agent", "action"]

    actions = collect_actions(sde_steps=4).reshape(12, -1)
    repeats_previous_step = (actions[1:] == actions[:-1]).all(1)
    assert repeats_previous_step.tolist() == [True, True, True, False] * 2 + [True] * 3
    assert len(actions[0].unique()) > 790
    assert actions.std().item() == pytest.approx(collect_actions(sde_steps=0).std().item(), rel=0.05)
