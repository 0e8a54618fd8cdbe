"""Guards on the Python state that a `StaticFunction` reads, for functions that run user code.

A trace contains every Python value that the call read as a constant. It can therefore replace the function only if the
call changed no Python state, and only while that state stays the same.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Self

from torch import Tensor, fx, nn

from marl.accelerate.backends.torch_internals import get_storage_id
from marl.accelerate.errors import NotCompilableError
from marl.accelerate.guards.call_monitor import CallMonitor
from marl.accelerate.guards.introspection import find_mentioned_names
from marl.accelerate.guards.state_snapshot import UNREADABLE, StateSnapshot
from marl.accelerate.stack_frames import UNKNOWN_LOCATION
from marl.code_origin import get_file_owner, is_user_frame, may_hold_user_state

MAX_SNAPSHOTS = 16
"""The limit for one call. If this many user functions run for the first time, the next call is traced instead."""
_TRACER_DIRECTORIES = {Path(__file__).parents[1], Path(fx.__file__).parent}
"""`marl/accelerate` and `torch/fx`. The names that their code mentions are not part of the traced function."""
_IGNORED_FUNCTION_NAMES = ("__torch_dispatch__", "_find_and_load")
"""Code that runs inside these, for the tracer or for an import, is not part of the traced function."""


class UserCodeBarrier(CallMonitor):
    """A context manager in which calling user code raises `NotCompilableError` before that code starts."""

    def _handle_event(self, frame: FrameType, event: str, callee: Any) -> None:
        if event == "call" and is_user_frame(frame):
            raise NotCompilableError("it runs user code")


class UserCallables(nn.ModuleDict):
    """The root of a state with `modules` and with `callables` that a user supplied.

    It is guarded even if no user code runs, since a library's callable can have state too, as a bound method does.
    """

    def __init__(self, modules: Mapping[str, nn.Module], callables: Sequence[object]) -> None:
        super().__init__(modules)
        self.callables = callables


class _FilteredSnapshot(StateSnapshot):
    """Omits the attributes of modules and marl objects that the call does not name, so other code may change them."""

    def _add_instance_attributes(self, path: str, instance: object) -> None:
        is_marl_object = type(instance).__module__.startswith("marl.")
        if is_marl_object or (isinstance(instance, nn.Module) and self._reachable_names.attributes is not None):
            attributes = getattr(instance, "__dict__", {})
            names = sorted(self._reachable_names.names & attributes.keys())
            self._add_children(path, attributes, names, key_format=".{}")
            self._add_class(path, instance)
        else:
            super()._add_instance_attributes(path, instance)


class StateMonitor(CallMonitor):
    """A context manager that records which code runs, and the Python state that user code can reach.

    When a user function starts for the first time, the monitor takes a snapshot, before the function can change the
    globals and classes that it names.

    Args:
        root: The function or module from which the state is reachable, apart from globals.
    """

    def __init__(self, root: Callable[[], object] | nn.Module) -> None:
        super().__init__()
        self._roots: list[object] = [root]
        self._library_code: set[CodeType] = set()
        self._ignored_frame: FrameType | None = None
        self._snapshots: list[tuple[StateSnapshot, dict[str, Tensor]]] = []
        function = getattr(root, "func", root)
        root_instance = getattr(function, "__self__", root)
        self._root_module = root_instance if isinstance(root_instance, nn.Module) else nn.Module()
        self._initial_attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        """The `__dict__` of each module under the root, and a copy of it from the start of the call."""
        self._has_user_root = may_hold_user_state(type(root_instance)) or isinstance(root, UserCallables)
        if isinstance(root, UserCallables):
            self._roots += root.callables

    @property
    def has_user_code(self) -> bool:
        """Whether user code has run, or `root` belongs to an instance of a user's class."""
        return bool(self.executed_code) or self._has_user_root

    def __enter__(self) -> Self:
        self._snapshots.clear()
        self._initial_attributes = [(vars(module), vars(module).copy()) for module in self._root_module.modules()]
        if self.executed_code:
            self._add_snapshot()
        elif isinstance(self._root_module, UserCallables):
            self._add_snapshot(unfiltered=True)
        return super().__enter__()

    def _handle_event(self, frame: FrameType, event: str, callee: Any) -> None:
        code = frame.f_code
        if self._ignored_frame is not None:
            if event == "return" and frame is self._ignored_frame:
                self._ignored_frame = None
        elif event == "call" and _is_ignored_function(code):
            self._ignored_frame = frame
        elif event == "call" and is_user_frame(frame):
            self._record_user_call(frame)
        else:
            self._library_code.add(code)
            # The base class would record generated library code as user code, since it has no library file.
            is_generated_call = event == "call" and get_file_owner(code.co_filename) == "user"
            if self.executed_code and not is_generated_call:
                super()._handle_event(frame, event, callee)

    def _record_user_call(self, frame: FrameType) -> None:
        is_first_call = frame.f_code not in self.executed_code
        self.executed_code[frame.f_code] = frame.f_globals
        if is_first_call:
            self._roots.append(frame.f_locals.get("self"))
            if len(self._snapshots) < MAX_SNAPSHOTS:
                with self._restore_initial_attributes():
                    self._add_snapshot(unfiltered=True)

    @contextmanager
    def _restore_initial_attributes(self) -> Iterator[None]:
        """Give the modules' attributes their values from the start of the call, for the duration of the block.

        A snapshot in the middle of the call would otherwise report a temporary change, such as `eval()` mode, as a
        side effect. The next call would compile, but a resumed run would round differently in this one.
        """
        changes = [
            (attributes, name, attributes[name], initial_value)
            for attributes, initial_attributes in self._initial_attributes
            for name, initial_value in initial_attributes.items()
            if attributes.get(name, initial_value) is not initial_value
        ]
        for attributes, name, _, initial_value in changes:
            attributes[name] = initial_value
        try:
            yield
        finally:
            for attributes, name, current_value, _ in changes:
                attributes[name] = current_value

    def _add_snapshot(self, unfiltered: bool = False) -> None:
        snapshot = self.take_snapshot(unfiltered)
        self._snapshots.append((snapshot, snapshot.get_tensors()))

    def take_snapshot(self, unfiltered: bool = False) -> StateSnapshot:
        """Return a snapshot of the state that the executed code can reach.

        Args:
            unfiltered: Whether to include the instance attributes that no executed code names.
        """
        reachable = self.get_reachable_names()
        if unfiltered:
            return StateSnapshot(tuple(self._roots), replace(reachable, attributes=None))
        names = set(reachable.names)
        for code in self._library_code:
            if _TRACER_DIRECTORIES.isdisjoint(Path(code.co_filename).parents):
                names.update(find_mentioned_names(code))
        attributes = None if reachable.attributes is None else names
        return _FilteredSnapshot(tuple(self._roots), replace(reachable, names=names, attributes=attributes))

    def find_side_effect(self, inputs: Sequence[Tensor]) -> str | None:
        """Describe a change that the last call made and that a graph with these `inputs` would not repeat, if any."""
        if len(self._snapshots) == MAX_SNAPSHOTS:
            return "it runs different code at each call"
        for snapshot, initial_tensors in self._snapshots:
            current = snapshot.retake_if_changed()
            changed_path = current.find_changed_path(snapshot.python_values)
            if changed_path is not None:
                return self.describe_path(changed_path, "changes the Python value")
            for path, tensor in current.get_tensors().items():
                if tensor is not initial_tensors[path]:
                    return self.describe_path(path, "assigns a new tensor (use copy_ instead) to")
        input_storages = set(map(get_storage_id, inputs))
        for tensor in inputs:
            if tensor.is_leaf and tensor.grad is not None and get_storage_id(tensor.grad) not in input_storages:
                return "it creates .grad tensors with backward() (use marl.Adam or torch.autograd.grad instead)"
        return None

    def describe_path(self, path: str, action: str) -> str:
        """Return the message `FILE:LINE action NAME` for the value at `path` in a snapshot."""
        segments = path.replace("[", ".").replace("]", "").split(".")
        names = [name for name in reversed(segments) if name.isidentifier() and not name.startswith("__")]
        location = self.find_location_using(*names)
        subject = "it" if location == UNKNOWN_LOCATION else location
        return f"{subject} {action} {names[0] if names else path}"


