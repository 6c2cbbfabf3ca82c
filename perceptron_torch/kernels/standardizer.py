"""Centring and scaling as the rule sees it: applied as rows are read, so that none is stored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from perceptron_torch.inputs import rows


@dataclass(frozen=True)
class Standardizer:
    """z = x · scale + shift, for each feature."""

    scale: Tensor  # (features,), in the weights' dtype.
    shift: Tensor
    longest: float  # A row whose ‖z‖² is larger takes a shorter step; see `damping`.
    keeps_zeros: bool = False  # Only features that are never 0 have a shift, so CSR stays CSR.

    def apply(self, x: Tensor) -> Tensor:
        """The standardised rows, in the weights' dtype."""
        if x.is_sparse_csr and self.keeps_zeros:
            columns, values = x.col_indices(), x.values().to(self.scale.dtype)
            values = torch.addcmul(self.shift[columns], values, self.scale[columns])
            return rows.csr(x.crow_indices(), columns, values, x.shape)
        return torch.addcmul(self.shift, x.to_dense().to(self.scale.dtype), self.scale)

    def damping(self, z: Tensor) -> Tensor:
        """What each row's step is multiplied by, so that one wild cell cannot wreck the weights.

        It is `min(1, longest / ‖z‖²)` rounded down to a power of two, which every back end
        computes alike.
        """
        return (self.longest / rows.squared_lengths(z)).clamp(max=1).log2().floor().exp2()

    def to_raw(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """The parameters that give raw rows the scores that these give standardised rows.

        Only the first layer changes: its weight, and the bias that follows it.
        """
        weight, *rest = (tensor.detach() for tensor in parameters)
        if rest and rest[0].dim() == 1:
            rest[0] = rest[0] + (weight * self.shift).sum(dim=1)
        return [weight * self.scale, *rest]

    def from_raw(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """The inverse of `to_raw`."""
        weight, *rest = parameters
        weight = weight / self.scale
        if rest and rest[0].dim() == 1:
            rest[0] = rest[0] - (weight * self.shift).sum(dim=1)
        return [weight, *rest]

    def to(self, device: torch.device) -> Self:
        return replace(self, scale=self.scale.to(device), shift=self.shift.to(device))
