"""The exceptions whose messages are written for users."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """An argument, file or environment is invalid. The message names the cause and the fix."""


class UserCodeRequiredError(UsageError):
    """Stored settings refer to user code, which the caller must pass again because stored files never run code."""


class EndlessEpisodeError(UsageError):
    """An episode that must run to its end has exceeded the step limit."""


class DivergedError(FloatingPointError):
    """A NaN or an infinity appeared during a run."""


def make_unknown_name_error(
    owner: str, category: str, name: object, valid_names: Iterable[str], list_command: str = ""
) -> UsageError:
    """Return the error "OWNER has no CATEGORY NAME", with the closest valid name or else the list of all.

    Args:
        owner: What the name was looked up in, such as a task or an algorithm.
        category: What the name should identify, such as `"option"`.
        name: The name that was not found.
        valid_names: The names that exist.
        list_command: A command that prints `valid_names`. If given, the message names it instead of listing them.
    """
    sorted_names = sorted(valid_names)
    close_matches = get_close_matches(str(name), sorted_names, n=1)
    message = f"{owner} has no {category} {name!r}."
    if close_matches:
        message += f" Did you mean {close_matches[0]!r}?"
    elif list_command:
        message += f" See `{list_command}`."
    elif sorted_names:
        message += f" Choose from: {', '.join(sorted_names)}."
    return UsageError(message)
