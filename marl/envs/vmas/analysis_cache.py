"""Shares step traces and reset plans between the envs of one task, such as the members of a population."""

from collections.abc import Hashable
from typing import Any


class AnalysisCache(dict[Hashable, Any]):
    """The latest result of each analysis of a task's scenario, by the analysis and the env's batch size and device.

    An entry is only a candidate: its reader must check the entry's guards against its own simulator. A pickled or
    deep-copied cache is empty.
    """

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return AnalysisCache, ()
