"""Users' networks behave the same when they are compiled, checkpointed and loaded."""

import pytest
import torch
from torch import nn

import marl
from marl.specs import Box
from tests.support.small_configs import run_trainer
from tests.support.user_networks import (
    OFF_POLICY_SETTINGS,
    PPO_SETTINGS,
    SPREAD_TASK,
    TRAIN_OPTIONS,
    CountingNetwork,
    MixingNetwork,
    ProjectingNetwork,
    StatelessNetwork,
)


@pytest.mark.medium
@pytest.mark.parametrize(
    ("algorithm", "is_compilable"),
    [
        (marl.MADDPG(actor_network=StatelessNetwork, critic_network=MixingNetwork, **OFF_POLICY_SETTINGS), True),
        pytest.param(
            marl.MASAC(actor_network=StatelessNetwork, prioritized=True, memory=3, window=2, **OFF_POLICY_SETTINGS),
            True,
            marks=pytest.mark.slow,
        ),
        (marl.MAPPO(critic_network=StatelessNetwork, **PPO_SETTINGS), True),
        (marl.IDDPG(critic_network=CountingNetwork, **OFF_POLICY_SETTINGS), False),
        (marl.MAPPO(actor_network=CountingNetwork, **PPO_SETTINGS), False),
    ],
)
def test_compiled_update_equals_eager_with_user_networks(algorithm, is_compilable, interpreted, caplog):
    eager = run_trainer(SPREAD_TASK, algorithm, frames=64, compile=False).learners["agent"]
    compiled = run_trainer(SPREAD_TASK, algorithm, frames=64, compile=True).learners["agent"]
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), atol=0, rtol=0)
    assert compiled.updates[True].compiled == is_compilable, caplog.messages
    assert len(caplog.messages) == (0 if is_compilable else len(compiled.get_static_functions()))
    assert all("changes the Python value call_count" in message for message in caplog.messages)


def train_uninterrupted_and_resumed(algorithm, run_directory):
    """Return the policy of an uninterrupted run, and the one loaded from a resumed run."""
    uninterrupted = marl.train(SPREAD_TASK, algorithm, frames=64, **TRAIN_OPTIONS)
    for frames in (32, 64):
        marl.train(SPREAD_TASK, algorithm, frames, out=run_directory, **TRAIN_OPTIONS)
    resumed = marl.load(run_directory, network=algorithm.actor_network)
    return uninterrupted.policies["agent"], resumed.policies["agent"]


@pytest.mark.medium
def test_scalar_attribute_is_averaged_saved_and_resumed(tmp_path):
    algorithm = marl.IDDPG(actor_network=CountingNetwork, **OFF_POLICY_SETTINGS)
    uninterrupted, resumed = train_uninterrupted_and_resumed(algorithm, tmp_path)
    assert resumed.digest() == uninterrupted.digest()
    assert resumed.network.call_count == uninterrupted.network.call_count > 10


@pytest.mark.medium
@pytest.mark.parametrize(
    ("algorithm_class", "settings"), [(marl.IDDPG, OFF_POLICY_SETTINGS), (marl.IPPO, PPO_SETTINGS)]
)
def test_tensor_attributes_are_saved_and_resumed(algorithm_class, settings, tmp_path):
    algorithm = algorithm_class(actor_network=ProjectingNetwork, **settings)
    uninterrupted, resumed = train_uninterrupted_and_resumed(algorithm, tmp_path)
    observation = SPREAD_TASK.make(3).reset()["agent", "observation"]
    assert torch.equal(resumed.act(observation), uninterrupted.act(observation))
    assert resumed.network.running_mean.any() == (algorithm_class is marl.IDDPG)  # PPO trains in eval() mode.


def test_layers_in_plain_list_raise():
    class ListNetwork(StatelessNetwork):
        def __init__(self, inputs, outputs, agents):
            super().__init__(inputs, outputs, agents)
            self.layers = [nn.Linear(2, 2)]

    with pytest.raises(marl.UsageError, match=r"ListNetwork\.layers.*nn\.ModuleList"):
        marl.Policy("agent", Box((3, 5)), Box((3, 2)), network=ListNetwork)
