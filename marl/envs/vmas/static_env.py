"""The two implementations of `StaticEnv` for VMAS, through which a compiled collection step contains the env's step."""

import functools
import operator
from collections.abc import Sequence
from itertools import starmap
from pathlib import Path

import torch
import vmas.simulator
from tensordict import TensorDictBase
from torch import Tensor

from marl.accelerate.backends.torch_internals import foreach_copy_
from marl.accelerate.guards.state_snapshot import StateSnapshot
from marl.envs.base import Env, StaticEnv, build_tensordict, merge_by_mask
from marl.envs.vmas.reset.initial_state_cache import InitialStateCache
from marl.envs.vmas.tracing.guarded_function import GuardedFunction
from marl.envs.vmas.tracing.step_compiler import StepCompiler
from marl.envs.vmas.tracing.trace import Trace
from marl.errors import UsageError
from marl.rng import RandomStream

GraphInput = Tensor | int
"""A tensor of the simulator's state, or the index of the group whose action is the input."""


def has_scenario_guards(trace: Trace) -> bool:
    """Return whether `trace` has a guard from the scenario's code, besides those from VMAS's simulator."""
    return any(location.partition(":")[0] not in _get_simulator_filenames() for location in trace.guard_locations)


@functools.cache
def _get_simulator_filenames() -> set[str]:
    return {path.name for path in Path(vmas.simulator.__path__[0]).rglob("*.py")}


def _run_graph(trace: Trace, inputs: Sequence[GraphInput], actions: Sequence[Tensor]) -> Sequence[Tensor]:
    tensors = [actions[source] if isinstance(source, int) else source for source in inputs]
    return trace.graph(*(tensor.contiguous() for tensor in tensors))


class InPlaceStep(StaticEnv):
    """Updates the simulator's own tensors in place, and performs the masked reset inside the graph.

    Args:
        env: The env whose simulator is stepped.
        compiler: The env's step compiler.
        trace: The traced step.
        snapshot: The live simulator's tensors, at the paths that `trace` uses.
        cache: The source of the initial states.
    """

    def __init__(
        self, *, env: Env, compiler: StepCompiler, trace: Trace, snapshot: StateSnapshot, cache: InitialStateCache
    ) -> None:
        self._env = env
        self._compiler = compiler
        self._trace = trace
        self._snapshot = snapshot
        self._cache = cache
        # Each slot that is written in place needs its own memory. Paths with "#" are the trace's Python variables.
        cache.live_snapshot.unalias_tensors(cache.env_axes)
        snapshot.unalias_tensors(path for path in trace.written_paths if not path.startswith("#"))

        # The two snapshots may have different paths for one slot, so a slot is identified by the tensor in it.
        self._inputs: list[GraphInput] = [
            snapshot.get_tensor(source) if isinstance(source, str) else source for source in trace.input_sources
        ]
        self._step_destinations = [snapshot.get_tensor(path) for path in trace.written_paths]
        self._reset_destinations = {path: cache.live_snapshot.get_tensor(path) for path in cache.env_axes}

        step_paths = [path for path in (*trace.input_sources, *trace.written_paths) if isinstance(path, str)]
        self._slots = [snapshot.tensor_slots[path] for path in step_paths]
        self._slots += [cache.live_snapshot.tensor_slots[path] for path in cache.env_axes]
        self._slot_tensors = [container[key] for container, key in self._slots]

        self._observations = env.observe()
        self._guard_results = torch.ones(len(trace.guard_locations), dtype=torch.bool, device=env.device)
        self.keys = trace.result_keys
        self.defers_checks = env.device.type != "cpu"

    def prepare_steps(self, needs_guard_check: bool) -> int:
        cache = self._cache
        needs_cache_check = needs_guard_check or cache.reserved_count == 0
        self.is_valid = (
            (not needs_guard_check or self._is_simulator_unchanged())
            and (not needs_cache_check or cache.refill_if_needed())
            and self._trace.variables.load_inputs(self._snapshot)
        )
        if not self.is_valid:
            return 0
        return 1 if self._trace.variables.has_assignments else cache.reserved_count

    def _is_simulator_unchanged(self) -> bool:
        """Return whether the Python values are unchanged, and each slot still holds the tensor that the graph uses."""
        current_tensors = starmap(operator.getitem, self._slots)
        return self._snapshot.is_current() and all(map(operator.is_, current_tensors, self._slot_tensors))

    @property
    def will_synchronize(self) -> bool:
        return self._cache.reserved_count == 0

    def check_guards(self) -> bool:
        if reason := self._trace.find_failed_guard(self._guard_results):
            raise UsageError(f"In {self._env.name}, {reason}. Train with compile=False to get the original error.")
        return True

    def observe(self) -> TensorDictBase:
        return self._env.observe()

    def step(self, data: TensorDictBase) -> TensorDictBase:
        # A NaN action is reported after the iteration. Until then, a scenario could turn it into an invalid index.
        actions = [data[group, "action"] for group in self._env.groups]
        actions = [
            action.masked_fill(action.isnan(), 0) if action.is_floating_point() else action for action in actions
        ]
        outputs = _run_graph(self._trace, self._inputs, actions)
        results, written_values, guard_results = self._trace.split_outputs(outputs)
        if guard_results is not None:
            self._guard_results &= guard_results
        # `reset` writes the new state to the simulator, after merging the initial states into it.
        self._step_results = results
        self._pending_writes = dict(zip(self._step_destinations, written_values, strict=True))
        return data.set("next", build_tensordict(results, len(data), self._env.groups))

    def get_success(self) -> Tensor:
        return self._guard_results.all()

    def reset(self, mask: Tensor) -> None:
        results = self._step_results
        writes = self._pending_writes
        state_after_step = {path: writes.get(tensor, tensor) for path, tensor in self._reset_destinations.items()}
        state_after_reset, initial_observations = self._cache.merge_initial_states(mask, state_after_step)
        for path, value in state_after_reset.items():
            writes[self._reset_destinations[path]] = value
        for key, initial_observation in initial_observations.items():
            writes[self._observations[key]] = merge_by_mask(mask, initial_observation, results[key])
        for group in self._env.groups:
            last_reward = results[group, "reward"].masked_fill(mask[:, None, None], 0.0)
            writes[self._observations[group, "last_reward"]] = last_reward
        writes[self._observations["first"]] = mask
        # All values are cloned before the first write, since a value may be the destination of another write.
        cloned_values = [value.clone() for value in writes.values()]
        for destination, value in zip(writes, cloned_values, strict=True):
            destination.copy_(value)

    def finish_steps(self, step_count: int) -> None:
        self._trace.variables.store_outputs(self._snapshot)
        self._cache.reserved_count -= step_count
        self._compiler.count_step(step_count)