def _is_ignored_function(code: CodeType) -> bool:
    return code.co_name in _IGNORED_FUNCTION_NAMES and get_file_owner(code.co_filename) != "user"


class StateGuard:
    """Checks that the Python state and the input tensors of a trace are still those that it read.

    Args:
        monitor: The monitor of the traced call.
        inputs: The tensors that the graph takes.
    """

    def __init__(self, monitor: StateMonitor, inputs: Sequence[Tensor]) -> None:
        self._monitor = monitor
        self._snapshot = monitor.take_snapshot()
        input_storages = set(map(get_storage_id, inputs))
        tensors = self._snapshot.get_tensors()
        self._input_paths = [path for path, tensor in tensors.items() if get_storage_id(tensor) in input_storages]
        self._input_signatures = self._get_input_signatures()

    def _get_input_signatures(self) -> list[tuple[int, bool]]:
        tensors = map(self._snapshot.get_tensor, self._input_paths)
        return [(tensor.data_ptr(), tensor.requires_grad) for tensor in tensors]

    def accept_moved_inputs(self) -> None:
        """Take the current addresses of the input tensors as the expected ones."""
        self._input_signatures = self._get_input_signatures()

    def find_opaque_state(self) -> str | None:
        """Describe a value whose changes cannot be detected, such as a Python generator, if there is one."""
        for path, description in self._snapshot.python_values.items():
            if description == UNREADABLE:
                return self._monitor.describe_path(path, "keeps state that cannot be guarded in")
        return None

    def find_violation(self) -> str | None:
        """Describe why the trace no longer applies, or return None if it does. Call this before each execution."""
        current = self._snapshot.retake_if_changed()
        if current is not self._snapshot:
            changed_path = current.find_changed_path(self._snapshot.python_values)
            if changed_path is not None:
                action = "reads a Python value that has changed (keep it in a tensor),"
                return self._monitor.describe_path(changed_path, action)
            self._snapshot = current
        signatures = self._get_input_signatures()
        if signatures == self._input_signatures:
            return None
        comparisons = zip(self._input_paths, signatures, self._input_signatures, strict=True)
        changed_path = next(path for path, actual, expected in comparisons if actual != expected)
        action = "reads a tensor that was replaced or whose requires_grad changed,"
        return self._monitor.describe_path(changed_path, action)
