"""The state of one traced call on a scratch simulator. Tracing usually takes several such attempts."""

from collections.abc import Callable, Collection, Sequence
from types import FrameType

from torch import Tensor
from vmas.simulator.environment import Environment

from marl.accelerate.guards.state_snapshot import ReachableNames
from marl.envs.base import Leaves
from marl.envs.vmas.tracing.host_program import HostProgram
from marl.envs.vmas.tracing.predication import PredicatedTracer
from marl.envs.vmas.tracing.python_variables import UNCHANGED, StepSnapshot, get_variable_name
from marl.envs.vmas.tracing.symbolic import SymbolicContext, SymbolicUnion


class TraceAttempt:
    """Prepares `simulator` for one traced call, and collects the call's effects. The caller restores its bindings.

    Each tensor slot gets its own storage, so that the graph cannot depend on which slots happen to share memory. Each
    variable is replaced by a symbolic number.

    Args:
        simulator: The scratch simulator.
        arguments: The tensors to pass to the traced function.
        reachable_names: What earlier attempts found that the function can reach.
        guarded_tensors: The simulator's tensors that are not expected to change, which Python may read under a guard.
        written_variables: The names of the variables that the function assigns.
        request_rewrite: As in `SymbolicContext`.
        specializes_branches: As in `SymbolicContext`.

    Attributes:
        initial_snapshot: The simulator's state before the call.
        original_tensors: The tensor of each slot before it got its own storage, by path.
        initial_tensors: The tensor of each slot at the start of the call, by path.
    """

    def __init__(
        self,
        simulator: Environment,
        arguments: list[Tensor],
        *,
        reachable_names: ReachableNames,
        guarded_tensors: Sequence[Tensor],
        written_variables: Collection[str],
        request_rewrite: Callable[[FrameType | None], bool],
        specializes_branches: bool,
    ) -> None:
        snapshot = StepSnapshot(simulator, reachable_names)
        self.arguments = arguments
        self.initial_snapshot = snapshot
        self.original_tensors = snapshot.get_tensors()
        snapshot.unalias_tensors(self.original_tensors)
        self.initial_tensors = snapshot.get_tensors()
        self.initial_versions = snapshot.get_tensor_versions()
        guarded_ids = set(map(id, guarded_tensors))
        self.tracer = PredicatedTracer(
            [tensor for path, tensor in self.initial_tensors.items() if id(self.original_tensors[path]) in guarded_ids]
        )

        variable_paths = list(snapshot.variable_slots)
        variables = dict(zip(variable_paths, snapshot.get_values(variable_paths), strict=True))
        self.host_program = HostProgram(variables, simulator.device)
        self.context = SymbolicContext(
            self.tracer,
            self.host_program,
            device=simulator.device,
            request_rewrite=request_rewrite,
            written_paths={path for path in variable_paths if get_variable_name(path) in written_variables},
            specializes_branches=specializes_branches,
        )
        symbols = map(self.context.wrap_register, self.host_program.variable_registers)
        self._placeholders = dict(zip(variable_paths, symbols, strict=True))
        # An output must be assigned before it is read. Any use of this placeholder aborts the trace.
        unassigned_output = SymbolicUnion(self.context, [(True, UNCHANGED)])
        self.context.has_object_unions = False
        self._placeholders |= dict.fromkeys(snapshot.output_slots, unassigned_output)
        for path, placeholder in self._placeholders.items():
            snapshot.set_value(path, placeholder)

    def record_effects(self, results: Leaves, final_snapshot: StepSnapshot) -> None:
        """Store the call's `results`, the Python values that it assigned and the paths of the tensors that it wrote."""
        self.results = results
        self.final_snapshot = final_snapshot
        paths = [
            path
            for path in self._placeholders
            if path in final_snapshot.variable_slots or path in final_snapshot.output_slots
        ]
        final_values = zip(paths, final_snapshot.get_values(paths), strict=True)
        self.assignments = {path: value for path, value in final_values if value is not self._placeholders[path]}
        self.written_paths = final_snapshot.find_written_paths(self.initial_versions)
