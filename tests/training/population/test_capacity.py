"""The number of members that fit in memory and in the limit on open files."""

import dataclasses
import resource

import psutil
import pytest
import torch

from marl.training.population import capacity
from marl.training.population.member import Member
from marl.training.population.partitioning import split_evenly
from tests.support.populations import SPREAD_TASK, TRAIN_OPTIONS, make_maddpg

GB = 10**9


def make_profile(**options):
    values = {"task": SPREAD_TASK, "algorithm": make_maddpg(buffer_size=10**6), "compile": False, **TRAIN_OPTIONS}
    return capacity.profile_member(Member.from_train_arguments(0, "seed-0", values | options))


def test_cpu_counts_the_replay_rows_that_the_run_will_write(monkeypatch):
    monkeypatch.setattr(capacity, "get_available_memory", lambda: 4 * GB)
    long_profile = make_profile(frames=10**6)
    size, resource_name = capacity.find_max_population_size(long_profile, start_frames=0)
    assert resource_name == "the free memory"
    assert 2 * GB < size * long_profile.replay_bytes < 4 * GB
    assert capacity.find_max_population_size(make_profile(frames=10**4), start_frames=0)[0] > 2 * size
    assert capacity.find_max_population_size(long_profile, start_frames=10**6)[0] < size
    assert capacity.find_max_population_size(long_profile, start_frames=0, memory_fraction=0.5)[0] <= size / 2
    assert capacity.find_max_population_size(long_profile, start_frames=0, memory_fraction=0.01)[0] == 1


def test_gpu_counts_each_replay_buffer_twice(monkeypatch):
    monkeypatch.setattr(capacity, "get_available_memory", lambda: 100 * GB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (20 * GB, 80 * GB))
    profile = dataclasses.replace(make_profile(), device=torch.device("cuda", 0), device_bytes=GB, replay_bytes=GB)
    assert capacity.find_max_population_size(profile, start_frames=0) == (9, "the free memory of cuda:0")


def test_open_file_limit_applies_only_with_run_directories(monkeypatch, tmp_path):
    profile_with_files = make_profile(frames=100, out=tmp_path)
    profile_without_files = make_profile(frames=100)
    soft_limit = psutil.Process().num_fds() + capacity.RESERVED_FILE_COUNT + 5
    monkeypatch.setattr(capacity, "get_available_memory", lambda: 4 * GB)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (soft_limit, soft_limit))
    assert capacity.find_max_population_size(profile_with_files, start_frames=0) == (5, "the limit on open files")
    assert capacity.find_max_population_size(profile_without_files, start_frames=0)[0] > 5


@pytest.mark.parametrize(
    ("count", "max_size", "sizes"), [(10, 4, [4, 3, 3]), (8, 7, [4, 4]), (3, 9, [3]), (2, 1, [1, 1])]
)
def test_split_is_even_and_keeps_the_order(count, max_size, sizes):
    populations = split_evenly(range(count), max_size)
    assert list(map(len, populations)) == sizes
    assert [item for population in populations for item in population] == list(range(count))
