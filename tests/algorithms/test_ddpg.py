import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import marl
from marl import IDDPG, MADDPG, MATD3, Task, UsageError
from tests.support import toy_envs
from tests.support.algorithm_cases import format_case_id, make_slow_case
from tests.support.small_configs import collect_batch, make_small_algorithm, run_trainer, train_short_run
from tests.support.toy_scenarios import ConstantObservation, OpposedRewards


@pytest.mark.parametrize("algorithm", [MADDPG(), IDDPG(share_parameters=False), MATD3()], ids=format_case_id)
def test_each_loss_has_gradients_only_for_its_own_network(algorithm):
    env = Task("vmas/simple_tag").make(3)
    loss = algorithm.loss(env, "adversary")
    opponent_loss = algorithm.loss(env, "agent")
    all_modules = nn.ModuleList([loss, opponent_loss])
    batch = collect_batch(env, 2)
    for name, network in {"actor": loss.policy, "critic": loss.critic}.items():
        all_modules.zero_grad()
        loss(batch, {"agent": opponent_loss.target_policy})[name].backward()
        with_gradient = {parameter for parameter in all_modules.parameters() if parameter.grad is not None}
        assert with_gradient == set(network.parameters())


def test_td_target_depends_on_target_networks_of_all_groups_only():
    env = Task("vmas/simple_tag").make(3)
    loss = MADDPG().loss(env, "adversary")
    opponent_loss = MADDPG().loss(env, "agent")
    target_policies = {"agent": opponent_loss.target_policy}
    batch = collect_batch(env, 2)

    def affects_td_target(network):
        before = loss.compute_critic_target(batch, target_policies)
        next(network.parameters()).data.normal_()
        return not torch.equal(loss.compute_critic_target(batch, target_policies), before)

    assert not any(map(affects_td_target, (loss.policy, loss.critic, opponent_loss.policy)))
    assert all(map(affects_td_target, (loss.target_policy, loss.target_critic, opponent_loss.target_policy)))
    with pytest.raises(UsageError, match="reads group 'agent'"):
        loss(batch)


def test_td3_target_clamps_smoothed_actions_and_takes_minimum_of_critics():
    action_space = spaces.Box(np.float32([0, -10]), np.float32([1, 30]))
    env = Task(toy_envs.ToyEnv, actions=action_space, length=99).make(20)
    loss = MATD3(target_noise=1.0, gamma=1).loss(env, "agent")
    calls = []
    loss.target_critic.register_forward_hook(lambda _, inputs, q_values: calls.append((inputs[1]["agent"], q_values)))
    td_target = loss.compute_critic_target(collect_batch(env), {})
    ((target_action, q_values),) = calls
    assert target_action.amin((0, 1)).tolist() == [0, -10]
    assert target_action.amax((0, 1)).tolist() == [1, 30]
    assert not torch.equal(q_values[0], q_values[1])
    assert torch.equal(td_target, 1 + torch.minimum(q_values[0], q_values[1]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task_options", "n_step", "expected_value"),
    [({"max_steps": 5}, 4, 10), ({"lengths": (5,)}, 1, 1 / (1 - 0.9 * 0.8))],
)
def test_value_converges_to_discounted_return_over_longer_episodes(task_options, n_step, expected_value):
    algorithm = make_small_algorithm(MADDPG, batch_size=128, gamma=0.9, n_step=n_step, tau=0.2, lr=3e-3)
    run = train_short_run(Task(ConstantObservation, **task_options), algorithm, 3200, num_envs=8, log_frames=400)
    assert run.metrics[-1]["agent/value"] == pytest.approx(expected_value, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        make_small_algorithm(MADDPG),
        make_small_algorithm(IDDPG, share_parameters=False),
        make_small_algorithm(MATD3),
    ],
    ids=format_case_id,
)
def test_agents_with_opposed_rewards_in_one_group_saturate_opposite_actions(algorithm):
    policy = run_trainer(Task(OpposedRewards, lengths=(1,)), algorithm, 1200).policies["agent"]
    first_action, second_action = policy.act([[0, 0], [1, 1]])[:, 0]
    assert first_action > 0.8
    assert second_action < -0.8


@pytest.mark.parametrize("task_options", [{"continuous": True}, {"masks": "info"}])
def test_inactive_agents_are_masked_but_their_final_reward_counts(task_options):
    env = Task(toy_envs.DeadAgents, **task_options).make(2)
    original_loss = MADDPG().loss(env, "agent")
    batch = collect_batch(env, 9)

    def compute_loss_and_gradients(batch):
        torch.manual_seed(0)
        loss = copy.deepcopy(original_loss)
        loss.update_normalizers(batch)
        total = sum(loss(batch).values())
        return [total, *torch.autograd.grad(total, [*loss.policy.parameters(), *loss.critic.parameters()])]

    corrupted = batch.clone()
    for key in (("agent", "observation"), ("agent", "action"), ("next", "agent", "reward")):
        corrupted[key][~batch["agent", "alive"]] = 10**6
    corrupted["next", "agent", "observation"][~batch["next", "agent", "alive"]] = 1e6
    expected = compute_loss_and_gradients(batch)
    torch.testing.assert_close(compute_loss_and_gradients(corrupted), expected, rtol=0, atol=0)

    is_leaving = batch["agent", "alive"] & ~batch["next", "agent", "alive"]
    assert original_loss.compute_critic_target(batch, {})[is_leaving].flatten().tolist() == [1, 1, 2, 2, 3, 3]
    corrupted["next", "agent", "reward"][is_leaving] += 1
    assert compute_loss_and_gradients(corrupted)[0] != expected[0]


@pytest.mark.parametrize("masks", [make_slow_case(None), "observation", make_slow_case("info")])
def test_logged_returns_are_exact_when_agents_leave(masks):
    algorithm = make_small_algorithm(MADDPG, updates_per_frame=1 / 16)
    record = marl.train(Task(toy_envs.DeadAgents, masks=masks), algorithm, 200, progress=False).metrics[-1]
    assert record["length"] == 9
    assert [record[f"agent/return/agent_{index}"] for index in range(3)] == [2, 10, 27]


class HostReadingNetwork(nn.Linear):
    def __init__(self, inputs, outputs, agents):
        super().__init__(inputs, outputs)

    def forward(self, features):
        return super().forward(features) / max(features.abs().max().item(), 1)


@pytest.mark.medium
def test_network_that_reads_tensor_values_falls_back_to_eager_with_one_warning(interpreted, caplog):
    algorithm = make_small_algorithm(MADDPG, critic_network=HostReadingNetwork)
    eager = run_trainer(Task(OpposedRewards), algorithm, 96, compile=False)
    fallback = run_trainer(Task(OpposedRewards), algorithm, 96, compile=True)
    assert fallback.policies["agent"].digest() == eager.policies["agent"].digest()
    (message,) = caplog.messages
    assert "test_ddpg.py" in message
