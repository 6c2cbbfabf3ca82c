"""Batches cut straight from a split's tensors, with no per-row work."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.data.splitting import Split
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.learning.folds import Rows
from perceptron_torch.learning.learner import Learner
from perceptron_torch.learning.orders import Orders

_BATCH_BYTES = 16 << 20  # Larger buffers are mapped afresh each time, which costs more than a copy.
_DISK_SHUFFLE_BYTES = 64 << 20
_DISK_BLOCK_BYTES = 128 << 10


def rows_of(split: Split, units: int, device: torch.device, orders: Orders) -> Rows:
    """On the device if they fit. Otherwise they travel there a slab at a time."""
    count, features = len(split), split.x.shape[1]
    x = split.x if split.pending is None else torch.zeros(()).expand(count, features)
    batch = Batch.checked(x, split.y, split.weights, features=features, units=units)
    if split.pending is not None:
        return _RowsOnDisk(batch, orders, split.groups, split)
    return Rows(batch.to(device) if rows.fits_on(x, device) else batch, orders, split.groups)


@dataclass(frozen=True, eq=False)
class _RowsOnDisk(Rows):
    """Their `batch` has the labels, and only the shape of the features."""

    split: Split | None = None

    def read(self, places: Tensor | None = None) -> Iterator[Batch]:
        visits = self.batch.part(slice(None) if places is None else places)
        assert self.split is not None and visits.order is not None
        labels = replace(visits, x=visits.x[:, :0])
        for part in rows.slabs(len(visits), rows.row_bytes(visits.x), _BATCH_BYTES):
            yield replace(labels.gathered(part), x=self.split.take(visits.order[part]))

    def shuffled(self, places: np.ndarray, epoch: int, epochs: int = 1) -> Tensor:
        """Blocks in a random order, then rows shuffled among some hundreds of blocks.

        That reads in long runs, and still mixes the classes of a sorted file.
        """
        count, size, orders = len(places), rows.row_bytes(self.batch.x), self.orders
        if orders.seed is None or epochs > 1:
            return super().shuffled(places, epoch, epochs)
        block = max(1, min(_DISK_BLOCK_BYTES // size, count // 512))
        starts = orders.numbers(-(-count // block), epoch) * block
        order = (starts[:, None] + torch.arange(block)).flatten()
        groups = order[order < count].tensor_split(-(-count * size // _DISK_SHUFFLE_BYTES))
        seeds = (Orders(orders.seed + 1 + number) for number in range(len(groups)))
        mixed = [own.of(group.numpy(), epoch) for group, own in zip(groups, seeds, strict=True)]
        return torch.from_numpy(places)[torch.cat(mixed)]

    def prepared(self, learner: Learner) -> "_RowsOnDisk":
        return self


def batch_count(given: Rows, most_rows: int | None, ranks: int) -> int:
    """The same for every rank. `most_rows` are for all ranks together."""
    count, most = len(given), most_rows or len(given)
    if isinstance(given, _RowsOnDisk):
        most = min(most, max(ranks, _BATCH_BYTES // rows.row_bytes(given.batch.x)))
    return max(1, min(-(-count // most), count // ranks))
