"""The available memory respects cgroup limits. Each test builds its own /proc and cgroup files."""

from types import SimpleNamespace

import psutil
import pytest

import marl
from marl import system_memory
from tests.support.toy_scenarios import Duel

HOST_BYTES = 10**12
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def create_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_BYTES))
    monkeypatch.setattr(system_memory, "PROC_DIRECTORY", tmp_path)

    def write_files(membership, mount, files):
        mount_root, file_system = mount
        (tmp_path / "cgroup").write_text(membership)
        (tmp_path / "mountinfo").write_text(
            "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
            f"40 22 0:36 {mount_root} {tmp_path}/mount rw shared:9 - {file_system} cgroup rw\n"
        )
        for name, content in files.items():
            path = tmp_path / "mount" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")

    return write_files


V2_JOB = {"job/step/memory.max": "max", "job/step/memory.current": 100, "job/memory.current": 700}
V1_CONTAINER = {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 700}
CASES = {
    "v2 container": ("0::/\n", ("/", "cgroup2"), {"memory.max": 1000, "memory.current": 700}, 300),
    "v2 limit on an ancestor": ("0::/job/step\n", ("/", "cgroup2"), V2_JOB | {"job/memory.max": 1000}, 300),
    "v2 page cache": (
        "0::/job/step\n",
        ("/", "cgroup2"),
        V2_JOB | {"job/memory.max": 1000, "job/memory.stat": "file 90\nshmem 40\nactive_file 20\ninactive_file 30"},
        350,
    ),
    "v2 unlimited": ("0::/job/step\n", ("/", "cgroup2"), V2_JOB | {"job/memory.max": "max"}, HOST_BYTES),
    "v2 over the limit": ("0::/job/step\n", ("/", "cgroup2"), V2_JOB | {"job/memory.max": 600}, 0),
    "v1 container": ("4:memory:/docker/a\n1:cpu:/\n0::/\n", ("/docker/a", "cgroup"), V1_CONTAINER, 300),
    "v1 page cache": (
        "4:cpu,memory:/\n",
        ("/", "cgroup"),
        V1_CONTAINER | {"memory.stat": "inactive_file 1\ntotal_inactive_file 30\ntotal_active_file 20"},
        350,
    ),
    "v1 limit on a hidden ancestor": (
        "4:memory:/pod/a\n",
        ("/pod/a", "cgroup"),
        V1_CONTAINER | {"memory.limit_in_bytes": V1_UNLIMITED, "memory.stat": "hierarchical_memory_limit 900"},
        200,
    ),
    "v1 unlimited": (
        "4:memory:/\n",
        ("/", "cgroup"),
        V1_CONTAINER | {"memory.limit_in_bytes": V1_UNLIMITED},
        HOST_BYTES,
    ),
    "mount of another cgroup": ("4:memory:/docker/a\n", ("/docker/b", "cgroup"), V1_CONTAINER, HOST_BYTES),
}


@pytest.mark.parametrize(("membership", "mount", "files", "expected_bytes"), CASES.values(), ids=CASES)
def test_available_memory_respects_cgroup_limits(membership, mount, files, expected_bytes, create_cgroups):
    create_cgroups(membership, mount, files)
    assert system_memory.get_available_memory() == expected_bytes


def test_host_memory_is_used_without_proc(create_cgroups):
    assert system_memory.get_available_memory() == HOST_BYTES


@pytest.mark.medium
def test_replay_buffer_above_the_cgroup_limit_raises_usage_error(create_cgroups):
    create_cgroups("0::/\n", ("/", "cgroup2"), {"memory.max": 3 * 10**8, "memory.current": 10**8})
    with pytest.raises(marl.UsageError, match=r"A replay buffer .* has 0\.2 GB free"):
        marl.train(Duel, marl.IDDPG(buffer_size=10**7), 10**7, num_envs=4, compile=False, dry_run=True)
