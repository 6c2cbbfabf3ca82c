"""Rows scored by weights that had not learned from them, and the calibration that they give.

A calibration is two numbers: a factor on the scores, and one on the classes' log shares. The
second is needed because a margin favours the frequent classes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels.cpu.compiling import compiled, helper

_MOST_ROWS, _MOST_SCORES = 1024, 1 << 18  # Of a stream's latest rows.
_FEWEST_ROWS = 32  # To move the bias by.
_LEAST_FACTOR = 0.05  # On scores of size 1. It keeps the most probable class the predicted one.
_SHARE_PENALTY = 0.25  # In rows. It holds the second factor near 0 until the rows say otherwise.
_DOUBT_DECAY = 1.2  # The more rows, the surer the probabilities may be.
_MOST_STEPS, _TOLERANCE = 30, 1e-3
_LEAST_GAIN = 2  # In log likelihood: scores that gain less over guessing may do so by chance.

NO_BETTER_THAN_GUESSING = (
    "the model is no better than always predicting the most frequent class; the features may say "
    "little about the labels, or not in a way that this model can use"
)


class Factors(NamedTuple):
    """The calibrated scores are `factor · scores + share · prior`."""

    factor: float
    share: float
    log_loss: float


def effective_rows(weights: np.ndarray) -> float:
    """How many rows of equal weight would say as much."""
    return float(weights.sum(dtype=float) ** 2 / np.square(weights, dtype=float).sum())


def rows_to_keep(units: int) -> int:
    return max(_FEWEST_ROWS, min(_MOST_ROWS, _MOST_SCORES // units))


@dataclass(frozen=True)
class Scored:
    """The scores are divided by the size of the weights that gave them, so that they stay usable
    while the weights grow. None of the rows' features are kept."""

    scores: np.ndarray  # (rows, units), float32
    is_true: np.ndarray  # (rows, units)
    weights: np.ndarray  # (rows,), float32
    prior: np.ndarray  # (units,), float32. Zeros leave the bias alone.
    is_joint: bool  # Whether the units share one softmax.

    @classmethod
    def of(cls, scores: Tensor, batch: Batch, prior: np.ndarray) -> Self:
        """`batch` is gathered."""
        count, units = scores.shape
        targets, weights = batch.visited(batch.targets), batch.visited(batch.row_weights)
        is_joint = targets.ndim == 1
        return cls(
            scores.float().cpu().numpy(),
            targets[:, None] == np.arange(units) if is_joint else targets > 0,
            np.ones(count, np.float32) if weights is None else weights.astype(np.float32),
            prior.astype(np.float32),
            is_joint,
        )

    @classmethod
    def joined(cls, parts: list[Self], latest: int | None = None) -> Self:
        """End to end, or only the `latest` rows of that."""
        parts = [part for part in parts if part.is_joint == parts[-1].is_joint]
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts])[-(latest or 0) :]
            for name in ("scores", "is_true", "weights")
        }
        return replace(parts[-1], **columns)

    @cached_property
    def calibration(self) -> Factors:
        """The one with the least log loss on these rows, by Newton's method."""
        joint_means = self.scores.mean(axis=1, keepdims=True) * self.is_joint
        size = float(np.abs(self.scores - joint_means).mean()) or 1.0
        at = self._log_loss_for(self.scores / size, self.prior * (len(self.scores) >= _FEWEST_ROWS))
        factor, share = 2.0, 0.0
        state = at(factor, share)
        for _ in range(_MOST_STEPS):
            loss, by_factor, by_share, factors, mixed, shares = state
            move = (shares * by_factor - mixed * by_share) / (factors * shares - mixed**2 + 1e-30)
            move = max(-3 * factor, min(move, 0.75 * factor, factor - _LEAST_FACTOR))
            shift = (by_share - mixed * move) / shares
            if not move * by_factor + shift * by_share > _TOLERANCE * loss:
                break
            while (state := at(factor - move, share - shift))[0] > loss * (1 + 1e-9):
                move, shift = move / 2, shift / 2
            factor, share = factor - move, share - shift
        return Factors(factor / size, share, state[0])

    def errors(self, scores: np.ndarray | None = None) -> float:
        """Of these scores or the rows' own, counted by the rows' weights. A label is an answer."""
        scores = self.scores if scores is None else scores
        if self.is_joint:
            wrong = ~self.is_true[np.arange(len(self.is_true)), scores.argmax(axis=1)]
        else:
            wrong = ((scores > 0) != self.is_true).sum(axis=1)
        return float((wrong * self.weights).sum(dtype=float))

    def accuracy(self) -> float:
        """Of the calibrated scores."""
        factor, share, _ = self.calibration
        answers = self.weights.sum(dtype=float) * (1 if self.is_joint else self.scores.shape[1])
        return float(1 - self.errors(factor * self.scores + share * self.prior) / answers)

    def beats_guessing(self, prior: np.ndarray) -> bool:
        """Whether the scores say clearly more than the classes' shares do."""
        if 2 * self.errors() <= self.errors(prior[None]):
            return True
        guessing = self._log_loss_for(self.scores, prior.astype(np.float32))(0.0, 1.0)[0]
        return effective_rows(self.weights) * (guessing - self.calibration.log_loss) > _LEAST_GAIN

    def state_dict(self) -> dict[str, Any]:
        return {k: torch.tensor(getattr(self, k)) for k in _ARRAYS} | {"is_joint": self.is_joint}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        scores, is_true, weights, prior = (state[k].cpu().float().numpy() for k in _ARRAYS)
        return cls(scores, is_true > 0, weights, prior, state["is_joint"])

    def _log_loss_for(self, scores: np.ndarray, prior: np.ndarray) -> Callable[..., Any]:
        count, weights = effective_rows(self.weights), self.weights / self.weights.sum(dtype=float)
        # As if part of a row had a random class, or rows that are all right would mean certainty.
        doubt = (count + 1) ** -_DOUBT_DECAY / (1 if self.is_joint else scores.shape[1])
        truth = self.is_true * np.float32(1 - doubt)
        truth += np.float32(doubt / (scores.shape[1] if self.is_joint else 2))
        truth *= weights[:, None]
        true = float((truth * scores).sum(dtype=float)), float((truth.sum(axis=0) * prior).sum())
        penalty = _SHARE_PENALTY / count
        return partial(_log_loss, (scores, weights, prior), self.is_joint, true, penalty)


