"""Which back end runs a job."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import cast

import torch
from torch import Tensor

from perceptron_torch.kernels.contract import Backend

NAMES = ("auto", "reference")


def require_known(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"backend must be one of {NAMES}, not {name!r}")


def choose(name: str, x: Tensor, weight: Tensor) -> tuple[Backend, torch.device]:
    """The back end for these rows and weights, and the device on which it works."""
    if name == "reference":
        return _load("reference"), weight.device
    if _triton_serves(weight.device) and not x.is_sparse_csr:
        return _load("triton.backend"), weight.device
    return _load("cpu.backend"), torch.device("cpu")


@cache
def _triton_serves(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("triton") is not None


@cache
def _load(module: str) -> Backend:
    return cast(Backend, import_module(f"{__package__}.{module}"))
