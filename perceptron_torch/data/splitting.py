"""A seeded, stratified split that keeps groups whole, and the rows of one part of it."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.data.preprocessing import Scaling
from perceptron_torch.inputs import rows


@dataclass
class Split:
    """Rows ready for a model. Those left on disk are picked out and scaled as they are read."""

    x: Tensor
    y: Tensor  # Class indices (rows,), or for several labels a row a bool matrix (rows, labels).
    source_rows: Tensor  # Where in its file each row is.
    pending: Scaling | None = None  # If set, `x` is the whole file, unscaled.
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
        checksum, given = 0, [each for each in (self.weights, self.groups) if each is not None]
        for tensor in chain(self._cells(), [self.y, self.source_rows], given):
            for part in rows.slabs(len(tensor), 8 * max(1, tensor[:1].numel())):
                content = tensor[part].contiguous().view(torch.uint8).numpy()
                checksum = zlib.crc32(content.data, checksum)
        return checksum

    def _cells(self) -> Iterable[Tensor]:
        x = self.x
        return (
            [x.crow_indices().long(), x.col_indices().long(), x.values()]
            if x.is_sparse_csr
            else [x]
        )


def hold_out(
    y: np.ndarray,
    groups: np.ndarray | None,
    index: np.ndarray,
    fraction: float,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Rows `index` as (kept, held out), in file order. Without groups, every class keeps a row."""
    if not 0 <= fraction < 1:
        raise ValueError(f"a fraction to hold out must be from 0 to below 1, not {fraction}")
    if fraction == 0:
        return index, index[:0]
    owners, counts, order = _by_class(y[index], None if groups is None else groups[index], random)
    # Rounding the running total keeps the overall fraction even with a few rows a class.
    totals = np.round(counts.cumsum() * fraction)
    if groups is None:
        quotas = np.minimum(np.diff(totals, prepend=0), counts - 1)
    else:  # Each of a few groups may have a rare class to itself, and yet one must be held out.
        quotas = np.diff(totals.clip(max=len(order) - 1), prepend=0)
    ends = np.repeat(counts.cumsum() - counts + quotas, counts)
    is_held = np.zeros(len(order), bool)
    is_held[order[np.arange(len(order)) < ends]] = True
    return index[~is_held[owners]], index[is_held[owners]]


def fold_numbers(
    y: np.ndarray, groups: np.ndarray | None, k: int, random: np.random.Generator
) -> np.ndarray:
    """Each row's fold. The rows or groups are dealt out in turn, class by class."""
    owners, _, order = _by_class(y, groups, random)
    if not 2 <= k <= len(order):
        units = "rows" if groups is None else "groups"
        raise ValueError(f"folds must be from 2 to the {len(order):,} {units}, not {k}")
    return (np.argsort(order) % k)[owners]


def _by_class(
    y: np.ndarray, groups: np.ndarray | None, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's group, each class's number of groups, and the groups shuffled within classes.

    Without groups each row is its own. A group, or a row of several labels, counts for its rarest.
    """
    if y.ndim == 2:
        by_rarity = np.argsort(y.sum(axis=0), kind="stable")
        y = np.where(y.any(axis=1), y[:, by_rarity].argmax(axis=1), y.shape[1])
    owners = np.arange(len(y))
    if groups is not None:
        by_rarity = np.lexsort((y, np.bincount(y)[y]))
        y = y[by_rarity[np.unique(groups[by_rarity], return_index=True)[1]]]
        owners = np.unique(groups, return_inverse=True)[1]
    shuffled = random.permutation(len(y))
    return owners, np.bincount(y), shuffled[np.argsort(y[shuffled], kind="stable")]
