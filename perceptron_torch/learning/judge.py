"""Rows that the weights have not learned from choose the epochs, and calibrate.

They are scored after 1, 2, 3, 5, 8, 12... epochs, until their log loss levels off. The weights of
the best review are kept. If the rows were held out of the training rows, they then join in.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels.mixing import Ranks
from perceptron_torch.learning.calibration import Scored
from perceptron_torch.learning.folds import HELD_OUT_ROWS, Fold, Rows, held_out_parts
from perceptron_torch.learning.learner import Learner, size_of
from perceptron_torch.learning.orders import Orders
from perceptron_torch.learning.rule import RuleMethod
from perceptron_torch.learning.states import moved, prefixed, under
from perceptron_torch.scoring import layer_scores

_JOINING = 1 / 3  # As a share of the chosen epochs.
_JOINED_SHARE = 0.6  # Of the model. The rest is the best review's weights, which steady it.
_FOLD_WEIGHTS = 1 << 24  # The most that all folds have together.
_MOST_ROWS = 2500  # Of a validation loader, up to twice as many are kept.
_FIRST_VISITS = 1000  # Before the first review.
_PLAIN_STATE = "best_loss", "best_epoch", "latest_epoch"


def next_review(epochs: int, rows: int, fewest_epochs: int) -> int:
    """The first epoch after this many at which the judging rows are scored."""
    review = max(1, _FIRST_VISITS // rows)
    while review <= epochs:  # A short epoch costs less than its review, so early gaps are wider.
        review += review if review < fewest_epochs else math.ceil(review / 2)
    return review


def sample_of(batches: Iterable[Batch], ranks: Ranks) -> Batch | None:
    """Rows from all over the batches of all ranks, as many as a judge can use."""
    random, keys, chosen = np.random.default_rng(0), np.zeros(0), list[Batch]()
    for batch in filter(len, batches):
        chosen.append(batch.gathered().to(torch.device("cpu")))
        keys = np.append(keys, random.random(len(batch)))
        if len(keys) > 2 * _MOST_ROWS:  # Those with the lowest keys are a fair sample so far.
            lowest = keys.argsort()[:_MOST_ROWS]
            chosen, keys = [Batch.joined(chosen).gathered(torch.from_numpy(lowest))], keys[lowest]
    chosen = [batch for own in ranks.gather(chosen) for batch in own]
    return Batch.joined(chosen) if chosen else None


@dataclass(eq=False)
class Judge:
    """The first fold's learner is the one being trained. On small data others train beside it,
    each with other rows held out, and the model is their mean."""

    folds: list[Fold]
    batches: list[Batch]  # For each fold, the rows that judge it.
    best_loss: float = math.inf
    best_epoch: int = 0
    latest_epoch: int = 0
    latest: Scored | None = None

    @classmethod
    def holding_out(cls, learner: Learner, rows: Rows, seed: int, is_alone: bool) -> Self | None:
        """`None` if no row can be spared. `is_alone` is false in a distributed job."""
        is_lone_rule = is_alone and isinstance(learner.method, RuleMethod)
        room = _FOLD_WEIGHTS // (learner.profile.units * learner.profile.features)
        parts = held_out_parts(rows, seed, max(1, room) if is_lone_rule else 1)
        if not parts:
            return None
        learners = [learner, *(learner.twin() for _ in parts[1:])]
        folds = [Fold.without(held, rows, each) for held, each in zip(parts, learners, strict=True)]
        if is_lone_rule and len(folds) == 1:
            folds[0].is_settled = np.zeros(len(rows), bool)

        # Rare classes have more than their share of the held-out rows, and so weigh less.
        classes, batches = rows.classes(), []
        counts = np.bincount(classes)
        shares = counts / np.bincount(classes[np.concatenate(parts)], None, len(counts)).clip(1)
        for part in parts:
            part = Orders(seed).of(part, 0).numpy()  # Any of them are a sample.
            batch = rows.gathered(torch.from_numpy(part), learner)
            given = 1 if batch.row_weights is None else batch.visited(batch.row_weights)
            batches.append(replace(batch, row_weights=torch.tensor(shares[classes[part]] * given)))
        return cls(folds, batches)

    @property
    def _care(self) -> int:
        """Small data is cheap, so it keeps its short steps for twice as many epochs."""
        return min(2, len(self.folds))

    def review(self, epoch: int) -> float:
        """Returns the log loss of the calibrated scores."""
        learner, parts, candidates = self.folds[0].learner, [], []
        for fold, batch in zip(self.folds, self.batches, strict=True):
            if fold is not self.folds[0]:
                fold.train(epoch - fold.epochs)
            candidates.append(fold.learner.method.kept())
            fold.learner.method.pace(epoch / self._care)
            parts.append(learner.scored(batch, candidates[-1]))
        self.latest, self.latest_epoch = Scored.joined(parts), epoch
        loss = self.latest.calibration.log_loss
        if loss < self.best_loss:
            self.best_loss, self.best_epoch, learner.evidence = loss, epoch, self.latest
            for fold, kept in zip(self.folds, candidates, strict=True):
                fold.best = kept
        return loss

    def go_back(self, parameters: list[Tensor] | None = None) -> None:
        """Give the learner these weights, or else those of the best review."""
        learner = self.folds[0].learner
        rows_behind = self.best_epoch * learner.profile.rows
        learner.method.start_from(parameters or self.folds[0].best, rows_behind)

    def join(self, seed: int) -> None:
        """Each fold goes on from its best weights, with its held-out rows among the others."""
        first, means = self.folds[0], list[Tensor]()
        some = first.places[Orders(seed).sample(len(first.places), HELD_OUT_ROWS // 4).numpy()]
        sample = first.rows.gathered(torch.from_numpy(some), first.learner)
        for count, fold in enumerate(self.folds, 1):
            fold.learner.method.start_from(fold.best)
            fold.learner.method.pace(0)
            fold.admit_held_out(seed)
            fold.train(max(1, int(_JOINING * self.best_epoch)))
            pairs = zip(fold.learner.method.kept(), fold.best, strict=True)
            joined = [later.lerp_(best, 1 - _JOINED_SHARE) for later, best in pairs]
            means = [m.lerp_(t, 1 / count) for m, t in zip(means or joined, joined, strict=True)]
        if means[-1].dim() == 1:  # The calibration holds only if each unit's mean score stays.
            before, after = (
                layer_scores(first.learner.method.network, sample.x, each).mean(dim=0)
                / size_of(each)
                for each in (first.best, means)
            )
            means[-1] += (before - after) * size_of(means)
        self.go_back(means)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {name: getattr(self, name) for name in _PLAIN_STATE}
        for number, fold in enumerate(self.folds):
            own = prefixed("best", dict(enumerate(fold.best))) | {"epochs": fold.epochs}
            own |= {} if fold.is_settled is None else {"is_settled": torch.tensor(fold.is_settled)}
            state |= prefixed(
                str(number), own | (fold.learner.method.state_dict() if number else {})
            )
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = moved(state, self.folds[0].learner.profile.like)
        for name in _PLAIN_STATE:
            setattr(self, name, state[name])
        for number, fold in enumerate(self.folds):
            own = under(str(number), state)
            fold.learner.method.pace(self.latest_epoch / self._care)
            fold.best, fold.epochs = list(under("best", own).values()), own["epochs"]
            if "is_settled" in own:
                fold.is_settled = own["is_settled"].cpu().numpy()
            if number:
                fold.learner.method.load_state_dict(own)
