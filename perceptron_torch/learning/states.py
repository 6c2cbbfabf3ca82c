"""A learner's state is one flat dict of plain values and tensors."""

from typing import Any

import torch
from torch import Tensor


def prefixed(prefix: str, values: dict[Any, Any]) -> dict[str, Any]:
    return {f"{prefix}.{name}": value for name, value in values.items()}


def under(prefix: str, state: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `prefixed`."""
    start = f"{prefix}."
    return {name.removeprefix(start): v for name, v in state.items() if name.startswith(start)}


def moved(state: dict[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """A state with copies of its tensors on `device`, and its real numbers in `dtype`."""

    def move(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, dtype if tensor.is_floating_point() else None, copy=True)

    return {name: move(v) if isinstance(v, Tensor) else v for name, v in state.items()}


def as_tensors(state: dict[str, Any]) -> dict[str, Tensor]:
    """A state of tensors alone, as torch's tools expect. Numbers get no dimension; None goes."""

    def tensor_of(value: Any) -> Tensor:
        dtype = torch.float64 if isinstance(value, float) else None
        return (
            value if isinstance(value, Tensor) else torch.tensor(value, dtype=dtype, device="cpu")
        )

    return {name: tensor_of(value) for name, value in state.items() if value is not None}


def from_tensors(state: dict[str, Tensor]) -> dict[str, Any]:
    return {name: value if value.dim() else value.item() for name, value in state.items()}
