"""Self-play against pools of snapshots."""

import pytest
import torch

import marl
from marl import IDDPG, MADDPG, SelfPlay, Task, UsageError
from marl.cli import main
from tests.support import toy_envs
from tests.support.small_configs import SHORT_RUN_SETTINGS, SHORT_TAG_TASK, run_trainer, train_short_run
from tests.support.toy_scenarios import Counting, Duel

ALGORITHM = MADDPG(**SHORT_RUN_SETTINGS | {"updates_per_frame": 0.05})


@pytest.fixture
def skip_reset_analysis():
    """Override the fixture in `conftest.py`, because one-env resets are slower with hundreds of envs."""


def set_constant_action(policy, action):
    policy.network.weights[-1].data.zero_()
    policy.network.biases[-1].data.fill_(torch.tensor(action).atanh())


def test_snapshot_is_unchanged_by_training():
    trainer = run_trainer(Task(Duel), ALGORITHM, frames=0, num_envs=40, self_play=SelfPlay(pool_frames=10**6))
    [pool] = trainer.pools
    data = Task(Duel).make(40).reset()
    initial_actions = trainer.actors["blue"](data)["blue", "action"].clone()
    with trainer.stream:
        for _ in range(10):
            trainer.step()
    trained_actions = trainer.actors["blue"](data)["blue", "action"].clone()
    assert not torch.allclose(initial_actions, trained_actions, atol=0.01)
    pool(data)
    torch.testing.assert_close(data["blue", "action"], torch.cat([initial_actions[:20], trained_actions[20:]]))


def test_replaced_snapshot_finishes_its_episode_without_being_counted():
    trainer = run_trainer(Task(Duel), ALGORITHM, frames=0, num_envs=4, self_play=SelfPlay(pool_size=1, pool_share=1))
    [pool] = trainer.pools
    data = trainer.actors["blue"](Task(Duel).make(4).reset())
    initial_action = data["blue", "action"][3, 0, 0].item()
    # Env 0 gets the first replacement, and keeps it. Env 1 gets the second.
    for env_index, action in enumerate([0.25, 0.5]):
        set_constant_action(trainer.policies["red"], action)
        pool.add_snapshot(frames=env_index + 1)
        pool.finish_episodes(data, done=torch.arange(4) == env_index, learner_returns=torch.zeros(4))
    pool(data)
    assert data["blue", "action"][[0, 1, 3], 0, 0].tolist() == pytest.approx([0.25, 0.5, initial_action], abs=1e-6)
    pool.finish_episodes(data, done=torch.ones(4, dtype=torch.bool), learner_returns=torch.zeros(4))
    assert pool.games.tolist() == [1]


@pytest.mark.slow
@pytest.mark.parametrize(("sampling", "expected_strongest_fraction"), [("uniform", 1 / 3), ("pfsp", 1)])
def test_snapshots_are_sampled_per_episode_by_sampling_rule(sampling, expected_strongest_fraction):
    self_play = SelfPlay(sampling=sampling, pool_share=1, pool_size=4)
    trainer = run_trainer(
        Task(Duel), MADDPG(hidden=(4,), buffer_size=2400, freeze_at=0), frames=0, num_envs=300, self_play=self_play
    )
    [pool] = trainer.pools
    policy = trainer.policies["red"]
    # In Duel the larger action wins, so the learner's 0.5 loses only to the last snapshot.
    for frames, action in [(1, -0.5), (2, 0.9)]:
        set_constant_action(policy, action)
        pool.add_snapshot(frames)
    set_constant_action(policy, 0.5)
    with trainer.stream:
        for _ in range(8):
            trainer.step()

    last_episodes = trainer.replay[-600:]
    first_actions, second_actions = last_episodes["blue", "action"][:, 0, 0].view(2, 300)
    assert torch.equal(first_actions == first_actions.max(), second_actions == second_actions.max())
    assert torch.equal(last_episodes["next", "blue", "action"][:300, 0, 0], second_actions)
    strongest_fraction = torch.isclose(first_actions, torch.tensor(0.9)).float().mean()
    assert strongest_fraction == pytest.approx(expected_strongest_fraction, abs=0.08)
    assert [round(snapshot["score"]) for snapshot in pool.get_statistics()] == [1, 1, 0]
    assert sum(snapshot["games"] for snapshot in pool.get_statistics()) == 4 * 300


@pytest.mark.medium
def test_asymmetric_groups_each_train_against_pool_of_other():
    self_play = SelfPlay(pool_frames=80, pool_size=3)
    pools = run_trainer(SHORT_TAG_TASK, ALGORITHM, frames=600, num_envs=40, self_play=self_play).pools
    assert [(pool.learner_group, pool.group) for pool in pools] == [("adversary", "agent"), ("agent", "adversary")]
    assert [len(pool.get_statistics()) for pool in pools] == [3, 3]
    assert pools[0].get_statistics()[-1]["frames"] == 560


@pytest.mark.medium
@pytest.mark.parametrize("env_class", [toy_envs.MaskedActions, toy_envs.NestedActions, toy_envs.ImageObservations])
def test_pool_supports_action_masks_nested_actions_and_images(env_class):
    task = Task(env_class, groups={"a": ["agent_0"], "b": ["agent_1"]})
    run = train_short_run(task, frames=44, self_play=SelfPlay(pool_frames=20))
    assert 0 < run.metrics[-1]["a/pool_score"] < 1


def test_mirror_self_play_trains_one_policy_for_both_groups():
    run = train_short_run(Duel, frames=28, self_play=True)
    assert run.policies["red"].digest() == run.policies["blue"].digest()
    assert "red/critic_loss" in run.metrics[-1]
    assert "blue/critic_loss" not in run.metrics[-1]


@pytest.mark.slow
def test_mirror_self_play_learns_to_beat_scripted_team():
    run = train_short_run(Duel, frames=1200, self_play=SelfPlay(pool_frames=200))
    assert marl.evaluate(Duel, {"red": "scripted", "blue": run}).returns["blue"].mean() > 0.5


@pytest.mark.parametrize(
    ("task", "teams", "settings", "message"),
    [
        (Counting, ALGORITHM, {}, "two groups"),
        (SHORT_TAG_TASK, {"adversary": ALGORITHM, "agent": "random"}, {}, "algorithm for both"),
        (SHORT_TAG_TASK, ALGORITHM, {"mirror": True}, "not marked symmetric"),
        (Duel, {"red": MADDPG(), "blue": IDDPG()}, {"mirror": True}, "one algorithm"),
        (SHORT_TAG_TASK, ALGORITHM, {"pool_share": 0.1}, "pool_share=0.1 with num_envs=4 leaves no env"),
    ],
)
def test_unsupported_self_play_raises_usage_error(task, teams, settings, message):
    with pytest.raises(UsageError, match=message):
        train_short_run(task, teams, self_play=SelfPlay(**settings))


@pytest.mark.medium
def test_train_command_accepts_self_play_and_yardsticks_flags(tmp_path):
    command = "train marl/sumo --max-steps 4 --frames 24 --num-envs 4 --warmup-frames 20"
    main([*command.split(), "--self-play", "sampling=uniform", "--yardsticks", "scripted", "--out", str(tmp_path)])
    run = marl.load(tmp_path)
    assert run.settings["self_play"]["sampling"] == "uniform"
    assert [column.split("/")[2] for column in run.metrics[-1] if "yardstick" in column] == ["scripted"] * 2
