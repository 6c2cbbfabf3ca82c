"""The order in which each epoch visits the rows."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs.batch import Batch


@dataclass(frozen=True)
class Orders:
    """A function of the seed and the epoch alone, so training goes on the same after a pause."""

    seed: int | None  # `None` keeps the rows' own order.

    def of(self, rows: np.ndarray, epoch: int, epochs: int = 1) -> Tensor:
        """These row numbers as `epochs` epochs from `epoch` on visit them, end to end."""
        if self.seed is None:
            return torch.from_numpy(np.tile(rows, epochs))
        from perceptron_torch.kernels.cpu.shuffle import shuffled_orders  # It loads Numba.

        return shuffled_orders(rows, self.seed, epoch, epochs)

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
