"""Which back end runs a job."""

from functools import cache
from importlib import import_module
from typing import cast

import torch
from torch import Tensor

from perceptron_torch.kernels.contract import Backend
from perceptron_torch.kernels.triton import requirements

_CPU_KERNEL = "cpu.backend"
_MODULES = {"torch": "fixed_point.backend", "triton": "triton.backend", "reference": "reference"}
NAMES = ("auto", *_MODULES)


def require_known(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"backend must be one of {NAMES}, not {name!r}")


def choose(name: str, x: Tensor, weight: Tensor) -> tuple[Backend, torch.device]:
    """The back end for these rows and weights, and the device on which it works."""
    require_known(name)
    if name == "auto":
        # Only the CPU kernel skips the zeros of sparse rows.
        if weight.is_cpu or x.is_sparse_csr:
            return _load(_CPU_KERNEL), torch.device("cpu")
        name = "torch"
    if name == "triton":
        requirements.require_usable(x, weight.device)
    return _load(_MODULES[name]), weight.device


def is_cpu_kernel(backend: Backend) -> bool:
    return getattr(backend, "__name__", None) == f"{__package__}.{_CPU_KERNEL}"


@cache
def _load(module: str) -> Backend:
    return cast(Backend, import_module(f"{__package__}.{module}"))
