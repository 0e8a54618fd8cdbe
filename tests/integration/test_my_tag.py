"""A user's scenario file trains compiled, resumes with its curriculum, and can be cross-played and rendered."""

import pytest

from tests.support.my_tag_workflow import check_workflow


@pytest.mark.medium
def test_user_scenario_workflow_with_interpreted_graphs(interpreted, tmp_path, monkeypatch):
    check_workflow(tmp_path, "cpu", monkeypatch)


@pytest.mark.slow
def test_user_scenario_workflow_with_compiled_graphs(tmp_path, monkeypatch):
    check_workflow(tmp_path, "cpu", monkeypatch)
