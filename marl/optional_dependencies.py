"""Checks for optional packages."""

import importlib.util

from marl.errors import UsageError

DISTRIBUTION = "marl-teams"


def is_installed(module: str) -> bool:
    """Return whether the top-level `module` can be imported."""
    # A plain directory with the module's name, such as a `wandb` log directory, has a spec without an origin.
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.origin is not None


def require_package(module: str, extra: str, purpose: str) -> None:
    """Raise `UsageError` with the install command unless `module` is installed.

    Args:
        module: A top-level module.
        extra: The extra of marl that provides `module`.
        purpose: What needs the module, such as `"An MP4 file"`.
    """
    if not is_installed(module):
        raise UsageError(
            f"{purpose} needs the package {module}. Run `{get_install_command(extra)}` in a clone of marl."
        )


def get_install_command(extra: str) -> str:
    """Return the command that installs `extra` from the root of a clone."""
    # marl is not on PyPI, so installing `DISTRIBUTION` by name could fetch an unrelated package.
    return f'pip install ".[{extra}]"'
