"""The permutation-invariant critic layouts."""

import pytest
import torch

import marl
from marl import Task
from tests.support import toy_envs
from tests.support.small_configs import collect_batch, make_small_algorithm, run_trainer
from tests.support.toy_scenarios import OpposedRewards

for_each_layout = pytest.mark.parametrize("layout", ["deep_sets", "attention"])


def make_critic(env, group, layout):
    return marl.Critic(group, env.observation_spec, env.action_spec, layout=layout)


@for_each_layout
def test_values_are_permutation_equivariant_and_depend_on_every_group(layout):
    env = Task("vmas/simple_tag", num_adversaries=4, num_good_agents=3).make(5)
    critic = make_critic(env, "adversary", layout)
    batch = collect_batch(env, 1)
    order = [2, 0, 1, 3]
    permuted = batch.clone().update({"adversary": batch["adversary"][:, order], "agent": batch["agent"][:, [1, 0, 2]]})
    torch.testing.assert_close(critic(permuted), critic(batch)[:, :, order])
    for group in env.groups:
        changed = batch.clone()
        changed[group, "action"][:, -1] *= -1
        assert (critic(changed) != critic(batch)).all()


@for_each_layout
def test_parameter_count_is_independent_of_agent_count(layout):
    def count_parameters(num_agents):
        critic = make_critic(Task(toy_envs.ToyEnv, agents=num_agents).make(), "agent", layout)
        return sum(parameter.numel() for parameter in critic.parameters())

    assert count_parameters(2) == count_parameters(64)


@for_each_layout
def test_last_active_agent_ignores_inactive_agents_and_has_finite_gradients(layout):
    env = Task(toy_envs.DeadAgents, continuous=True).make(1)
    critic = make_critic(env, "agent", layout)
    batch = collect_batch(env, 9)[-1:]
    value = critic(batch)[0, 0, 2]
    batch["agent", "observation"][:, :2] = 1e6
    assert torch.equal(critic(batch)[0, 0, 2], value)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(value.sum(), list(critic.parameters())))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["deep_sets", "attention"])
def test_maddpg_learns_opposed_rewards(layout):
    algorithm = make_small_algorithm(marl.MADDPG, critic_layout=layout)
    policy = run_trainer(Task(OpposedRewards, lengths=(1,)), algorithm, frames=1200).policies["agent"]
    first_action, second_action = policy.act([[0, 0], [1, 1]])[:, 0]
    assert first_action > 0.8
    assert second_action < -0.8
