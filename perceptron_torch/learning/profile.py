"""What a learner knows about its rows: from one survey of all, or from a stream so far."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import Standardizer
from perceptron_torch.learning.margins import Lengths, share_of_latest
from perceptron_torch.learning.ranks import Ranks
from perceptron_torch.learning.states import moved, prefixed, under
from perceptron_torch.learning.statistics import Statistics, thinned
from perceptron_torch.learning.survey import Survey, required_classes, take_survey

# A stream's first rows are all measured. After those, small batches are measured now and then.
_FIRST_ROWS, _MOST_ROWS_SKIPPED, _MOST_BATCHES_SKIPPED = 2048, 8192, 32
_SLAB_BYTES = 256 << 10
_LATEST_ROWS = 192  # Features that are being learned shift within a few batches.
_PLAIN_STATE = (
    "standardizes",
    "measures_rows",
    "is_surveyed",
    "rows",
    "measured",
    "skipped",
    "mean_row_weight",
    "weight_spread",
)


@dataclass
class Profile:
    units: int
    like: Tensor  # An empty tensor of the weights' dtype and device.
    standardizes: bool
    measures_rows: bool  # False if the settings leave nothing to the features.
    centres: bool  # Only units with a bias can.
    most_values: float = math.inf  # See `Statistics.standardizer`.
    follows_change: bool = False  # A stream's statistics are then those of its latest rows.

    is_surveyed: bool = False
    rows: int = 0
    measured: int = 0
    skipped: int = 0
    mean_row_weight: float = 1.0  # Class weights included.
    weight_spread: float = 1.0  # The mean squared row weight, once their mean is 1.
    class_shares: Tensor | None = None
    lengths: Lengths | None = None
    statistics: Statistics | None = None
    standardizer: Standardizer | None = None

    def survey(self, batches: Iterable[Batch], class_weight: Any, ranks: Ranks) -> Batch:
        """Measure all the rows, unless that has been done. Returns a sample of them."""
        survey = self._take_survey(batches, class_weight)
        if not self.is_surveyed and self.measured == 0:
            self._absorb(survey, batches, class_weight)
            self.rows = ranks.sum(survey.rows)
            self.agree(ranks)
        self.is_surveyed = True
        return survey.sample

    def is_due(self, count: int) -> bool:
        """Count a stream's next batch, and say whether to `observe` it."""
        self.rows += 0 if self.is_surveyed else count
        self.skipped += count
        # Sparse rows keep bringing new features, and the next batch may hold a rare class.
        never_skips = self.follows_change or self.class_shares is not None or self.keeps_zeros
        limit = min(_MOST_ROWS_SKIPPED, _MOST_BATCHES_SKIPPED * count)
        return never_skips or self.measured < _FIRST_ROWS or self.skipped >= limit

    def observe(self, batch: Batch, class_weight: Any) -> Batch:
        """Bring the running statistics up to date. Returns a sample of the batch."""
        survey = self._take_survey([batch], class_weight)
        if not self.is_surveyed:
            self._absorb(survey, [batch], class_weight)
        self.skipped = 0
        return survey.sample

    def agree(self, ranks: Ranks) -> None:
        """Give every rank the same profile, that of all their rows."""
        if ranks.count == 1 or self.is_surveyed:
            return
        own = moved(self.state_dict(), torch.device("cpu"), self.like.dtype)
        profiles = [replace(self) for _ in range(ranks.count)]
        for profile, state in zip(profiles, ranks.gather(own), strict=True):
            profile.load_state_dict(moved(state, self.like.device, self.like.dtype), self.like)
        pooled = reduce(_pooled, [each for each in profiles if each.measured] or profiles[:1])
        self.load_state_dict(pooled.state_dict() | {"rows": self.rows}, self.like)

    def weighted(self, batch: Batch, class_weight: Any) -> Batch:
        """The batch with its classes' weights multiplied into its row weights."""
        if class_weight is None:
            return batch
        table = self._class_weights(class_weight).to(batch.targets.device)
        weights = table[required_classes(batch).long()]
        given = batch.row_weights
        return replace(batch, row_weights=weights if given is None else weights * given)

    @property
    def keeps_zeros(self) -> bool:
        return self.statistics is not None and self.statistics.is_mostly_zeros

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in _PLAIN_STATE}
        state |= {} if self.class_shares is None else {"class_shares": self.class_shares}
        state |= prefixed("lengths", vars(self.lengths) if self.lengths else {})
        return state | prefixed(
            "statistics", self.statistics.state_dict() if self.statistics else {}
        )

    def load_state_dict(self, state: dict[str, Any], like: Tensor) -> None:
        self.like = empty_like_weights(like)
        for name in _PLAIN_STATE:
            setattr(self, name, state[name])
        self.class_shares = state.get("class_shares")
        lengths, statistics = under("lengths", state), under("statistics", state)
        self.lengths = Lengths(**lengths) if lengths else None
        self.statistics = Statistics(**statistics) if statistics else None
        self.standardizer = self._new_standardizer(self.statistics, self.lengths)

    def _take_survey(self, batches: Iterable[Batch], class_weight: Any) -> Survey:
        return take_survey(batches, 0 if class_weight is None else max(2, self.units))

    def _absorb(self, survey: Survey, batches: Iterable[Batch], class_weight: Any) -> None:
        total = survey.rows + (
            min(self.measured, _LATEST_ROWS) if self.follows_change else self.measured
        )
        share = share_of_latest(survey.rows, total)
        if self.measures_rows:
            self._measure_features(survey.sample.x, batches, share)
        self.measured += survey.rows

        mean_weight = survey.total_weight / survey.rows
        spread = survey.total_squared_weight / survey.rows / mean_weight**2
        if class_weight is not None:
            shares = torch.from_numpy(survey.class_totals / survey.total_weight)
            shares = shares.to(self.like.dtype).to(self.like.device)
            earlier = shares if self.class_shares is None else self.class_shares
            self.class_shares = earlier.lerp(shares, share)
            weights = self._class_weights(class_weight)
            mean_class_weight = float((shares * weights).sum())
            mean_weight *= mean_class_weight
            spread *= float((shares * weights.square()).sum()) / mean_class_weight**2
        self.weight_spread += share * (spread - self.weight_spread)
        self.mean_row_weight += share * (mean_weight - self.mean_row_weight)

    def _measure_features(self, sample: Tensor, batches: Iterable[Batch], share: float) -> None:
        dtype, statistics, standardizer = self.like.dtype, self.statistics, None
        if self.standardizes:
            earlier = statistics and statistics.to(sample.device)
            latest = Statistics.of(sample, batches, dtype, earlier)
            statistics = earlier.merged(latest, share) if earlier else latest
            standardizer = statistics.standardizer(self.centres, self.most_values)
        seen_as = standardizer.apply if standardizer else lambda x: x.to(dtype)
        sample = thinned(sample)
        parts = rows.slabs(sample.shape[0], rows.row_bytes(sample), _SLAB_BYTES)
        lengths = Lengths.of((seen_as(rows.take(sample, part)) for part in parts), self.lengths)
        if not math.isfinite(lengths.typical + lengths.longest):
            for batch in batches:
                rows.require_finite(batch.x, among=batch.order)
            raise ValueError(f"the features overflowed {dtype}: scale them down or use float64")
        self.lengths = self.lengths.merged(lengths, share) if self.lengths else lengths
        if statistics and standardizer:
            self.statistics = statistics.to(self.like.device)
            self.standardizer = replace(standardizer, longest=self.lengths.longest)
            self.standardizer = self.standardizer.to(self.like.device)

    def _new_standardizer(
        self, statistics: Statistics | None, lengths: Lengths | None
    ) -> Standardizer | None:
        if statistics is None or lengths is None:
            return None
        standardizer = statistics.standardizer(self.centres, self.most_values)
        return replace(standardizer, longest=lengths.longest)

    def _class_weights(self, class_weight: Any) -> Tensor:
        """One for each class. A dict's keys are class indices."""
        classes = max(2, self.units)
        if isinstance(class_weight, dict):
            weights = np.array([class_weight.get(index, 1.0) for index in range(classes)])
            return torch.from_numpy(weights).to(self.like.dtype).to(self.like.device)
        if self.class_shares is None:
            return self.like.new_ones(classes)
        return 1 / torch.where(self.class_shares > 0, classes * self.class_shares, 1)


def empty_like_weights(weight: Tensor) -> Tensor:
    """Statistics need float32 at least, whatever the weights have."""
    return torch.empty(
        0, dtype=torch.promote_types(weight.dtype, torch.float32), device=weight.device
    )


def _pooled(one: Profile, other: Profile) -> Profile:
    share = other.measured / (one.measured + other.measured)
    pooled = replace(one, measured=one.measured + other.measured)
    pooled.mean_row_weight += share * (other.mean_row_weight - one.mean_row_weight)
    pooled.weight_spread += share * (other.weight_spread - one.weight_spread)
    if one.class_shares is not None and other.class_shares is not None:
        pooled.class_shares = one.class_shares.lerp(other.class_shares, share)
    if one.lengths and other.lengths:
        pooled.lengths = one.lengths.merged(other.lengths, share)
    if one.statistics and other.statistics:
        pooled.statistics = one.statistics.merged(other.statistics, share)
    return pooled
