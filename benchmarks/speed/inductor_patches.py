"""Measures each patch and non-default option of TorchInductor, by building the same graph with that one disabled.

    python -m benchmarks.speed.inductor_patches [build] [run]

- `build` compiles all variants of a graph at the same time, so that they share the same machine load, and prints the
  CPU time of each. The variant `control` equals `baseline`, so their difference shows the noise.
- `run` times the programs from `build` in alternation, in one process.

It needs Linux, because it forks.
"""

import argparse
import contextlib
import copy
import math
import multiprocessing
import os
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import marl
from marl.accelerate import compiler, pipeline
from marl.accelerate.backends.cpu import code_generation, cpp_compiler, inductor_patches, onednn
from marl.accelerate.backends.cpu.runtime import CpuKernel
from marl.accelerate.malloc_tuning import retain_freed_memory
from marl.accelerate.passes import matmul
from marl.accelerate.serialized_graph import SerializedGraph

STAGES = ("build", "run")
STEP_ENV_COUNT = 600
ROUND_COUNT = 41
CALLS_PER_ROUND = 12
VARIANTS_BY_WORKLOAD = {
    "ippo_update": ["onednn", "row_sums", "pause_garbage_collection", "early_materialization"],
    "ippo_collection": ["keep_small_loops_scalar", "cpp.min_chunk_size", "compiler_flags"],
    "balance": ["vectorize_longest_axis", "store_masks_as_bytes"],
}
"""The workload on which each optimisation is measured."""


def disable_optimization(variant: str) -> None:
    """Disable the optimisation named `variant` for the rest of this process."""
    inductor_patches.PATCHES = tuple(
        patch for patch in inductor_patches.PATCHES if patch.replacement.__name__ != variant
    )
    code_generation.TUNING_OPTIONS.pop(variant, None)
    match variant:
        case "early_materialization":
            pipeline.EARLY_MATERIALIZATION_OPTIONS.clear()
        case "compiler_flags":
            cpp_compiler.FAST_BUILD_FLAGS.clear()
        case "pause_garbage_collection":
            code_generation.pause_garbage_collection = contextlib.nullcontext
        case "onednn":
            onednn.is_available = lambda: False
        case "row_sums":
            matmul.MIN_SUMMED_ROWS = math.inf


def trace_workload(workload: str) -> tuple[SerializedGraph, list[torch.Tensor]]:
    """Return the graph and inputs of a part of an IPPO iteration, or of a step of the VMAS scenario `workload`."""
    traces = []

    def interpret_graph(module, inputs):
        traces.append((SerializedGraph.from_graph(module, inputs), copy.deepcopy([x.detach() for x in inputs])))
        return torch.no_grad()(lambda arguments: module(*arguments))

    with mock.patch.object(compiler, "compile_graph", interpret_graph):
        if workload.startswith("ippo"):
            task = marl.Task("vmas/simple_spread", continuous_actions=False, max_steps=25)
            algorithm = marl.IPPO(rollout_frames=2048, hidden=(64, 64), activation="tanh", layer_norm=False)
            marl.train(task, algorithm, frames=2048, num_envs=16, device="cpu", compile=True, progress=False)
        else:
            marl.Task(f"vmas/{workload}").make(STEP_ENV_COUNT, device="cpu", compile=True)
    return traces[0 if workload == "ippo_collection" else -1]


def save_workload(directory: Path, workload: str) -> None:
    """Trace `workload` once for all stages."""
    path = directory / f"{workload}.pickle"
    if not path.exists():
        path.write_bytes(pickle.dumps(trace_workload(workload)))


def load_workload(workload: str, directory: Path) -> tuple[SerializedGraph, list[torch.Tensor]]:
    return pickle.loads((directory / f"{workload}.pickle").read_bytes())


def get_program_path(workload: str, variant: str, arguments: argparse.Namespace) -> Path:
    return arguments.directory / f"{workload}-{variant}.program"


