"""Each feature's centre and size, measured so that units, offsets and wild cells do not matter.

Most data is standardised by mean and deviation. Data that is mostly zeros, such as text, must
keep its zeros: there each feature is divided by the typical size of its other values. The choice
goes by the values, so a matrix gives the same model whether it is stored dense or sparse.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import Standardizer

_MOSTLY_ZEROS_DENSITY, _MOSTLY_ZEROS_FEATURES = 0.03, 64
_MOST_GROUPS, _FEWEST_GROUPS, _GROUP_ROWS = 32, 3, 8
_LOG_STEPS = 1 << 16  # Logarithms are summed as integers, whose sum is the same in any order.
_SLAB_BYTES, _MOST_VALUES_MEASURED = 1 << 20, 1 << 18


@dataclass(frozen=True)
class Statistics:
    """All tensors are (features,)."""

    mean: Tensor
    deviation: Tensor
    frequency: Tensor  # The share of rows that have a value. 1 unless the data is mostly zeros.
    log_size: Tensor  # The mean of log2 |value| over the rows, with 0 for no value.
    is_mostly_zeros: bool

    @classmethod
    def of(
        cls, sample: Tensor, batches: Iterable[Batch], dtype: torch.dtype, earlier: Self | None
    ) -> Self:
        """From a sample of the rows. `batches` are read only for what a sample cannot show."""
        features = sample.shape[1]
        frequency = torch.ones(features, dtype=dtype, device=sample.device)
        log_size = torch.zeros_like(frequency)
        is_mostly_zeros = earlier.is_mostly_zeros if earlier else _is_mostly_zeros(sample)
        if is_mostly_zeros:
            frequency, log_size = _frequency_and_log_size(batches, frequency)
            centred = (frequency == 1).nonzero()[:, 0]
            values = rows.columns(sample, centred).to(dtype)
        else:
            centred = rows.numbered(0, features, sample.device)
            values = thinned(sample).to_dense().to(dtype)

        mean, deviation = torch.zeros_like(frequency), torch.zeros_like(frequency)
        if len(centred):
            # Some features at a time, to keep the copies small.
            for part in rows.slabs(len(centred), 4 * len(values), _SLAB_BYTES // 2):
                some = centred[part]
                mean[some], deviation[some] = _moments(_tamed(values[:, part], earlier, some))
            unmeasured = centred[deviation[centred] == 0]
            if len(unmeasured):  # Constant, or so rare that the sample missed it.
                reach = _farthest(batches, unmeasured, mean[unmeasured])
                deviation[unmeasured] = reach / _most_deviations(len(values))
        return cls(mean, deviation, frequency, log_size, is_mostly_zeros)

    def merged(self, later: Self, share: float) -> Self:
        """The statistics of a mixture in which `later` makes up `share` of the rows."""
        within = torch.hypot(self.deviation * (1 - share) ** 0.5, later.deviation * share**0.5)
        between = (later.mean - self.mean) * (share * (1 - share)) ** 0.5
        # A feature that has fallen silent keeps its deviation, or it would return as a giant.
        is_silent = (later.deviation == 0) & ((later.mean - self.mean).abs() < self.deviation / 8)
        return replace(
            self,
            mean=self.mean.lerp(later.mean, share),
            deviation=torch.where(is_silent, self.deviation, torch.hypot(within, between)),
            frequency=self.frequency.lerp(later.frequency, share),
            log_size=self.log_size.lerp(later.log_size, share),
        )

    def state_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def to(self, device: torch.device) -> Self:
        if self.mean.device == device:
            return self
        tensors = {name: v.to(device) for name, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]

    @cached_property
    def values_in_a_row(self) -> float:
        return float(self.frequency.sum()) if self.is_mostly_zeros else len(self.mean)

    def standardizer(self, centres: bool, most_values: float = math.inf) -> Standardizer:
        """Rows of over `most_values` values are scaled down to the length of such a row."""
        size = self.deviation if centres else torch.hypot(self.deviation, self.mean)
        varies = size > 0
        # A feature that varies only in its last bits is rounding noise, not to be magnified.
        is_noise = size < 16 * torch.finfo(size.dtype).eps * self.mean.abs()
        size = torch.where(is_noise, self.mean.abs(), size)
        shrinking = min(1.0, most_values / max(1.0, self.values_in_a_row)) ** 0.5
        mean = self.mean if centres else torch.zeros_like(size)
        if self.is_mostly_zeros:
            always = self.frequency == 1
            # As with the IDF of text, a rare feature counts somewhat more than a common one.
            typical = (self.log_size / self.frequency).exp2() / (1 - self.frequency.log()).sqrt()
            size, mean = torch.where(always, size, typical), mean * always
            varies = torch.where(always, varies, self.frequency > 0)
        scale = torch.where(varies, shrinking / size, 1)
        return Standardizer(scale, -mean * scale, math.inf, keeps_zeros=self.is_mostly_zeros)


def thinned(sample: Tensor) -> Tensor:
    """Every second row of a large sample: enough to measure, and half the size to copy."""
    count = sample.shape[0]
    if count * sample.shape[1] <= _MOST_VALUES_MEASURED or count < 256:
        return sample
    return (
        rows.take(sample, 2 * rows.numbered(0, count // 2, sample.device))
        if sample.is_sparse_csr
        else sample[::2]
    )


def _is_mostly_zeros(sample: Tensor) -> bool:
    if sample.shape[1] <= _MOSTLY_ZEROS_FEATURES:
        return False
    values = rows.count_true(sample.values() if sample.is_sparse_csr else sample)
    if values == 0:
        return sample.is_sparse_csr
    return values < _MOSTLY_ZEROS_DENSITY * sample.numel()


def _tamed(values: Tensor, earlier: Statistics | None, features: Tensor) -> Tensor:
    """A copy in which wild cells, which would distort a feature's deviation, have usual values."""
    groups = min(_MOST_GROUPS, len(values) // _GROUP_ROWS)
    if groups >= _FEWEST_GROUPS:
        # Wild cells reach only a few groups, so most groups' extremes are free of them.
        grouped = values[: len(values) // groups * groups].reshape(-1, groups, values.shape[1])
        highs, lows = (each.T.sort().values for each in (grouped.amax(0), grouped.amin(0)))
        spoiled = max(1, groups // 4)
        low, high = lows[:, spoiled], highs[:, -1 - spoiled]
        # A feature that often rests on a floor, as counts and ReLUs do, has a long tail by nature.
        has_floor = (lows[:, 0] == low) | (highs[:, -1] == high)
        slack = (high - low) * torch.where(has_floor, 128, 4)
    elif earlier is not None:
        low = high = earlier.mean[features]
        slack = 64 * earlier.deviation[features]
    else:
        return values.clone()
    slack = torch.where(slack > 0, slack, math.inf)  # A rare feature's values are not wild.
    is_wild = (values.amax(dim=0) > high + slack) | (values.amin(dim=0) < low - slack)
    tamed, wild = values.clone(), is_wild.nonzero()[:, 0]
    if len(wild):
        cells = values[:, wild]
        usual = cells.clamp(low[wild], high[wild])
        tamed[:, wild] = torch.where((cells - usual).abs() > slack[wild], usual, cells)
    return tamed


def _moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and deviation. `values` is overwritten."""
    low = values.amin(dim=0)
    width = values.amax(dim=0) - low
    # Brought to 0..1 first, so that no square overflows and no offset swallows the deviation.
    values = values.sub_(low).div_(torch.where(width > 0, width, 1))
    mean = values.mean(dim=0)
    deviation = values.sub_(mean).square_().mean(dim=0).sqrt()
    return low + mean * width, deviation.clamp(min=1 / _most_deviations(len(values))) * width


def _most_deviations(count: int) -> float:
    """How many deviations a feature's range may span. More would magnify rare features' noise."""
    return max(4, count**0.5 / 2)


def _farthest(batches: Iterable[Batch], features: Tensor, mean: Tensor) -> Tensor:
    farthest = torch.zeros_like(mean)
    for batch in batches:
        is_view = batch.order is None and not batch.x.is_sparse_csr
        copied_bytes = 8 * len(features) + (0 if is_view else rows.row_bytes(batch.x))
        for part in rows.slabs(len(batch), copied_bytes, _SLAB_BYTES):
            values = rows.columns(batch.gathered(part).x, features).to(mean.dtype)
            farthest = torch.maximum(farthest, (values - mean).abs_().amax(dim=0))
    return farthest


def _frequency_and_log_size(batches: Iterable[Batch], like: Tensor) -> tuple[Tensor, Tensor]:
    counts = torch.zeros_like(like, dtype=torch.int64)
    logs, total = torch.zeros_like(counts), 0
    for batch in batches:
        total += len(batch)
        for slab in batch.slabs(budget=4 * _SLAB_BYTES):
            x = slab.x.to(like.device)
            values = (x.values() if x.is_sparse_csr else x).to(like.dtype).abs()
            present = values != 0
            steps = values.masked_fill_(~present, 1).log2_().mul_(_LOG_STEPS).long()
            if x.is_sparse_csr:
                columns = x.col_indices().long()
                counts.scatter_add_(0, columns, present.long())
                logs.scatter_add_(0, columns, steps)
            else:
                counts += present.sum(dim=0)
                logs += steps.sum(dim=0)
    frequency = counts.to(like.dtype) / total
    # Rounding must not make a feature that is missing once in many millions look complete.
    frequency = torch.where(counts < total, frequency.clamp(max=1 - 2**-23), frequency)
    return frequency, logs.to(like.dtype) / (_LOG_STEPS * total)
