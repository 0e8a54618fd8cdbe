"""Reports that evaluate the saved policies of real runs."""

import shutil

import pytest
from matplotlib.image import imread

import marl
from marl.arena.batched_evaluation import BatchedEvaluator
from marl.cli import main
from tests.support.reports import no_study_figures, read_csv, write_study_file  # noqa: F401
from tests.support.tournaments import (
    TAG_TASK,
    make_untrained_policies,
    make_untrained_run,
    no_tournament_figures,  # noqa: F401
)

pytestmark = [pytest.mark.medium, pytest.mark.usefixtures("no_study_figures")]


@pytest.fixture(scope="module")
def study_template(tmp_path_factory):
    """Two seeds of two methods that differ only in their hidden size, in the directories `HIDDEN_SIZE-SEED`."""
    directory = tmp_path_factory.mktemp("study")
    runs = []
    for method, hidden_size in (("$a^$", 4), ("b", 5)):
        for seed in (0, 1):
            name = f"{hidden_size}-{seed}"
            algorithm = marl.MADDPG(hidden=(hidden_size,))
            make_untrained_run(TAG_TASK, algorithm, seed=seed, frames=100, out=directory / name, yardsticks={})
            runs.append(("tag", method, seed, name))
    write_study_file(directory, runs)
    return directory


@pytest.fixture
def study_directory(study_template, tmp_path):
    return shutil.copytree(study_template, tmp_path / "study")


def test_command_writes_tournament_pooled_by_method(study_directory, capsys):
    main(["report", str(study_directory), "--episodes", "3", "--sides", "agent", "adversary"])
    assert "rows play agent, columns adversary" in capsys.readouterr().out
    task_directory = study_directory / "report/task-tag"
    assert imread(task_directory / "payoff.png").std() > 0.05
    assert r"\$a\textasciicircum{}\$ & " in (task_directory / "tournament.tex").read_text()
    assert "b seed 1 against $a^$ seed 0" in (study_directory / "report/report.html").read_text()
    margins = {(row["first"], row["second"]): float(row["margin"]) for row in read_csv(task_directory / "pairings.csv")}
    assert len(margins) == 16
    pooled = read_csv(task_directory / "algorithms.csv")[-1]
    assert (pooled["measure"], pooled["first"], pooled["second"]) == ("Margin", "b", "b")
    expected_mean = (margins["b seed 0", "b seed 1"] + margins["b seed 1", "b seed 0"]) / 2
    assert float(pooled["mean"]) == pytest.approx(expected_mean)


@pytest.mark.slow
@pytest.mark.usefixtures("no_tournament_figures")
def test_only_changed_policies_are_evaluated_again(study_directory, monkeypatch):
    first_report = marl.report(study_directory, episodes=3)
    pairing_counts = []
    evaluate_pairings = BatchedEvaluator.evaluate_pairings

    def count_and_evaluate(evaluator, env, pairings):
        pairing_counts.append(len(pairings))
        return evaluate_pairings(evaluator, env, pairings)

    monkeypatch.setattr(BatchedEvaluator, "evaluate_pairings", count_and_evaluate)
    assert marl.report(study_directory, episodes=3).iqm == first_report.iqm
    assert pairing_counts == []
    for group, policy in make_untrained_policies(TAG_TASK, seed=7).items():
        policy.save(study_directory / f"5-1/policies/{group}.safetensors")
    marl.report(study_directory, episodes=3)
    assert pairing_counts == [1, 1, 7]  # The run's score in each role, then its row and column of the tournament.


@pytest.mark.usefixtures("no_tournament_figures")
def test_opposed_groups_are_scored_against_random_policy(study_directory):
    payoff = marl.crossplay(TAG_TASK, {"run": study_directory / "5-1", "random": "random"}, episodes=3).payoff
    scores = marl.report(study_directory, episodes=3).scores
    assert scores["tag as adversary"]["b"][1] == pytest.approx(payoff["adversary"][0, 1].item(), rel=1e-4)
    assert scores["tag as agent"]["b"][1] == pytest.approx(payoff["agent"][1, 0].item(), rel=1e-4)


@pytest.mark.usefixtures("no_tournament_figures")
def test_run_without_policy_file_is_noted_and_omitted_from_tournament(study_directory):
    (study_directory / "4-0/policies/agent.safetensors").unlink()
    report = marl.report(study_directory, episodes=2)
    assert report.tournaments["tag"].names == ["$a^$ seed 1", "b seed 0", "b seed 1"]
    assert "not sufficient to evaluate $a^$ seed 0" in str(report)
    assert report.scores == {}


def test_cooperative_run_is_scored_by_evaluation_unless_play_is_false(tmp_path):
    run = make_untrained_run(marl.Task("vmas/balance", max_steps=2), marl.MADDPG(hidden=(4,)), frames=16, out=tmp_path)
    evaluated = marl.report(tmp_path, episodes=5)
    (scores,) = evaluated.final_scores
    assert [len(returns) for returns in scores.returns.values()] == [5]
    assert "without exploration" in scores.description
    assert evaluated.tournaments == {}
    logged = marl.report(tmp_path, play=False)
    assert logged.scores["vmas/balance"]["MADDPG"].tolist() == [run.metrics[-1]["agent/return"]]
