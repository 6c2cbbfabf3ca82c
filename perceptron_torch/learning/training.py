"""A learner's epochs: when they end, and which weights are kept."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs.batch import Batch
from perceptron_torch.inputs.rows import row_bytes
from perceptron_torch.kernels.mixing import Ranks
from perceptron_torch.learning.calibration import rows_to_keep
from perceptron_torch.learning.descent import Descend, SGDMethod
from perceptron_torch.learning.folds import ROWS_PER_CALL, Fold, Rows
from perceptron_torch.learning.judge import Judge, next_review
from perceptron_torch.learning.learner import Learned, Learner
from perceptron_torch.learning.orders import Orders
from perceptron_torch.learning.rule import RuleMethod
from perceptron_torch.learning.scaling import NO_ROWS
from perceptron_torch.learning.settings import MAX_JUDGED_EPOCHS
from perceptron_torch.learning.states import moved, prefixed, under
from perceptron_torch.learning.stopping import CONVERGED, EPOCH_LIMIT, PLATEAU, Stopping

_UNJUDGED_EPOCHS = 10
_PRODUCTS_PER_CALL = 1 << 25  # Smaller epochs go into one call together.

Read = Callable[[], Iterable[Batch]]


class Training:
    """`fit` runs the epochs, and `finish` completes the model.

    A caller with a loop of its own calls `begin` if it has all the rows, and else `begin_reading`;
    in each epoch `learn` for each batch, and `end_epoch`; and last `finish`.

    Attributes:
        fold: after `begin`, the rows to visit.
        pocket: for keep="best", the parameters with the fewest training errors so far.
    """

    def __init__(self, learner: Learner, seed: int = 0) -> None:
        self.learner, self.seed, self.settings = learner, seed, learner.method.settings
        self.stopping, self.ranks = Stopping(), Ranks()
        self.fold: Fold | None = None
        self.judge: Judge | None = None
        self.pocket: list[Tensor] = []
        self.pocket_errors = math.inf
        self.held_out_accuracy: float | None = None
        self._judge_state: dict[str, Any] = {}  # Loaded, and waiting for the rows.
        self._epoch: list[Learned] = []

    @property
    def wants_judge(self) -> bool:
        return self.learner.method.is_automatic and self.settings.patience is not None

    def fit(self, rows: Rows, most_epochs: int | None) -> list[float]:
        """Returns each epoch's updates or mean loss."""
        method = self.learner.method
        if most_epochs is None:
            most_epochs = MAX_JUDGED_EPOCHS if self.wants_judge else method.most_epochs(len(rows))
        self.begin(rows)
        measures: list[float] = []
        while self.stopping.reason is None and len(measures) < most_epochs:
            measures += self._run_epochs(len(measures), most_epochs)
        return measures

    def fit_more(self, batch: Batch, orders: Orders) -> list[float]:
        """One more epoch, on a part of the data. Returns its measure, if any row counted."""
        learner, batch = self.learner, self.learner.profile.present(batch)
        if len(batch) == 0:
            return []
        self.go_on(lambda: [batch])
        self.place_in_cycle(0, 1, len(batch))
        visits = learner.admit(orders.arrange(batch, self.stopping.epochs))
        self.count(learner.score_and_learn(visits))
        measure = self.end_epoch(lambda: [batch])
        self.stopping.restart()  # One part of the data says nothing of the rest.
        return [measure]

    def begin(self, rows: Rows) -> None:
        """Measure the rows, and hold some out. In a distributed job every rank has them all."""
        learner = self.learner
        rows = replace(rows, batch=learner.profile.present(rows.batch))
        learner.survey(rows.read)
        rows, found = rows.prepared(learner), None
        # Rows that were learned from without a judge cannot become one.
        if self.wants_judge and (learner.rows_learned == 0 or self._judge_state):
            found = Judge.holding_out(learner, rows, self.seed, is_alone=self.ranks.count == 1)
        self.fold = found.folds[0] if found else Fold.without(np.arange(0), rows, learner)
        self.fold.epochs = self.stopping.epochs
        self._appoint(found)

    def begin_reading(self, read: Read | None, judging: Batch | None) -> None:
        """For a caller's own batches, which `read` gives again unless they are a stream."""
        learner = self.learner
        if read and (learner.profile.measures or self.settings.class_weight == "balanced"):
            learner.survey(read, self.ranks)
        batches = [learner.profile.weighted(judging)] if judging else []
        self._appoint(Judge([Fold(learner)], batches) if batches else None)

    def go_on(self, read: Read) -> None:
        """Prepare to train further, on rows that may be new."""
        if self.stopping.reason is not None or self.judge:
            self.stopping.restart()
        if self.pocket:  # Its errors were counted on the earlier rows.
            self.pocket_errors = self._errors(read, self.pocket)

    def start_from(self, parameters: Sequence[Tensor]) -> None:
        self.learner.start_from(parameters)
        self.pocket, self.pocket_errors = [], math.inf

    def place_in_cycle(self, start: float, end: float, count: int) -> None:
        """The next `count` rows take the run from `start` to `end`, as shares of the whole."""
        if isinstance(self.learner.method, SGDMethod):
            self.learner.method.place_in_cycle(start, end, count)

    def learn(self, batch: Batch, descend: Descend | None = None) -> None:
        """`descend` is for a caller that takes SGD's steps in its own way."""
        learner, batch = self.learner, self.learner.admit(batch)
        # Without a judge, only the first epoch has rows that are new to the weights.
        is_scored = self.fold and not (self.judge or self.stopping.epochs) and self.ranks.count == 1
        self.count((learner.score_and_learn if is_scored else learner.learn)(batch, descend))

    def count(self, learned: Learned) -> None:
        self._epoch.append(learned)

    def end_epoch(self, read: Read = tuple) -> float:
        """Returns the epoch's updates or mean loss. The rows are read only for keep="best"."""
        parts, self._epoch, method = self._epoch, [], self.learner.method
        total = self.ranks.sum(float(sum(part.measure for part in parts)))
        count = self.ranks.sum(sum(part.rows for part in parts))
        if count == 0:
            raise ValueError(NO_ROWS)
        self.learner.profile.agree(self.ranks)
        measure = method.end_epoch(total, count)
        if self.fold:
            self.fold.end_epoch(parts)
        self._decide(measure, count)
        if method.keep == "best":
            errors = self._errors(read, method.parameters())
            if errors <= self.pocket_errors:
                self.pocket, self.pocket_errors = [t.clone() for t in method.parameters()], errors
        return measure

    def finish(self) -> bool:
        """Let the held-out rows join, and let go of all rows.

        Returns whether the model does better than guessing, as far as is known.
        """
        learner, fold, verdict = self.learner, self.fold, None
        learner.method.ranks = 1  # Every rank does the same from here on.
        if self.judge and self.stopping.epochs:
            if fold and self.judge.latest_epoch < self.stopping.epochs:
                self.judge.review(self.stopping.epochs)
            if fold:
                self.judge.join(self.seed)
            verdict = learner.evidence
            self.held_out_accuracy = verdict.accuracy() if verdict else None
        elif fold:
            # Rows from the first epoch call for too little confidence, and these for too much.
            most = rows_to_keep(learner.profile.units) // 2
            some = Orders(self.seed).sample(len(fold.rows), most)
            verdict = learner.scored(fold.rows.gathered(some, learner), self.own_kept())
            learner.add_evidence(verdict)
        self.fold = self.judge = None
        return verdict is None or verdict.beats_guessing(learner.profile.prior)

    def kept(self) -> list[Tensor]:
        """New tensors with the weights to predict by, for raw rows."""
        return self.learner.for_raw_rows(self.own_kept())

    def temperature(self) -> float:
        return self.learner.temperature(self.own_kept())

    def state_dict(self) -> dict[str, Any]:
        state = self.learner.state_dict() | prefixed("stopping", vars(self.stopping))
        state |= prefixed("pocket", dict(enumerate(self.pocket)))
        state |= prefixed("judge", self.judge.state_dict() if self.judge else self._judge_state)
        return state | {"pocket_errors": self.pocket_errors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state)
        self.stopping = Stopping(**under("stopping", state))
        self.pocket = list(moved(under("pocket", state), self.learner.profile.like).values())
        self.pocket_errors, self._judge_state = state["pocket_errors"], under("judge", state)

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        self.learner.to(device, dtype)
        self.pocket = [tensor.to(self.learner.profile.like) for tensor in self.pocket]

    def _appoint(self, found: Judge | None) -> None:
        state, self._judge_state, self.judge = self._judge_state, {}, found
        self.learner.method.ranks = self.ranks.count
        if found and state:
            found.load_state_dict(state)
        if self.learner.profile.is_surveyed and self.learner.rows_learned == 0:
            self.learner.moves_bias &= found is not None

    def _run_epochs(self, done: int, limit: int) -> list[float]:
        """At least one of the `limit` epochs of `fit`."""
        fold, method = self.fold, self.learner.method
        assert fold is not None
        count = len(fold.places)
        products = count * row_bytes(fold.rows.batch.x) // 4 * self.learner.profile.units
        most = min(_PRODUCTS_PER_CALL // products, ROWS_PER_CALL // count, limit - done)
        # Short calls at first, or easy data would be run long past its convergence.
        epochs = int(min(most, max(1 + most // 4, 4 * done), self._epochs_until_decision(count)))
        is_single = fold.is_settled is not None or (done == 0 and not self.judge)
        if epochs <= 1 or is_single or not isinstance(method, RuleMethod):
            visits = fold.visits()
            self.place_in_cycle(done / limit, (done + 1) / limit, len(visits))
            for batch in fold.rows.read(visits):
                self.learn(batch)
            return [self.end_epoch(fold.rows.read)]

        (batch,) = fold.rows.read(fold.visits(epochs))
        updated = method.learn(self.learner.admit(batch)).updated.cpu().numpy()
        counts = np.add.reduce(updated.reshape(epochs, count), 1, np.uint32).tolist()
        if 0 in counts and method.can_converge:  # The epochs after that one changed nothing.
            counts = counts[: counts.index(0) + 1]
            method.weights.seen -= (epochs - len(counts)) * count
        fold.epochs += len(counts)
        is_watched = self.settings.patience is not None and not self.judge
        self.stopping.skip(0 if is_watched else len(counts) - 1)
        for updates in counts if is_watched else counts[-1:]:
            self._decide(updates, count)
        return counts

    def _epochs_until_decision(self, count: int) -> float:
        """Convergence needs no decision, since it changes nothing."""
        if self.judge and self.settings.patience == "auto":
            epochs, fewest = self.stopping.epochs, self._fewest_epochs(count)
            return next_review(epochs, self._rows_in_epoch(count), fewest) - epochs
        if self.judge or self.learner.method.keep == "best":
            return 1
        return self._patience(count) - self.stopping.stale_epochs

    def _decide(self, measure: float, count: int) -> None:
        """End an epoch that had this many updates, or this mean loss."""
        stopping, method = self.stopping, self.learner.method
        is_due = self._epochs_until_decision(count) <= 1
        stopping.skip(1)
        if self.judge and is_due:
            loss = self.judge.review(stopping.epochs)
            stopping.record(loss, self._patience(count), method.least_fall, method.least_gain)
            if stopping.reason == PLATEAU:
                self.judge.go_back()
        elif not self.judge and method.is_automatic and self.settings.patience == "auto":
            stopping.reason = EPOCH_LIMIT if is_due else None
        elif not self.judge:
            stopping.record(measure, self._patience(count))
        if measure == 0 and method.can_converge:
            stopping.reason = CONVERGED

    def _patience(self, count: int) -> float:
        """The epochs to wait for a fall. With the defaults and no judge, the epochs to run."""
        patience, fewest = self.settings.patience, self._fewest_epochs(count)
        if not isinstance(patience, str):
            return patience or math.inf
        if self.judge:  # At first the held-out log loss is too unsteady to stop by.
            return 1 if self.stopping.epochs >= fewest else math.inf
        if self.learner.method.is_automatic:
            return max(_UNJUDGED_EPOCHS, fewest)
        is_cycling = getattr(self.settings, "schedule", None) == "one_cycle"
        # A few rows give too noisy a count to judge in five epochs.
        return math.inf if is_cycling else max(5, math.ceil(5000 / count))

    def _fewest_epochs(self, count: int) -> int:
        return math.ceil(self.learner.method.fewest_visits / self._rows_in_epoch(count))

    def _rows_in_epoch(self, visited: int) -> int:
        """With those that are held out or skipped."""
        return len(self.fold.rows) if self.fold else visited

    def own_kept(self) -> Sequence[Tensor]:
        """In the learner's units."""
        method = self.learner.method
        # Who asks for the exact rule expects the weights that separated the rows.
        if self.stopping.reason == CONVERGED and not method.is_automatic:
            return method.parameters()
        return self.pocket if method.keep == "best" and self.pocket else method.kept()

    def _errors(self, read: Read, parameters: Sequence[Tensor]) -> float:
        """The training errors of fixed weights, counted with the rows' weights."""
        learner, errors = self.learner, 0.0
        for batch in read():
            batch = learner.profile.weighted(learner.profile.present(batch))
            for slab in batch.slabs(learner.profile.units, 4 << 20):
                errors += learner.scored(slab, parameters).errors()
        return self.ranks.sum(errors)
