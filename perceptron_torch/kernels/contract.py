"""What every back end is given, and what it must do with it.

A back end is a module with a function `run(batch, weights, rule) -> Outcome`. It runs the rule over
the rows `batch.order`, which is given and may repeat rows. It changes `weights` in place, except
for `seen`, which is the first visit's number. Row weights are in the weights' dtype, and a row of
weight 0 calls for no update.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import noise
from perceptron_torch.kernels.standardizer import Standardizer

WEIGHT_DTYPES = (torch.float32, torch.float64)


@dataclass(frozen=True)
class Rule:
    """The rule's settings; `PerceptronRule` explains them."""

    lr: float
    margin: float | None = None
    multiclass: str = "joint"
    standardizer: Standardizer | None = None  # If set, the rule runs on the rows it makes.
    noise: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        margin = 0 if self.margin is None else self.margin
        for name, value in ("lr", self.lr), ("margin", margin), ("noise", self.noise):
            if not isinstance(value, float | Real) or not 0 <= float(value) < math.inf:
                raise ValueError(f"{name} must be a finite number of 0 or more, not {value!r}")
        if self.multiclass not in ("joint", "ovr"):
            raise ValueError(f"multiclass must be 'joint' or 'ovr', not {self.multiclass!r}")

    def is_joint_for(self, batch: Batch) -> bool:
        """Signs say for each unit what it should do, so those units learn alone."""
        return self.multiclass == "joint" and not batch.has_signs

    def noise_for(self, batch: Batch, visit: int, count: int, weight: Tensor) -> Tensor:
        """What is added to the scores of `count` visits from number `visit` on: (count, units)."""
        return self.noise * noise.draws(self.is_joint_for(batch), self.seed, visit, count, weight)


class Outcome(NamedTuple):
    """What became of each visit."""

    updated: Tensor  # Whether it called for an update.
    # How far the right answer was ahead, noise included: the true class's score less the best
    # wrong one, or for units that learn alone the least of their y·f.
    leads: Tensor
    is_finite: Tensor | bool  # Whether every score was.

    def updates(self) -> int:
        """On the CPU by NumPy, which leaves no threads spinning, as torch does."""
        return int(
            np.count_nonzero(self.updated.numpy()) if self.updated.is_cpu else self.updated.sum()
        )


@dataclass
class Weights:
    """What the rule changes, in place. All float32 or all float64.

    The lags make averaging cost nothing on a right row. An update δ made after `t` rows is
    missing from the first `t` of the weights being averaged, so with lag = Σ t·δ the mean of the
    weights after each row is `weight - lag / seen`.
    """

    weight: Tensor  # (units, features)
    bias: Tensor | None = None  # (units,)
    weight_lag: Tensor | None = None
    bias_lag: Tensor | None = None
    seen: int = 0

    @classmethod
    def of(cls, parameters: Sequence[Tensor], averaging: bool) -> Self:
        """From [weight] or [weight, bias], which are not copied."""
        named = dict(zip(("weight", "bias"), parameters, strict=False))
        if averaging:
            named |= {f"{name}_lag": t.new_zeros(t.shape) for name, t in named.items()}
        return cls(**named, seen=0)

    def named(self) -> dict[str, Tensor]:
        """The tensors that are present."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(**{name: change(t) for name, t in self.named().items()}, seen=self.seen)

    def copy_(self, other: "Weights") -> None:
        for name, tensor in self.named().items():
            tensor.copy_(getattr(other, name))
        self.seen = other.seen

    def last(self) -> list[Tensor]:
        """[weight] or [weight, bias], not copied."""
        return [tensor for tensor in (self.weight, self.bias) if tensor is not None]

    def lags(self) -> list[Tensor]:
        """One for each of `last()`, or none without averaging."""
        return [tensor for tensor in (self.weight_lag, self.bias_lag) if tensor is not None]

    def averaged(self) -> list[Tensor]:
        """The mean of `last()` over the rows seen."""
        pairs, count = zip(self.last(), self.lags(), strict=True), max(self.seen, 1)
        # In one pass, which keeps the weight's layout.
        return [value.addcdiv(lag, value.new_full((), -count)) for value, lag in pairs]

    def within_reach(self, x: Tensor | None) -> list[tuple[Tensor, Any]]:
        """Each tensor, and the index of what rows `x` can change. Wide sparse ones reach little."""
        index: Any = ...
        if x is not None and x.is_sparse_csr and 8 * len(x.values()) < x.shape[1]:
            index = ..., x.col_indices().to(self.weight.device)
        return [(t, index if t.dim() == 2 else ...) for t in self.last() + self.lags()]


def needs_update(lead: float, margin: float, loses_tie: int, has_margin: int) -> int:
    """Whether the right answer is not far enough ahead. Numba and Triton both compile this.

    Args:
        lead: y·f for a unit on its own, f_true - f_best_wrong for the joint rule.
        margin: 0 where the rule has none.
        loses_tie: whether a lead of 0 gives the wrong prediction.
        has_margin: with a margin, a lead equal to it always updates.
    """
    return (lead < margin) | ((lead == margin) & (loses_tie | has_margin))
