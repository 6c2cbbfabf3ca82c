"""The one scaler: each feature's centre and size, such that units and wild cells do not matter.

    moments = measure(lambda: [Part(x, row_numbers)])
    center, size = moments.center_and_size()  # Standardised rows are (x - center) / size.

It goes by the values alone, so a matrix gets one scaling whether it is stored dense or sparse.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels.mixing import Ranks
from perceptron_torch.kernels.sums import Sums, Window, column_sums

CLIP = 8  # In sizes. A cell that is farther from its feature's centre may be wild.
_WILD_SHRINKING = 10  # Far cells are wild if the size is this much smaller without them.
_MOST_PASSES = 4  # A wild cell can hide a lesser one.

# Scaled singly, the columns of rare words or categories would outweigh the common ones.
_MOSTLY_ZERO = 0.2  # The share of filled rows below which a column takes the common scale.
_RARE = 0.05
_COMMON_LENGTH = 64  # Together those columns count as this many features at most.

NO_ROWS = "there are no rows to train on: every row has a weight of zero, or the target -100"


class Part(NamedTuple):
    """The rows `x[order]`, dense or CSR."""

    x: Tensor
    order: Tensor | None = None


@dataclass(frozen=True)
class Moments:
    """Of the cells that are not wild. All are (features,)."""

    filled: np.ndarray  # The share that is not 0.
    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def of(cls, sums: Sums, origin: np.ndarray) -> Self:
        cells = sums.cells.clip(min=1)
        offset = sums.offsets / cells
        variance = (sums.squares / cells - offset**2).clip(min=0) * (sums.highest > sums.lowest)
        return cls(sums.filled / cells, origin + offset, np.sqrt(variance))

    def arrays(self) -> dict[str, np.ndarray]:
        return {"filled": self.filled, "mean": self.mean, "deviation": self.deviation}

    def merged(self, later: Self, share: float | np.ndarray) -> Self:
        """Of a mixture in which `later` makes up `share` of the rows."""
        moved = later.mean - self.mean
        within = (1 - share) * self.deviation**2 + share * later.deviation**2
        return type(self)(
            filled=self.filled + share * (later.filled - self.filled),
            mean=self.mean + share * moved,
            deviation=np.sqrt(within + share * (1 - share) * moved**2),
        )

    @cached_property
    def is_mostly_zero(self) -> np.ndarray:
        """Among rare words a frequent one is no different, unless nearly every row has it."""
        are_most_rare = 2 * np.count_nonzero(self.filled < _RARE) > len(self.filled)
        return self.filled < (1 - _RARE if are_most_rare else _MOSTLY_ZERO)

    @cached_property
    def spread(self) -> np.ndarray:
        """The deviation or, in a mostly-zero column, the typical size of a filled cell."""
        typical = np.sqrt(self.squares_about(0) / self.filled.clip(min=1e-30))
        return np.where(self.is_mostly_zero, typical, self.deviation)

    def squares_about(self, center: np.ndarray | float) -> np.ndarray:
        return self.deviation**2 + (self.mean - center) ** 2

    def center_and_size(self, centres: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Mostly-zero columns are not centred, so sparse rows stay sparse."""
        center = np.where(self.is_mostly_zero | (not centres), 0, self.mean)
        size = np.sqrt(self.squares_about(center))
        is_seen = self.is_mostly_zero & (size > 0)
        if is_seen.any():
            typical = self.spread
            usual = np.median(typical[is_seen])
            # A column of a quite different size is in other units, and keeps its own.
            is_foreign = is_seen & ((typical > CLIP * usual) | (typical < usual / CLIP))
            typical = np.where(is_foreign, typical, usual)
            length = np.square(size / typical)[is_seen].sum()
            gain = min(CLIP / 2, np.sqrt(min(is_seen.sum(), _COMMON_LENGTH) / length))
            size = np.where(self.is_mostly_zero, typical / gain, size)
        return center, np.where(size > 0, size, np.where(center != 0, np.abs(center), 1))


def measure(read: Callable[[], Iterable[Part | Batch]], ranks: Ranks | None = None) -> Moments:
    """From all the rows that `read` gives. It is called again only if some cells are far out.

    A cell that is not finite is an error that names it.
    """
    ranks = ranks or Ranks()
    sums, window = _sums_of(read(), None, ranks)
    moments = Moments.of(sums, window.origin)
    is_open = np.ones(len(window.origin), bool)
    for _ in range(_MOST_PASSES - 1):
        spread, center = moments.spread, np.where(moments.is_mostly_zero, 0, moments.mean)
        # Among n cells, none can be more than √n deviations out.
        cells = np.where(moments.is_mostly_zero, sums.filled, sums.cells)
        reach = spread * (np.sqrt(cells) / 2).clip(2, CLIP)
        is_open &= (sums.lowest < center - reach) | (sums.highest > center + reach)
        is_open &= spread > 0
        if not is_open.any():
            break
        window = Window(window.origin, center - reach, center + reach, clips=False)
        sums = _sums_of(read(), window, ranks)[0]
        tamed = Moments.of(sums, window.origin)
        is_open &= (tamed.deviation > 0) & (tamed.spread < spread / _WILD_SHRINKING)
        pairs = zip(tamed.arrays().values(), moments.arrays().values(), strict=True)
        moments = Moments(*(np.where(is_open, new, old) for new, old in pairs))
    return moments


def measure_clipped(part: Part | Batch, center: np.ndarray, reach: np.ndarray) -> Moments:
    """With each cell brought to within `reach` of the `center`."""
    window = Window(center, center - reach, center + reach, clips=True)
    return Moments.of(_sums_of([part], window, Ranks())[0], center)


def _sums_of(
    parts: Iterable[Part | Batch], window: Window | None, ranks: Ranks
) -> tuple[Sums, Window]:
    total = None
    for part in parts:
        if part.order is not None and len(part.order) == 0:
            continue
        if window is None:
            origin = ranks.gather(_usual_row(part))[0]
            window = Window(origin, origin - np.inf, origin + np.inf, clips=True)
        sums = column_sums(part.x, part.order, window)
        if not np.isfinite(sums.squares).all():
            rows.require_finite(part.x, among=part.order)
            raise ValueError("the features' squares overflowed: scale the features down")
        total = sums if total is None else total.plus(sums)
    if total is None or window is None:
        raise ValueError(NO_ROWS)
    return reduce(Sums.plus, ranks.gather(total)), window


def _usual_row(part: Part | Batch) -> np.ndarray:
    """The median of the first three rows, which one wild cell cannot move."""
    first = rows.take(part.x, slice(3) if part.order is None else part.order[:3])
    cells = first.to_dense().cpu().to(torch.float64).numpy()
    one, two, three = cells[np.arange(3) % len(cells)]
    median = np.maximum(np.minimum(one, two), np.minimum(np.maximum(one, two), three))
    return np.where(np.isfinite(median), median, 0)
