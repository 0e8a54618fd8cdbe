"""Random opponents, and the exploration noise of mirrored policies and snapshots."""

import pytest

import marl
from marl import MADDPG, SelfPlay, Task
from tests.support.evaluation_envs import Bidding, create_untrained_run
from tests.support.reports import no_study_figures  # noqa: F401
from tests.support.small_configs import run_trainer
from tests.support.toy_scenarios import Duel


@pytest.fixture
def skip_reset_analysis():
    """Override the fixture in `conftest.py`, because one-env resets are slower with hundreds of envs."""


def make_constant_noise_algorithm(sigma):
    return MADDPG(
        hidden=(4,), buffer_size=2000, sigma_init=sigma, sigma_end=sigma, warmup_frames=0, updates_per_frame=1e-9
    )


@pytest.mark.parametrize(
    ("blue_team", "expected_random_envs", "expected_episode_count"),
    [
        pytest.param(make_constant_noise_algorithm(0), {"red": [8, 9], "blue": [6, 7]}, 6, id="two_learners"),
        pytest.param("scripted", {"red": []}, 10, id="one_learner"),
    ],
)
def test_random_opponent_envs_are_excluded_from_log(blue_team, expected_random_envs, expected_episode_count):
    teams = {"red": make_constant_noise_algorithm(0), "blue": blue_team}
    trainer = run_trainer(Task(Duel), teams, frames=20, num_envs=10, random_share=0.4)
    first_step = trainer.replay[:10]
    random_envs = {}
    for group, learner in trainer.learners.items():
        differences = first_step[group, "action"] - learner.policy.act(first_step[group, "observation"])
        random_envs[group] = (differences.abs().amax((1, 2)) > 1e-4).nonzero().flatten().tolist()
    assert random_envs == expected_random_envs
    assert trainer.get_metrics()["episodes"] == expected_episode_count


@pytest.mark.medium
@pytest.mark.parametrize("mirror", [True, False])
def test_opponents_have_same_exploration_noise_as_learner(mirror):
    algorithm = make_constant_noise_algorithm(0.2)
    trainer = run_trainer(Task(Duel), algorithm, frames=2000, num_envs=200, self_play=SelfPlay(mirror=mirror))
    for group, transitions in trainer.replay[:].select("red", "blue").items():
        noise = transitions["action"] - trainer.policies[group].act(transitions["observation"])
        # Each quarter of the envs has one type of opponent: a snapshot of either group, or the current policy.
        std_by_quarter = noise.view(10, 4, -1).std((0, 2))
        assert std_by_quarter.tolist() == pytest.approx([0.2] * 4, abs=0.02)


@pytest.mark.medium
@pytest.mark.usefixtures("no_study_figures")
@pytest.mark.parametrize(("random_share", "expects_note"), [(0.5, True), (0.0, False)])
def test_report_notes_training_against_random_baseline(random_share, expects_note, tmp_path):
    create_untrained_run(Bidding, marl.IPPO(), out=tmp_path, random_share=random_share, yardsticks=None)
    report = marl.report(tmp_path, play=False)
    for text in (str(report), report.page.read_text()):
        assert ("trained against the random opponent" in text) == expects_note
