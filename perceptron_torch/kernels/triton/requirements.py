"""What the Triton kernels need of a machine, checked without importing Triton."""

import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from shutil import which
from sysconfig import get_path

import torch
from torch import Tensor

LOWEST_CAPABILITY = (8, 0)


def require_usable(x: Tensor, device: torch.device) -> None:
    """Raise an error that says why Triton cannot train weights on `device` with the rows `x`."""
    reason = "takes only dense rows" if x.is_sparse_csr else obstacle(device)
    if reason:
        raise ValueError(f"backend='triton' {reason}; backend='auto' works everywhere")


@cache
def obstacle(device: torch.device) -> str | None:
    """What keeps Triton from running on `device`, as words to follow its name."""
    if device.type != "cuda" or torch.version.hip:
        return f"needs an NVIDIA GPU, but the weights are on {device}"
    if find_spec("triton") is None:
        return "needs the triton package, which is not installed"
    capability = torch.cuda.get_device_capability(device)
    if capability < LOWEST_CAPABILITY:
        return "needs compute capability {}.{} or more, but this GPU has {}.{}".format(
            *LOWEST_CAPABILITY, *capability
        )
    # Triton builds its launcher at run time, and looks for a compiler in these places.
    if not (os.environ.get("CC") or which("gcc") or which("clang")):
        return "needs a C compiler: install gcc or clang, or name one in the CC variable"
    if not Path(get_path("include"), "Python.h").exists():
        return "needs Python's C headers, which on Debian and Ubuntu are in python3-dev"
    return None
