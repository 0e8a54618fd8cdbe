"""A compiled function of a simulator, with the guards under which it equals the original.

The argument is by induction. In the traced call, Python read no tensor value that can change, called nothing impure,
and changed no Python value except the trace's variables. Any later call from the same other Python values therefore
performs the same operations. Each call checks that those values are still the same.
"""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Self

from torch import Tensor
from vmas.simulator.environment import Environment

from marl.accelerate import compiler
from marl.accelerate.errors import NotCompilableError
from marl.accelerate.guards.state_snapshot import Slot
from marl.envs.base import Leaves
from marl.envs.vmas.tracing import size_limits
from marl.envs.vmas.tracing.python_variables import StepSnapshot
from marl.envs.vmas.tracing.simulator_tracer import SimulatorFunction, SimulatorTracer
from marl.envs.vmas.tracing.trace import Trace

MAX_TRACES = 16
"""The limit on specializations of one function, and on the resets in which its guarded values must stabilize."""
RESETS_PER_TRACE = 6
"""Sampling ends when this many consecutive resets for each specialization have needed no new one."""
STABLE_RESET_COUNT = 4
"""The guarded values are considered stable when they are equal after this many consecutive resets."""
MAX_CONSECUTIVE_FAILURES = 3
"""One guard failure is normal, as on a first step. This many in a row mean that a value has changed permanently."""


