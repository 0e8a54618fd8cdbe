"""Offline training on a dataset."""

import json

import pytest
import torch
from gymnasium import spaces

import marl
from marl import TD3BC, DecisionTransformer, Task, UsageError, serialization
from marl.cli import main
from marl.training.offline import OfflineTrainer
from tests.support import toy_envs
from tests.support.run_directories import get_digests_and_metrics, run_failing_command

TAG_TASK = Task("vmas/simple_tag", max_steps=4, num_adversaries=2)
SMALL_TD3BC = TD3BC(hidden=(8,), batch_size=8)
SMALL_TRANSFORMER = DecisionTransformer(context=3, width=8, layers=1, batch_size=4, warmup_updates=3, dropout=0.1)


class TargetAction(toy_envs.ToyEnv):
    """The reward is highest for an action of 0.5."""

    def __init__(self):
        super().__init__(actions=spaces.Box(-1, 1, (1,)), agents=1)

    def reward(self, agent, action):
        return -abs(float(action[0]) - 0.5)


@pytest.fixture(scope="module")
def tag_dataset():
    return marl.record(TAG_TASK, "random", episodes=6)


def train_offline(task, teams, dataset, frames, **options):
    return marl.train(task, teams, frames, dataset=dataset, **{"progress": False, "log_episodes": 0} | options)


def make_offline_trainer(teams, dataset):
    return OfflineTrainer(TAG_TASK.make(), teams, seed=0, compile=False, dataset=dataset, evaluate_fn=None)


def get_digests(run):
    digests, _ = get_digests_and_metrics(run)
    return digests


@pytest.mark.slow
def test_td3bc_finds_best_action_and_behavior_cloning_finds_mean_action():
    dataset = marl.record(TargetAction, "random", episodes=200)
    mean_action = dataset.columns["agent", "action"].mean().item()
    for alpha, expected_action in [(0, mean_action), (2.5, 0.5)]:
        run = train_offline(TargetAction, TD3BC(hidden=(32,), lr=5e-3, alpha=alpha), dataset, frames=300)
        assert run.policies["agent"].act([[0.0]]).item() == pytest.approx(expected_action, abs=0.1)


@pytest.mark.parametrize("algorithm", [SMALL_TD3BC, SMALL_TRANSFORMER], ids=["td3bc", "transformer"])
def test_saved_normalizer_has_moments_of_entire_dataset(algorithm, tag_dataset, tmp_path):
    train_offline(TAG_TASK, algorithm, tag_dataset, frames=5, out=tmp_path)
    for group, policy in marl.load(tmp_path).policies.items():
        observations = tag_dataset.columns[group, "observation"].flatten(0, 1)
        normalizer = policy.encoder.normalizer
        expected_moments = torch.var_mean(observations, dim=0, correction=0)
        torch.testing.assert_close((normalizer.variance, normalizer.mean), expected_moments)
        assert normalizer.count == len(observations)


@pytest.mark.medium
@pytest.mark.parametrize(
    ("env_class", "algorithm"),
    [
        pytest.param(toy_envs.MaskedActions, marl.DQN(updates_per_frame=1, prioritized=True), id="dqn"),
        pytest.param(toy_envs.NestedActions, marl.SAC(), id="sac"),
        pytest.param(toy_envs.NestedActions, TD3BC(memory=4, window=2), id="recurrent_td3bc"),
    ],
)
def test_off_policy_algorithm_updates_on_dataset(env_class, algorithm):
    dataset = marl.record(env_class, "random", episodes=4)
    short_run = train_offline(env_class, algorithm, dataset, frames=2)
    long_run = train_offline(env_class, algorithm, dataset, frames=4)
    assert get_digests(short_run) != get_digests(long_run)


def test_updates_follow_updates_per_frame_and_sample_entire_dataset(tag_dataset):
    teams = {"adversary": TD3BC(updates_per_frame=0.5, buffer_size=4), "agent": SMALL_TRANSFORMER}
    trainer = make_offline_trainer(teams, tag_dataset)
    with trainer.stream:
        for _ in range(10):
            trainer.step()
        assert trainer.learners["adversary"].sampler()["position"].unique().numel() > 20
    assert trainer.learners["adversary"].critic_optimizer.steps == 5
    assert trainer.learners["agent"].optimizer.steps == 10


def test_replay_has_recorded_next_actions_of_fixed_team(tag_dataset):
    transitions = make_offline_trainer({"adversary": SMALL_TD3BC, "agent": "random"}, tag_dataset).replay[:]
    recorded_actions = tag_dataset.columns["agent", "action"]
    assert transitions["next", "agent", "action"][:5].equal(recorded_actions[[1, 2, 3, 3, 5]])


