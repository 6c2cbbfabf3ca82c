"""One look at the training rows before the first epoch. Batch sizes do not change the result."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch

NO_ROWS = "there are no rows to train on: every row has a weight of zero, or the target -100"

_MOST_ROWS, _FEWEST_ROWS, _MOST_VALUES = 1024, 128, 1 << 20
_KEY_RANGE, _GOLDEN = 1 << 32, np.uint32(0x9E3779B9)


@dataclass
class Survey:
    rows: int
    sample: Batch  # Rows from all over the data; all of them, if there are few.
    class_totals: np.ndarray  # The summed row weights of each class. Empty unless asked for.
    total_weight: float
    total_squared_weight: float


def take_survey(batches: Iterable[Batch], classes: int = 0) -> Survey:
    """With `classes`, also sums the row weights of each class."""
    count, total_weight, total_squared, class_totals = 0, 0.0, 0.0, np.zeros(classes)
    parts: list[Batch] = []
    keys: list[np.ndarray] = []
    for batch in filter(len, batches):
        # Multiples of the golden ratio spread evenly, and fall in step with no pattern of labels.
        batch_keys = np.arange(count, count + len(batch), dtype=np.uint32)
        batch_keys *= _GOLDEN
        count += len(batch)
        highest_key = min(_KEY_RANGE, _KEY_RANGE * _sample_size(batch) // count) - 1
        if count == len(batch) and highest_key == _KEY_RANGE - 1:
            parts.append(batch.gathered())
            keys.append(batch_keys)
        else:
            chosen = np.flatnonzero(batch_keys <= highest_key)
            parts.append(batch.gathered(torch.from_numpy(chosen)))
            keys.append(batch_keys[chosen])

        weights = None if batch.row_weights is None else _visited(batch, batch.row_weights)
        weights = None if weights is None else weights.astype(np.float64, copy=False)
        total_weight += len(batch) if weights is None else weights.sum()
        total_squared += len(batch) if weights is None else np.einsum("i,i", weights, weights)
        if classes:
            class_totals += np.bincount(_visited(batch, required_classes(batch)), weights, classes)
    if count == 0:
        raise ValueError(NO_ROWS)

    sample = parts[0]
    if len(parts) > 1:  # Early batches gave more than their share.
        chosen = np.flatnonzero(np.concatenate(keys) <= highest_key)
        sample = Batch.joined(parts).gathered(torch.from_numpy(chosen))
    return Survey(count, sample, class_totals, float(total_weight), float(total_squared))


def required_classes(batch: Batch) -> torch.Tensor:
    classes = batch.classes()
    if classes is None:
        raise ValueError("class_weight needs one class for each row, not a matrix of labels")
    return classes


def _sample_size(batch: Batch) -> int:
    return max(_FEWEST_ROWS, min(_MOST_ROWS, _MOST_VALUES // batch.x.shape[1]))


def _visited(batch: Batch, values: torch.Tensor) -> np.ndarray:
    return (values if batch.order is None else rows.take(values, batch.order)).cpu().numpy()
