"""The critic's scopes, layouts and gradients."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from torch.utils.flop_counter import FlopCounterMode

import marl
from marl import Critic, Task, UsageError
from marl.models.critic import compute_expected_minimum
from marl.specs import Box, Composite
from tests.support import toy_envs
from tests.support.pairwise import make_pairwise_cases
from tests.support.small_configs import collect_batch, make_small_algorithm, run_trainer
from tests.support.user_networks import MixingNetwork, StatelessNetwork


@pytest.mark.parametrize(
    ("scope", "uses_teammates", "uses_opponents"),
    [("agent", False, False), ("group", True, False), ("all", True, True)],
)
def test_scope_determines_which_actions_affect_the_value(scope, uses_teammates, uses_opponents):
    env = Task("vmas/simple_tag").make(5)
    critic = Critic("adversary", env.observation_spec, env.action_spec, scope=scope)
    data = env.reset().update(env.action_spec.rand(5))

    def affects_first_agent(group, agent_index):
        changed = data.clone()
        changed[group, "action"][:, agent_index] *= -1
        return not torch.equal(critic(changed)[0, :, 0], critic(data)[0, :, 0])

    assert affects_first_agent("adversary", 0)
    assert affects_first_agent("adversary", 2) == uses_teammates
    assert affects_first_agent("agent", 0) == uses_opponents


def test_value_gradient_reaches_only_the_agents_own_action():
    env = Task("vmas/simple_spread").make(5)
    data = env.reset().update(env.action_spec.rand(5))
    action = torch.zeros(5, 3, 2, requires_grad=True)
    Critic("agent", env.observation_spec, env.action_spec)(data, own=action)[0, :, 1].sum().backward()
    has_gradient = action.grad.any(-1)
    assert has_gradient.tolist() == [[False, True, False]] * 5


def test_network_that_mixes_agents_gives_each_agent_the_gradient_of_its_own_value():
    env = Task("vmas/simple_spread", n_agents=3).make(2)
    critic = Critic("agent", env.observation_spec, env.action_spec, network=MixingNetwork)
    batch = collect_batch(env, 2)
    action = env.action_spec["agent", "action"].rand(len(batch)).requires_grad_()
    (actual,) = torch.autograd.grad(critic(batch, own=action).sum(), action)
    for index in range(3):
        joint_action = torch.where((torch.arange(3) == index)[:, None], action, batch["agent", "action"])
        (expected,) = torch.autograd.grad(critic(batch, {"agent": joint_action})[:, :, index].sum(), action)
        torch.testing.assert_close(actual[:, index], expected[:, index])
    assert not Critic("agent", env.observation_spec, env.action_spec, network=StatelessNetwork)._mixes_agents


def test_discrete_sac_rejects_network_that_mixes_agents():
    env = Task("vmas/simple_spread", n_agents=2, continuous_actions=False).make(1)
    with pytest.raises(UsageError, match="mixes the agents' rows"):
        marl.MASAC(critic_network=MixingNetwork).loss(env, "agent")


def test_expected_minimum_takes_the_minimum_for_each_action():
    values = torch.tensor([[1.0, 5.0], [4.0, 2.0]]).view(2, 1, 1, 2)
    assert compute_expected_minimum(values, torch.tensor([[[0.25, 0.75]]]), [2]).item() == 0.25 * 1 + 0.75 * 2


def test_expected_minimum_enumerates_joint_actions():
    values = torch.randn(4, 1, 1, 5)
    probabilities = torch.tensor([0.3, 0.7, 0.2, 0.5, 0.3])
    expected = sum(
        probabilities[first] * probabilities[second] * (values[..., first] + values[..., second]).min()
        for first, second in itertools.product(range(2), range(2, 5))
    )
    actual = compute_expected_minimum(values, probabilities[None, None], [2, 3])
    assert actual.item() == pytest.approx(float(expected), abs=1e-5)


def test_discrete_sac_target_is_the_expected_minimum():
    env = Task("vmas/simple", continuous_actions=False).make(2)
    loss = marl.MASAC(temperature_init=1e-9).loss(env, "agent")
    next_batch = collect_batch(env, 2)["next"]
    probabilities = loss.policy.make_distribution(loss.policy.output(next_batch["agent"])).probs
    actions = [{"agent": torch.full((len(next_batch), 1), index)} for index in range(9)]
    minima = torch.cat([loss.target_critic(next_batch, action).amin(0) for action in actions], -1)
    expected = (minima * probabilities).sum(-1, keepdim=True)
    torch.testing.assert_close(loss.compute_next_value(next_batch, {}), expected)


TASKS = {"global_state": Task("pettingzoo/mpe/simple_adversary"), "one_agent": Task(toy_envs.ToyEnv, agents=1)}


@pytest.mark.medium
@pytest.mark.parametrize(
    ("layout", "algorithm_class", "task_name"),
    make_pairwise_cases(
        layout=["rows", "deep_sets", "attention", "joint"], algorithm_class=[marl.MAPPO, marl.QMIX], task_name=TASKS
    ),
)
def test_layout_trains_with_global_state_and_with_one_agent(layout, algorithm_class, task_name):
    trainer = run_trainer(TASKS[task_name], make_small_algorithm(algorithm_class, critic_layout=layout), frames=72)
    trainer.check_weights()
    assert all(learner.has_learned for learner in trainer.learners.values())


def count_loss_flops(algorithm, agent_count, has_global_state):
    """Count the matrix products of the losses and their gradients, for observations of 16 features per agent."""
    observations = Composite({"observation": Box([agent_count, 16 * agent_count])})
    global_state = {"state": Box([1, 16 * agent_count**2])} if has_global_state else {}
    env = SimpleNamespace(
        observation_spec=Composite({"agent": observations} | global_state),
        action_spec=Composite({"agent": Composite({"action": Box([agent_count, 2], low=-1, high=1)})}),
    )
    batch = TensorDict({"next": {"terminated": torch.zeros(2, dtype=torch.bool)}}, batch_size=[2])
    batch.update(env.observation_spec.rand(2)).update(env.action_spec.rand(2))
    batch["next"].update(env.observation_spec.rand(2))
    batch["next", "agent", "reward"] = torch.zeros(2, agent_count, 1)
    loss = algorithm.loss(env, "agent")
    with FlopCounterMode(display=False) as counter:
        sum(loss(batch).values()).backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("has_global_state", [False, True])
@pytest.mark.parametrize("algorithm_class", [marl.MADDPG, marl.MASAC])
def test_default_loss_is_at_most_quadratic_in_agents(algorithm_class, has_global_state):
    small, large = (count_loss_flops(algorithm_class(hidden=(8,)), count, has_global_state) for count in (16, 32))
    assert large < 4.2 * small  # Cubic growth would give nearly 8.
