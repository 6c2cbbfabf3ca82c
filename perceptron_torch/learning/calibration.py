"""The temperature that turns scores into probabilities, found without holding any row back.

Two kinds of evidence err in opposite directions. Rows scored just before they are first learned
from are honest, but judge weights that have not finished training, so they call for too little
confidence. Training rows scored by the final weights call for too much. A geometric mean of the
two temperatures is close to what held-out rows would give, and costs no second fit.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch

_MOST_ROWS, _FEWEST_ROWS, _MOST_SCORES = 512, 32, 1 << 20
_ROWS_THAT_OVERFIT = 5
_LOG2_RANGE, _HALVINGS = (-6.0, 10.0), 12

NO_BETTER_THAN_GUESSING = (
    "on its own training rows, the model is no better than always predicting the most frequent "
    "class; the features may say little about the labels, or not in a way that this model can use"
)


def evidence_rows(units: int) -> int:
    return max(_FEWEST_ROWS, min(_MOST_ROWS, _MOST_SCORES // units))


@dataclass(frozen=True)
class Evidence:
    """Rows' scores, divided by the size of the weights that gave them, so that they stay usable
    while the weights grow. It holds none of the rows' features."""

    scores: Tensor  # (rows, units)
    targets: Tensor  # Class indices (rows,), or signs (rows, units).
    row_weights: Tensor | None = None

    @classmethod
    def of(cls, scores: Tensor, batch: Batch) -> Self:
        weights = None if batch.row_weights is None else batch.row_weights.to(scores)
        return cls(scores, rows.send(batch.targets, scores.device), weights)

    def followed_by(self, later: Self) -> Self:
        """The latest rows of the two."""
        room = evidence_rows(later.scores.shape[1]) - later.scores.shape[0]
        if room <= 0 or self.targets.dim() != later.targets.dim():
            return later
        is_weighted = self.row_weights is not None or later.row_weights is not None
        return type(self)(
            torch.cat([self.scores[-room:], later.scores]),
            torch.cat([self.targets[-room:], later.targets]),
            torch.cat([self._weights()[-room:], later._weights()]) if is_weighted else None,
        )

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def _weights(self) -> Tensor:
        return torch.ones_like(self.scores[:, 0]) if self.row_weights is None else self.row_weights

    def _as_classes(self) -> tuple[Tensor, Tensor, Tensor]:
        """Scores (cases, classes), true classes and weights. Each sign is a case of two classes."""
        if self.targets.dim() == 1:
            return self.scores, self.targets.long(), self._weights()
        scores = self.scores.reshape(-1, 1)
        weights = self._weights()[:, None].expand_as(self.scores).flatten()
        return torch.cat([-scores, scores], 1) / 2, (self.targets.flatten() > 0).long(), weights

    @cached_property
    def temperature(self) -> float:
        """The one with the least log loss on these rows."""
        scores, classes, weights = self._as_classes()
        scores, weights = scores - scores.mean(dim=1, keepdim=True), weights / weights.sum()
        sizes = scores.square().mean(dim=1, keepdim=True).sqrt()
        usual = float(sizes.flatten().sort().values[len(sizes) * 3 // 4]) or float(sizes.max())
        if usual == 0:
            return 1.0
        scores = scores / (sizes / 4).clamp(min=usual)  # One wild row must not outvote the rest.
        # As if one more row had a random class, or rows that are all right would mean certainty.
        true_score = (scores.gather(1, classes[:, None])[:, 0] * weights).sum()
        true_score *= 1 - 1 / (len(scores) + 1)

        # The loss is least where the score that the probabilities expect equals the true class's.
        low, high = _LOG2_RANGE
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            expected = ((scores * 2**middle).softmax(dim=1) * scores).sum(dim=1)
            is_too_sure = (expected * weights).sum() > true_score
            low, high = (low, middle) if is_too_sure else (middle, high)
        return usual / 2 ** ((low + high) / 2)

    def beats_guessing(self) -> bool:
        """Whether the scores do clearly better than always naming the most frequent class."""
        scores, targets = self.scores.cpu().numpy(), self.targets.cpu().numpy()
        weights = (
            np.ones(len(scores)) if self.row_weights is None else self.row_weights.cpu().numpy()
        )
        weights = weights / weights.sum()
        if targets.ndim == 1:
            errors = weights[scores.argmax(axis=1) != targets].sum()
            guessing = max(0.0, 1 - np.bincount(targets, weights).max())
        else:  # Each unit has a most frequent answer of its own.
            errors = (weights[:, None] * ((scores > 0) != (targets > 0))).sum() / targets.shape[1]
            positive = (weights[:, None] * (targets > 0)).sum(axis=0)
            guessing = max(0.0, np.minimum(positive, 1 - positive).mean())
        chance = 2 * math.sqrt(guessing * (1 - guessing) / targets.size)
        return errors <= guessing / 2 or errors < guessing - chance


@dataclass(frozen=True)
class Calibration:
    """The evidence for one set of weights. It is weighed only if probabilities are asked for."""

    unseen: Evidence | None
    seen: Evidence | None
    size: float
    rows_per_weight: float  # Training rows, for each weight of one class.

    @property
    def temperature(self) -> float:
        """What to divide the scores by before a softmax."""
        if self.unseen is None or self.seen is None:
            only = self.unseen or self.seen
            return self.size * (only.temperature if only else 1.0)
        # With many rows for each weight there is little overfitting, so training rows are honest.
        share = min(0.5, _ROWS_THAT_OVERFIT / self.rows_per_weight)
        return self.size * self.unseen.temperature**share * self.seen.temperature ** (1 - share)
