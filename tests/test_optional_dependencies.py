"""The error for a missing optional package."""

import pytest

from marl import UsageError
from marl.optional_dependencies import is_installed, require_package


def test_installed_package_is_accepted():
    require_package("torch", extra="ray", purpose="A sweep on Ray")


def test_missing_package_error_installs_the_extra_from_a_clone():
    with pytest.raises(UsageError) as exception_info:
        require_package("no_such_package", extra="ray", purpose="A sweep on Ray")
    assert str(exception_info.value) == (
        'A sweep on Ray needs the package no_such_package. Run `pip install ".[ray]"` in a clone of marl.'
    )


def test_log_directory_with_the_name_of_a_package_does_not_count_as_installed(tmp_path, monkeypatch):
    (tmp_path / "my_logger").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert not is_installed("my_logger")