class BufferedStep(StaticEnv):
    """Steps on copies of the simulator's tensors, and performs the masked reset with `env.reset`, outside the graph.

    The scenario's code can therefore rebind or alias its tensors between steps, and a step whose guard fails leaves
    the simulator unchanged.

    Args:
        env: The env whose simulator is stepped.
        compiler: The env's step compiler.
        guarded_step: The traced step and its guards.
        snapshot: The result of `guarded_step.bind` for the live simulator.
    """

    can_roll_back = True

    def __init__(
        self, *, env: Env, compiler: StepCompiler, guarded_step: GuardedFunction, snapshot: StateSnapshot
    ) -> None:
        trace = guarded_step.trace
        self._env = env
        self._compiler = compiler
        self._guarded_step = guarded_step
        self._snapshot = snapshot
        self._trace = trace
        self._inputs = [
            example.clone() if isinstance(source, str) else source
            for source, example in zip(trace.input_sources, trace.example_inputs, strict=True)
        ]
        self._state_input_indices = [
            index for index, source in enumerate(trace.input_sources) if isinstance(source, str)
        ]
        with RandomStream(0, env.device):
            example_outputs = trace.graph(*(tensor.clone() for tensor in trace.example_inputs))
        self._output_buffers = [output.clone() for output in example_outputs]
        self._observations = {key: tensor.clone() for key, tensor in env.get_observation_leaves().items()}
        self._input_buffers = [self._inputs[index] for index in self._state_input_indices]
        self._input_buffers += self._observations.values()
        self._input_metadata = [(buffer.shape, buffer.dtype) for buffer in self._input_buffers]
        self._reset_mask = torch.zeros(env.num_envs, dtype=torch.bool, device=env.device)
        self.keys = trace.result_keys

    def prepare_steps(self, needs_guard_check: bool) -> int:
        return 1 if self._load_inputs() else 0

    def _load_inputs(self) -> bool:
        """Copy the simulator's tensors into the buffers, and return whether the trace applies to them."""
        guarded_step = self._guarded_step
        self.is_valid = self._compiler.guarded_step is guarded_step
        if not self.is_valid:
            return False
        snapshot = guarded_step.bind(self._snapshot.root)
        if snapshot is None:
            self._record_failure(guarded_step.failure_reason)
            return False
        self._snapshot = snapshot
        # `bind` may have selected another trace. All traces have the same graph, but may read different paths.
        input_paths = guarded_step.trace.input_sources
        sources = [snapshot.get_tensor(input_paths[index]) for index in self._state_input_indices]
        sources += self._env.get_observation_leaves().values()
        if [(source.shape, source.dtype) for source in sources] != self._input_metadata:
            self._record_failure("a tensor of the scenario changed its shape or dtype")
            return False
        foreach_copy_(self._input_buffers, sources)
        return True

    def _record_failure(self, reason: str) -> None:
        self._compiler.record_attempt(reason)
        self.is_valid = self._compiler.guarded_step is self._guarded_step

    def check_guards(self) -> bool:
        trace = self._guarded_step.trace
        # If there are guards, their results are the graph's last output.
        if trace.guard_locations and (reason := trace.find_failed_guard(self._output_buffers[-1])):
            self._record_failure(reason)
            return False
        return True

    def observe(self) -> TensorDictBase:
        return build_tensordict(self._observations, self._env.num_envs, self._env.groups)

    def step(self, data: TensorDictBase) -> TensorDictBase:
        actions = [data[group, "action"] for group in self._env.groups]
        outputs = _run_graph(self._trace, self._inputs, actions)
        for buffer, output in zip(self._output_buffers, outputs, strict=True):
            buffer.copy_(output)
        results, _, guard_results = self._trace.split_outputs(outputs)
        self._success = None if guard_results is None else guard_results.all()
        return data.set("next", build_tensordict(results, len(data), self._env.groups))

    def get_success(self) -> Tensor | None:
        return self._success

    def reset(self, mask: Tensor) -> None:
        self._reset_mask.copy_(mask)

    def finish_steps(self, step_count: int) -> None:
        trace = self._guarded_step.trace
        results, written_values, _ = trace.split_outputs([buffer.clone() for buffer in self._output_buffers])
        for path, value in zip(trace.written_paths, written_values, strict=True):
            self._snapshot.set_tensor(path, value)
        trace.variables.store_outputs(self._snapshot)
        self._compiler.record_attempt(failure_reason=None)
        self._compiler.count_step()
        self._env.record_step(results)
        if self._reset_mask.any():
            self._env.reset(self._reset_mask.clone())