def map_in_processes(function: Callable, names: Sequence[str]) -> list:
    """Return `function(name)` for each name. All run at the same time, each in a new process."""
    with multiprocessing.get_context("fork").Pool(len(names), maxtasksperchild=1) as pool:
        return pool.map(function, names, chunksize=1)


def prepare_compiler() -> None:
    """Do the work that all builds share, so that it is not part of their times."""
    code_generation.import_compiler()
    code_generation.warm_up_compiler()
    with code_generation.configure_inductor({}), cpp_compiler.precompile_header_in_background():
        pass


def measure_build(workload: str, arguments: argparse.Namespace, variant: str) -> float:
    """Build one variant with an empty Inductor cache, and return the CPU seconds, those of the compiler included."""
    graph, _ = load_workload(workload, arguments.directory)
    disable_optimization(variant)
    torch.set_num_threads(arguments.threads)
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_directory
        start = os.times()
        program = pipeline.build_cpu_program(graph)
        end = os.times()
    get_program_path(workload, variant, arguments).write_bytes(pickle.dumps(program))
    return sum(end[:4]) - sum(start[:4])


def measure_runs(workload: str, variants: Sequence[str], arguments: argparse.Namespace) -> list[float]:
    """Return the median microseconds per call of each variant."""
    _, inputs = load_workload(workload, arguments.directory)
    programs = [pickle.loads(get_program_path(workload, variant, arguments).read_bytes()) for variant in variants]
    working_inputs = copy.deepcopy(inputs)
    procedures = [CpuKernel(program).bind_inputs(working_inputs) for program in programs]
    samples = [[] for _ in variants]
    for _ in range(ROUND_COUNT):
        for procedure, variant_samples in zip(procedures, samples, strict=True):
            for working_input, initial_value in zip(working_inputs, inputs, strict=True):
                working_input.copy_(initial_value)
            start = time.perf_counter()
            procedure(CALLS_PER_ROUND)
            variant_samples.append(1e6 * (time.perf_counter() - start) / CALLS_PER_ROUND)
    return [statistics.median(variant_samples) for variant_samples in samples]


def print_results(title: str, variants: Sequence[str], values: Sequence[float]) -> None:
    print(f"\n{title}")
    for variant, value in zip(variants, values, strict=True):
        print(f"{variant:<42}{value:>9.1f}{value / values[0] - 1:>+8.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", choices=STAGES, help="by default, all")
    parser.add_argument("--workloads", nargs="+", choices=VARIANTS_BY_WORKLOAD, default=list(VARIANTS_BY_WORKLOAD))
    parser.add_argument("--variants", nargs="+", help="measure only these")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--directory", type=Path, default=Path("runs/inductor_patches"), help="for the programs")
    arguments = parser.parse_args()
    stages = arguments.stages or STAGES
    arguments.directory.mkdir(parents=True, exist_ok=True)
    print(f"{torch.cpu.get_capabilities()['cpu_name']}, {arguments.threads} threads, torch {torch.__version__}")
    torch.set_num_threads(1)  # A process that has started OpenMP threads cannot fork safely.
    map_in_processes(partial(save_workload, arguments.directory), arguments.workloads)

    def get_variants(workload: str) -> list[str]:
        return arguments.variants or ["baseline", "control", *VARIANTS_BY_WORKLOAD[workload]]

    if "build" in stages:
        prepare_compiler()
        for workload in arguments.workloads:
            variants = get_variants(workload)
            seconds = map_in_processes(partial(measure_build, workload, arguments), variants)
            print_results(f"{workload}: CPU seconds of the build", variants, seconds)
    if "run" in stages:
        torch.set_num_threads(arguments.threads)
        for workload in arguments.workloads:
            variants = get_variants(workload)
            with retain_freed_memory():  # As in training.
                microseconds = measure_runs(workload, variants, arguments)
            print_results(f"{workload}: microseconds per call", variants, microseconds)


if __name__ == "__main__":
    main()
