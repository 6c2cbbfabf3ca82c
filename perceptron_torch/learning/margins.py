"""The length of a typical row, and the margin that `margin="auto"` makes of it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.learning.survey import take_survey

_LONGEST_PER_MEDIAN = 4


@dataclass(frozen=True)
class Lengths:
    """Squared lengths ‖x‖²."""

    typical: float  # The mean, with each row counted as `longest` at most.
    longest: float  # A row longer than this probably has a wild cell.

    @classmethod
    def of(cls, slabs: Iterable[Tensor], earlier: Self | None = None) -> Self:
        lengths = torch.cat(list(map(rows.squared_lengths, slabs))).cpu().numpy().astype(np.float64)
        filled = np.sort(lengths[lengths != 0])
        longest = _LONGEST_PER_MEDIAN * filled[(len(filled) - 1) // 2] if len(filled) else 1.0
        if earlier is not None and earlier.typical > 0 and len(lengths) < 3:
            longest = min(longest, 16 * earlier.longest)  # Too few rows to outvote a wild one.
        # Rounded, so that the order in which the squares were summed leaves no trace.
        typical, longest = (float(f"{v:.3g}") for v in (lengths.clip(max=longest).mean(), longest))
        return cls(typical, longest)

    def merged(self, later: Self, share: float) -> Self:
        return type(self)(
            typical=self.typical + share * (later.typical - self.typical),
            longest=self.longest + share * (later.longest - self.longest),
        )


@dataclass(frozen=True)
class RunningMargin:
    """The automatic margin for rows that come a batch at a time, and are taken as they are."""

    rows: int = 0
    typical_length: float = 0.0
    mean_row_weight: float = 1.0

    def after(self, batch: Batch, dtype: torch.dtype) -> Self:
        if len(batch) == 0:
            return self
        survey = take_survey([batch])
        length = Lengths.of([survey.sample.x.to(dtype)]).typical
        if not math.isfinite(length):
            return self  # Training goes on to name the row.
        count, weight = self.rows + survey.rows, survey.total_weight / survey.rows
        share = share_of_latest(survey.rows, count)
        return type(self)(
            rows=count,
            typical_length=self.typical_length + share * (length - self.typical_length),
            mean_row_weight=self.mean_row_weight + share * (weight - self.mean_row_weight),
        )

    def for_unit_lr(self, features: int) -> float:
        margin = automatic_margin(self.typical_length, features, max(1, self.rows))
        return self.mean_row_weight * margin


def automatic_margin(typical_length: float, values_in_a_row: float, count: float) -> float:
    """The margin for `lr` = 1, on `count` rows.

    One update adds `2 · lr · ‖x‖²` to its own row's score, and the margin is one to four of
    those. A wider margin generalises better but takes more epochs to reach, so it is widest
    where overfitting threatens: with many features, and with few rows for them.
    """
    many_features = min(2.0, max(1.0, values_in_a_row**0.5 / 4))
    few_rows = min(2.0, max(1.0, 8 * values_in_a_row / count))
    return many_features * few_rows * 2 * typical_length


def share_of_latest(latest: float, total: float) -> float:
    """A batch's share in running statistics. It is doubled, so that a poor start fades quickly."""
    return min(1.0, 2 * latest / (total + latest))
