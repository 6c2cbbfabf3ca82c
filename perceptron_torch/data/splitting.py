"""A seeded, stratified split, and the rows of one part of it."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.data.scaling import Scaling
from perceptron_torch.inputs import rows

_MOST_CELLS_SUMMED_DENSE = 1 << 27


@dataclass
class Split:
    """Rows ready for a model. Those left on disk are picked out and scaled as they are read."""

    x: Tensor
    y: Tensor  # Class indices (rows,), or for several labels a row a bool matrix (rows, labels).
    source_rows: Tensor  # Where in its file each row is.
    pending: Scaling | None = None  # If set, `x` is the whole file, unscaled.
    is_table: bool = False
    weights: Tensor | None = None  # float32 (rows,)
    groups: Tensor | None = None  # int64 (rows,). Rows of one group belong together.

    def __len__(self) -> int:
        return len(self.y)

    def take(self, index: Tensor | slice) -> Tensor:
        if self.pending is None:
            return rows.take(self.x, index)
        return self.pending.apply(self.x, self.source_rows[index])

    def slabs(self, width: int = 0) -> Iterator[Tensor]:
        size = rows.row_bytes(self.x) + 8 * width
        return map(self.take, rows.slabs(len(self), size, rows.cached_budget(size)))

    def checksum(self) -> int:
        x = self.x
        parts: Iterable[Tensor] = [x]
        if x.is_sparse_csr:
            parts = [x.crow_indices().long(), x.col_indices().long(), x.values()]
        # Version 1 runs held every table dense, and resume only if the sum is still the same.
        if self.is_table and x.is_sparse_csr and x.numel() <= _MOST_CELLS_SUMMED_DENSE:
            parts = (rows.take(x, p).to_dense() for p in rows.slabs(len(self), 4 * x.shape[1]))
        checksum = 0
        given = [tensor for tensor in (self.weights, self.groups) if tensor is not None]
        for tensor in chain(parts, [self.y, self.source_rows], given):
            for part in rows.slabs(len(tensor), 8 * max(1, tensor[:1].numel())):
                checksum = zlib.crc32(
                    tensor[part].contiguous().view(torch.uint8).numpy().data, checksum
                )
        return checksum


def hold_out(
    y: np.ndarray, index: np.ndarray, fraction: float, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Rows `index` as (kept, held out), in file order. Every class keeps a row."""
    if not 0 <= fraction < 1:
        raise ValueError(f"a fraction to hold out must be from 0 to below 1, not {fraction}")
    if fraction == 0:
        return index, index[:0]
    labels = y[index]
    counts = np.bincount(labels)
    shuffled = random.permutation(len(index))
    keys = labels[shuffled].astype(np.min_scalar_type(len(counts)))  # Narrow keys sort by radix.
    by_class = shuffled[np.argsort(keys, kind="stable")]
    # Rounding the running total keeps the overall fraction even with a few rows a class.
    quotas = np.minimum(np.diff(np.round(counts.cumsum() * fraction), prepend=0), counts - 1)
    ends = np.repeat(counts.cumsum() - counts + quotas, counts)
    is_held = np.zeros(len(index), bool)
    is_held[by_class[np.arange(len(index)) < ends]] = True
    return index[~is_held], index[is_held]


def fold_numbers(y: np.ndarray, k: int, random: np.random.Generator) -> np.ndarray:
    """Each row's fold. The rows are dealt out in turn, class by class."""
    shuffled, folds = random.permutation(len(y)), np.empty(len(y), np.int64)
    folds[shuffled[np.argsort(y[shuffled], kind="stable")]] = np.arange(len(y)) % k
    return folds