class GuardedFunction:
    """`function(simulator, arguments)`, traced on a scratch simulator and callable on any simulator that matches it.

    Args:
        function: The function to trace.
        scratch_simulator: The simulator to trace it on. Tracing resets and steps it.
        arguments: Example arguments.
        reset_and_step: Resets and steps `scratch_simulator`, to show which of its values change in use.
        allow_specialization: Whether a reset may select among Python objects, such as the landmark that is the goal.
            Each selection gets a trace, and all traces must be the same graph on different tensors.
        variables: The names of Python numbers to make inputs of the graph, besides those that are found to change.

    Attributes:
        trace: The trace that the last `bind` selected.
        selects_entities: Whether there are several traces.
        uses_rng: Whether the graph has random operations.
        retrace_variables: The `variables` for a retrace: the current ones, and the numbers that made a `bind` fail.
        failure_reason: Why the last call or `bind` returned None.

    Raises:
        NotCompilableError: If a graph cannot reproduce the function. The message gives the source line.
    """

    def __init__(
        self,
        function: SimulatorFunction,
        scratch_simulator: Environment,
        arguments: Sequence[Tensor],
        *,
        reset_and_step: Callable[[], None],
        allow_specialization: bool = False,
        variables: Collection[str] = (),
    ) -> None:
        has_many_agents = len(scratch_simulator.agents) >= size_limits.MANY_AGENT_COUNT
        if has_many_agents:
            scratch_simulator._reset(return_observations=False)  # The count then does not depend on the env's seed.
            size_limits.check_operation_count(lambda: function(scratch_simulator, arguments))
        self._tracer = SimulatorTracer(
            function, scratch_simulator, arguments, reset_and_step=reset_and_step, variables=variables
        )
        self._traces = [self._tracer.trace_function()]
        self._sample_resets(reset_and_step, allow_specialization)
        if has_many_agents:
            graph = size_limits.shrink_graph(self._traces[0])
            for trace in self._traces:
                trace.graph = graph
        self.trace = self._traces[0]
        self.selects_entities = len(self._traces) > 1
        self.uses_rng = self.trace.uses_rng
        self._variables = frozenset(self._tracer.variables)
        self._reachable_names = self._tracer.reachable_names
        del self._tracer  # It holds the scratch simulator and the tensors of the last attempt.
        self._clear_binding_state()

    def _clear_binding_state(self) -> None:
        self.retrace_variables = set(self._variables)
        self.failure_reason = ""
        self._bound_snapshot: StepSnapshot | None = None
        self._arguments: list[Tensor] = []
        self._input_slots: list[Slot] = []
        self._output_slots: list[Slot] = []

    def copy(self) -> Self:
        """Return an unbound function with the same graph. Call `compile` on it before calling it."""
        function = copy.copy(self)
        function._traces = [trace.copy() for trace in self._traces]
        function.trace = function._traces[0]
        function._clear_binding_state()
        return function

    def is_valid_for(self, simulator: Environment, arguments: Sequence[Tensor]) -> bool:
        """Return whether all guards hold for `simulator`, including those in the graph, which may consume samples."""
        trial = self.copy()
        return trial._run_kernel(lambda inputs: trial.trace.graph(*inputs), simulator, arguments) is not None

    @property
    def has_new_variables(self) -> bool:
        """Whether a retrace with `retrace_variables` would accept changes that this function has rejected."""
        return self.retrace_variables != self._variables

    def _sample_resets(self, reset_and_step: Callable[[], None], allow_specialization: bool) -> None:
        """Add the variables and traces that resets require. Raise if every reset would invalidate the traces."""
        tracer = self._tracer
        match_count = 0
        while match_count < (RESETS_PER_TRACE * max(len(self._traces), 2) if allow_specialization else 1):
            reset_and_step()
            snapshot = StepSnapshot(tracer.simulator, tracer.reachable_names)
            mismatch = _check_trace(self._select_trace(snapshot), snapshot)
            if mismatch is None:
                match_count += 1
                continue
            match_count = 0
            new_variables = snapshot.find_changed_numbers(self._traces[0].python_values) - tracer.variables
            if new_variables:
                tracer.variables |= new_variables
                self._traces = [tracer.trace_function()]
            elif allow_specialization:
                self._add_specialization(mismatch)
            elif self._stabilizes_after_resets(reset_and_step):
                return
            else:
                raise NotCompilableError(mismatch)

    def _add_specialization(self, mismatch: str) -> None:
        """Trace the scratch simulator's current Python values. Raise `mismatch` if that needs another kernel."""
        if len(self._traces) == MAX_TRACES:
            raise NotCompilableError(mismatch)
        previous_names = self._tracer.reachable_names
        self._traces.append(self._tracer.trace_function())
        current_names = self._tracer.reachable_names
        if current_names.names != previous_names.names or current_names.variables != previous_names.variables:
            raise NotCompilableError("the step runs different code after some resets")
        if len({trace.canonicalize_graph() for trace in self._traces}) > 1:
            raise NotCompilableError(mismatch)

    def _stabilizes_after_resets(self, reset_and_step: Callable[[], None]) -> bool:
        """Return whether resets stop changing the guarded values, as between the stages of a curriculum."""
        trace = self._traces[0]
        states = []
        for _ in range(MAX_TRACES):
            reset_and_step()
            snapshot = StepSnapshot(self._tracer.simulator, self._tracer.reachable_names)
            _check_trace(trace, snapshot)  # This updates `rejected_value`.
            states.append((snapshot.python_values, trace.variables.rejected_value))
            if states[-STABLE_RESET_COUNT:] == [states[-1]] * STABLE_RESET_COUNT:
                return True
        return False

    def _select_trace(self, snapshot: StepSnapshot) -> Trace:
        """Return the trace for the Python values of `snapshot`, or the first trace if none matches."""
        for trace in self._traces:
            if trace.python_values == snapshot.python_values and trace.variables.load_inputs(snapshot):
                return trace
        return self._traces[0]

    def compile(self) -> None:
        """Compile the kernel that `__call__` runs."""
        graph = self._traces[0].graph
        example_inputs = self._traces[0].example_inputs
        # A graph without inputs only creates tensors, and the compiler could not infer its device.
        self._kernel = compiler.compile_pure_graph(graph, example_inputs) if example_inputs else lambda _: graph()

    def invalidate_binding(self) -> None:
        """Make the next `bind` check for aliases again. Call this after eager code has run, which may create some."""
        if self._traces[0].mutated_paths:
            self._bound_snapshot = None

    def bind(self, simulator: Environment) -> StepSnapshot | None:
        """Select the trace for the current state of `simulator`, and load its variables.

        Returns:
            The snapshot that locates the trace's tensors in `simulator`, or None if no trace is valid.
        """
        snapshot = self._bound_snapshot
        if snapshot is not None and snapshot.is_current() and self.trace.variables.load_inputs(snapshot):
            return snapshot
        self._bound_snapshot = None
        snapshot = StepSnapshot(simulator, self._reachable_names)
        self.trace = self._select_trace(snapshot)
        if mismatch := _check_trace(self.trace, snapshot):
            self.failure_reason = mismatch
            self.retrace_variables |= snapshot.find_changed_numbers(self.trace.python_values)
            return None
        self.trace.variables.add_tensor_slots(snapshot)
        self._input_slots = [
            snapshot.tensor_slots[source] if isinstance(source, str) else (self._arguments, source)
            for source in self.trace.input_sources
        ]
        self._output_slots = [snapshot.tensor_slots[path] for path in self.trace.written_paths]
        self._bound_snapshot = snapshot
        return snapshot

    def __call__(self, simulator: Environment, arguments: Sequence[Tensor]) -> Leaves | None:
        """Run the compiled function. If a guard fails, return None and leave `simulator` unchanged."""
        outputs = self._run_kernel(self._kernel, simulator, arguments)
        if outputs is None:
            return None
        results, written_values = outputs
        for (container, key), value in zip(self._output_slots, written_values, strict=True):
            container[key] = value
        self.trace.variables.store_outputs(self._bound_snapshot)
        return results

    def _run_kernel(
        self, kernel: compiler.Kernel, simulator: Environment, arguments: Sequence[Tensor]
    ) -> tuple[Leaves, list[Tensor]] | None:
        """Return the results and the new values of the written slots, or None if a guard fails."""
        if self.bind(simulator) is None:
            return None
        trace = self.trace
        self._arguments[:] = arguments
        inputs = [container[key].contiguous() for container, key in self._input_slots]
        if [(tensor.shape, tensor.dtype) for tensor in inputs] != trace.input_signatures:
            self._record_failure("a tensor of the scenario changed its shape or dtype")
            return None
        results, written_values, guard_results = trace.split_outputs(kernel(inputs))
        if guard_results is not None and (reason := trace.find_failed_guard(guard_results)):
            self._record_failure(reason)
            return None
        return results, written_values

    def _record_failure(self, reason: str) -> None:
        self._bound_snapshot = None
        self.failure_reason = reason


def _check_trace(trace: Trace, snapshot: StepSnapshot) -> str | None:
    """Load the variables of `trace` from `snapshot`. Return why the trace is not valid for it, or None if it is."""
    if mismatch := trace.find_mismatch(snapshot):
        return mismatch
    return None if trace.variables.load_inputs(snapshot) else trace.variables.failure_reason
