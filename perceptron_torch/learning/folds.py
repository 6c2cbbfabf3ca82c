"""Which rows are held out, and which a learner visits in each epoch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs.batch import Batch
from perceptron_torch.learning.calibration import effective_rows
from perceptron_torch.learning.learner import Learned, Learner
from perceptron_torch.learning.orders import Orders
from perceptron_torch.learning.rule import RuleMethod

HELD_OUT_ROWS = 1000
_RARE_ROWS = 50  # Held out of each class that can spare them.
_FOLDS, _TINY_FOLDS, _TINY_CELLS = 5, 3, 100_000  # A tiny fold costs more Python than training.
_REVISIT = 8  # A settled row is visited in one epoch of so many.
ROWS_PER_CALL = 1 << 18  # An epoch of tiny data is quicker than a Python call.
_JOINING_SHARE = 10  # The held-out rows join about this many times as many rows.


@dataclass(frozen=True, eq=False)
class Rows:
    """All the training rows, to be read in any order. A row's place is its place in `batch`."""

    batch: Batch
    orders: Orders
    groups: Tensor | None = None  # For each row of `batch.x`. A group is held out whole.

    def __len__(self) -> int:
        return len(self.batch)

    def read(self, places: Tensor | None = None) -> Iterator[Batch]:
        yield self.batch if places is None else self.batch.part(places)

    def shuffled(self, places: np.ndarray, epoch: int, epochs: int = 1) -> Tensor:
        return self.orders.of(places, epoch, epochs)

    def prepared(self, learner: Learner) -> Self:
        """Small or sparse rows are standardised once, and others each time they are read."""
        x = self.batch.x
        is_small = x.numel() * x.element_size() <= 4 << 20
        if learner.profile.standardizer is None or not (is_small or x.is_sparse_csr):
            return self
        groups = None if self.groups is None else torch.tensor(self.batch.visited(self.groups))
        return replace(self, batch=learner.standardized(self.batch), groups=groups)

    def gathered(self, places: Tensor, learner: Learner) -> Batch:
        """These rows as a batch of their own, standardised and weighted."""
        parts = [learner.standardized(batch) for batch in self.read(places)]
        return learner.profile.weighted(Batch.joined(parts))

    def classes(self) -> np.ndarray:
        """Each row's class; with several labels a row, all are of one."""
        classes = self.batch.classes()
        return np.zeros(len(self), np.uint8) if classes is None else self.batch.visited(classes)


def held_out_parts(rows: Rows, seed: int, most_folds: int) -> list[np.ndarray]:
    """The places of about `HELD_OUT_ROWS` rows, by class. Small data gives several such parts."""
    weights = rows.batch.visited(rows.batch.row_weights)
    count = len(rows) if weights is None else effective_rows(weights)
    if rows.groups is None:
        members, classes = None, rows.classes()
    else:
        members = np.unique(rows.batch.visited(rows.groups), return_inverse=True)[1]
        classes = np.zeros(members.max() + 1, np.uint8)

    # The rows, or the groups, are shuffled within each class and dealt out in turn.
    counts, dealt = np.bincount(classes), Orders(seed).numbers(len(classes), epoch=-1).numpy()
    dealt = dealt[classes[dealt].astype(np.min_scalar_type(len(counts))).argsort(kind="stable")]
    strides = np.full(len(counts), count / HELD_OUT_ROWS)
    if members is None:
        strides = strides.clip(max=counts / min(_RARE_ROWS, HELD_OUT_ROWS / len(counts)))
    is_tiny = len(rows) < min(HELD_OUT_ROWS, _TINY_CELLS / rows.batch.x.shape[1])
    folds = _TINY_FOLDS if is_tiny else _FOLDS
    strides = np.maximum(folds, strides).astype(int)
    starts, parts = counts.cumsum() - counts, []
    for fold in range(min(most_folds, folds, math.ceil(folds * HELD_OUT_ROWS / count))):
        spans = zip(starts, counts, strides, strict=True)
        # A class's only row has to stay.
        part = [dealt[at : at + n][(fold - at) % step :: step] for at, n, step in spans if n > 1]
        chosen = np.sort(np.concatenate([dealt[:0], *part]))
        parts.append(chosen if members is None else np.flatnonzero(np.isin(members, chosen)))
    return [part for part in parts if len(part)]


@dataclass(eq=False)
class Fold:
    """A learner, and the rows that it trains on. There are none if a caller brings the batches."""

    learner: Learner
    rows: Rows = field(init=False)
    places: np.ndarray = field(init=False)
    held: np.ndarray = field(init=False)
    epochs: int = 0
    is_settled: np.ndarray | None = None  # By place, if settled rows are skipped.
    best: list[Tensor] = field(default_factory=list)  # The kept weights at the best review.

    @classmethod
    def without(cls, held: np.ndarray, rows: Rows, learner: Learner) -> Self:
        fold = cls(learner)
        fold.rows, fold.places, fold.held = rows, np.delete(np.arange(len(rows)), held), held
        return fold

    def visits(self, epochs: int = 1) -> Tensor:
        """The places to visit in the next `epochs` epochs."""
        places = self.places
        if self.is_settled is not None:
            is_due = ~self.is_settled
            is_due[self.epochs % _REVISIT :: _REVISIT] = True
            due = places.compress(is_due.take(places))
            places = due if len(due) else places
        self._visits = self.rows.shuffled(places, self.epochs, epochs)
        return self._visits

    def end_epoch(self, learned: list[Learned]) -> None:
        """`learned` is what became of the latest `visits`."""
        self.epochs += 1
        if self.is_settled is not None:
            assert isinstance(self.learner.method, RuleMethod)
            leads = torch.cat([part.leads for part in learned if part.leads is not None])
            is_settled = self.learner.method.are_settled(leads).cpu().numpy()
            self.is_settled[self._visits.numpy()[: len(is_settled)]] = is_settled

    def train(self, epochs: int) -> None:
        learner, end = self.learner, self.epochs + epochs
        while self.epochs < end:
            most = ROWS_PER_CALL // len(self.places) if self.is_settled is None else 1
            at_once = max(1, min(most, end - self.epochs))
            batches = self.rows.read(self.visits(at_once))
            self.end_epoch([learner.learn(learner.admit(batch)) for batch in batches])
            self.epochs += at_once - 1

    def admit_held_out(self, seed: int) -> None:
        """From now on the held-out rows count twice, among others that keep the classes' shares."""
        classes = self.rows.classes()
        counts = np.bincount(classes).clip(min=1)
        held = np.bincount(classes[self.held], minlength=len(counts))
        share = min(1.0, _JOINING_SHARE * (held / counts).max())
        chances = (share * counts - 2 * held) / (counts - held).clip(min=1)
        draws = np.random.default_rng(seed % 2**64).random(len(self.places))
        maybe = np.flatnonzero(draws < chances.max())  # Few, if the rows are many.
        others = self.places[maybe[draws[maybe] < chances[classes[self.places[maybe]]]]]
        self.places = np.sort(np.concatenate([others, self.held, self.held]))
