"""What a learner knows of its rows: from a survey of them all, or from a stream so far."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import Standardizer
from perceptron_torch.learning import scaling
from perceptron_torch.learning.ranks import Ranks
from perceptron_torch.learning.scaling import CLIP, FAR, NO_ROWS, Moments, Part
from perceptron_torch.learning.states import prefixed, under

# A stream keeps its first rows, and measures them anew until they are enough to tell a wild cell.
_FIRST_ROWS, _FIRST_CELLS = 256, 1 << 19
_STALE_SHARE = 1 / 16  # A stream's scaling is renewed once this share of its rows is newer.


@dataclass(eq=False)
class Profile:
    """The features' scaling, and the weights of the classes."""

    units: int
    features: int
    like: Tensor  # An empty tensor of the weights' dtype and device.
    class_weight: Any = None  # "balanced", or a dict by class index.
    measures: bool = True  # False if the settings leave nothing to the features.
    standardizes: bool = True
    centres: bool = True  # Only units with a bias can.
    longest: float = np.inf  # Standardised rows are scaled down to this squared length.

    is_surveyed: bool = False
    is_multi_label: bool = False
    rows: int = 0
    stale_rows: int = 0  # Measured since the scaling was renewed.
    first_rows: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.moments = Moments(*np.zeros((3, self.features if self.measures else 0)))
        # The mean over all rows of the row weight and of its square, counting only each class's
        # rows. With several labels a row, the last column counts all rows.
        self.weight_moments = np.zeros((2, max(2, self.units) + 1))
        self.standardizer: Standardizer | None = None
        self.row_length = 0.0  # The mean ‖z‖² of the rows as training sees them.
        self.row_values = 1.0  # The same, counted in features of the usual size.
        self._renew_scaling()

    @property
    def first_rows_kept(self) -> int:
        return max(1, min(_FIRST_ROWS, _FIRST_CELLS // self.features))

    def survey(self, read: Callable[[], Iterable[Batch]], ranks: Ranks) -> None:
        """Measure all the rows. Their number and size do not depend on how they are batched."""
        totals: list[np.ndarray] = []

        def read_and_count() -> Iterator[Batch]:
            totals.clear()
            self.rows = 0
            for batch in read():
                totals[:] = [sum(totals, self._weight_sums(batch))]
                self.rows, self.is_multi_label = self.rows + len(batch), batch.classes() is None
                yield batch

        if self.measures:
            self.moments = scaling.measure(read_and_count, ranks)
        else:
            sum(1 for _ in read_and_count())
        self.rows = ranks.sum(self.rows)
        if self.rows == 0:
            raise ValueError(NO_ROWS)
        self.weight_moments = self._rounded(ranks.sum(totals[0]) / self.rows)
        self.is_surveyed = True
        self._renew_scaling()

    def observe(self, batch: Batch, memory: float = np.inf) -> None:
        """Take in a stream's next batch. The statistics stand for the latest `memory` rows."""
        count = len(batch)
        if self.rows and self.is_multi_label != (batch.classes() is None):
            raise ValueError("the targets must be a matrix of labels in every batch, or in none")
        share = count / (min(self.rows, max(memory, self.first_rows_kept)) + count)
        latest, is_new = self._weight_sums(batch) / count, True
        if self.measures:
            is_new = self._observe_features(batch, share, forgets=self.rows > memory)
        self.weight_moments += share * (latest - self.weight_moments)
        self.weight_moments = self._rounded(self.weight_moments)
        self.is_multi_label = batch.classes() is None
        self.rows, self.stale_rows = self.rows + count, self.stale_rows + count
        if is_new or self.stale_rows >= _STALE_SHARE * min(self.rows, memory):
            self._renew_scaling()

    def agree(self, ranks: Ranks) -> None:
        """Give the streams of all ranks the same profile."""
        if ranks.count == 1 or self.is_surveyed:
            return
        others = ranks.gather((self.moments, self.weight_moments))
        shares = enumerate((moments for moments, _ in others[1:]), 2)
        self.moments = reduce(lambda m, new: m.merged(new[1], 1 / new[0]), shares, others[0][0])
        self.weight_moments = np.mean([weights for _, weights in others], axis=0)
        self._renew_scaling()

    def weighted(self, batch: Batch) -> Batch:
        """With the classes' weights multiplied into the row weights."""
        if self.class_weight is None:
            return batch
        classes = batch.classes()
        if classes is None:
            raise ValueError("class_weight needs one class for each row, not a matrix of labels")
        table = torch.from_numpy(self._class_weights()).to(self.like.dtype).to(classes.device)
        weights, given = table[classes.long()], batch.row_weights
        return replace(batch, row_weights=weights if given is None else weights * given)

    def present(self, batch: Batch) -> Batch:
        """Without the rows whose class has a weight of 0."""
        if not isinstance(self.class_weight, dict) or all(self.class_weight.values()):
            return batch
        return batch.only(self.weighted(batch).row_weights != 0)  # type: ignore[arg-type]

    def looks_sorted(self, batch: Batch) -> bool:
        """Whether the batch is all of one class, which shuffled rows would hardly ever be."""
        classes, shares = batch.visited(batch.classes()), self.weight_moments[0]
        if classes is None or len(batch) < 16 or self.rows == 0 or (classes != classes[0]).any():
            return False
        return bool((shares[classes[0]] / shares[-1]) ** len(batch) < 1e-9)

    def row_weight(self) -> tuple[float, float]:
        """The mean weight, class weights included, and the mean square of the weights over it.

        The second is 1 for equal weights, and says how many times fewer the rows count as.
        """
        weights, squares = self.weight_moments[:, -1]
        if self.class_weight is not None:
            table = self._class_weights()
            weights, squares = (self.weight_moments[:, :-1] * [table, table**2]).sum(axis=1)
        return (float(weights), float(squares / weights**2)) if weights else (1.0, 1.0)

    def prior(self) -> np.ndarray:
        """The scores (units,) that say only how frequent each class or label is."""
        totals, whole = self.weight_moments[0, :-1], self.weight_moments[0, -1] or 1.0
        # A class without rows counts as half a row.
        totals = totals.clip(min=whole / (2 + 2 * self.rows))
        if self.is_multi_label:
            return np.log(totals / (whole - totals).clip(min=totals.min()))
        logs = np.log((totals * self._class_weights()).clip(min=totals.min() * 1e-6))
        return logs[1:] - logs[0] if self.units == 1 else logs - logs.mean()

    def state_dict(self) -> dict[str, Any]:
        arrays = prefixed("moments", self.moments.arrays()) | {
            "weight_moments": self.weight_moments
        }
        state = {name: torch.tensor(a, dtype=self.like.dtype) for name, a in arrays.items()}
        state |= prefixed("standardizer", vars(self.standardizer) if self.standardizer else {})
        state |= prefixed("first_rows", dict(enumerate(self.first_rows)))
        return state | {name: getattr(self, name) for name in _PLAIN_STATE}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _PLAIN_STATE:
            setattr(self, name, state[name])
        self.moments = Moments(**{k: _on_host(v) for k, v in under("moments", state).items()})
        self.weight_moments = _on_host(state["weight_moments"])
        self.first_rows = list(under("first_rows", state).values())
        standardizer = under("standardizer", state)
        self.standardizer = Standardizer(**standardizer) if standardizer else None

    def _observe_features(self, batch: Batch, share: float, forgets: bool) -> bool:
        """Returns whether the scaling is out of date at once."""
        earlier = self.moments
        if is_early := self.rows < self.first_rows_kept:
            parts: list[Part | Batch] = [*map(Part, self.first_rows), batch]
            moments = scaling.measure(lambda: parts)
            goes_on = self.rows + len(batch) < self.first_rows_kept
            taken = [batch.gathered().x.to(self.like.dtype).cpu()] if goes_on else []
            self.first_rows = [rows.concatenated(self.first_rows + taken)] if goes_on else []
        else:
            spread = earlier.spread
            center = np.where(earlier.is_mostly_zero, 0, earlier.mean)
            reach = np.where(spread > 0, FAR * spread, np.inf)
            latest = scaling.measure_clipped(batch, center, reach)
            # Forgetting a silent feature's deviation would magnify it hugely once it varies again.
            is_silent = (latest.deviation == 0) & (
                8 * abs(latest.mean - earlier.mean) < earlier.deviation
            )
            moments = earlier.merged(latest, share * ~(is_silent & forgets))
        self.moments = Moments(*map(self._rounded, moments.arrays().values()))
        return is_early or np.count_nonzero(moments.deviation) > np.count_nonzero(earlier.deviation)

    def _renew_scaling(self) -> None:
        self.stale_rows, moments = 0, self.moments
        if not self.standardizes:
            self.row_length = _to_12_bits(moments.squares_about(0).sum())
            self.row_values = float(self.features)
            return
        center, size = moments.center_and_size(self.centres)
        # A feature that varies only in its last bits is rounding noise, not to be magnified.
        is_noise = size < 16 * torch.finfo(self.like.dtype).eps * np.abs(center)
        size = np.where(is_noise, np.abs(center), size).clip(min=torch.finfo(self.like.dtype).tiny)
        self.row_values = max(1.0, _to_12_bits((moments.squares_about(center) / size**2).sum()))
        shrinking = _to_12_bits(min(1.0, self.longest / self.row_values) ** 0.5)
        self.row_length = _to_12_bits(self.row_values * shrinking**2)
        scale = _to_12_bits(shrinking / size)
        center = np.where(
            moments.deviation > 0, np.round(center * scale * 4096) / 4096 / scale, center
        )
        tensors = (
            torch.from_numpy(a).to(self.like.dtype).to(self.like.device) for a in (center, scale)
        )
        self.standardizer = Standardizer(next(tensors), next(tensors), CLIP * shrinking)

    def _weight_sums(self, batch: Batch) -> np.ndarray:
        weights, classes = batch.visited(batch.row_weights), batch.classes()
        columns = self.weight_moments.shape[1]
        sums = []
        for power in [None] if weights is None else [weights.astype(float) ** p for p in (1, 2)]:
            if classes is None:
                has_label = batch.visited(batch.targets) > 0
                by_class = (has_label if power is None else has_label * power[:, None]).sum(axis=0)
            else:
                by_class = np.bincount(batch.visited(classes), power, columns - 1)
            sums.append(np.append(by_class, len(batch) if power is None else power.sum()))
        return np.array([sums[0], sums[-1]], float)

    def _class_weights(self) -> np.ndarray:
        shares = self.weight_moments[0, :-1]
        if self.class_weight == "balanced":
            return np.where(shares > 0, shares.mean() / shares.clip(min=1e-300), 1)
        return np.array(
            [(self.class_weight or {}).get(at, 1.0) for at in range(len(shares))], float
        )

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        """As a state stores them, so that training goes on the same after a pause."""
        return values if self.like.element_size() == 8 else values.astype(np.float32).astype(float)


_PLAIN_STATE = (
    *("measures", "standardizes", "is_surveyed", "is_multi_label"),
    *("rows", "stale_rows", "row_length", "row_values"),
)


def _to_12_bits(values: Any) -> Any:
    """Rounded, so that the order in which the rows were summed leaves no trace."""
    mantissas, exponents = np.frexp(values)
    rounded = np.ldexp(np.round(mantissas * 4096) / 4096, exponents)
    return rounded if np.ndim(values) else float(rounded)


def _on_host(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy().astype(float)
