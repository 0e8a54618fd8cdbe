"""The output files of a study's report."""

import json
import shutil

import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

import marl
from marl.reports.study.plots import plot_improvement
from marl.sanitize import make_directory_name
from tests.support.reports import (
    SPECIAL_NAMES,
    ParsedHTML,
    no_study_figures,  # noqa: F401
    read_csv,
    write_run,
    write_study,
)


@pytest.mark.medium
def test_names_are_escaped_in_all_formats(tmp_path):
    task = "../$x^$ <b>"
    methods = [*SPECIAL_NAMES, "_hidden\x1b[2J"]
    final_scores = {(task, method): [index, index + 2] for index, method in enumerate(methods)}
    write_study(tmp_path / "study", final_scores, name=SPECIAL_NAMES[0])
    output_directory = tmp_path / "out"
    report = marl.report(tmp_path / "study", output_directory, pdf=True)
    for html in (report.page.read_text("utf-8"), report._repr_html_()):
        page = ParsedHTML(html)
        assert not {"script", "b"} & page.tags
        assert [link[:14] for link in page.links - {"data:,"}] == ["data:image/png"] * 3
        assert {*SPECIAL_NAMES, task, r"_hidden\x1b[2J"} <= set(page.text)
    assert "\x1b" not in str(report)
    assert {path.name for path in tmp_path.iterdir()} == {"study", "out"}
    for name in ("iqm", "improvement", f"task-{make_directory_name(task)}/curves"):
        assert imread(output_directory / f"{name}.png").std() > 0.05
        assert (output_directory / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    assert "'=1+1" in {row["method"] for row in read_csv(output_directory / "iqm.csv")}
    assert r"\$\textbackslash{}nonsense\$ {[}bold] & 2 & " in (output_directory / "iqm.tex").read_text("utf-8")


@pytest.mark.usefixtures("no_study_figures")
def test_improvement_figure_names_its_interval_method(tmp_path, monkeypatch):
    write_study(tmp_path, {("t", "a"): [1, 2], ("t", "b"): [3, 4]})
    captions = []

    def record_caption(figure, path, **options):
        captions.append(figure.get_supxlabel())
        path.touch()

    monkeypatch.setattr(Figure, "savefig", record_caption)
    plot_improvement(marl.report(tmp_path, play=False), tmp_path / "improvement.png", pdf=False)
    assert "Clopper-Pearson" in captions[0]


@pytest.mark.usefixtures("no_study_figures")
def test_csv_files_have_stable_columns(tmp_path):
    write_study(tmp_path, {("t", "a"): [1], ("t", "b"): [2]})
    marl.report(tmp_path, play=False)
    assert {path.stem: path.read_text().splitlines()[0] for path in tmp_path.glob("report/*.csv")} == {
        "runs": "task,method,seed,frames,planned,status,detail,folder",
        "scores": "task,method,seed,group,measure,action_mode,score,normalised",
        "means": "task,method,group,measure,action_mode,runs,mean,low,high",
        "iqm": "method,iqm,low,high",
        "improvement": "first,second,probability,low,high",
        "curves": "task,method,group,measure,runs,frames,mean,low,high",
    }


@pytest.mark.usefixtures("no_study_figures")
def test_marl_eval_export_has_equal_run_and_step_counts(tmp_path):
    write_study(tmp_path, {("t", "a, b"): [9, 8, 7], ("t", "A; B"): [1, 2]})
    write_run(tmp_path / "0", {5: 0, 10: 1, 55: 4, 100: 9})
    report = marl.report(tmp_path)
    exported = json.loads((tmp_path / "report/marl_eval.json").read_text())["marl"]["t"]
    assert list(exported) == ["a; b", "A; B-2"]
    assert list(exported["a; b"]) == ["run_1", "run_2"]
    assert exported["a; b"]["run_1"] == {
        "step_1": {"step_count": 10, "return": [1]},
        "step_2": {"step_count": 100, "return": [9]},
        "absolute_metrics": {"return": [9]},
    }
    assert "only the first 2 of each method" in report.notes[-1]
    assert report.notes[-1] in str(report)


@pytest.mark.parametrize("symlink", ["report", "report/task-t", "report/games"])
def test_nothing_is_written_through_a_symlink(tmp_path, symlink):
    study_directory = tmp_path / "study"
    outside_directory = tmp_path / "outside"
    write_study(study_directory, {("t", "a"): [1]})
    outside_directory.mkdir()
    (study_directory / symlink).parent.mkdir(exist_ok=True)
    (study_directory / symlink).symlink_to(outside_directory)
    with pytest.raises(marl.UsageError, match="resolves outside"):
        marl.report(study_directory)
    assert not list(outside_directory.iterdir())


@pytest.mark.usefixtures("no_study_figures")
def test_obsolete_output_is_deleted_and_user_file_is_kept(tmp_path):
    write_study(tmp_path, {("t", "a"): [1], ("t", "b"): [2]})
    marl.report(tmp_path)
    assert (tmp_path / "report/improvement.tex").exists()
    (tmp_path / "report/user.tex").touch()
    shutil.rmtree(tmp_path / "0")
    shutil.rmtree(tmp_path / "1")
    assert "No run of this task has finished" in str(marl.report(tmp_path))
    assert {path.name for path in (tmp_path / "report").glob("[!.]*")} == {"report.html", "runs.csv", "user.tex"}
