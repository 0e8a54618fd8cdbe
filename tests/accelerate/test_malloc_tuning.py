"""glibc retains freed memory during training, and releases it afterwards."""

import json
import platform
import subprocess
import sys

import pytest

from marl.accelerate import malloc_tuning

BLOCK_BYTES = 2**24
BLOCK_COUNT = 12
# It runs in a new process, whose heap no other test has affected. runpy avoids the import of torch.
PROGRAM = f"""
import json
import resource
import runpy
from pathlib import Path

retain_freed_memory = runpy.run_path({malloc_tuning.__file__!r})["retain_freed_memory"]

def count_allocation_page_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [bytearray({BLOCK_BYTES}) for _ in range({BLOCK_COUNT})]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

def get_resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

initial_bytes = get_resident_bytes()
with retain_freed_memory():
    first_faults = count_allocation_page_faults()
    second_faults = count_allocation_page_faults()
    retained_bytes = get_resident_bytes() - initial_bytes
count_allocation_page_faults()
print(json.dumps([first_faults, second_faults, retained_bytes, get_resident_bytes() - initial_bytes]))
"""


@pytest.mark.medium
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_reused_and_released_at_exit():
    output = subprocess.check_output([sys.executable, "-c", PROGRAM])
    first_faults, second_faults, retained_bytes, final_bytes = json.loads(output)
    assert second_faults < first_faults / 10
    assert retained_bytes > (BLOCK_COUNT - 1) * BLOCK_BYTES
    assert final_bytes < BLOCK_BYTES