_ARRAYS = "scores", "is_true", "weights", "prior"


@helper
def _exp(x: float) -> float:
    """For x <= 0, to a thousandth where it matters. Unlike `math.exp` it runs on vectors."""
    small = max(x, -30.0) / 256
    return (1 + small + small * small / 2) ** 256


@helper
def _log1p(x: float) -> float:
    """For 0 <= x <= 1, likewise."""
    t = x / (2 + x)
    return 2 * t * (1 + t**2 / 3 + t**4 / 5 + t**6 / 7)


@partial(compiled, fastmath=True)
def _log_loss(
    rows: Any, is_joint: bool, true: Any, penalty: float, factor: float, share: float
) -> tuple[float, ...]:
    """The log loss, its two slopes and its three curvatures.

    `true` is the true classes' mean score and mean prior.
    """
    scores, weights, prior = rows
    loss = penalty * share**2 / 2 - factor * true[0] - share * true[1]
    by_factor, by_share = -true[0], penalty * share - true[1]
    factors, mixed, shares = 0.0, 0.0, penalty
    for row, weight in enumerate(weights):
        top = factor * scores[row, 0] + share * prior[0] if is_joint else 0.0
        for unit in range(len(prior) if is_joint else 0):
            top = max(top, factor * scores[row, unit] + share * prior[unit])
        total = s = p = ss = sp = pp = 0.0  # Sums of the score s and the prior p, by the odds.
        for unit in range(len(prior)):
            score, log_share = np.float64(scores[row, unit]), np.float64(prior[unit])
            logit = factor * score + share * log_share - top
            odds = slope = term = _exp(-abs(logit))
            if not is_joint:  # The sigmoid, its slope, and its share of the loss.
                term = max(logit, 0.0) + _log1p(odds)
                odds, slope = (1.0 if logit > 0 else odds) / (1 + odds), odds / (1 + odds) ** 2
            total, s, p = total + term, s + odds * score, p + odds * log_share
            ss, pp = ss + slope * score**2, pp + slope * log_share**2
            sp += slope * score * log_share
        if is_joint:  # The units share one softmax.
            s, p = s / total, p / total
            ss, sp, pp = ss / total - s * s, sp / total - s * p, pp / total - p * p
        loss += weight * (top + math.log(total) if is_joint else total)
        by_factor, by_share = by_factor + weight * s, by_share + weight * p
        factors, mixed, shares = factors + weight * ss, mixed + weight * sp, shares + weight * pp
    return loss, by_factor, by_share, factors, mixed, shares
