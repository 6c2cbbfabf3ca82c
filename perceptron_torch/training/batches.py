"""Batches cut straight from a split's tensors, with no per-row work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from lightning import LightningDataModule
from torch import Tensor

from perceptron_torch.data.dataset import Dataset
from perceptron_torch.data.splitting import Split
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.inputs.targets import unit_count
from perceptron_torch.learning.orders import FILE_ORDER, Orders

_BATCH_BYTES = 16 << 20  # Larger buffers are mapped afresh each time, which costs more than a copy.
_DISK_SHUFFLE_BYTES = 64 << 20
_DISK_BLOCK_BYTES = 128 << 10


@dataclass(frozen=True)
class Cutting:
    """How an epoch is cut into batches."""

    most_rows: int | None = None  # For all ranks together.
    has_equal_shares: bool = False  # Repeat a few rows, so that each rank's batch is as long.


@dataclass(frozen=True, eq=False)
class Batches:
    """One rank's share of a split. Every rank gets the same number of batches."""

    split: Split
    units: int
    device: torch.device
    resident: Batch | None  # All the rows, if they fit on the device. Batches are then orders.
    cutting: Cutting = Cutting()
    orders: Orders = FILE_ORDER
    epoch: Callable[[], int] = int
    rank: int = 0
    ranks: int = 1

    @classmethod
    def of(cls, split: Split, classes: int, device: torch.device) -> Self:
        units, resident = unit_count(classes), None
        if len(split) and split.pending is None and rows.fits_on(split.x, device):
            resident = _batch(split.x, split.y, units).to(device)
        return cls(split, units, device, resident)

    def in_file_order(self) -> Self:
        return replace(self, orders=FILE_ORDER, cutting=Cutting())

    def __len__(self) -> int:
        count, most = len(self.split), self.cutting.most_rows or max(1, len(self.split))
        if self.resident is None:
            most = min(most, max(self.ranks, _BATCH_BYTES // rows.row_bytes(self.split.x)))
        return max(1, min(-(-count // most), count // self.ranks))

    def __iter__(self) -> Iterator[Batch]:
        if self.resident is not None and len(self) == self.ranks == 1:
            yield self.orders.arrange(self.resident, self.epoch())
            return
        for part in self._order().tensor_split(len(self)):
            if self.cutting.has_equal_shares:
                part = torch.cat([part, part[: -len(part) % self.ranks]])
            part = part[self.rank :: self.ranks]
            if self.resident is not None:
                yield self.resident.part(rows.send(part, self.device))
            elif len(part):
                yield _batch(self.split.take(part), self.split.y[part], self.units)

    def _order(self) -> Tensor:
        count, epoch, orders = len(self.split), self.epoch(), self.orders
        if self.split.pending is None or orders.seed is None:
            return orders.numbers(count, epoch)
        # From disk: blocks in a random order, then rows shuffled among some hundreds of blocks.
        # That reads in long runs, and still mixes the classes of a sorted file.
        size = rows.row_bytes(self.split.x)
        block = max(1, min(_DISK_BLOCK_BYTES // size, count // 512))
        starts = orders.numbers(-(-count // block), epoch) * block
        order = (starts[:, None] + torch.arange(block)).flatten()
        groups = order[order < count].tensor_split(-(-count * size // _DISK_SHUFFLE_BYTES))
        seeds = (Orders(orders.seed + 1 + number) for number in range(len(groups)))
        pairs = zip(groups, seeds, strict=True)
        return torch.cat([group[own.numbers(len(group), epoch)] for group, own in pairs])


def _batch(x: Tensor, y: Tensor, units: int) -> Batch:
    return Batch.checked(x, y, features=x.shape[1], units=units)


class SplitData(LightningDataModule):
    """A dataset's training and validation rows, for `Trainer.fit`."""

    def __init__(self, dataset: Dataset, orders: Orders, cutting: Cutting) -> None:
        super().__init__()
        self.dataset: Dataset | None = dataset
        self.orders, self.cutting = orders, cutting
        self._given: list[Batches] = []

    def train_dataloader(self) -> Batches:
        return self._batches("train", self.orders, self.cutting)

    def val_dataloader(self) -> Batches:
        return self._batches("validation", FILE_ORDER, Cutting())

    def release(self) -> None:
        """Let go of the rows. Lightning's objects refer to each other, and so live on for long."""
        for batches in self._given:
            vars(batches).clear()
        self.dataset = None

    def _batches(self, name: str, orders: Orders, cutting: Cutting) -> Batches:
        trainer, dataset = self.trainer, self.dataset
        assert trainer is not None and dataset is not None
        classes = len(dataset.preprocessing.classes.values)
        batches = replace(
            Batches.of(dataset.splits[name], classes, trainer.strategy.root_device),
            cutting=cutting,
            orders=orders,
            epoch=lambda: trainer.current_epoch,
            rank=trainer.global_rank,
            ranks=trainer.world_size,
        )
        self._given.append(batches)
        return batches
