"""What training by the rule and by SGD have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch, Converted
from perceptron_torch.inputs.targets import TargetKind
from perceptron_torch.kernels import Standardizer
from perceptron_torch.learning.calibration import Calibration, Evidence, evidence_rows
from perceptron_torch.learning.orders import Orders
from perceptron_torch.learning.profile import Profile
from perceptron_torch.learning.ranks import Ranks
from perceptron_torch.learning.settings import CommonSettings
from perceptron_torch.learning.states import moved, prefixed, under
from perceptron_torch.learning.stopping import CONVERGED, Stopping, automatic_patience
from perceptron_torch.learning.survey import NO_ROWS


class Learner(ABC):
    """Takes batches, ends epochs, and gives the kept weights and its state.

    Call `survey` first if the rows can be read twice. Otherwise they are a stream, and the learner
    measures them as they come. It trains in standardised units, and `kept` takes raw rows.

    Attributes:
        unseen, seen: scores of rows before they were learned from, and after training.
        pocket: for keep="best", the parameters with the fewest training errors so far.
    """

    measure_name: str  # What `end_epoch` returns.

    def __init__(self, settings: CommonSettings, profile: Profile) -> None:
        settings.check()
        self.settings, self.profile = settings, profile
        self.stopping, self.ranks = Stopping(), Ranks()
        self.unseen: Evidence | None = None
        self.seen: Evidence | None = None
        self.pocket: list[Tensor] | None = None
        self.pocket_errors = math.inf
        self.rows_learned = 0
        self._sample: Batch | None = None
        self._epoch_rows = 0
        self._epoch_measure: Any = 0

    @property
    @abstractmethod
    def keep(self) -> str: ...

    @property
    @abstractmethod
    def lr(self) -> float: ...

    @abstractmethod
    def parameters(self) -> list[Tensor]:
        """The weights being trained, in the order of a layer's parameters."""

    @abstractmethod
    def learn(self, batch: Batch) -> Any:
        """Train on the batch's rows. After an error the learner is spoiled."""

    @abstractmethod
    def start_from(self, parameters: Sequence[Tensor]) -> None:
        """Go on from these weights, which take raw rows."""

    @abstractmethod
    def is_same_kind(self, state: dict[str, Any]) -> bool:
        """Whether it can load this state."""

    @abstractmethod
    def threads(self) -> AbstractContextManager[None]:
        """Limits torch's threads to what suits this learner. Run no user's model under it."""

    @abstractmethod
    def _scores(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """Raw rows' scores under parameters in the learner's own units."""

    @abstractmethod
    def _adapt(self, earlier: Standardizer | None, sample: Batch) -> None:
        """The profile of the rows has changed."""

    @abstractmethod
    def _judge_epoch(self, measure: float, count: int) -> float:
        """Tell `stopping` about the epoch. Returns its measure as users see it."""

    def survey(self, batches: Iterable[Batch]) -> None:
        """Look at all the rows before training. `batches` may be read twice."""
        earlier = self.profile.standardizer
        batches = Converted(batches, self.present)
        self._sample = self.profile.survey(batches, self.settings.class_weight, self.ranks)
        self._adapt(earlier, self._sample)

    @property
    def wants_survey(self) -> bool:
        is_balanced = self.settings.class_weight == "balanced"
        return self._sample is None and (self.profile.measures_rows or is_balanced)

    def end_epoch(self, batches: Iterable[Batch] = ()) -> float:
        """Returns the epoch's updates or mean loss. `batches` are read only for keep="best"."""
        measure, count = map(self.ranks.sum, (float(self._epoch_measure), self._epoch_rows))
        if count == 0:
            raise ValueError(NO_ROWS)
        self._epoch_measure = self._epoch_rows = 0
        self.profile.agree(self.ranks)
        measure = self._judge_epoch(measure, count)
        if self.keep == "best":
            errors = self._errors(batches, self.parameters())
            if errors <= self.pocket_errors:
                self.pocket = [tensor.detach().clone() for tensor in self.parameters()]
                self.pocket_errors = errors
        return measure

    def go_on(self, batches: Iterable[Batch]) -> None:
        """Prepare to train further, on rows that may be new."""
        if self.stopping.reason is not None:
            self.stopping.restart()
        if self.pocket is not None:  # It has to win its place again.
            self.pocket_errors = self._errors(batches, self.pocket)
        self.seen = None

    def fit(self, batch: Batch, epochs: int, orders: Orders) -> list[float]:
        """A whole run on rows that are all at hand. Returns each epoch's measure."""
        batch = self.present(batch)
        self.survey([batch])
        measures: list[float] = []
        while self.stopping.reason is None and len(measures) < epochs:
            measures += self._run_epochs(batch, orders, len(measures), epochs)
        self.finish()
        return measures

    def fit_more(self, batch: Batch, orders: Orders) -> list[float]:
        """One more epoch, on a part of the data. Returns its measure, if any row counted."""
        batch = self.present(batch)
        if len(batch) == 0:
            return []
        self.go_on([batch])
        measures = self._run_epochs(batch, orders, done=0, limit=1)
        self.stopping.restart()  # One part of the data says nothing of the rest.
        return measures

    def finish(self) -> None:
        """Score some training rows for the calibration, and let go of them."""
        if self._sample is not None:
            self.seen = self._evidence(self.weighted(self._sample))
        self._sample = None

    def kept(self) -> list[Tensor]:
        """New tensors with the weights to predict by, for raw rows."""
        own = [*self.parameters(), *(self.pocket or [])]
        kept = self._to_raw(self._kept())
        shared = {tensor.data_ptr() for tensor in own}
        return [rows.copy(tensor) if tensor.data_ptr() in shared else tensor for tensor in kept]

    def has_given(self, parameters: Sequence[Tensor]) -> bool:
        """Whether these are the kept weights, and not something that a user put in their place."""
        for given, own in zip(parameters, self.kept(), strict=True):
            # Another device rounds differently, most of all in a bias that a long sum went into.
            rounding = max(1e-5, 4 * torch.finfo(given.dtype).eps)
            leeway = 10 * rounding * float(own.abs().max()) if own.dim() == 1 else 0
            if not torch.allclose(given.detach().to(own), own, rtol=rounding, atol=leeway):
                return False
        return True

    def calibration(self) -> Calibration:
        kept = self._kept()
        weights = sum(tensor.numel() for tensor in kept) / self.profile.units
        rows_per_weight = max(1, self.profile.rows) / weights
        return Calibration(self.unseen, self.seen, self._size_of(kept), rows_per_weight)

    def beats_guessing(self) -> bool:
        """After `finish`: whether the training rows show that anything was learned."""
        return self.seen is None or self.seen.beats_guessing()

    def trains_like(self, state: dict[str, Any]) -> bool:
        """Whether the state is of a learner that also measured the rows as this one would."""
        names = "standardizes", "measures_rows"
        is_same = (state[f"profile.{name}"] == getattr(self.profile, name) for name in names)
        return self.is_same_kind(state) and all(is_same)

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors, under flat names."""
        state = {"rows_learned": self.rows_learned, "pocket_errors": self.pocket_errors}
        state |= prefixed("stopping", vars(self.stopping))
        state |= prefixed("profile", self.profile.state_dict())
        state |= prefixed("pocket", dict(enumerate(self.pocket or [])))
        for name, evidence in ("unseen", self.unseen), ("seen", self.seen):
            state |= prefixed(name, evidence.tensors() if evidence else {})
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows_learned, self.pocket_errors = state["rows_learned"], state["pocket_errors"]
        self.stopping = Stopping(**under("stopping", state))
        self.profile.load_state_dict(under("profile", state), like=self.parameters()[0])
        self.pocket = list(under("pocket", state).values()) or None
        unseen, seen = under("unseen", state), under("seen", state)
        self.unseen = Evidence(**unseen) if unseen else None
        self.seen = Evidence(**seen) if seen else None

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        like = self.profile.like
        dtype = torch.promote_types(dtype or like.dtype, torch.float32)
        if (like.device, like.dtype) != (device, dtype):
            self.load_state_dict(moved(self.state_dict(), device, dtype))

    def _run_epochs(self, batch: Batch, orders: Orders, done: int, limit: int) -> list[float]:
        """At least one of the `limit` epochs of `fit`."""
        self.learn(orders.arrange(batch, self.stopping.epochs))
        return [self.end_epoch([batch])]

    def _parts(self, batch: Batch, step_rows: int = 1) -> Iterator[Batch]:
        """The batch as it is to be trained on, cut where its last rows are to be scored first."""
        batch = self.present(batch)
        count, profile = len(batch), self.profile
        if count == 0:
            return
        most_scored = evidence_rows(profile.units)
        if profile.is_surveyed and self._sample is not None:  # The first epoch's last rows.
            total = profile.rows // self.ranks.count
            scored_from = total - min(most_scored, math.ceil(total / 3)) - self.rows_learned
            scored_from = scored_from if self.stopping.epochs == 0 else count
        elif self._observe(batch):  # The batch's last rows, once two thirds of all rows are past.
            scored_from = count - min(most_scored, math.ceil((self.rows_learned + count) / 3))
        else:
            scored_from = count
        self.rows_learned += count
        batch = self.weighted(batch)
        if scored_from >= count:
            yield batch
            return
        cut = max(0, scored_from) // step_rows * step_rows
        if cut:
            yield batch.part(slice(cut))
            batch = batch.part(slice(cut, None))
        if cut or self.rows_learned > count:  # Untrained weights are evidence of nothing.
            evidence = self._evidence(batch.gathered(slice(-most_scored, None)), batch)
            self.unseen = self.unseen.followed_by(evidence) if self.unseen else evidence
        yield batch

    def _observe(self, batch: Batch) -> bool:
        """Measure a stream's batch, if it is time to. Returns whether it was."""
        earlier = self.profile.standardizer
        if not self.profile.is_due(len(batch)):
            return False
        self._adapt(earlier, self.profile.observe(batch, self.settings.class_weight))
        return True

    def present(self, batch: Batch) -> Batch:
        """Without the rows whose class has a weight of 0."""
        class_weight = self.settings.class_weight
        if not isinstance(class_weight, dict) or all(class_weight.values()):
            return batch
        return batch.only(self.weighted(batch).row_weights != 0)  # type: ignore[arg-type]

    def weighted(self, batch: Batch) -> Batch:
        return self.profile.weighted(batch, self.settings.class_weight)

    def _kept(self) -> Sequence[Tensor]:
        if self.keep != "best" or self.pocket is None or self.stopping.reason == CONVERGED:
            return self.parameters()
        return self.pocket

    def _to_raw(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        standardizer = self.profile.standardizer
        return parameters if standardizer is None else standardizer.to_raw(parameters)

    def _size_of(self, parameters: Sequence[Tensor]) -> float:
        """How large the scores are, as far as it depends on the output units' weights."""
        output_weight = [tensor for tensor in parameters if tensor.dim() == 2][-1]
        return torch.linalg.vector_norm(output_weight.detach()).item() or 1.0

    def _evidence(self, chosen: Batch, whole: Batch | None = None) -> Evidence:
        kept = self._kept()
        try:
            return Evidence.of(self._scores(chosen.x, kept).div_(self._size_of(kept)), chosen)
        except ValueError:
            if whole is not None:  # Name the row by its number in the user's batch.
                rows.require_finite(whole.x, among=whole.order)
            raise

    def _errors(self, batches: Iterable[Batch], parameters: Sequence[Tensor]) -> float:
        """The training errors of fixed weights, counted with the rows' weights."""
        errors = 0.0
        for batch in batches:
            for slab in self.weighted(batch).slabs(self.profile.units, 4 << 20):
                scores = self._scores(slab.x, parameters)
                slab = replace(slab, x=scores).to(scores.device)
                if slab.kind is TargetKind.CLASSES:
                    wrong = scores.argmax(dim=1) != slab.targets
                else:
                    wrong = ((scores > 0) != (slab.targets > 0)).sum(dim=1)
                errors += float(
                    (wrong if slab.row_weights is None else wrong * slab.row_weights).sum()
                )
        return self.ranks.sum(errors)

    def _patience(self, count: int) -> int | None:
        patience = self.settings.patience
        return automatic_patience(max(1, count)) if isinstance(patience, str) else patience
