"""Build the manual as a static site in site/, with Zensical.

The site also has pages whose source is not in docs/: the README, the changelog and the help of each command.
"""

import contextlib
import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

from marl import cli

REPOSITORY_ROOT = Path(__file__).parents[1]
STAGING_DIRECTORY = REPOSITORY_ROOT / "build" / "docs"
TUTORIAL_LINK = re.compile(r"\[([^]]+)\]\((?:\.\./)?tutorials/[^)]*\)")


def get_command_help(command):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    return output.getvalue()


def collect_pages():
    """Return the Markdown of each page, by file name."""
    sources = {path.name: path for path in REPOSITORY_ROOT.glob("docs/*.md")}
    sources |= {"index.md": REPOSITORY_ROOT / "README.md", "changelog.md": REPOSITORY_ROOT / "CHANGELOG.md"}
    pages = {name: path.read_text(encoding="utf-8").replace("](docs/", "](") for name, path in sources.items()}
    sections = [f"## marl {command}\n\n```text\n{get_command_help(command)}```\n" for command in cli.COMMANDS]
    return pages | {"commands.md": "\n".join(["# Commands\n", *sections])}


def main():
    shutil.rmtree(STAGING_DIRECTORY, ignore_errors=True)
    shutil.copytree(REPOSITORY_ROOT / "docs" / "images", STAGING_DIRECTORY / "images")
    for name, text in collect_pages().items():
        # The notebooks are not part of the site, so a link to them is replaced by the name of their directory.
        (STAGING_DIRECTORY / name).write_text(TUTORIAL_LINK.sub(r"\1 (in `tutorials/`)", text), encoding="utf-8")
    subprocess.run([sys.executable, "-m", "zensical", "build", "--strict"], cwd=REPOSITORY_ROOT, check=True)


if __name__ == "__main__":
    main()
