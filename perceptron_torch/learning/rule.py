"""The learner for the perceptron rule."""

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
from torch import Tensor

from perceptron_torch import kernels
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.inputs.targets import TargetKind
from perceptron_torch.kernels import Rule, Standardizer, Weights, mixing
from perceptron_torch.kernels.threads import torch_limited_to
from perceptron_torch.layers import Layer
from perceptron_torch.learning.learner import Learner
from perceptron_torch.learning.margins import automatic_margin
from perceptron_torch.learning.orders import Orders
from perceptron_torch.learning.profile import Profile, empty_like_weights
from perceptron_torch.learning.settings import RuleSettings
from perceptron_torch.learning.states import prefixed, under
from perceptron_torch.learning.stopping import CONVERGED

DEFAULT_LR = 0.5

# The bias is the weight of a constant 1, and beside hundreds of features of that size it would
# learn too slowly for unequal classes. So wide rows are scaled down to the length of this many.
_MOST_VALUES = 16

# The kept weights are reviewed once the epochs since the last review add up to this much.
_REVIEW_ROWS, _MOST_EPOCHS_FOR_ROWS = 4000, 10
_REVIEW_PRODUCTS, _MOST_EPOCHS_FOR_PRODUCTS = 2_000_000, 30

# An epoch of tiny data is quicker than a Python call, so several go into one call.
_PRODUCTS_PER_CALL, _ROWS_PER_CALL = 1 << 25, 1 << 18


