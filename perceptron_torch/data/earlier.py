"""How format versions 1 and 2 measured features. Their runs resume only on the same bits."""

from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from perceptron_torch.data.scaling import Scaling
from perceptron_torch.data.schema.numbers import is_text
from perceptron_torch.inputs import rows


def measure_columns(columns: list[np.ndarray], train: np.ndarray) -> Scaling:
    """The mean and deviation of a table's columns of numbers, missing values apart."""
    scaling = Scaling.none(len(columns))
    for at, values in enumerate(columns):
        seen = values[train][~np.isnan(values[train])]
        offsets = seen - seen.mean()
        deviation = np.sqrt(np.einsum("i,i", offsets, offsets) / len(seen))
        scaling.center[at], scaling.scale[at] = seen.mean(), deviation or 1
    return scaling


def measure_matrix(x: Tensor, train: Tensor) -> Scaling:
    """The mean and deviation; for sparse rows the largest size."""
    scaling = Scaling.none(x.shape[1])
    if x.is_sparse_csr:
        seen = rows.take(x, train)
        sizes = seen.values().abs().double()
        scaling.scale.scatter_reduce_(0, seen.col_indices(), sizes, "amax", include_self=False)
    else:
        origin, (sums, squares) = x[train[0]].double().numpy(), np.zeros((2, x.shape[1]))
        for part in rows.slabs(len(train), 8 * x.shape[1], 1 << 20):
            offsets = rows.take(x, train[part]).double().numpy() - origin
            sums += offsets.sum(axis=0)
            squares += np.einsum("ij,ij->j", offsets, offsets)
        shift = sums / len(train)
        deviation = np.sqrt(np.maximum(squares / len(train) - shift**2, 0))
        scaling = Scaling(torch.from_numpy(origin + shift), torch.from_numpy(deviation))
    scaling.scale[scaling.scale == 0] = 1
    return scaling


def had_words(cells: Any) -> bool:
    """Whether a column has a number such as 1.8-, which was a word then."""
    return is_text(cells) and bool(pc.any(pc.match_substring_regex(cells, r"\d[-−]\s*$")).as_py())
