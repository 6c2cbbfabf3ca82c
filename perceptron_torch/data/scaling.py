"""Standardisation: the figures that are saved with a model, applied a slab at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs import rows
from perceptron_torch.kernels import Standardizer

_CACHED_BYTES = 4 << 20


@dataclass
class Scaling:
    """(x - center) / scale, for each feature. The figures are float64."""

    center: Tensor
    scale: Tensor
    fill: Tensor  # Stands in for a missing value.

    @classmethod
    def none(cls, features: int) -> Self:
        return cls(*(torch.full((features,), value).double() for value in (0.0, 1.0, 0.0)))

    def to_raw(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """The parameters that give unscaled rows the same scores, in float64."""
        return Standardizer(self.center, 1 / self.scale).to_raw(parameters)

    def apply(self, x: Tensor, index: Tensor, dtype: Any = np.float32) -> Tensor:
        """Rows `x[index]`, scaled, as new rows of NumPy's `dtype`."""
        if x.is_sparse_csr:
            x = rows.with_stored_columns(rows.take(x, index), self.center != 0)
            columns = x.col_indices()
            scaled = (x.values() - self.center[columns]) / self.scale[columns]
            values = torch.from_numpy(scaled.numpy().astype(dtype))
            return rows.csr(x.crow_indices(), columns, values, x.shape)
        is_wide = x.element_size() == 8 or x.dtype == torch.int32  # Then float32 would lose digits.
        working = torch.float64 if is_wide else torch.float32
        center, scale = self.center.to(working), self.scale.to(working)
        scaled = torch.from_numpy(np.empty((len(index), x.shape[1]), dtype))
        for part in rows.slabs(len(scaled), rows.row_bytes(x), _CACHED_BYTES):
            piece = rows.take(x, index[part]).to(working)
            torch.div(piece - center, scale, out=scaled[part])
        return scaled
