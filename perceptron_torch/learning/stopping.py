"""When training ends."""

import math
from dataclasses import dataclass

CONVERGED, PLATEAU, EPOCH_LIMIT = "converged", "plateau", "epoch_limit"

# Relative, so that stopping does not depend on the features' scale or the number of rows.
_LEAST_RELATIVE_FALL = 0.01


@dataclass
class Stopping:
    """Counts the epochs, and watches a measure that should fall."""

    epochs: int = 0
    reason: str | None = None
    lowest: float = math.inf
    stale_epochs: int = 0  # Since the measure last fell.

    def record(self, measure: float, patience: int | None) -> None:
        """End an epoch that is judged by its updates or its loss."""
        self.epochs += 1
        self.stale_epochs += 1
        if measure < self.lowest * (1 - _LEAST_RELATIVE_FALL):
            self.lowest, self.stale_epochs = measure, 0
        if patience is not None and self.stale_epochs >= patience:
            self.reason = PLATEAU

    def skip(self, epochs: int) -> None:
        """End epochs that are not judged yet."""
        self.epochs += epochs
        self.stale_epochs += epochs

    def review(self, error_rate: float, least_fall: float) -> None:
        """Judge the epochs since the last review by the error rate that they led to."""
        if error_rate < self.lowest - least_fall:
            self.lowest, self.stale_epochs = error_rate, 0
        else:
            self.reason = PLATEAU

    def restart(self) -> None:
        """Training goes on after it had stopped, perhaps on other rows."""
        self.reason, self.lowest, self.stale_epochs = None, math.inf, 0


def automatic_patience(rows: float) -> int:
    """A few rows give too noisy a count to judge in five epochs."""
    return max(5, math.ceil(5000 / rows))
