"""Telling a spreadsheet's last row of totals from a row of data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

_COLUMNS_SUMMED, _FEWEST_ROWS = 8, 6


@dataclass
class Totals:
    """Takes a table's columns of numbers, batch by batch. A missing value is NaN."""

    rows: int = 0
    sums: Any = 0.0
    sizes: Any = 0.0  # The sums without signs.
    last: Any = 0.0

    def add(self, columns: list[np.ndarray]) -> "Totals":
        if columns and len(columns[0]):
            cells = np.stack(columns[:_COLUMNS_SUMMED])
            self.rows, self.last = self.rows + cells.shape[1], cells[:, -1].copy()
            cells[np.isnan(cells)] = 0
            self.sums, self.sizes = self.sums + cells.sum(1), self.sizes + abs(cells).sum(1)
        return self

    def is_last_row(self) -> bool:
        """Whether half of its numbers are the sums of those above, and unusually large."""
        if self.rows < _FEWEST_ROWS:
            return False
        is_sum = np.isclose(2 * self.last, self.sums, rtol=1e-4, atol=0)
        is_large = abs(self.last) > 2 * self.sizes / self.rows
        return 2 * (is_sum & is_large).sum() >= max(1, np.isfinite(self.last).sum())
