"""What a learner knows of its rows: from a survey of them all, or from a stream so far."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import Standardizer
from perceptron_torch.kernels.mixing import Ranks
from perceptron_torch.learning import scaling
from perceptron_torch.learning.scaling import CLIP, NO_ROWS, Moments, Part
from perceptron_torch.learning.states import prefixed, under

# A stream keeps its first rows, and measures them anew until they are enough to tell a wild cell.
_FIRST_ROWS, _FIRST_CELLS = 256, 1 << 19
_EARLY_ROWS = 4096  # All of these are measured.
_UNMEASURED = 8  # A long stream measures one batch in so many, which then stands for them all.


class Profile:
    """The features' scaling, and the weights of the classes.

    Args:
        shape: the units and the features.
        centres: whether the units have a bias, without which rows cannot be centred.
        like: a tensor of the weights' dtype and device.
        is_automatic: whether the margin or the rate is left to the features.
    """

    def __init__(
        self, shape: Sequence[int], centres: bool, like: Tensor, settings: Any, is_automatic: bool
    ) -> None:
        (self.units, self.features), self.centres = shape, centres
        self.like = rows.empty_like_weights(like.device, like.dtype)
        self.class_weight = settings.class_weight  # "balanced", or a dict by class index.
        self.standardizes = is_automatic if settings.standardize == "auto" else settings.standardize
        self.measures = is_automatic or self.standardizes
        self.longest = np.inf  # Standardised rows are scaled down to this squared length.
        self.is_surveyed = self.is_multi_label = False
        self.rows = self.stale_rows = 0  # All, and those since the latest measuring.
        self.first_rows: list[Tensor] = []
        self.moments = Moments(*np.zeros((3, self.features * self.measures)))
        self.standardizer: Standardizer | None = None
        self._weigh(np.zeros((2, max(2, self.units) + 1)))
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
        self._weigh(ranks.sum(totals[0]) / self.rows)
        self.is_surveyed = True
        self._renew_scaling()

    def observe(self, batch: Batch, memory: float = np.inf) -> None:
        """Take in a stream's next batch. The statistics stand for the latest `memory` rows."""
        count = len(batch)
        if self.rows and self.is_multi_label != (batch.classes() is None):
            raise ValueError("the targets must be a matrix of labels in every batch, or in none")
        remembered = min(self.rows, max(memory, self.first_rows_kept))
        latest, stale = self._weight_sums(batch) / count, self.stale_rows + count
        is_due = stale >= min(remembered / 4, _UNMEASURED * count) or self.rows < _EARLY_ROWS
        # A feature that has never varied may start to in any batch, at any size.
        if self.measures and (is_due or not self.moments.deviation.all()):
            self._observe_features(batch, stale / (remembered + count), forgets=self.rows > memory)
            self._renew_scaling()
        elif self.measures:
            rows.require_finite(batch.x, among=batch.order)
            self.stale_rows = stale
        share = count / (remembered + count)
        self._weigh(self.weight_moments + share * (latest - self.weight_moments))
        self.rows, self.is_multi_label = self.rows + count, batch.classes() is None

    def agree(self, ranks: Ranks) -> None:
        """Give the streams of all ranks the same profile."""
        if ranks.count == 1 or self.is_surveyed:
            return
        others = ranks.gather((self.moments, self.weight_moments))
        self.moments = others[0][0]
        for count, (moments, _) in enumerate(others[1:], 2):
            self.moments = self.moments.merged(moments, 1 / count)
        self._weigh(np.mean([weights for _, weights in others], axis=0))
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

    @cached_property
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
        arrays = prefixed("moments", self.moments.arrays())
        arrays["weight_moments"] = self.weight_moments
        state = {name: torch.tensor(a, dtype=self.like.dtype) for name, a in arrays.items()}
        state |= prefixed("standardizer", vars(self.standardizer) if self.standardizer else {})
        state |= prefixed("first_rows", dict(enumerate(self.first_rows)))
        return state | {name: getattr(self, name) for name in _PLAIN_STATE}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _PLAIN_STATE:
            setattr(self, name, state[name])
        self.moments = Moments(**{k: _on_host(v) for k, v in under("moments", state).items()})
        self._weigh(_on_host(state["weight_moments"]))
        self.first_rows = list(under("first_rows", state).values())
        standardizer = under("standardizer", state)
        self.standardizer = Standardizer(**standardizer) if standardizer else None

    def _observe_features(self, batch: Batch, share: float, forgets: bool) -> None:
        earlier = self.moments
        if self.rows < self.first_rows_kept:
            parts: list[Part | Batch] = [*map(Part, self.first_rows), batch]
            moments = scaling.measure(lambda: parts)
            goes_on = self.rows + len(batch) < self.first_rows_kept
            taken = [batch.gathered().x.to(self.like.dtype).cpu()] if goes_on else []
            self.first_rows = [rows.concatenated(self.first_rows + taken)] if goes_on else []
        else:
            spread = earlier.spread
            center = np.where(earlier.is_mostly_zero, 0, earlier.mean)
            reach = np.where(spread > 0, CLIP * spread, np.inf)
            latest = scaling.measure_clipped(batch, center, reach)
            # Forgetting a silent feature's deviation would magnify it hugely once it varies again.
            is_near = CLIP * abs(latest.mean - earlier.mean) < earlier.deviation
            is_silent = is_near & (latest.deviation == 0)
            moments = earlier.merged(latest, share * ~(is_silent & forgets))
        self.moments = Moments(*map(self._rounded, moments.arrays().values()))

    def _renew_scaling(self) -> None:
        """It also sets `row_length`, the mean ‖z‖² of the rows as training sees them, and
        `row_values`, the same counted in features of the usual size."""
        self.stale_rows, moments = 0, self.moments
        if not self.standardizes:
            self.row_length = float(_to_12_bits(moments.squares_about(0).sum()))
            self.row_values = float(self.features)
            return
        center, size = moments.center_and_size(self.centres)
        # A feature that varies only in its last bits is rounding noise, not to be magnified.
        is_noise = size < 16 * torch.finfo(self.like.dtype).eps * np.abs(center)
        size = np.where(is_noise, np.abs(center), size).clip(min=torch.finfo(self.like.dtype).tiny)
        self.row_values = float(
            _to_12_bits(max(1, (moments.squares_about(center) / size**2).sum()))
        )
        self.row_length = min(self.longest, self.row_values)
        shrinking = (self.row_length / self.row_values) ** 0.5
        scale = _to_12_bits(shrinking / size)
        steps = np.rint(center * scale * 4096) / 4096  # The centre is rounded too, unless constant.
        center = np.where(moments.deviation > 0, steps / scale, center)
        tensors = rows.converted(torch.from_numpy(np.stack([center, scale])), self.like)
        self.standardizer = Standardizer(tensors[0], tensors[1], CLIP * shrinking)

    def _weigh(self, moments: np.ndarray) -> None:
        """`moments` are the means of the row weight and of its square, with a column that counts
        only the rows of each class or label, and a last one for all."""
        self.weight_moments = self._rounded(moments)
        weight, square = self.weight_moments[:, -1]
        if self.class_weight is not None:
            table = self._class_weights()
            weight, square = (self.weight_moments[:, :-1] * [table, table**2]).sum(axis=1)
        self.mean_weight = float(weight) or 1.0  # Class weights included.
        # How many times fewer the rows count as, for being of unequal weight.
        self.weight_spread = float(square) / self.mean_weight**2 or 1.0
        vars(self).pop("prior", None)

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
        given = self.class_weight or {}
        return np.array([given.get(index, 1.0) for index in range(len(shares))], float)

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
    return np.ldexp(np.rint(mantissas * 4096), exponents - 12)


def _on_host(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy().astype(float)
