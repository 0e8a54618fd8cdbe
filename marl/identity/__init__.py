"""The identity of a user's code: its file, name and bound arguments, and a digest of all that it depends on.

A run stores the identity of its scenario, networks and algorithms, to detect edits when it is resumed or evaluated.

The digest covers the user's functions and classes that the object refers to, directly or not, and the values of the
variables that they read. Library code counts by its name alone. A variable that the code itself modifies, or that
changes within `track_state`, is run-time state and counts with its initial value.
"""

from marl.identity.code_identity import (
    CodeIdentity,
    compute_identity,
    find_modified_variable,
    find_source_files,
    track_state,
)
from marl.identity.introspection import get_name, is_seed

__all__ = [
    "CodeIdentity",
    "compute_identity",
    "find_modified_variable",
    "find_source_files",
    "get_name",
    "is_seed",
    "track_state",
]
