"""A method of training, with the scaling before it and the calibration after it."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import Standardizer
from perceptron_torch.kernels.mixing import Ranks
from perceptron_torch.layers import Layer
from perceptron_torch.learning.calibration import Scored, rows_to_keep
from perceptron_torch.learning.descent import Descend, SGDMethod
from perceptron_torch.learning.profile import Profile
from perceptron_torch.learning.rule import LONGEST_ROW, RuleMethod
from perceptron_torch.learning.settings import RuleSettings, SGDSettings, check
from perceptron_torch.learning.states import moved, prefixed, under
from perceptron_torch.scoring import layer_scores

_UNSCORED = 16  # A long stream scores one batch in so many, since it costs as much as learning.


class Learned(NamedTuple):
    measure: Any  # The updates, or the summed loss as a tensor on its device.
    rows: int
    leads: Tensor | None = None


class Learner:
    """Takes raw batches, and gives weights for raw rows. It knows nothing of epochs.

    Call `survey` first if the rows can be read twice. Otherwise they are a stream, and are
    measured as they come.

    Attributes:
        evidence: scored rows that say how sure the weights may be.
        moves_bias: whether the calibration may. The exact rule's weights are left as they are.
    """

    def __init__(self, method: RuleMethod | SGDMethod) -> None:
        self.method, self.profile = method, method.profile
        self.evidence: Scored | None = None
        self.moves_bias = method.is_automatic and self.profile.centres
        self.rows_learned = self.rows_unscored = 0
        self.stored_factor = 0.0  # From an earlier format. It holds until there is new evidence.
        self.is_start_given = False
        self._start: list[Tensor] = []  # Given for raw rows, while the scaling may still change.

    @classmethod
    def for_rule(
        cls, shape: Sequence[int], bias: bool, like: Tensor, settings: RuleSettings, seed: int = 0
    ) -> Self:
        """`shape` is the weight's, and `like` has its dtype and device."""
        check(settings)
        has_automatic_margin = settings.margin == "auto"
        profile = Profile(shape, bias, like, settings, has_automatic_margin)
        profile.longest = LONGEST_ROW if has_automatic_margin else math.inf
        return cls(RuleMethod(profile, settings, bias, seed))

    @classmethod
    def for_sgd(cls, layer: Layer, settings: SGDSettings) -> Self:
        check(settings)
        first, *_, last = 2 * list(layer.parameters())
        shape = layer.out_features, layer.in_features
        profile = Profile(shape, last.dim() == 1, first, settings, is_automatic=settings.lr is None)
        return cls(SGDMethod(profile, settings, layer))

    def start_from(self, parameters: Sequence[Tensor]) -> None:
        """Go on from these weights, which take raw rows."""
        given = [tensor.detach().to(self.profile.like, copy=True) for tensor in parameters]
        self.method.start_from(_from_raw(given, self.profile.standardizer))
        self.is_start_given, self.evidence = True, None
        self._start = given if self.profile.standardizes and not self.profile.is_surveyed else []

    def survey(self, read: Callable[[], Iterable[Batch]], ranks: Ranks | None = None) -> None:
        """Measure all the rows, unless training has begun without that."""
        if self.profile.rows:
            return
        earlier = self.profile.standardizer
        self.profile.survey(lambda: map(self.profile.present, read()), ranks or Ranks())
        self._follow_scaling(earlier, is_first=True)
        self._start = []

    def admit(self, batch: Batch, memory: float = math.inf) -> Batch:
        """The batch as the method takes it. A stream's batch is measured on the way."""
        profile, batch = self.profile, self.profile.present(batch)
        if len(batch) and not profile.is_surveyed:
            earlier, is_first = profile.standardizer, profile.rows == 0
            profile.observe(batch, memory)
            self._follow_scaling(earlier, is_first)
        self.rows_learned += len(batch)
        return profile.weighted(batch)

    def learn(self, batch: Batch, descend: Descend | None = None) -> Learned:
        """Train on an admitted batch. After an error the learner is spoiled."""
        if isinstance(self.method, SGDMethod):
            return Learned(*self.method.learn(batch, descend))
        outcome = self.method.learn(batch)
        return Learned(outcome.updates(), len(batch), outcome.leads)

    def score_and_learn(self, batch: Batch, descend: Descend | None = None) -> Learned:
        """As `learn`, but now and then the batch's last rows first become evidence."""
        count, most = len(batch), rows_to_keep(self.profile.units)
        self.rows_unscored += count
        is_due = self.rows_learned < 4 * most or self.rows_unscored >= _UNSCORED * min(count, most)
        # Weights that have seen under two thirds of the rows say little about the final ones.
        step = getattr(self.method.settings, "batch_size", None) or 1
        cut = (count - min(count, most, math.ceil(self.rows_learned / 3))) // step * step
        if not is_due or count == 0 or self.rows_learned == count - cut:
            return self.learn(batch, descend)
        first = self.learn(batch.part(slice(cut)), descend) if cut else Learned(0, 0)
        rest = batch.part(slice(cut, None)) if cut else batch
        self.add_evidence(self.scored(rest, self.method.kept(), whole=batch))
        self.rows_unscored, second = 0, self.learn(rest, descend)
        return Learned(first.measure + second.measure, first.rows + second.rows)

    def standardized(self, batch: Batch) -> Batch:
        """The visits as rows of their own, as training sees them."""
        batch = batch if batch.order is None else batch.gathered()
        standardizer = self.profile.standardizer
        if standardizer is None or batch.is_standardized:
            return batch
        z = standardizer.apply(batch.x)
        return replace(batch, x=z, is_standardized=True).to(z.device)

    def scored(self, batch: Batch, kept: Sequence[Tensor], whole: Batch | None = None) -> Scored:
        """The visits under these weights. An error names its row in `whole`."""
        whole, batch = whole or batch, self.standardized(batch)
        try:
            scores = layer_scores(self.method.network, batch.x, kept)
        except ValueError:
            rows.require_finite(whole.x, among=whole.order)
            raise
        return Scored.of(scores.div_(size_of(kept)), batch, self.profile.prior * self.moves_bias)

    def add_evidence(self, scored: Scored) -> None:
        earlier = [self.evidence] if self.evidence else []
        self.evidence = Scored.joined([*earlier, scored], rows_to_keep(self.profile.units))
        self.stored_factor = 0.0

    def for_raw_rows(self, kept: Sequence[Tensor]) -> list[Tensor]:
        """New tensors with these weights, scaling and calibration folded in."""
        *kept, last = kept
        if self.evidence and self.evidence.prior.any():
            factor, share, _ = self.evidence.calibration
            offset = self.evidence.prior * (share / factor * size_of([*kept, last]))
            last = last + rows.converted(torch.from_numpy(offset), last)
        own, standardizer = [*kept, last], self.profile.standardizer
        raw = standardizer.to_raw(own) if standardizer else own
        addresses = {tensor.data_ptr() for tensor in own}
        return [t.clone() if t.data_ptr() in addresses else t for t in raw]

    def temperature(self, kept: Sequence[Tensor]) -> float:
        """What to divide the scores of these weights by, for probabilities."""
        factor = self.stored_factor or (self.evidence.calibration.factor if self.evidence else 1)
        return size_of(kept) / factor

    def twin(self) -> Self:
        """For the rule: one with weights of its own, and the same profile."""
        twin = copy.copy(self)
        twin.method = copy.copy(self.method)
        twin.method.load_state_dict(moved(self.method.state_dict(), self.profile.like))
        return twin

    def trains_like(self, state: dict[str, Any]) -> bool:
        """Whether the state is of the same method, and measured the rows as this one would."""
        names = "standardizes", "measures"
        is_same = (state[f"profile.{name}"] == getattr(self.profile, name) for name in names)
        return self.method.can_load(state) and all(is_same)

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors, under flat names."""
        state = {name: getattr(self, name) for name in _PLAIN_STATE} | self.method.state_dict()
        state |= prefixed("start", dict(enumerate(self._start)))
        state |= prefixed("evidence", self.evidence.state_dict() if self.evidence else {})
        return state | prefixed("profile", self.profile.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The tensors are copied to the learner's device and dtype."""
        state = moved(state, self.profile.like, unless=("evidence.", "profile.first_rows."))
        for name in _PLAIN_STATE:
            setattr(self, name, state[name])
        self.method.load_state_dict(state)
        self.profile.load_state_dict(under("profile", state))
        self._start, evidence = list(under("start", state).values()), under("evidence", state)
        self.evidence = Scored.from_state(evidence) if evidence else None

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        earlier = self.profile.like
        like = rows.empty_like_weights(device, dtype or earlier.dtype)
        if (earlier.device, earlier.dtype) != (like.device, like.dtype):
            state, self.profile.like = self.state_dict(), like
            self.load_state_dict(state)

    def _follow_scaling(self, earlier: Standardizer | None, is_first: bool) -> None:
        """What was learned stays in standardised units; a start keeps its meaning on raw rows."""
        later = self.profile.standardizer
        if is_first and not self.is_start_given:
            self.method.start_afresh()
        elif self._start and is_first:
            self.method.start_from(_from_raw(self._start, later))
        elif self._start and later is not earlier:
            old, new = (_from_raw(self._start, each) for each in (earlier, later))
            for parameter, before, after in zip(self.method.parameters(), old, new, strict=True):
                parameter.sub_(before).add_(after)


_PLAIN_STATE = "rows_learned", "rows_unscored", "moves_bias", "stored_factor", "is_start_given"


def _from_raw(raw: Sequence[Tensor], standardizer: Standardizer | None) -> Sequence[Tensor]:
    return standardizer.from_raw(raw) if standardizer else raw


def size_of(parameters: Sequence[Tensor]) -> float:
    """How large the scores are, as far as that depends on the output units."""
    output = parameters[-2:] if parameters[-1].dim() == 1 else parameters[-1:]
    return math.hypot(*map(torch.linalg.vector_norm, output)) or 1.0