def test_log_has_evaluation_against_fixed_team(tag_dataset):
    teams = {"adversary": SMALL_TD3BC, "agent": "random"}
    run = train_offline(TAG_TASK, teams, tag_dataset, frames=4, log_frames=2, log_episodes=2, yardsticks={})
    assert list(run.policies) == ["adversary"]
    assert [(row["frames"], row["length"]) for row in run.metrics] == [(2, 4), (4, 4)]
    assert {"adversary/return", "agent/return", "adversary/critic_loss"} <= run.metrics[-1].keys()


@pytest.mark.medium
def test_resume_identifies_dataset_by_content(tag_dataset, tmp_path):
    run_directory = tmp_path / "run"
    train_offline(TAG_TASK, SMALL_TD3BC, tag_dataset, frames=2, out=run_directory)
    dataset_path = tag_dataset.save(tmp_path / "moved.safetensors")
    assert train_offline(TAG_TASK, SMALL_TD3BC, dataset_path, frames=4, out=run_directory).frames == 4
    settings_text = (run_directory / "settings.json").read_text()
    assert dataset_path.stem not in settings_text
    assert json.loads(settings_text)["dataset"] == {"digest": tag_dataset.digest(), "episodes": 6, "frames": 24}
    checkpoint, _ = serialization.read_tensors(run_directory / "checkpoint.safetensors", "checkpoint")
    assert not any("replay" in key for key in checkpoint)
    with pytest.raises(UsageError, match=r"dataset\.digest was"):
        train_offline(TAG_TASK, SMALL_TD3BC, [tag_dataset, tag_dataset], frames=6, out=run_directory)


@pytest.mark.medium
def test_traced_updates_equal_eager_updates(tag_dataset, interpreted, caplog):
    teams = {"adversary": SMALL_TRANSFORMER, "agent": SMALL_TD3BC}
    eager_run = train_offline(TAG_TASK, teams, tag_dataset, frames=6, compile=False)
    traced_run = train_offline(TAG_TASK, teams, tag_dataset, frames=6, compile=True)
    assert get_digests(traced_run) == get_digests(eager_run)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("task", "algorithm", "options", "message"),
    [
        (TAG_TASK, marl.MAPPO(), {}, "cannot train on a dataset"),
        (TAG_TASK, SMALL_TD3BC, {"self_play": True}, "neither self_play nor workers"),
        (TAG_TASK, SMALL_TD3BC, {"log_episodes": -1}, "log_episodes must be"),
        (TAG_TASK, SMALL_TRANSFORMER, {"dataset": None}, "cannot train online"),
        (TAG_TASK, marl.MADDPG(), {"dataset": None, "log_episodes": 3}, "log_episodes is for training on a dataset"),
        (Task("vmas/simple_tag"), SMALL_TD3BC, {}, "does not fit vmas/simple_tag: a frame of 'adversary/observation'"),
        (Task(TargetAction), SMALL_TD3BC, {}, "it has the groups"),
    ],
)
def test_invalid_argument_raises_before_anything_is_written(task, algorithm, options, message, tag_dataset, tmp_path):
    with pytest.raises(UsageError, match=message):
        marl.train(task, algorithm, frames=5, out=tmp_path / "run", **{"dataset": tag_dataset} | options)
    assert not list(tmp_path.iterdir())


@pytest.mark.medium
def test_commands_record_train_and_evaluate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    task = "gym/Pendulum-v1 --max-steps 5"
    main(f"record {task} --episodes 3".split())
    assert "3 episodes, 15 frames" in capsys.readouterr().out
    main(f"train {task} --dataset dataset.safetensors --frames 4 --log-episodes 1".split())
    main(["record", "runs/Pendulum-v1-td3bc-0", "--episodes", "2", "--noise", "0.3", "--out", "more.safetensors"])
    options = "--algo decisiontransformer --context 2 --width 8 --frames 9 --warmup-updates 1 --out run"
    main(f"train {task} --dataset dataset.safetensors more.safetensors {options}".split())
    run = marl.load("run")
    assert run.settings["dataset"]["episodes"] == 5

    capsys.readouterr()
    main(["evaluate", "run", "--episodes", "2", "--target-return", "-200"])
    conditioned_evaluation = marl.evaluate(run.task, run.policies["agent"].with_target(-200), episodes=2)
    default_evaluation = marl.evaluate(run.task, run, episodes=2)
    assert capsys.readouterr().out == f"{conditioned_evaluation}\n" != f"{default_evaluation}\n"

    for command, expected_message in {
        f"record {task}": "already exists",
        "evaluate runs/Pendulum-v1-td3bc-0 --target-return 0": "Decision Transformer",
        "evaluate run --target-return high": "must be a number",
    }.items():
        exit_code, message = run_failing_command(capsys, *command.split())
        assert exit_code == 2
        assert expected_message in message
