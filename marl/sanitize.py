"""Makes untrusted names safe to print and to use in paths."""

import re
import unicodedata
import zlib

MAX_DIRECTORY_NAME_LENGTH = 56
"""At 4 bytes per character, this leaves space for a checksum within the file system's limit of 255 bytes."""


def escape_control_characters(text: str) -> str:
    """Replace non-printable characters by their escapes, so that `text` cannot control a terminal or break a line."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def escape_multiline_text(text: str) -> str:
    """Apply `escape_control_characters` to each line of `text`, and keep the line breaks."""
    return "\n".join(map(escape_control_characters, text.split("\n")))


def make_directory_name(label: str) -> str:
    """Convert `label` to one safe path component.

    Spaces become `_` and slashes become `-`. If anything else must change, a checksum of `label` is appended, so that
    the name stays distinct from those of other labels.
    """
    label = unicodedata.normalize("NFC", label)
    preferred_name = label.replace(" ", "_").replace("/", "-")
    safe_name = re.sub(r"[^\w.,=+-]", "_", preferred_name)[:MAX_DIRECTORY_NAME_LENGTH].strip(".-")
    # A name that ends in .json could collide with one of marl's JSON files in the same directory.
    if safe_name and safe_name == preferred_name and not safe_name.lower().endswith(".json"):
        return safe_name
    return f"{safe_name}_{zlib.crc32(label.encode(errors='replace')):08x}"
