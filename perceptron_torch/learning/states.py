"""A learner's state is one flat dict of plain values and tensors."""

import zlib
from collections.abc import Iterable
from typing import Any

from torch import Tensor


def prefixed(prefix: str, values: dict[Any, Any]) -> dict[str, Any]:
    return {f"{prefix}.{name}": value for name, value in values.items()}


def under(prefix: str, state: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `prefixed`."""
    start = f"{prefix}."
    return {name.removeprefix(start): v for name, v in state.items() if name.startswith(start)}


def moved(state: dict[str, Any], like: Tensor, unless: tuple[str, ...] = ()) -> dict[str, Any]:
    """A state with copies of its tensors on the device of `like`, and real ones in its dtype.

    Names that start with one of `unless` are left where they are.
    """

    def move(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or name.startswith(unless):
            return value
        dtype = like.dtype if value.is_floating_point() else None
        return value.detach().to(like.device, dtype, copy=True)

    return {name: move(name, value) for name, value in state.items()}


def checksum(tensors: Iterable[Tensor]) -> int:
    """Tells weights that a user has changed from those that were handed over."""
    total = 0
    for tensor in tensors:
        values = tensor.detach().cpu().float().numpy()
        total = zlib.crc32(
            values.T.data if values.T.flags.c_contiguous else values.ravel().data, total
        )
    return total
