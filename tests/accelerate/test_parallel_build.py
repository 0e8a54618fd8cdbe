"""Functions that will be called soon are compiled in a background process."""

from functools import partial

import psutil
import pytest
import torch

from marl.accelerate import StaticFunction, parallel_build, pipeline


@pytest.mark.slow
def test_function_and_its_prefetched_function_are_built_in_the_background(monkeypatch, tmp_path):
    monkeypatch.setenv("MARL_CACHE", str(tmp_path))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    total = torch.ones(3)
    addition = StaticFunction(lambda: total.add_(1), "The addition")
    multiplication = StaticFunction(partial(total.mul_, 3), "The multiplication")
    addition.prefetch_functions = [addition, multiplication]
    monkeypatch.setattr(pipeline, "build_cpu_program", lambda *_: pytest.fail("The entry must be in the cache."))
    with parallel_build.prestart_build_process():
        addition()
    multiplication()
    assert addition.compiled
    assert multiplication.compiled
    assert total.tolist() == [6, 6, 6]


@pytest.mark.parametrize(
    ("thread_count", "is_cache_empty", "expected_count"), [(2, True, 1), (2, False, 0), (1, True, 0)]
)
def test_one_process_is_prestarted_for_an_empty_cache_and_ends_with_the_block(
    thread_count, is_cache_empty, expected_count, monkeypatch, tmp_path
):
    monkeypatch.setenv("MARL_CACHE", str(tmp_path))
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    monkeypatch.setattr(parallel_build, "_BUILD_PROCESS_CODE", "input()")
    if not is_cache_empty:
        (tmp_path / "key.program").touch()
    existing_children = set(psutil.Process().children())
    with parallel_build.prestart_build_process(), parallel_build.prestart_build_process():
        parallel_build.build_in_parallel([])
        assert len(set(psutil.Process().children()) - existing_children) == expected_count
    assert set(psutil.Process().children()) <= existing_children
