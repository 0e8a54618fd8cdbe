"""The hardware and versions behind the figures."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch


def describe_environment(options):
    cpu_info = Path("/proc/cpuinfo").read_text(encoding="utf-8")
    name, family = (re.search(rf"{field}\s*: (.*)", cpu_info)[1] for field in ("model name", "cpu family"))
    processor = f"{name} (family {family}, {torch.backends.cpu.get_cpu_capability()})"
    if options.device != "cpu":
        processor += f", {torch.cuda.get_device_name(options.device)}"
    yield "Processor", "Cores", "Python", "torch", "VMAS"
    yield processor, os.cpu_count(), platform.python_version(), version("torch"), version("vmas")
