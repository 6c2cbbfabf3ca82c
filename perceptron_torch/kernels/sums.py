"""The sums that give each feature's mean and deviation, in one pass and without a copy."""

from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs import rows


class Window(NamedTuple):
    """Which cells count, and how. The arrays are float64, (features,)."""

    origin: np.ndarray  # Near the features' values, so that a large mean cancels no digits.
    low: np.ndarray
    high: np.ndarray
    clips: bool  # A cell outside low..high counts as if it lay on the edge, or else not at all.


class Sums(NamedTuple):
    """Over the cells that count. The arrays are float64, (features,)."""

    cells: np.ndarray
    filled: np.ndarray  # Those that are not 0.
    offsets: np.ndarray  # Σ (cell - origin)
    squares: np.ndarray  # Σ (cell - origin)². With clipping, NaN if any cell is not finite.
    lowest: np.ndarray
    highest: np.ndarray

    def plus(self, other: "Sums") -> "Sums":
        operations = [np.add] * 4 + [np.fmin, np.fmax]
        return Sums(*(combine(a, b) for combine, a, b in zip(operations, self, other, strict=True)))


def column_sums(x: Tensor, order: Tensor | None, window: Window) -> Sums:
    """Of the rows `x[order]`, on their own device."""
    order = torch.arange(x.shape[0], device=x.device) if order is None else order
    if not (x.is_cpu or x.is_sparse_csr):
        parts = rows.slabs(len(order), 4 * rows.row_bytes(x))
        return reduce(Sums.plus, (plain_sums(rows.take(x, order[p]), window) for p in parts))
    from perceptron_torch.kernels.cpu import summing  # It loads Numba.

    return summing.column_sums(x.cpu(), order.cpu(), window)


def plain_sums(x: Tensor, window: Window) -> Sums:
    """By torch's operations. The CPU kernel is tested against this."""
    dtype = torch.float64 if rows.has_float64(x.device) else torch.float32
    origin, low, high = (torch.from_numpy(each).to(dtype).to(x.device) for each in window[:3])
    given = x.to(dtype)
    x = given.clamp(low, high)
    counts = (x == given) | window.clips
    offsets = (x - origin) * counts + 0 * given
    sums = [counts, counts & (x != 0), offsets, offsets.square()]
    lowest = x.where(counts, torch.inf).amin(dim=0)
    highest = x.where(counts, -torch.inf).amax(dim=0)
    stacked = torch.stack([*(each.sum(dim=0, dtype=dtype) for each in sums), lowest, highest])
    return Sums(*stacked.cpu().double().numpy())
