"""How format versions 1 and 2 measured features. Their runs resume only on the same bits."""

from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch

from perceptron_torch.data.schema.numbers import is_text
from perceptron_torch.inputs import rows


def measured(numbers: Any, train: np.ndarray) -> tuple[np.ndarray, ...]:
    """Fill, centre and size: by mean and deviation, or for sparse rows by the largest cell."""
    index = torch.from_numpy(train)
    if isinstance(numbers, list):  # A table's columns.
        mean, size = np.zeros((2, len(numbers)))
        for at, values in enumerate(numbers):
            seen = values[train][~np.isnan(values[train])]
            mean[at], offsets = seen.mean(), seen - seen.mean()
            size[at] = np.sqrt(np.einsum("i,i", offsets, offsets) / len(seen))
    elif numbers.is_sparse_csr:
        (mean, size), x = np.zeros((2, numbers.shape[1])), rows.take(numbers, index)
        np.maximum.at(size, x.col_indices().numpy(), x.values().abs().double().numpy())
    else:
        origin = numbers[index[0]].double().numpy()
        sums, squares = np.zeros((2, len(origin)))
        for part in rows.slabs(len(train), 8 * len(origin), 1 << 20):
            offsets = rows.take(numbers, index[part]).double().numpy() - origin
            sums += offsets.sum(axis=0)
            squares += np.einsum("ij,ij->j", offsets, offsets)
        shift = sums / len(train)
        mean, size = origin + shift, np.sqrt(np.maximum(squares / len(train) - shift**2, 0))
    return mean, mean, np.where(size == 0, 1, size)


def had_words(cells: Any) -> bool:
    """Whether a column has a number such as 1.8-, which was a word then."""
    return is_text(cells) and bool(pc.any(pc.match_substring_regex(cells, r"\d[-−]\s*$")).as_py())
