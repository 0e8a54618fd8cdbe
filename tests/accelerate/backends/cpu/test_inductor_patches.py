"""A patch of TorchInductor that no longer applies is skipped, and the build goes on without it."""

import dataclasses
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from marl.accelerate import pipeline
from marl.accelerate.backends.cpu import code_generation, cpp_compiler, inductor_patches
from marl.accelerate.backends.cpu.inductor_patches import MethodPatch, apply_patches
from marl.accelerate.serialized_graph import SerializedGraph
from tests.support.traced_graphs import trace_function


class CodeGenerator:
    def generate_line(self, value):
        return f"store({value})"


def append_semicolon(generator, original_method, value):
    return original_method(generator, value) + ";"


PATCH = MethodPatch(
    module_name=__name__,
    class_name="CodeGenerator",
    method_name="generate_line",
    replacement=append_semicolon,
    required_source=("store(",),
)


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"module_name": "torch.removed_module"}, id="missing module"),
        pytest.param({"class_name": "RemovedClass"}, id="missing class"),
        pytest.param({"method_name": "removed_method"}, id="missing method"),
        pytest.param({"method_name": "__init__"}, id="method without source"),
        pytest.param({"replacement": lambda generator, original_method, value, index: ""}, id="changed signature"),
        pytest.param({"required_source": ("store(", "load(")}, id="changed source"),
        pytest.param({"fixed_source": "store("}, id="fixed source"),
    ],
)
def test_obsolete_patch_is_skipped_and_others_apply(changes):
    with apply_patches([dataclasses.replace(PATCH, **changes), PATCH]) as applied_patches:
        assert applied_patches == [PATCH]
        assert CodeGenerator().generate_line(1) == "store(1);"
    assert CodeGenerator().generate_line(1) == "store(1)"


def build_with_fake_backend(run_pipeline, patch, monkeypatch):
    monkeypatch.setattr(inductor_patches, "PATCHES", (patch,))
    monkeypatch.setattr(pipeline, "_run_cpu_pipeline", run_pipeline)
    monkeypatch.setattr(inductor_patches, "BUG_FIXES", ())
    monkeypatch.setattr(cpp_compiler, "precompile_header_in_background", nullcontext)
    inputs = [torch.ones(3)]
    graph = SerializedGraph.from_graph(trace_function(lambda x: [x + 1], *inputs), inputs)
    return pipeline.build_cpu_program(graph)


def test_build_is_repeated_without_patches_if_a_patch_raises(monkeypatch):
    patch = dataclasses.replace(
        PATCH, replacement=lambda generator, original_method, value: generator.removed_attribute
    )
    assert build_with_fake_backend(lambda *_: CodeGenerator().generate_line(1), patch, monkeypatch) == "store(1)"


@pytest.mark.parametrize(
    ("error_class", "expected_lines"), [(RuntimeError, ["store(1);", "store(1)"]), (KeyboardInterrupt, ["store(1);"])]
)
def test_build_error_propagates_and_interrupt_is_not_retried(error_class, expected_lines, monkeypatch):
    lines = []

    def fail_build(*args, **options):
        lines.append(CodeGenerator().generate_line(1))
        raise error_class

    with pytest.raises(error_class):
        build_with_fake_backend(fail_build, PATCH, monkeypatch)
    assert lines == expected_lines


@pytest.mark.medium
def test_all_patches_and_options_apply_to_the_installed_torch():
    """Users get no warning about a skipped patch, so this test tells maintainers to update or delete it."""
    for patch in inductor_patches.PATCHES:
        patch.find_target_class()
    options = code_generation.TUNING_OPTIONS | pipeline.EARLY_MATERIALIZATION_OPTIONS
    assert code_generation.select_supported_options(options | {"removed_option": True}) == options


@pytest.mark.medium
def test_recomputed_loop_keeps_its_ordering_dependencies_and_renamed_buffers():
    from torch._inductor.dependencies import MemoryDep, ReadWrites, StarDep, WeakDep
    from torch._inductor.scheduler import SchedulerNode
    from torch.utils._ordered_set import OrderedSet

    def make_dependencies(buffer_name, *ordering_dependencies):
        reads = OrderedSet([MemoryDep(buffer_name, 0, (), ()), *ordering_dependencies])
        return ReadWrites(reads, OrderedSet(), OrderedSet())

    expected = make_dependencies("mutated", WeakDep("reader", "writer"), StarDep("destination"))
    node = SimpleNamespace(read_writes=expected, mutation_renames={"input": "mutated"})
    node.set_read_writes = lambda dependencies: setattr(node, "read_writes", dependencies)
    node.add_fake_dep = lambda dependency: SchedulerNode.add_fake_dep(node, dependency)
    node._compute_attrs = lambda **_: node.set_read_writes(make_dependencies("input"))
    with apply_patches(inductor_patches.BUG_FIXES):
        SchedulerNode.recompute_size_and_body(node)
    assert set(node.read_writes.reads) == set(expected.reads)
