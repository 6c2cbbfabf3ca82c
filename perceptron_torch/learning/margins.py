"""The margin that `margin="auto"` stands for."""

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs import rows

_SAMPLE_ROWS = 512


def automatic_margin(x: Tensor, lr: float, order: Tensor | None = None) -> float:
    """What one update adds to a typical row's own score: 2 · lr · mean ‖x‖².

    It follows the features' scale and `lr`, so neither needs tuning. The mean is over evenly
    spaced rows of `x[order]`, and is rounded so that dense and sparse rows agree on it.
    """
    count = x.shape[0] if order is None else len(order)
    size = min(
        count, _SAMPLE_ROWS, max(8, count // 8), max(8, rows.SLAB_BYTES // rows.row_bytes(x))
    )
    index = torch.from_numpy(np.arange(size) * count // size)
    sample = rows.take(x, index if order is None else order[index]).cpu()
    values = (sample.values() if sample.is_sparse_csr else sample).double().numpy().ravel()
    mean_square = float(np.einsum("i,i", values, values)) / size
    if not np.isfinite(mean_square):
        return 0.0  # Training goes on to name the row.
    return 2 * lr * float(f"{mean_square:.3g}")
