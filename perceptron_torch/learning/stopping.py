"""When to stop and which weights to keep, for the estimator and the Lightning module alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from torch import Tensor

CONVERGED, PLATEAU, EPOCH_LIMIT = "converged", "plateau", "epoch_limit"

# Relative, so that stopping does not depend on the features' scale or the number of rows.
MIN_IMPROVEMENT = 0.01


@dataclass
class Stopping:
    """Watches the epochs. All fields are plain values or tensors, so a checkpoint can hold them."""

    keep: str
    patience: int | None
    epochs: int = 0
    reason: str | None = None
    lowest: float = math.inf
    stale_epochs: int = 0
    pocket: list[Tensor] | None = None
    pocket_errors: float = math.inf

    def __post_init__(self) -> None:
        if self.keep not in ("average", "last", "best"):
            raise ValueError(f"keep must be 'average', 'last' or 'best', not {self.keep!r}")
        if self.patience is not None:
            require_count("patience", self.patience)

    def record(self, measure: float, converged: bool) -> None:
        """End an epoch. `measure` is what should fall: its mistakes, or its loss."""
        self.epochs += 1
        self.stale_epochs += 1
        if measure < self.lowest * (1 - MIN_IMPROVEMENT):
            self.lowest, self.stale_epochs = measure, 0
        if converged:
            self.reason = CONVERGED
        elif self.patience is not None and self.stale_epochs >= self.patience:
            self.reason = PLATEAU

    def record_updates(self, counts: list[int]) -> int:
        """End several epochs of the rule. Returns how many there were up to the first clean one."""
        counts = counts[: counts.index(0) + 1] if 0 in counts else counts
        watched = counts[-1:] if self.patience is None else counts
        self.epochs += len(counts) - len(watched)
        for updates in watched:
            self.record(updates, converged=updates == 0)
        return len(counts)

    def epochs_until_decision(self) -> float:
        """How many epochs can run unwatched. Convergence needs no watch: it changes nothing."""
        if self.keep == "best":
            return 1
        return math.inf if self.patience is None else max(1, self.patience - self.stale_epochs)

    def offer(self, weights: Sequence[Tensor], errors: float) -> None:
        """Pocket `weights` if none so far made fewer training errors."""
        if errors <= self.pocket_errors:
            self.pocket = [tensor.detach().to("cpu", copy=True) for tensor in weights]
            self.pocket_errors = errors

    def wants_average(self) -> bool:
        """Weights that separate the rows are kept, whatever `keep` says."""
        return self.keep == "average" and self.reason != CONVERGED

    def last_or_pocket(self, last: Sequence[Tensor]) -> Sequence[Tensor]:
        return last if self.pocket is None or self.reason == CONVERGED else self.pocket


def patience_for(patience: Any, rows: float) -> int | None:
    """What "auto" stands for. A few rows give too noisy a count to judge in five epochs."""
    return max(5, math.ceil(5000 / rows)) if patience == "auto" else patience


def require_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}")
