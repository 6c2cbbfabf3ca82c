"""Centring and scaling as training sees it: applied as rows are read, so that none is stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from perceptron_torch.inputs import rows


@dataclass(frozen=True)
class Standardizer:
    """z = (x - center) · scale for each feature, clipped to ±limit.

    The clipping keeps a wild cell from wrecking the weights. It is for training only: `to_raw`
    folds the rest into the weights, which then take rows as they are.
    """

    center: Tensor  # (features,), in the weights' dtype.
    scale: Tensor
    limit: float = math.inf

    def apply(self, x: Tensor) -> Tensor:
        """The standardised rows, in the weights' dtype. A cell that is not finite becomes NaN.

        Dense rows go to the weights' device. Sparse ones stay sparse, on the host.
        """
        if not x.is_sparse_csr:
            return self._standardized(rows.converted(x, self.scale), self.center, self.scale)
        center, scale = self.center.cpu(), self.scale.cpu()
        x = rows.with_stored_columns(x.cpu(), center != 0)
        columns = x.col_indices()
        center, scale = (each.index_select(0, columns) for each in (center, scale))
        values = self._standardized(x.values(), center, scale)
        return rows.csr(x.crow_indices(), columns, values, x.shape)

    def to_raw(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """The parameters that give raw rows the scores that these give standardised rows.

        Only the first layer changes: its weight, and the bias that follows it.
        """
        weight, *rest = (tensor.detach() for tensor in parameters)
        weight = weight * self.scale
        if rest and rest[0].dim() == 1:
            rest[0] = rest[0] - self._score_of_center(weight)
        return [weight, *rest]

    def from_raw(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """The inverse of `to_raw`."""
        weight, *rest = (tensor.detach() for tensor in parameters)
        if rest and rest[0].dim() == 1:
            rest[0] = rest[0] + self._score_of_center(weight)
        return [weight / self.scale, *rest]

    def to(self, device: torch.device) -> Self:
        return replace(self, center=self.center.to(device), scale=self.scale.to(device))

    def _standardized(self, x: Tensor, center: Tensor, scale: Tensor) -> Tensor:
        x = x.to(scale.dtype)
        # 0 · x is NaN for an infinite x, which the clipping would otherwise hide.
        return (x - center).mul_(scale).clamp_(-self.limit, self.limit).add_(x, alpha=0)

    def _score_of_center(self, weight: Tensor) -> Tensor:
        # Not a matrix product, which TF32 or autocast would round.
        parts = rows.slabs(len(weight), rows.row_bytes(weight), 4 << 20)
        return torch.cat([(weight[part] * self.center).sum(dim=1) for part in parts])
