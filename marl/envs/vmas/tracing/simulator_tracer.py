"""Traces a function of a simulator repeatedly, until an attempt discovers nothing that would change the trace."""

import functools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import FrameType

from torch import Tensor
from vmas.simulator.environment import Environment

from marl.accelerate.errors import NotCompilableError
from marl.accelerate.guards.state_snapshot import ReachableNames, StateSnapshot
from marl.accelerate.stack_frames import UNKNOWN_LOCATION, format_location
from marl.envs.base import Leaves
from marl.envs.vmas.scenario_monitor import ScenarioMonitor
from marl.envs.vmas.tracing.code_patching import CodePatcher
from marl.envs.vmas.tracing.function_mode import ScenarioFunctionMode
from marl.envs.vmas.tracing.object_bindings import BindingTracker
from marl.envs.vmas.tracing.python_variables import StepSnapshot, get_variable_name
from marl.envs.vmas.tracing.simulator_patches import patch_simulator
from marl.envs.vmas.tracing.trace import Trace
from marl.envs.vmas.tracing.trace_attempt import TraceAttempt
from marl.rng import get_non_torch_rng_state

SimulatorFunction = Callable[[Environment, Sequence[Tensor]], Leaves]
"""A function of a simulator and tensor arguments, such as the actions of each group, that returns tensors by key."""

MAX_ATTEMPTS = 24
_RANDOM_FUNCTION_NAMES = ("random", "randint", "uniform", "rand", "normal", "choice")


