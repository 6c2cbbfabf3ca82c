"""The hardware and versions behind a measurement."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch

from perceptron_torch import __version__


def environment(*other_packages: str) -> dict[str, str]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.processor() or platform.machine()
    vectors = torch.backends.cpu.get_cpu_capability()
    found = {"CPU": f"{name} ({vectors}, {torch.get_num_threads()} threads)"}
    if torch.cuda.is_available():
        found["GPU"] = torch.cuda.get_device_name()
    found |= {"Python": platform.python_version(), "perceptron_torch": __version__}
    return found | {
        name: version(name) for name in ("torch", "lightning", "numba", *other_packages)
    }
