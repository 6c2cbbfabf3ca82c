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

    scores: Tensor  # (rows, units); with several labels a row, each score is a row of one unit.
    classes: Tensor  # (rows,)
    weights: Tensor  # (rows,)

    @classmethod
    def of(cls, scores: Tensor, batch: Batch) -> Self:
        classes, weights = batch.classes(), batch.row_weights
        weights = torch.ones_like(scores[:, 0]) if weights is None else weights.to(scores)
        if classes is None:
            weights = weights.repeat_interleave(scores.shape[1])
            scores, classes = scores.reshape(-1, 1), batch.targets.flatten() > 0
        return cls(scores, classes.to(scores.device, torch.int64), weights)

    def followed_by(self, later: Self) -> Self:
        """The latest rows of the two."""
        count = evidence_rows(later.scores.shape[1])
        if len(later.scores) >= count or self.scores.shape[1] != later.scores.shape[1]:
            return later
        pairs = zip(self.tensors().values(), later.tensors().values(), strict=True)
        return type(self)(*(torch.cat([old[len(new) - count :], new]) for old, new in pairs))

    def tensors(self) -> dict[str, Tensor]:
        return {"scores": self.scores, "classes": self.classes, "weights": self.weights}

    @property
    def class_scores(self) -> Tensor:
        """(rows, classes). One unit's score is the lead of the second class over the first."""
        scores = self.scores
        return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores

    @cached_property
    def temperature(self) -> float:
        """The one with the least log loss on these rows."""
        scores = self.class_scores - self.class_scores.mean(dim=1, keepdim=True)
        sizes = scores.square().mean(dim=1, keepdim=True).sqrt()
        usual = float(sizes.flatten().sort().values[len(sizes) * 3 // 4]) or float(sizes.max())
        if usual == 0:
            return 1.0
        scores = scores / (sizes / 4).clamp(min=usual)  # One wild row must not outvote the rest.
        weights = self.weights / self.weights.sum()
        # As if one more row had a random class, or rows that are all right would mean certainty.
        true_score = (scores.gather(1, self.classes[:, None])[:, 0] * weights).sum()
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
        scores, classes, weights = (t.cpu().numpy() for t in self.tensors().values())
        predicted = scores[:, 0] > 0 if scores.shape[1] == 1 else scores.argmax(axis=1)
        weights = weights / weights.sum()
        errors = weights[predicted != classes].sum()
        guessing = max(0.0, 1 - np.bincount(classes, weights).max())
        chance = 2 * math.sqrt(guessing * (1 - guessing) / len(classes))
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