class RuleLearner(Learner):
    """It starts from zeros of the shapes of `parameters`: a weight and perhaps a bias.

    Attributes:
        mix_every: with several ranks, the batches between averagings; `None` is once an epoch.
    """

    measure_name = "mistakes"
    settings: RuleSettings

    def __init__(self, parameters: Sequence[Tensor], settings: RuleSettings) -> None:
        weight, is_automatic = parameters[0].detach(), settings.margin == "auto"
        standardizes = (
            is_automatic if settings.standardize == "auto" else bool(settings.standardize)
        )
        profile = Profile(
            units=len(weight),
            like=empty_like_weights(weight),
            standardizes=standardizes,
            measures_rows=standardizes or is_automatic,
            centres=len(parameters) > 1,
            most_values=_MOST_VALUES if is_automatic else math.inf,
        )
        super().__init__(settings, profile)
        self.mix_every: int | None = 1
        self._batches = 0
        self._start: list[Tensor] | None = None  # For raw rows.
        zeros = [rows.zeros(tensor.shape, tensor) for tensor in parameters]
        self._is_blank = True
        self.weights = Weights.of(zeros, averaging=self.keep == "average")

    @classmethod
    def from_zeros(
        cls, units: int, features: int, bias: bool, like: Tensor, settings: RuleSettings
    ) -> Self:
        shapes = [(units, features), (units,)] if bias else [(units, features)]
        return cls([like.new_empty(()).expand(shape) for shape in shapes], settings)

    @classmethod
    def from_layer(cls, layer: Layer, settings: RuleSettings) -> Self:
        parameters = [parameter.detach() for parameter in layer.parameters()]
        if sum(parameter.dim() == 2 for parameter in parameters) > 1:
            raise ValueError("the rule trains one layer's weight; hidden layers need SGD")
        learner = cls(parameters, settings)
        learner.start_from(parameters)
        return learner

    @property
    def keep(self) -> str:
        return self.settings.keep or "average"

    @property
    def lr(self) -> float:
        return self.settings.lr or DEFAULT_LR

    @property
    def margin(self) -> float | None:
        """In the learner's own units."""
        margin, profile = self.settings.margin, self.profile
        if not isinstance(margin, str):
            return margin
        if profile.lengths is None:
            return 0.0
        unit_margin = automatic_margin(profile.lengths.typical, self._values_in_a_row, profile.rows)
        return self.lr * profile.mean_row_weight * unit_margin

    @property
    def is_automatic(self) -> bool:
        return self.settings.margin == "auto" and self.keep == "average"

    def rule(self) -> Rule:
        return Rule(self.lr, self.margin, self.settings.multiclass, self.profile.standardizer)

    def parameters(self) -> list[Tensor]:
        return self.weights.last()

    def start_from(self, parameters: Sequence[Tensor]) -> None:
        given = [tensor.detach().clone() for tensor in parameters]
        self._start = given if any(map(rows.count_true, given)) else None
        self._is_blank = False
        own = [tensor.clone() for tensor in self._from_raw(given, self.profile.standardizer)]
        self.weights = Weights.of(own, averaging=self.keep == "average")
        self.pocket, self.pocket_errors = None, math.inf

    def learn(self, batch: Batch) -> int:
        """Returns how many of the rows called for an update."""
        self._batches += 1
        is_mixing = self.ranks.count > 1 and mixing.is_due(self._batches, self.mix_every)
        with mixing.failing_together(self.weights, is_mixing) as mix:
            updates = sum(rows.count_true(self._run(part)) for part in self._parts(batch))
            self._is_blank = self._is_blank and not is_mixing
            mix()
        self._epoch_measure += updates
        self._epoch_rows += len(batch)
        return updates

    def forget(self, memory: float) -> None:
        """Let the average stand for the latest `memory` rows, and the statistics keep up."""
        weights, self.profile.follows_change = self.weights, True
        if weights.seen > 1.125 * memory:  # Not after each batch, since it touches all weights.
            remembered = math.ceil(memory)
            for lag in weights.lags():
                lag.mul_(remembered / weights.seen)
            weights.seen = remembered

    def end_epoch(self, batches: Iterable[Batch] = ()) -> float:
        if self.ranks.count > 1 and self.mix_every != 1:
            mixing.mix(self.weights)
        return super().end_epoch(batches)

    def state_dict(self) -> dict[str, Any]:
        weights = self.weights.named() | {"seen": self.weights.seen}
        state = {"batches": self._batches} | prefixed("weights", weights)
        return state | prefixed("start", dict(enumerate(self._start or []))) | super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights, self._batches = Weights(**under("weights", state)), state["batches"]
        self._start, self._is_blank = list(under("start", state).values()) or None, False
        super().load_state_dict(state)

    def threads(self) -> AbstractContextManager[None]:
        """Beside the CPU kernel, torch has only small jobs."""
        uses_kernel = self.profile.like.is_cpu and self.settings.backend == "auto"
        return torch_limited_to(1 if uses_kernel else None)

    def is_same_kind(self, state: dict[str, Any]) -> bool:
        is_averaged = "weights.weight_lag" in state
        return "weights.weight" in state and is_averaged == (self.keep == "average")

    def _run(self, batch: Batch) -> Tensor:
        standardizer, weight = self.profile.standardizer, self.weights.weight
        stays_sparse = batch.x.is_sparse_csr and (standardizer is None or standardizer.keeps_zeros)
        if stays_sparse and weight.is_cpu and weight.is_contiguous():
            # The sparse kernel wants each feature's weights side by side. Zeros need no moving.
            self.weights.weight = (
                weight.view(weight.shape[::-1]) if self._is_blank else weight.T.contiguous()
            ).T
        self._is_blank = False
        return kernels.run(batch, self.weights, self.rule(), self.settings.backend)

    def _run_epochs(self, batch: Batch, orders: Orders, done: int, limit: int) -> list[float]:
        count = len(batch)
        products = count * rows.row_bytes(batch.x) // 4 * self.profile.units
        most = min(_PRODUCTS_PER_CALL // products, _ROWS_PER_CALL // count, limit - done)
        # Short calls at first, or easy data would be run long past its convergence.
        epochs = int(min(most, max(1 + most // 4, 4 * done), self._epochs_until_decision(count)))
        if epochs <= 1 or self.stopping.epochs == 0:
            return super()._run_epochs(batch, orders, done, limit)

        visits = orders.arrange(self.weighted(batch), self.stopping.epochs, epochs)
        updated = self._run(visits).cpu().numpy()
        counts = np.add.reduce(updated.reshape(epochs, count), 1, np.uint32).tolist()
        if 0 in counts:  # The epochs after that one changed nothing, and do not count.
            counts = counts[: counts.index(0) + 1]
            self.weights.seen -= (epochs - len(counts)) * count
        self.rows_learned += len(counts) * count
        is_watched = self.settings.patience is not None and not self._reviews_kept_weights
        self.stopping.skip(0 if is_watched else len(counts) - 1)
        for updates in counts if is_watched else counts[-1:]:
            self._judge_epoch(updates, count)
        return counts

    def _epochs_until_decision(self, count: int) -> float:
        """Convergence needs no decision, since it changes nothing."""
        if self.keep == "best":
            return 1
        patience = self._patience(count)
        return math.inf if patience is None else patience - self.stopping.stale_epochs

    def _judge_epoch(self, measure: float, count: int) -> float:
        stopping, patience = self.stopping, self._patience(count)
        if self._reviews_kept_weights and patience is not None:
            stopping.skip(1)
            if stopping.stale_epochs >= patience:
                stopping.review(self._soft_error_rate(), self._least_fall(count))
        else:
            stopping.record(measure / max(1, count), patience)
        if measure == 0:
            stopping.reason = CONVERGED
        return int(measure)

    @property
    def _reviews_kept_weights(self) -> bool:
        """The updates level off long before, or long after, the average does."""
        return self.is_automatic and self._sample is not None

    def _patience(self, count: int) -> int | None:
        if self.settings.patience != "auto" or not self._reviews_kept_weights:
            return super()._patience(count)
        products = count * self._values_in_a_row * self.profile.units
        return max(
            min(_MOST_EPOCHS_FOR_ROWS, math.ceil(_REVIEW_ROWS / max(1, count))),
            min(_MOST_EPOCHS_FOR_PRODUCTS, math.ceil(_REVIEW_PRODUCTS / max(1, products))),
        )

    def _least_fall(self, count: int) -> float:
        """What a review must show. The fewer the rows, the more of a fall is only overfitting."""
        if count < 8 * self.weights.weight.shape[1]:
            return 0.008
        return 0.004 if count < 2 * self.weights.weight.numel() else 0.002

    def _soft_error_rate(self) -> float:
        """Of the kept weights on the sample: 1 for a row that is wrong by half the margin or more,
        0 for one that is right by as much. It keeps falling after the errors have reached 0."""
        assert self._sample is not None
        sample = self.weighted(self._sample)
        scores = self._scores(sample.x, self._kept())
        targets = sample.targets.to(scores.device)
        if sample.kind is TargetKind.CLASSES:
            true = targets.long()[:, None]
            leads = scores.gather(1, true)[:, 0] - scores.scatter_(1, true, -math.inf).amax(dim=1)
        else:
            leads = (scores * targets).amin(dim=1)
        errors = (0.5 - leads / (self.margin or 1.0)).clamp(0, 1)
        if sample.row_weights is not None:
            weights = sample.row_weights.to(errors)
            errors *= weights / weights.mean()
        return self.ranks.sum(float(errors.mean())) / self.ranks.count

    def _kept(self) -> Sequence[Tensor]:
        # Who asks for the exact rule expects the weights that separated the rows.
        has_separated = self.stopping.reason == CONVERGED and self.settings.margin != "auto"
        if self.keep == "average" and not has_separated:
            return self.weights.averaged()
        return super()._kept()

    def _scores(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        weight, *bias = self._to_raw(parameters)
        return kernels.scores(x, weight, bias[0] if bias else None, self._scoring_backend)

    @property
    def _scoring_backend(self) -> str:
        return "auto" if self.settings.backend == "reference" else self.settings.backend

    def _adapt(self, earlier: Standardizer | None, sample: Batch) -> None:
        """What was learned stays in standardised units; the start keeps its meaning on raw rows."""
        later = self.profile.standardizer
        if self._start is None or later is earlier:
            return
        old, new = (self._from_raw(self._start, each) for each in (earlier, later))
        for parameter, before, after in zip(self.parameters(), old, new, strict=True):
            parameter.sub_(before).add_(after)

    @staticmethod
    def _from_raw(raw: Sequence[Tensor], standardizer: Standardizer | None) -> Sequence[Tensor]:
        return raw if standardizer is None else standardizer.from_raw(raw)

    @property
    def _values_in_a_row(self) -> float:
        statistics = self.profile.statistics
        return statistics.values_in_a_row if statistics else self.weights.weight.shape[1]
