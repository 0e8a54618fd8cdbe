"""Discovery of the runs in a directory, and their statuses."""

import shutil

import pytest

import marl
from marl import serialization
from tests.support.reports import (
    MADDPG_SETTINGS,
    MAPPO_SETTINGS,
    get_score_lists,
    no_study_figures,  # noqa: F401
    read_csv,
    write_run,
    write_study,
    write_study_file,
)

pytestmark = pytest.mark.usefixtures("no_study_figures")


def test_only_finished_runs_are_scored_and_other_runs_are_listed(tmp_path):
    write_study(tmp_path, {("t", "a"): [1, 3, *[1000] * 6]})
    write_run(tmp_path / "2", {50: 1000}, seed=2)
    (tmp_path / "3.failed.txt").write_text("Traceback\nDivergedError: a NaN\n")
    shutil.rmtree(tmp_path / "4")
    (tmp_path / "5/metrics.csv").write_text("frames\nmany")
    write_run(tmp_path / "6", {100: 1000}, seed=6, num_envs=9)
    write_run(tmp_path / "7", {100: 1000}, seed=0)
    report = marl.report(tmp_path)
    assert get_score_lists(report) == {"t": {"a": [1, 3]}}
    statuses = ["unfinished", "failed", "missing", "unreadable", "mismatched", "mismatched"]
    assert [row["status"] for row in read_csv(tmp_path / "report/runs.csv")] == ["finished"] * 2 + statuses
    for text in (str(report), report.page.read_text()):
        assert all(phrase in text for phrase in ("2 of 8", "50 of 100 frames", "DivergedError: a NaN", *statuses))
    assert "[2 of 8 runs]" in (tmp_path / "report/means.tex").read_text()
    assert [row["mean"] for row in read_csv(tmp_path / "report/curves.csv")] == ["0.0", "2.0"]


def test_early_stopped_run_is_finished_if_sweep_recorded_full_budget(tmp_path):
    write_study(tmp_path, {("t", "a"): [1, 2, 3]})
    for seed, budget in ((1, 100), (2, 60)):
        write_run(tmp_path / str(seed), {50: 9}, seed=seed)
        serialization.write_json(tmp_path / f"{seed}/finished.json", "finished", {"frames": budget})
    assert get_score_lists(marl.report(tmp_path)) == {"t": {"a": [1, 9]}}


def test_runs_without_study_file_are_pooled_only_if_just_the_seed_differs(tmp_path):
    write_run(tmp_path / "a", {100: 1}, seed=0)
    write_run(tmp_path / "nested/twice/b", {100: 2}, seed=1, versions={"torch": "other"})
    write_run(tmp_path / "c", {100: 3}, seed=2, teams={"agent": MADDPG_SETTINGS | {"lr": 0.2}})
    write_run(tmp_path / "d", {100: 4}, seed=0, teams={"agent": MAPPO_SETTINGS})
    write_run(tmp_path / "e", {100: 5}, seed=1, teams={"agent": MAPPO_SETTINGS}, num_envs=16)
    write_run(tmp_path / "f", {100: 6}, seed=0, options={"size": 2}, num_envs=64)
    write_run(tmp_path / "short", {40: 7}, seed=3)
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    report = marl.report(tmp_path)
    assert get_score_lists(report) == {
        "MyTask": {
            "MADDPG (lr=0.1)": [1, 2],
            "MADDPG (lr=0.2)": [3],
            "MAPPO (num_envs=16)": [5],
            "MAPPO (num_envs=8)": [4],
        },
        "MyTask (size=2)": {"MADDPG (lr=0.1)": [6]},
    }
    excluded = {run.directory: run.status for run in report.runs if not run.finished}
    assert excluded == {"copy": "duplicate", "short": "unfinished"}


def test_files_outside_study_directory_are_not_read(tmp_path):
    study_directory = tmp_path / "study"
    outside_run = tmp_path / "outside"
    outside_file = tmp_path / "private"
    write_run(outside_run, {100: 1})
    outside_file.write_text("private content")
    for name in ("error", "log", "policy"):
        write_run(study_directory / name, {100: 1})
    (study_directory / "link").symlink_to(outside_run)
    (study_directory / "error.failed.txt").symlink_to(outside_file)
    (study_directory / "log/metrics.csv").unlink()
    (study_directory / "log/metrics.csv").symlink_to(outside_run / "metrics.csv")
    (study_directory / "policy/policies").mkdir()
    (study_directory / "policy/policies/agent.safetensors").symlink_to(outside_file)
    assert [run.status for run in marl.report(study_directory).runs] == ["unreadable"] * 4

    run_directories = ["../outside", str(outside_run), "link", "error", "log", "policy"]
    write_study_file(study_directory, [("t", directory, 0, directory) for directory in run_directories])
    report = marl.report(study_directory)
    assert ["resolves outside the directory" in run.detail for run in report.runs] == [True] * 6
    assert "private content" not in report.page.read_text()


def test_missing_empty_or_corrupt_study_raises_usage_error(tmp_path):
    with pytest.raises(marl.UsageError, match="is not a directory"):
        marl.report(tmp_path / "missing")
    with pytest.raises(marl.UsageError, match="contains no run"):
        marl.report(tmp_path)
    serialization.write_json(tmp_path / "study.json", "study", {"name": "", "runs": [{"seed": 0}]})
    with pytest.raises(marl.UsageError, match=r"study\.json is damaged"):
        marl.report(tmp_path)
