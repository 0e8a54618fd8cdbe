"""A report limits the number of methods that it compares pairwise."""

import pytest

import marl
from marl.reports.study import aggregate
from tests.support.reports import no_study_figures, write_study  # noqa: F401


@pytest.mark.usefixtures("no_study_figures")
def test_only_the_best_methods_are_compared_pairwise(tmp_path, monkeypatch):
    monkeypatch.setattr(aggregate, "MAX_PAIRWISE_METHODS", 2)
    write_study(tmp_path, {("t", f"m{score}"): [score] for score in range(4)})
    report = marl.report(tmp_path, play=False)
    assert len(report.iqm) == 4
    assert set(report.improvement) == {("m3", "m2"), ("m2", "m3")}
    assert "given for the best 2 methods" in str(report)
