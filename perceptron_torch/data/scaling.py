"""Standardisation: fitted on the training rows, applied a slab at a time."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs import rows

_CACHED_BYTES = 4 << 20


@dataclass
class Scaling:
    """(x - center) / scale, for each feature, in float64."""

    center: Tensor
    scale: Tensor

    @classmethod
    def none(cls, features: int) -> Self:
        return cls(torch.zeros(features).double(), torch.ones(features).double())

    def apply(self, x: Tensor, index: Tensor | None = None, dtype: Any = np.float32) -> Tensor:
        """Rows `x[index]`, scaled, as new rows of NumPy's `dtype`."""
        if x.is_sparse_csr:
            x = x if index is None else rows.take(x, index)
            if self.center.any():
                return self.apply(x.to_dense(), dtype=dtype)
            values = torch.from_numpy(
                (x.values() / self.scale[x.col_indices()]).numpy().astype(dtype)
            )
            return rows.csr(x.crow_indices(), x.col_indices(), values, x.shape)
        working = (
            torch.float64 if x.element_size() == 8 or x.dtype == torch.int32 else torch.float32
        )
        center, scale = self.center.to(working), self.scale.to(working)
        scaled = torch.from_numpy(np.empty((len(x if index is None else index), x.shape[1]), dtype))
        for part in rows.slabs(len(scaled), rows.row_bytes(x), _CACHED_BYTES):
            piece = rows.take(x, part if index is None else index[part]).to(working)
            torch.div(piece - center, scale, out=scaled[part])
        return scaled