class SimulatorTracer:
    """Traces `function(simulator, arguments)` by fixed-point iteration.

    An attempt discovers which code runs, which functions branch on symbolic values, and which numbers and tensors
    change. Each discovery alters the next attempt. The first attempt without a discovery is the trace.

    Args:
        function: The function to trace.
        simulator: A scratch simulator.
        arguments: Example arguments.
        reset_and_step: Resets and steps `simulator`, to show which of its values change in use.
        variables: The names of Python numbers to make inputs of the graph, besides those that are found to change.

    Attributes:
        reachable_names: What the code that has run can reach.
        variables: The names of all Python numbers that are inputs of the graph.
    """

    def __init__(
        self,
        function: SimulatorFunction,
        simulator: Environment,
        arguments: Sequence[Tensor],
        *,
        reset_and_step: Callable[[], None],
        variables: Collection[str],
    ) -> None:
        self.simulator = simulator
        self.reachable_names = ReachableNames()
        self.variables = set(map(get_variable_name, variables))
        self._function = function
        self._arguments = arguments
        self._monitor = ScenarioMonitor()
        self._patcher = CodePatcher()
        self._written_variables: set[str] = set()
        self._mixed_type_names: frozenset[str] = frozenset()
        self._specializes_branches = False
        """Whether branches on variables become guards. It is set if running both sides fails or samples under one."""
        self._has_requested_rewrite = False
        initial_snapshot = StateSnapshot(simulator)
        initial_versions = initial_snapshot.get_tensor_versions()
        with self._preserve_bindings():
            reset_and_step()
            final_snapshot = StepSnapshot(simulator)
            self._dynamic_paths = set(final_snapshot.find_written_paths(initial_versions))
            self.variables |= final_snapshot.find_changed_numbers(initial_snapshot.python_values)

    def trace_function(self) -> Trace:
        """Return a trace for the simulator's current Python values, which this method does not change.

        Raises:
            NotCompilableError: If a graph cannot reproduce the function. The message gives the source line.
        """
        self.reachable_names = replace(self.reachable_names, variables=frozenset(self.variables))
        # Monitoring calls is slow. An attempt with the same symbolic values as a monitored one runs the same code.
        monitored_counts = None
        for _ in range(MAX_ATTEMPTS):
            initial_discoveries = self._count_discoveries()
            self._has_requested_rewrite = False
            with self._preserve_bindings():
                tensors = StateSnapshot(self.simulator).get_tensors()
                attempt = self._start_attempt(tensors)
                try:
                    self._run_attempt(attempt, is_monitored=monitored_counts is None)
                    self._record_discoveries(attempt, tensors)
                    counts = self._count_symbolic_values(attempt)
                    is_repeatable = (
                        initial_discoveries == self._count_discoveries()
                        and not self._has_requested_rewrite
                        and monitored_counts in (None, counts)
                    )
                    has_new_names = self._update_reachable_names()
                    if is_repeatable and not has_new_names:
                        return Trace(attempt, functools.partial(_describe_path, self._monitor))
                    monitored_counts = counts if is_repeatable else None
                except NotCompilableError:
                    has_new_names = self._update_reachable_names() and attempt.context.symbol_count > 0
                    if initial_discoveries == self._count_discoveries() and not has_new_names:
                        # The next attempt would fail in the same way, unless branches become guards.
                        if not self._patcher.runtime.branches_on_variables:
                            raise
                        self._specializes_branches = True
                    monitored_counts = None
                finally:
                    attempt.tracer.restore_inputs()
        raise NotCompilableError(f"the step still runs new code after {MAX_ATTEMPTS} trace attempts")

    @contextmanager
    def _preserve_bindings(self) -> Iterator[None]:
        tracker = BindingTracker(replace(self.reachable_names, attributes=None))
        tracker.add_root(self.simulator)
        bindings = tracker.capture_bindings()
        try:
            yield
        finally:
            tracker.restore_bindings(bindings)

    def _start_attempt(self, tensors: dict[str, Tensor]) -> TraceAttempt:
        return TraceAttempt(
            self.simulator,
            [argument.clone() for argument in self._arguments],
            reachable_names=self.reachable_names,
            guarded_tensors=[tensor for path, tensor in tensors.items() if path not in self._dynamic_paths],
            written_variables=self._written_variables,
            request_rewrite=self._request_rewrite,
            specializes_branches=self._specializes_branches,
        )

    def _run_attempt(self, attempt: TraceAttempt, is_monitored: bool) -> None:
        self._patcher.runtime.start_attempt(attempt.context, self.simulator, self.reachable_names)
        self._monitor.impure_call = None
        initial_rng_state = get_non_torch_rng_state()
        try:
            with (
                self._patcher.apply_patches(),
                patch_simulator(self.simulator.world, attempt.context) as collision_test,
                ScenarioFunctionMode(attempt.context, collision_test, self.simulator.num_envs),
                attempt.tracer,
                self._monitor if is_monitored else nullcontext(),
            ):
                results = self._function(self.simulator, attempt.arguments)
        except Exception as error:
            # If the attempt has already been aborted, this raises the original reason.
            attempt.tracer.abort_tracing(f"raised {type(error).__name__} while it was being traced", UNKNOWN_LOCATION)
        if get_non_torch_rng_state() != initial_rng_state:
            location = self._monitor.find_location_using(*_RANDOM_FUNCTION_NAMES)
            attempt.tracer.abort_tracing("draws from NumPy or from Python's random", location)
        if self._monitor.impure_call:
            raise NotCompilableError(self._monitor.impure_call)
        attempt.record_effects(results, StepSnapshot(self.simulator, self.reachable_names))

    def _request_rewrite(self, frame: FrameType | None) -> bool:
        is_accepted = frame is not None and self._patcher.request_rewrite(frame.f_code, self._monitor.executed_code)
        self._has_requested_rewrite |= is_accepted
        return is_accepted

    def _record_discoveries(self, attempt: TraceAttempt, tensors: dict[str, Tensor]) -> None:
        """Update the settings for the next attempt. `tensors` holds all the simulator's tensors before `attempt`."""
        final_snapshot = attempt.final_snapshot
        changed_names = final_snapshot.find_changed_numbers(attempt.initial_snapshot.python_values)
        self.variables |= changed_names
        self._written_variables |= changed_names | {get_variable_name(path) for path in attempt.assignments}
        self._mixed_type_names |= final_snapshot.mixed_type_names
        # A guard is cheaper than conditional sampling, which synchronizes with the device.
        if attempt.tracer.has_conditional_sampling and self._patcher.runtime.branches_on_variables:
            self._specializes_branches = True
        if not attempt.context.symbol_count:
            return
        for path in attempt.written_paths:
            # A write-only tensor that only one side of a branch assigns, such as a colour, may start as another type.
            name = get_variable_name(path)
            is_write_only = name in self.reachable_names.write_only and path in attempt.initial_tensors
            if is_write_only and attempt.tracer.may_alias(
                final_snapshot.get_tensor(path), attempt.initial_tensors[path]
            ):
                self._mixed_type_names |= {name}
        # A tensor that only a rare branch writes appeared constant in `reset_and_step`.
        written_ids = {id(attempt.original_tensors.get(path)) for path in attempt.written_paths}
        self._dynamic_paths |= {path for path, tensor in tensors.items() if id(tensor) in written_ids}
        code = self._patcher.rewrite_identity_tests(self._monitor.executed_code, attempt.context.has_object_unions)
        if code is not None:
            location = format_location(code.co_filename, code.co_firstlineno)
            attempt.tracer.abort_tracing("tests the type or identity of a value that may change", location)

    def _count_discoveries(self) -> tuple[int, ...]:
        """Return counts that increase with each discovery, since discoveries are never removed."""
        return (
            self._patcher.patch_count,
            len(self.variables),
            len(self._written_variables),
            len(self._mixed_type_names),
            len(self._dynamic_paths),
            self._specializes_branches,
        )

    def _count_symbolic_values(self, attempt: TraceAttempt) -> tuple[int, int, int]:
        return self._patcher.runtime.branch_count, len(attempt.host_program.values), attempt.context.symbol_count

    def _update_reachable_names(self) -> bool:
        """Recompute `reachable_names` from the code that has run, and return whether they changed."""
        previous_names = self.reachable_names
        self.reachable_names = replace(
            self._monitor.get_reachable_names(), variables=frozenset(self.variables), mixed_types=self._mixed_type_names
        )
        return _get_comparison_key(self.reachable_names) != _get_comparison_key(previous_names)


def _describe_path(monitor: ScenarioMonitor, path: str, action: str) -> str:
    """Return the message `FILE:LINE action PATH` for the value at `path` in a snapshot."""
    names = [name for name in reversed(re.findall(r"\.(\w+)", path)) if not name.startswith("__")]
    displayed_path = re.sub(r"^(globals[0-9]+)?[.]", "", path)
    return f"{monitor.find_location_using(*names)} {action} {displayed_path}"


def _get_comparison_key(reachable: ReachableNames) -> object:
    """Return the names in `reachable` without the globals' values, which may not support `==`."""
    global_names = {filename: names for filename, (_, names) in reachable.namespaces.items()}
    return reachable.attributes is None, reachable.names, global_names, reachable.write_only, reachable.variables
