"""A member of a population, and the interface through which its progress and outcome are reported."""

import dataclasses
import inspect
import traceback
from collections.abc import Mapping
from typing import Any, Protocol

from marl.envs.task import CompileMode
from marl.training.arguments import TrainingArguments, validate_arguments
from marl.training.runs.run import Run
from marl.training.runs.run_directory import read_checkpoint_frames
from marl.training.train import train

TRAIN_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(train).parameters.items()
    if parameter.default is not parameter.empty
}
"""The default of each optional parameter of `train`."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Member:
    """One run of a population."""

    index: int
    """Its index among the results."""
    name: str
    """Its run directory relative to that of the population, such as `seed-3`."""
    arguments: TrainingArguments
    compile_mode: CompileMode
    """The caller's `compile`. With True, a failure of the compiler is an error."""

    @staticmethod
    def from_train_arguments(index: int, name: str, values: Mapping[str, Any]) -> "Member":
        """Validate `values`, the keywords of a call of `train`, and return the member for that call."""
        values = TRAIN_DEFAULTS | dict(values)
        return Member(index=index, name=name, arguments=validate_arguments(values), compile_mode=values["compile"])

    def replace_arguments(self, **changes: Any) -> "Member":
        """Return a copy with other values for some fields of `arguments`."""
        return dataclasses.replace(self, arguments=dataclasses.replace(self.arguments, **changes))

    def read_start_frames(self) -> int:
        """Return the frame count at which the member starts or resumes."""
        return 0 if self.arguments.out is None else read_checkpoint_frames(self.arguments.out)


class MemberObserver(Protocol):
    """Receives the events of members, each identified by its `Member.index`."""

    def print_message(self, text: str) -> None:
        """Show a status message. Several members may send the same one."""

    def record_row(self, index: int, row: Mapping[str, float]) -> None:
        """Receive a row of a member's log."""

    def record_success(self, index: int, run: Run) -> None:
        """Receive the result of a member that reached its budget, or that its callback stopped."""

    def record_failure(self, index: int, error: Exception) -> None:
        """Receive the error that ended a member."""


def format_error(error: Exception) -> str:
    """Return the content of a failure file: a summary line, then the traceback."""
    return f"{type(error).__name__}: {error}\n\n{''.join(traceback.format_exception(error))}"
