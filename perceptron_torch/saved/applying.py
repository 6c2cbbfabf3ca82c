"""A saved model on a file of any size, a batch at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from perceptron_torch.data.raw import Raw, Table
from perceptron_torch.data.reading import Reading
from perceptron_torch.functional import class_indices, probabilities
from perceptron_torch.output import text
from perceptron_torch.saved.model import Model

if TYPE_CHECKING:
    from perceptron_torch.metrics import Quality


@dataclass
class PredictionColumns:
    """What `predict` writes for each row."""

    name: str = "prediction"
    copied: Sequence[int | str] = ()  # Input columns, written first.
    scores: bool = True
    probabilities: bool = False
    threshold: float | None = None  # The probability above which the second class is predicted.


def write_predictions(
    model: Model, reading: Reading, wanted: PredictionColumns, file: IO[bytes]
) -> int:
    """One CSV row for each of the source's rows, in order. Returns their number."""
    titles, count = _titles(model, wanted), 0
    labels = pa.array([text.csv_cell(label) for label in model.preprocessing.classes.values])
    for raw in reading:
        copied, start = _copied(raw, wanted.copied), count
        for scores in _scores(model, reading, raw):
            indices, figures = _results(model, scores, wanted)
            cells = [column[count - start :][: len(scores)] for column in copied.values()]
            cells += labels.take(indices), *(pa.array(row).cast(pa.string()) for row in figures)
            if count == 0:
                file.write(_header([*copied, *titles]).encode())
            lines = pc.binary_join_element_wise(*cells, ",").to_pylist()
            file.write(("\n".join(lines) + "\n").encode())
            count += len(scores)
    _require_rows(count, reading)
    return count


def evaluate(model: Model, reading: Reading) -> tuple["Quality", int]:
    """The quality on the source's rows, and their number."""
    from perceptron_torch.metrics import Tally  # Slow to import, and `predict` has no use for it.

    tally, count = Tally(len(model.classes)), 0
    for raw in reading:
        true = reading.targets(raw)
        for scores in _scores(model, reading, raw):
            tally.update(scores, true[: len(scores)], model.temperature)
            true, count = true[len(scores) :], count + len(scores)
    _require_rows(count, reading)
    return tally.compute(), count


def _scores(model: Model, reading: Reading, raw: Raw) -> Iterator[Tensor]:
    return model.score_slabs(reading.slabs(raw, model.layer.out_features, dtype=model.row_dtype))


def _require_rows(count: int, reading: Reading) -> None:
    if count == 0:
        raise ValueError(f"{reading.source} has no rows")


def _titles(model: Model, wanted: PredictionColumns) -> list[str]:
    """Also refuses what the model cannot give, before any row is read."""
    labels, titles = model.preprocessing.classes.values, [wanted.name]
    if wanted.threshold is not None and len(labels) != 2:
        raise ValueError(f"--threshold is for two classes, and this model has {len(labels):,}")
    if wanted.threshold is not None and not 0 < wanted.threshold < 1:
        raise ValueError(f"--threshold is a probability between 0 and 1, not {wanted.threshold}")
    if wanted.probabilities or wanted.threshold is not None:
        model.require_temperature()
    if wanted.scores:
        titles += ["score"] if len(labels) == 2 else [f"score_{label}" for label in labels]
    return titles + [f"probability_{label}" for label in labels if wanted.probabilities]


def _header(titles: list[str]) -> str:
    if repeated := [title for title, count in Counter(titles).items() if count > 1]:
        raise ValueError(f"two output columns would be named {repeated[0]!r}; see --name")
    return ",".join(map(text.csv_cell, titles)) + "\n"


def _results(
    model: Model, scores: Tensor, wanted: PredictionColumns
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The predicted class indices, and the columns of figures."""
    indices = class_indices(scores).numpy()
    figures = list(scores.float().numpy().T) if wanted.scores else []
    if wanted.probabilities or wanted.threshold is not None:
        shares = probabilities(scores, model.require_temperature()).numpy()
        figures += list(shares.T) if wanted.probabilities else []
        if wanted.threshold is not None:
            indices = (shares[:, 1] > wanted.threshold).astype(int)
    return indices, figures


def _copied(raw: Raw, columns: Sequence[int | str]) -> dict[str, Any]:
    """The input's cells as they were spelled, under their column's name."""
    copied = {}
    for column in columns:
        if not isinstance(raw, Table):
            raise ValueError(f"--copy is for tables, and {raw.source} holds an array")
        position = raw.position(column, "--copy")
        cells = raw.columns[position].cast(pa.string()).to_pylist()
        copied[raw.title(position)] = pa.array(map(text.csv_cell, cells), pa.string())
    return copied
