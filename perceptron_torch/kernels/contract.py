"""What every back end is given, and what it must do with it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from perceptron_torch import rows


@dataclass(frozen=True)
class Rule:
    """The rule's settings; `PerceptronRule` explains them."""

    lr: float
    margin: float | None = None
    multiclass: str = "joint"

    def __post_init__(self) -> None:
        for name, value in ("lr", self.lr), ("margin", 0 if self.margin is None else self.margin):
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise ValueError(f"{name} must be a finite number of 0 or more, not {value!r}")
        if self.multiclass not in ("joint", "ovr"):
            raise ValueError(f"multiclass must be 'joint' or 'ovr', not {self.multiclass!r}")

    def is_joint_for(self, examples: "Examples") -> bool:
        """A ±1 matrix says for each unit what it should do, so those units learn alone."""
        return self.multiclass == "joint" and examples.targets.dim() == 1


@dataclass(frozen=True)
class Examples:
    """Checked training rows."""

    x: Tensor  # (rows, features), dense or CSR
    targets: Tensor  # int32 class indices (rows,), or int8 signs (rows, units)
    row_weights: Tensor | None = None  # (rows,), in the weights' dtype

    def take(self, index: Tensor) -> "Examples":
        row_weights = None if self.row_weights is None else rows.take(self.row_weights, index)
        return Examples(rows.take(self.x, index), rows.take(self.targets, index), row_weights)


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

    @property
    def slots(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        return self.weight, self.bias, self.weight_lag, self.bias_lag

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self.slots if tensor is not None]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Weights":
        others = (None if tensor is None else change(tensor) for tensor in self.slots[1:])
        return Weights(change(self.weight), *others, seen=self.seen)  # type: ignore[misc, arg-type]

    def copy_(self, other: "Weights") -> None:
        for mine, theirs in zip(self.tensors, other.tensors, strict=True):
            mine.copy_(theirs)

    def last(self) -> list[Tensor]:
        """[weight] or [weight, bias], not copied."""
        return [tensor for tensor in self.slots[:2] if tensor is not None]

    def averaged(self) -> list[Tensor]:
        """The mean of `last()` over the rows seen."""
        lags = [lag for lag in self.slots[2:] if lag is not None]
        pairs = zip(self.last(), lags, strict=True)
        return [(lag / -max(self.seen, 1)).add_(value) for value, lag in pairs]

    def within_reach(self, x: Tensor) -> list[tuple[Tensor, tuple[slice | Tensor, ...]]]:
        """Each tensor with the index of the part that rows `x` can change."""
        columns: slice | Tensor = slice(None)
        if x.is_sparse_csr and 8 * len(x.values()) < x.shape[1]:
            columns = x.col_indices().to(self.weight.device)
        return [(t, (slice(None), columns)[: t.dim()]) for t in self.tensors]

    @contextmanager
    def restored_on_error(self, x: Tensor) -> Iterator[None]:
        """Undo training on `x` if it fails or is interrupted."""
        saved = [(tensor, part, tensor[part].clone()) for tensor, part in self.within_reach(x)]
        seen = self.seen
        try:
            yield
        except BaseException:
            for tensor, part, values in saved:
                tensor[part] = values
            self.seen = seen
            raise


Backend = Callable[[Examples, Tensor, Weights, Rule], tuple[Tensor, Tensor | bool]]
"""Run the rule over `examples` in `order` (int64 row numbers, repeats allowed).

Changes `weights` in place, except for `seen`. Returns whether each place in `order` called for
an update (bool), and whether every score was finite. A row of weight 0 calls for none.

A back end is a module with this function as `run`, and `reads_in_place(x, weight)`, which says
whether it takes rows `x` as they are. Other rows reach it converted, a slab at a time.
"""

WEIGHT_DTYPES = (torch.float32, torch.float64)
