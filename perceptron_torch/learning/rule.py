"""The perceptron rule as a learner's method."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from perceptron_torch import kernels
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import Outcome, Rule, Weights, mixing
from perceptron_torch.kernels.threads import torch_limited_to
from perceptron_torch.learning.profile import Profile
from perceptron_torch.learning.settings import MAX_EPOCHS, RuleSettings, is_automatic
from perceptron_torch.learning.states import prefixed, under

DEFAULT_LR = 0.5

# The bias is the weight of a constant 1, and beside hundreds of features of that size it would
# learn too slowly for unequal classes. So wide rows are scaled down to the length of this many.
LONGEST_ROW = 16
MARGIN = 3  # In updates. One update adds 2 · lr · ‖x‖² to its own row's score.
_STREAM_STRIDE = 2.5
_FINE_VALUES = 64  # The noise is one update. Narrower rows are cheap, and afford more of it.
_FEWEST_VISITS = 12_000  # Before training may end.
_FINE_EPOCHS, _LONGEST_STRIDE = 2, 16.0
_SETTLED = 2  # A row that is this many noises past the margin seldom calls for an update.


class RuleMethod:
    """Weights in the profile's units, which start from zeros.

    Attributes:
        ranks: how many train together, by averaging their weights.
        mix_every: the batches between those averagings; `None` is once an epoch.
    """

    measure_name = "mistakes"
    network = None  # Only SGD needs one.
    least_fall, least_gain = 0.015, 0  # Of the held-out log loss, from one review to the next.

    def __init__(self, profile: Profile, settings: RuleSettings, bias: bool, seed: int) -> None:
        self.profile, self.settings, self.seed = profile, settings, seed
        self.is_automatic = is_automatic(settings)
        self.lr, self.keep = settings.lr or DEFAULT_LR, settings.keep or "average"
        self.mix_every: int | None = 1
        self.ranks, self.batches = 1, 0
        self.stride = 1.0  # Multiplies the steps, but not the margin or the noise.
        shapes = [(profile.units, profile.features), (profile.units,)][: 1 + bias]
        zeros = [profile.like.new_zeros(shape) for shape in shapes]
        self.weights = Weights.of(zeros, averaging=self.keep == "average")

    def rule(self, standardizes: bool = True) -> Rule:
        settings, profile = self.settings, self.profile
        # Unequal row weights widen both, or each heavy row would throw the weights off.
        update = 2 * self.lr * profile.row_length * profile.mean_weight * profile.weight_spread
        if profile.is_surveyed:
            fineness = max(1.0, _FINE_VALUES / profile.row_values)
        else:  # A stream's rows may never come again, so each must teach more.
            update, fineness = update / _STREAM_STRIDE, 1.0
        margin = MARGIN * update if isinstance(settings.margin, str) else settings.margin
        noise = settings.noise
        noise = self.is_automatic * fineness * update if isinstance(noise, str) else noise
        standardizer = profile.standardizer if standardizes else None
        return Rule(
            self.lr * self.stride, margin, settings.multiclass, standardizer, noise, self.seed
        )

    @property
    def can_converge(self) -> bool:
        """With noise, an epoch without updates says nothing of the next."""
        return not self.rule().noise

    @property
    def fewest_visits(self) -> float:
        return _FEWEST_VISITS * self.profile.weight_spread

    def most_epochs(self, rows: int) -> int:
        return MAX_EPOCHS

    def parameters(self) -> list[Tensor]:
        return self.weights.last()

    def kept(self) -> list[Tensor]:
        """New tensors, if they are the average."""
        return self.weights.averaged() if self.keep == "average" else self.parameters()

    def start_from(self, parameters: Sequence[Tensor], rows_behind: int = 0) -> None:
        """In the average, these weights count as much as `rows_behind` rows."""
        for own, given in zip(self.parameters(), parameters, strict=True):
            own.copy_(given)
        for lag in self.weights.lags():
            lag.zero_()
        self.weights.seen = rows_behind

    def start_afresh(self) -> None:
        """The noise makes scores into log odds, so the bias can start at the classes' shares."""
        if self.weights.bias is not None and self.is_automatic:
            self.weights.bias.copy_(torch.from_numpy(self.rule().noise * self.profile.prior))

    def pace(self, epochs: float) -> None:
        """Rows that still gain after this many epochs are clean enough for longer steps."""
        self.stride = min(_LONGEST_STRIDE, max(1.0, epochs / _FINE_EPOCHS))

    def learn(self, batch: Batch) -> Outcome:
        self.batches += 1
        weight = self.weights.weight
        if batch.x.is_sparse_csr and weight.is_cpu and not weight.T.is_contiguous():
            # The sparse kernel wants each feature's weights side by side.
            self.weights.weight = weight.T.contiguous().T
        is_mixing = self.ranks > 1 and mixing.is_due(self.batches, self.mix_every)
        with mixing.mixed_afterwards(self.weights, is_mixing):
            rule = self.rule(standardizes=not batch.is_standardized)
            return kernels.run(batch, self.weights, rule, self.settings.backend)

    def end_epoch(self, updates: float, rows: int) -> float:
        if self.ranks > 1 and self.mix_every != 1:
            mixing.mix(self.weights)
        return int(updates)

    def are_settled(self, leads: Tensor) -> Tensor:
        rule = self.rule()
        return leads > (rule.margin or 0) + _SETTLED * rule.noise

    def forget(self, memory: float) -> None:
        """Let the average stand for the latest `memory` rows."""
        weights = self.weights
        if weights.seen > 1.125 * memory:  # Not after each batch, since it touches all weights.
            remembered = math.ceil(memory)
            for lag in weights.lags():
                lag.mul_(remembered / weights.seen)
            weights.seen = remembered

    def threads(self) -> AbstractContextManager[None]:
        """Beside the CPU kernel, torch has only small jobs."""
        uses_kernel = self.profile.like.is_cpu and self.settings.backend == "auto"
        return torch_limited_to(1 if uses_kernel else None)

    def can_load(self, state: dict[str, Any]) -> bool:
        is_averaged = "weights.weight_lag" in state
        return "weights.weight" in state and is_averaged == (self.keep == "average")

    def state_dict(self) -> dict[str, Any]:
        weights = self.weights.named() | {"seen": self.weights.seen}
        return {"batches": self.batches} | prefixed("weights", weights)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights, self.batches = Weights(**under("weights", state)), state["batches"]
