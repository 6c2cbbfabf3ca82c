"""The one form in which rows travel from a user to a kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs import rows
from perceptron_torch.inputs.targets import IGNORED, checked_targets, signs_of_classes


@dataclass(frozen=True)
class Batch:
    """Checked rows with their targets. Its length is the number of rows to visit."""

    x: Tensor  # (rows, features), dense or CSR
    targets: Tensor  # int32 class indices (rows,), or int8 ±1 for each unit (rows, units)
    row_weights: Tensor | None = None  # (rows,); each multiplies its row's step.
    order: Tensor | None = None  # The int64 numbers of the rows to visit; `None` is all, in turn.
    is_standardized: bool = False  # Already, by the learner that it is meant for.

    @classmethod
    def checked(
        cls,
        inputs: Any,
        targets: Any,
        row_weights: Any = None,
        order: Any = None,
        *,
        features: int,
        units: int,
    ) -> Self:
        """Check all but the features' values, which training sees for free in the scores.

        Leading dimensions are flattened. Rows of weight 0 or of target -100 are left out of the
        order, so that everything after this treats them as absent.
        """
        x, leading = rows.as_matrix(inputs, features)
        if x.numel() == 0:
            raise ValueError("there are no rows to train on")
        targets, present = _usable_targets(rows.as_rows(targets), leading, units)
        order = None if order is None else _checked_order(order, x.shape[0])
        batch = cls(x, rows.send(targets, x.device).contiguous(), order=order)
        batch = batch if present is None else batch.only(present)
        if row_weights is None:
            return batch
        row_weights = _checked_row_weights(row_weights, leading, x.device)
        batch = replace(batch, row_weights=row_weights)
        return batch if row_weights.all() else batch.only(row_weights != 0)

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        """Gathered batches, end to end."""
        if len(batches) == 1:
            return batches[0]
        x = rows.concatenated([batch.x for batch in batches])
        targets = torch.cat([batch.targets for batch in batches])
        if all(batch.row_weights is None for batch in batches):
            return replace(batches[0], x=x, targets=targets)
        weights = [
            torch.ones(len(b), device=x.device) if b.row_weights is None else b.row_weights
            for b in batches
        ]
        return replace(batches[0], x=x, targets=targets, row_weights=torch.cat(weights))

    def only(self, present: Tensor) -> Self:
        """Without the visits to rows where `present` is false."""
        if self.order is None:
            return replace(self, order=present.nonzero()[:, 0])
        return replace(self, order=self.order[present.to(self.order.device)[self.order]])

    def __len__(self) -> int:
        return self.x.shape[0] if self.order is None else self.order.shape[0]

    def row_numbers(self, places: slice | Tensor) -> Tensor:
        """Of the visits at these places."""
        if self.order is not None:
            return rows.take(self.order, places)
        if isinstance(places, slice):
            return torch.arange(*places.indices(len(self)), device=self.x.device)
        return places

    def part(self, places: slice | Tensor) -> Self:
        """The visits at these places. No row is copied."""
        return replace(self, order=self.row_numbers(places))

    def gathered(self, places: slice | Tensor = slice(None)) -> Self:
        """The visits at these places, as rows of their own in visiting order."""
        index = places if self.order is None else rows.take(self.order, places)
        row_weights = None if self.row_weights is None else rows.take(self.row_weights, index)
        x, targets = rows.take(self.x, index), rows.take(self.targets, index)
        return type(self)(x, targets, row_weights, None, self.is_standardized)

    def dense(self, places: slice | Tensor, like: Tensor) -> Self:
        """`gathered`, as dense rows with the dtype and device of `like`."""
        some = self.gathered(places)
        # Sparse rows are made dense where they lie, since not every device has sparse tensors.
        return replace(some, x=some.x.to_dense().to(like.dtype)).to(like.device)

    def visited(self, values: Tensor | None) -> Any:
        """A value for each row, as a NumPy array with a value for each visit."""
        if values is None:
            return None
        on_host = values.cpu().numpy()
        return on_host if self.order is None else on_host[self.order.cpu().numpy()]

    def slabs(self, width: int = 0, budget: int = rows.SLAB_BYTES) -> Iterator[Self]:
        """`gathered`, in pieces that leave room for `width` numbers a row."""
        return map(self.gathered, rows.slabs(len(self), rows.row_bytes(self.x) + 8 * width, budget))

    def to(self, device: torch.device) -> Self:
        moved = {
            name: rows.send(value, device)
            for name, value in vars(self).items()
            if isinstance(value, Tensor) and value.device != device
        }
        return replace(self, **moved) if moved else self  # type: ignore[arg-type]

    @property
    def has_signs(self) -> bool:
        return self.targets.dim() == 2

    def signs(self, units: int) -> Tensor:
        """The targets as ±1 for each unit: (rows, units)."""
        return self.targets if self.has_signs else signs_of_classes(self.targets, units)

    def classes(self) -> Tensor | None:
        """Each row's class index (0 or 1 for one unit); `None` if a row may have several."""
        if not self.has_signs:
            return self.targets
        return (self.targets[:, 0] > 0).to(torch.uint8) if self.targets.shape[1] == 1 else None


def _usable_targets(
    targets: Tensor, leading: tuple[int, ...], units: int
) -> tuple[Tensor, Tensor | None]:
    """The targets checked and flattened, and which rows have one; `None` if all do."""
    is_index = targets.shape == leading and targets.dtype in (torch.int32, torch.int64)
    if units > 1 and is_index and rows.all_within(targets, units):
        return targets.int().flatten(), None  # The usual case, in one pass.
    present = None
    if targets.is_signed() and (ignored := targets == IGNORED).any():
        if targets.dim() > len(leading):
            ignored = ignored.all(dim=-1, keepdim=True)
        targets, present = targets.masked_fill(ignored, 1), ~ignored.flatten()
    checked = checked_targets(targets, (*leading, units))
    return checked.reshape(-1, *checked.shape[len(leading) :]), present


def _checked_row_weights(given: Any, leading: tuple[int, ...], device: torch.device) -> Tensor:
    weights = rows.as_rows(given)
    if weights.shape != leading:
        raise ValueError(f"expected row weights of shape {leading}, got {tuple(weights.shape)}")
    is_wide = weights.dtype == torch.float64 and rows.has_float64(device)
    weights = weights.to(torch.float64 if is_wide else torch.float32).to(device).flatten()
    invalid = ~(weights.isfinite() & (weights >= 0))
    if invalid.any():
        row = int(invalid.nonzero()[0])
        raise ValueError(f"row weights must be finite and 0 or more; row {row} has {weights[row]}")
    return weights.contiguous()


def _checked_order(given: Tensor | np.ndarray, count: int) -> Tensor:
    order = rows.as_rows(given)
    is_index = order.dim() == 1 and order.dtype in (torch.int32, torch.int64)
    if not (is_index and rows.all_within(order, count)):
        raise ValueError(f"order must be a 1-D tensor of row numbers from 0 to {count - 1}")
    return order.long()
