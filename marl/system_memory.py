"""The memory that this process can still allocate, within the limits of its container or cluster job."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

PROC_DIRECTORY = Path("/proc/self")


class _CgroupFiles(NamedTuple):
    """The names of a cgroup's memory accounting files."""

    limit: str
    usage: str
    stat_prefix: str
    """The prefix of the keys in `memory.stat` whose values include descendant cgroups."""


CGROUP_FILES = {
    "cgroup": _CgroupFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    "cgroup2": _CgroupFiles("memory.max", "memory.current", ""),
}
"""The files of cgroup v1 and v2, by file system type."""


def get_available_memory() -> int:
    """Return the available bytes: the minimum over the host, this process's cgroup and that cgroup's ancestors."""
    available_bytes = psutil.virtual_memory().available
    for directory, files in _find_memory_cgroups():
        # A cgroup without a limit lacks the files, or has the limit "max".
        with suppress(OSError, ValueError):
            available_bytes = min(available_bytes, _read_available_bytes(directory, files))
    return available_bytes


def _read_available_bytes(directory: Path, files: _CgroupFiles) -> int:
    limit = int((directory / files.limit).read_text())
    usage = int((directory / files.usage).read_text())
    stat = {key: int(value) for key, value in map(str.split, _read_lines(directory / "memory.stat"))}
    # In v1 this includes the limits of ancestors that a container cannot see.
    limit = min(limit, stat.get("hierarchical_memory_limit", limit))
    # The usage includes the page cache, which the kernel reclaims before it kills a process.
    page_cache = sum(stat.get(files.stat_prefix + key, 0) for key in ("active_file", "inactive_file"))
    return max(0, limit - usage + page_cache)


def _find_memory_cgroups() -> Iterator[tuple[Path, _CgroupFiles]]:
    """Yield the directory of this process's cgroup and of each mounted ancestor. See cgroups(7) and proc(5)."""
    cgroup_paths = {}
    for line in _read_lines(PROC_DIRECTORY / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read_lines(PROC_DIRECTORY / "mountinfo"):
        mount_fields, _, file_system_fields = line.partition(" - ")
        file_system = file_system_fields.partition(" ")[0]
        if file_system not in cgroup_paths:
            continue
        mount_root, mount_point = mount_fields.split(" ")[3:5]
        cgroup_path = cgroup_paths[file_system]
        for ancestor in (cgroup_path, *cgroup_path.parents):
            if ancestor.is_relative_to(mount_root):
                yield Path(mount_point) / ancestor.relative_to(mount_root), CGROUP_FILES[file_system]


def _read_lines(path: Path) -> list[str]:
    """Return the lines of `path`, or an empty list if it is unreadable, as on systems other than Linux."""
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []
