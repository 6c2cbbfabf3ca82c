"""Batches cut straight from a split's tensors, with no per-row work."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from lightning import LightningDataModule
from torch import Tensor

from perceptron_torch.data.dataset import Dataset
from perceptron_torch.data.splitting import Split
from perceptron_torch.inputs import rows
from perceptron_torch.kernels.cpu.shuffle import shuffled_orders

_BATCH_BYTES = (
    16 << 20
)  # Larger buffers are mapped afresh each time, which costs more than the copy.
_DISK_SHUFFLE_BYTES = 64 << 20
_DISK_BLOCK_BYTES = 128 << 10


class Batch(NamedTuple):
    """Rows that are already where they should be, and known to be finite."""

    x: Tensor
    y: Tensor
    order: Tensor | None = None  # The rows to visit; `None` is all, in turn.


class Batches:
    """One rank's share of a split. Every rank gets the same number of batches.

    Args:
        most_rows: the most rows that all ranks together get in a batch.
        epoch: says which epoch's shuffle to use; `None` keeps the file's order.
        equal_shares: repeat a few rows so that each rank's batch has the same length.
    """

    def __init__(
        self,
        split: Split,
        device: torch.device,
        most_rows: int | None = None,
        seed: int = 0,
        epoch: Callable[[], int] | None = None,
        rank: int = 0,
        ranks: int = 1,
        equal_shares: bool = False,
    ) -> None:
        is_resident = split.pending is None and rows.fits_on(split.x, device)
        if is_resident:
            split = Split(split.x.to(device), split.y.to(device), split.source_rows)
        self.split, self.device, self.seed, self.epoch = split, device, seed, epoch
        self.rank, self.ranks, self.equal_shares = rank, ranks, equal_shares
        # The rule takes resident rows whole and uncopied, with an order to visit them in.
        self.is_whole = is_resident and ranks == 1 and most_rows is None
        limit = min(max(ranks, _BATCH_BYTES // rows.row_bytes(split.x)), most_rows or len(split))
        self.count = (
            1 if self.is_whole else max(1, min(-(-len(split) // limit), len(split) // ranks))
        )

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch]:
        split, order = self.split, self._order()
        if self.is_whole:
            yield Batch(split.x, split.y, None if order is None else rows.send(order, self.device))
            return
        order = torch.arange(len(split)) if order is None else order
        for part in rows.send(order, split.y.device).tensor_split(self.count):
            if self.equal_shares:
                part = torch.cat([part, part[: -len(part) % self.ranks]])
            part = part[self.rank :: self.ranks]
            yield Batch(
                rows.send(split.take(part), self.device), rows.send(split.y[part], self.device)
            )

    def _order(self) -> Tensor | None:
        if self.epoch is None:
            return None
        count, epoch = len(self.split), self.epoch()
        if self.split.pending is None:
            return shuffled_orders(count, self.seed, epoch)
        # From disk: blocks in a random order, then rows shuffled among some hundreds of blocks.
        # That reads in long runs, and still mixes the classes of a sorted file.
        size = rows.row_bytes(self.split.x)
        block = max(1, min(_DISK_BLOCK_BYTES // size, count // 512))
        starts = shuffled_orders(-(-count // block), self.seed, epoch) * block
        order = (starts[:, None] + torch.arange(block)).flatten()
        groups = order[order < count].tensor_split(-(-count * size // _DISK_SHUFFLE_BYTES))
        return torch.cat(
            [
                group[shuffled_orders(len(group), self.seed + 1 + i, epoch)]
                for i, group in enumerate(groups)
            ]
        )


class SplitData(LightningDataModule):
    """A dataset's training and validation rows, for `Trainer.fit`."""

    def __init__(
        self, dataset: Dataset, seed: int, shuffle: bool, most_rows: int | None, is_rule: bool
    ) -> None:
        super().__init__()
        self.dataset, self.seed, self.shuffle = dataset, seed, shuffle
        self.most_rows, self.is_rule = most_rows, is_rule

    def train_dataloader(self) -> Batches:
        trainer = self.trainer
        assert trainer is not None
        epoch = (lambda: trainer.current_epoch) if self.shuffle else None
        options: dict[str, Any] = {
            "seed": self.seed,
            "epoch": epoch,
            "equal_shares": not self.is_rule,
        }
        return self._batches(self.dataset.train, self.most_rows, **options)

    def val_dataloader(self) -> Batches:
        scores_that_fit = _BATCH_BYTES // 4 // len(self.dataset.preprocessing.classes.values)
        split = self.dataset.validation
        return self._batches(split, None if len(split) < scores_that_fit else scores_that_fit)

    def _batches(self, split: Split, most_rows: int | None, **options: Any) -> Batches:
        assert self.trainer is not None
        device, ranks = self.trainer.strategy.root_device, self.trainer.world_size
        return Batches(
            split, device, most_rows, rank=self.trainer.global_rank, ranks=ranks, **options
        )
