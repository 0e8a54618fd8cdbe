"""Synthetic run directories, and readers of the files that reports write."""

import csv
from html.parser import HTMLParser

import pytest

from marl import serialization
from marl.training.runs.metrics_csv import write_metrics

SPECIAL_NAMES = ['<script>alert("x")</script>', r"$\nonsense$ [bold]", "=1+1", "队伍"]
"""Names that are markup in HTML, in LaTeX, matplotlib and rich, or in a spreadsheet, and one with wide characters."""
MADDPG_SETTINGS = {"algorithm": "MADDPG", "lr": 0.1}
MAPPO_SETTINGS = {"algorithm": "MAPPO", "lr": 0.1}


class ParsedHTML(HTMLParser):
    """The tag names, link targets and text nodes of an HTML document."""

    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.links = set()
        self.text = []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links |= {value for name, value in attrs if name in ("src", "href")}

    def handle_data(self, data):
        self.text.append(data)


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def get_score_lists(report):
    """Return `report.scores` with lists in place of arrays."""
    return {
        task: {method: scores.tolist() for method, scores in scores_by_method.items()}
        for task, scores_by_method in report.scores.items()
    }


@pytest.fixture
def no_study_figures(monkeypatch):
    """Skips the PNG files of studies, which are slow to render."""
    for name in ("plot_iqm", "plot_improvement", "plot_learning"):
        monkeypatch.setattr(f"marl.reports.study.report.{name}", lambda *_: None)


def write_run(run_directory, log, seed=0, teams=None, task="MyTask", options=None, **settings):
    """Write a run's settings and log. `log` is `{frames: row}`, where a number as a row is `agent/return`."""
    task_settings = {"name": task, "max_steps": None, "groups": None, "options": options or {}}
    defaults = {"task": task_settings, "teams": teams or {"agent": MADDPG_SETTINGS}, "seed": seed, "num_envs": 8}
    serialization.write_json(run_directory / "settings.json", "settings", defaults | settings)
    rows = [
        {"frames": frames} | (row if isinstance(row, dict) else {"agent/return": row}) for frames, row in log.items()
    ]
    write_metrics(run_directory / "metrics.csv", rows)


def write_study_file(directory, runs, name="study"):
    """Write a `study.json` with a budget of 100 frames for each `(task, method, seed, run directory)` in `runs`."""
    entries = [
        {"task": task, "method": method, "seed": seed, "folder": run_directory, "frames": 100}
        for task, method, seed, run_directory in runs
    ]
    serialization.write_json(directory / "study.json", "study", {"name": name, "runs": entries})


def write_study(directory, final_scores, name="study"):
    """Write the runs `0/`, `1/`, ... for `{(task, method): [final score of each seed]}`. Every curve starts at zero."""
    runs = []
    for (task, method), scores in final_scores.items():
        for seed, score in enumerate(scores):
            run_directory = str(len(runs))
            write_run(directory / run_directory, {10: 0, 100: score}, seed=seed)
            runs.append((task, method, seed, run_directory))
    write_study_file(directory, runs, name)
