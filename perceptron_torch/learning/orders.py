"""The order in which each epoch visits the rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels.cpu.compiling import compiled, helper

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Orders:
    """A function of the seed and the epoch alone, so training goes on the same after a pause."""

    seed: int | None  # `None` keeps the rows' own order.

    def of(self, rows: np.ndarray, epoch: int, epochs: int = 1) -> Tensor:
        """These row numbers as `epochs` epochs from `epoch` on visit them, end to end."""
        if self.seed is None:
            return torch.from_numpy(np.tile(rows, epochs))
        orders = np.empty((epochs, len(rows)), np.int64)
        _shuffle(orders, rows, np.uint64(self.seed % 2**64), epoch)
        return torch.from_numpy(orders.reshape(-1))

    def numbers(self, count: int, epoch: int) -> Tensor:
        return self.of(np.arange(count), epoch)

    def arrange(self, batch: Batch, epoch: int) -> Batch:
        return batch if self.seed is None else batch.part(self.numbers(len(batch), epoch))

    def sample(self, count: int, most: int) -> Tensor:
        """Up to `most` of the row numbers, drawn at random."""
        if count <= most:
            return torch.arange(count)
        random = np.random.default_rng((self.seed or 0) % 2**64)
        return torch.from_numpy(random.choice(count, most, replace=False))


FILE_ORDER = Orders(None)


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
