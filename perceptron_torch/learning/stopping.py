"""When training ends."""

import math
from dataclasses import dataclass

CONVERGED, PLATEAU, EPOCH_LIMIT = "converged", "plateau", "epoch_limit"


@dataclass
class Stopping:
    """Counts the epochs, and watches a measure that should fall."""

    epochs: int = 0
    reason: str | None = None
    lowest: float = math.inf
    stale_epochs: int = 0  # Since the measure last fell.

    def skip(self, epochs: int) -> None:
        self.epochs += epochs
        self.stale_epochs += epochs

    def record(
        self, measure: float, patience: float, least_fall: float = 0.01, least_gain: float = 0
    ) -> None:
        """The measure must fall by the share `least_fall`, and by the amount `least_gain`."""
        if measure < min(self.lowest * (1 - least_fall), self.lowest - least_gain):
            self.lowest, self.stale_epochs = measure, 0
        if self.stale_epochs >= patience:
            self.reason = PLATEAU

    def restart(self) -> None:
        """Training goes on after it had stopped, perhaps on other rows."""
        self.reason, self.lowest, self.stale_epochs = None, math.inf, 0
