"""`import_from_file` resolves the imports of a user's file, and reloads the modules that were edited."""

import sys

import pytest

from marl import UsageError
from marl.file_import import import_from_file


@pytest.mark.parametrize("has_init_files", [False, True])
@pytest.mark.parametrize("module", ["..shared.weights", "project.shared.weights"])
def test_file_imports_from_its_project_and_reloads_edited_modules(module, has_init_files, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    for directory in ("project", "project/envs", "project/shared"):
        (tmp_path / directory).mkdir()
        if has_init_files:
            (tmp_path / directory / "__init__.py").touch()
    path = tmp_path / "project/envs/game.py"
    path.write_text(f"from {module} import BONUS\ndef get_bonus(): return BONUS")
    for bonus in (1, 2):
        (tmp_path / "project/shared/weights.py").write_text(f"BONUS = {bonus}")
        assert import_from_file(path, "get_bonus")() == bonus


def test_missing_file_raises_usage_error(tmp_path):
    with pytest.raises(UsageError, match=r"no file .*missing\.py"):
        import_from_file(tmp_path / "missing.py", "Scenario")
