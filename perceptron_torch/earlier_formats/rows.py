"""The rows of a run that began in version 1 or 2, which resumes only on the same bits."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from perceptron_torch.data.dataset import Dataset, Source
from perceptron_torch.data.schema.fitting import ColumnFitter, FittedColumn, present
from perceptron_torch.data.schema.numbers import is_text
from perceptron_torch.data.schema.words import Vocabulary
from perceptron_torch.data.splitting import Split
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.limits import MAX_TERMS

_MOST_CELLS_SUMMED_DENSE = 1 << 27


class _Fitter(ColumnFitter):
    def _fit_column(self, position: int) -> FittedColumn:
        """A number such as 1.8- was a word, and percent signs were not recorded."""
        cells = self.table.columns[position]
        has_words = (
            is_text(cells) and pc.any(pc.match_substring_regex(cells, r"\d[-−]\s*$")).as_py()
        )
        if has_words and position not in self.roles:
            return self._fit_words(position)
        fitted = super()._fit_column(position)
        fitted.column.marks = fitted.column.marks.replace("%", "")
        return fitted

    def _fit_vocabulary(self, texts: list[str], text_columns: int) -> Vocabulary:
        return Vocabulary.fit(texts, MAX_TERMS // text_columns)


class _DenselySummed(Split):
    def _cells(self) -> Iterable[Tensor]:
        return (self.take(part).to_dense() for part in rows.slabs(len(self), 4 * self.x.shape[1]))


class EarlierSource(Source):
    fitter, doubts_labels = _Fitter, False

    def split(self, seed: int) -> Dataset:
        """Version 1 held every table dense, and version 2 kept to its checksum."""
        dataset = super().split(seed)
        if dataset.preprocessing.columns and dataset.train.x.numel() <= _MOST_CELLS_SUMMED_DENSE:
            dataset.train = _DenselySummed(**vars(dataset.train))
        return dataset

    def _measure(self, numbers: Any, train: np.ndarray) -> tuple[np.ndarray, ...]:
        mean, size = _mean_and_size(numbers, torch.from_numpy(train))
        return mean, mean, np.where(size == 0, 1, size)


def _mean_and_size(numbers: Any, index: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The size was the deviation, or in sparse rows the largest cell."""
    if isinstance(numbers, list):
        mean, size = np.zeros((2, len(numbers)))
        for at, values in enumerate(numbers):
            seen = present(values, index.numpy())
            mean[at], offsets = seen.mean(), seen - seen.mean()
            size[at] = np.sqrt(np.einsum("i,i", offsets, offsets) / len(seen))
    elif numbers.is_sparse_csr:
        (mean, size), x = np.zeros((2, numbers.shape[1])), rows.take(numbers, index)
        np.maximum.at(size, x.col_indices().numpy(), x.values().abs().double().numpy())
    else:
        origin = numbers[index[0]].double().numpy()
        sums, squares = np.zeros((2, len(origin)))
        for part in rows.slabs(len(index), 8 * len(origin), 1 << 20):
            offsets = rows.take(numbers, index[part]).double().numpy() - origin
            sums += offsets.sum(axis=0)
            squares += np.einsum("ij,ij->j", offsets, offsets)
        shift = sums / len(index)
        mean, size = origin + shift, np.sqrt(np.maximum(squares / len(index) - shift**2, 0))
    return mean, size
