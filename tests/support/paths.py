"""Locations in the repository that tests refer to."""

from pathlib import Path

SUPPORT_DIRECTORY = Path(__file__).parent
REPOSITORY_ROOT = SUPPORT_DIRECTORY.parents[1]
FORMAT_1_DIRECTORY = REPOSITORY_ROOT / "tests" / "formats" / "1"
