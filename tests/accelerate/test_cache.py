"""The key of a compile cache entry covers all that determines its code, and a damaged entry is rebuilt."""

import inspect
import pickle
import pkgutil
import shutil

import pytest
import torch

from marl.accelerate import backends, cache, passes, pipeline
from marl.accelerate.serialized_graph import SerializedGraph
from tests.support.traced_graphs import compile_function, trace_function


def get_scaling_entry_path(factor=3, size=3):
    inputs = [torch.ones(size)]
    graph = trace_function(lambda x: [factor * x], *inputs)
    return cache.get_entry_path(SerializedGraph.from_graph(graph, inputs))


def test_key_depends_on_graph_inputs_threads_and_pass_source(monkeypatch):
    paths = [get_scaling_entry_path()]
    assert get_scaling_entry_path() == paths[0]
    paths += [get_scaling_entry_path(factor=4), get_scaling_entry_path(size=4)]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    paths.append(get_scaling_entry_path())
    monkeypatch.setattr(inspect, "getsource", lambda module: "edited")
    paths.append(get_scaling_entry_path())
    assert len(set(paths)) == len(paths)


def test_key_covers_every_pass_and_backend_that_generates_cpu_code():
    gpu_modules = {"cuda_graph", "random_inputs"}
    modules_without_generated_code = {"cpu", "runtime", "torch_internals"}
    modules_that_run_before_serialization = {"address_reservation", "horizontal_fusion"}
    expected = {
        f"{package.__name__}.{module.name}"
        for package in (passes, backends, backends.cpu)
        for module in pkgutil.iter_modules(package.__path__)
        if module.name not in gpu_modules | modules_without_generated_code | modules_that_run_before_serialization
    }
    assert {module.__name__ for module in cache.CODE_GENERATION_MODULES} >= expected | {pipeline.__name__}


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def copy_other_entry(path):
    for suffix in (".program", ".sha256"):
        shutil.copyfile(path.with_name(f"other{suffix}"), path.with_suffix(suffix))


CORRUPTIONS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "empty": lambda path: path.write_bytes(b""),
    "flipped bit": flip_bit,
    "flipped bit in the checksum": lambda path: flip_bit(path.with_suffix(".sha256")),
    "missing checksum": lambda path: path.with_suffix(".sha256").unlink(),
    "entry of another graph": copy_other_entry,
}


@pytest.mark.parametrize("corrupt_entry", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_damaged_entry_is_rebuilt_once(corrupt_entry, tmp_path, monkeypatch, caplog):
    built_graphs = []

    def build_fake_program(graph):
        built_graphs.append(graph)
        return graph

    monkeypatch.setattr(pipeline, "build_cpu_program", build_fake_program)
    path = tmp_path / "key.program"
    cache.build_entry("other graph", tmp_path / "other.program")
    cache.build_entry("graph", path)
    corrupt_entry(path)
    assert not cache.is_entry_valid(path)
    for _ in range(2):
        cache.build_entry("graph", path)
    assert built_graphs == ["other graph", "graph", "graph"]
    assert pickle.loads(path.read_bytes()) == "graph"
    assert [str(path) in message for message in caplog.messages] == [True]


@pytest.mark.slow
def test_truncated_entry_is_rebuilt_and_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("MARL_CACHE", str(tmp_path))
    for _ in range(2):
        kernel = compile_function(lambda x: [3 * x], torch.ones(3))
        assert kernel(torch.ones(3))[0].tolist() == [3, 3, 3]
        (path,) = tmp_path.glob("*.program")
        path.write_bytes(path.read_bytes()[:1000])
