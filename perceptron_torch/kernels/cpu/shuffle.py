"""Each epoch's order of the rows, as a function of the seed and the epoch alone.

No generator state has to be saved, so training continues the same after a pause or a crash.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.kernels.cpu.compiling import compiled, helper

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def shuffled_orders(rows: np.ndarray, seed: int, first_epoch: int, epochs: int = 1) -> Tensor:
    """A permutation of these row numbers for each epoch, end to end."""
    orders = np.empty((epochs, len(rows)), np.int64)
    _shuffle(orders, rows, np.uint64(seed % 2**64), first_epoch)
    return torch.from_numpy(orders.reshape(-1))


@helper
def _mix(state: Any) -> Any:
    """The output function of SplitMix64 (Steele, Lea and Flood 2014)."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@compiled
def _shuffle(orders: Any, rows: Any, seed: Any, first_epoch: int) -> None:
    for epoch in range(len(orders)):
        state = _mix(_mix(seed + _GOLDEN) + np.uint64(first_epoch + epoch))
        for row in range(orders.shape[1]):  # Fisher-Yates, inside out.
            state += _GOLDEN
            fraction = np.int64(_mix(state) >> np.uint64(12)) * 2.0**-52
            other = np.uint64(np.int64(fraction * (row + 1)))
            orders[epoch, row] = orders[epoch, other]
            orders[epoch, other] = rows[row]
