"""A saved model on a file of any size, a batch at a time."""

from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

import numpy as np
import polars as pl
from torch import Tensor

from perceptron_torch.data.raw import Raw
from perceptron_torch.data.settings import Format
from perceptron_torch.functional import class_indices, probabilities
from perceptron_torch.output import text
from perceptron_torch.saved.model import Model

if TYPE_CHECKING:
    from perceptron_torch.learning.metrics import Quality


def write_predictions(
    model: Model,
    source: str,
    format: Format,
    file: IO[bytes],
    with_scores: bool,
    with_probabilities: bool,
    notes: list[str],
) -> int:
    """One CSV row for each of the source's rows, in order. Returns their number."""
    spelled = model.preprocessing.classes.values
    labels = pl.Series("prediction", [text.cell(label) for label in spelled])
    names = ["score"] if len(spelled) == 2 else [f"score_{label}" for label in spelled]
    count = 0
    for raw in model.read(source, format):
        for scores in _scores(model, raw, notes):
            frame = labels.gather(class_indices(scores).numpy()).to_frame()
            if with_scores:
                frame = frame.hstack(
                    pl.from_numpy(scores.numpy().astype(np.float32), names, orient="row")
                )
            if with_probabilities:
                shares = probabilities(scores, model.require_temperature()).numpy()
                titles = [f"probability_{label}" for label in spelled]
                frame = frame.hstack(pl.from_numpy(shares, titles, orient="row"))
            file.write(frame.write_csv(include_header=count == 0).encode())
            count += len(frame)
    _require_rows(count, source)
    return count


def evaluate(
    model: Model, source: str, format: Format, label: int | str | None, notes: list[str]
) -> tuple["Quality", int]:
    """The quality on the source's rows, and their number."""
    from perceptron_torch.learning.metrics import Tally

    tally, count = Tally(len(model.classes)), 0
    for raw in model.read(source, format, label):
        true = model.preprocessing.targets(raw, label)
        for scores in _scores(model, raw, notes):
            tally.update(class_indices(scores), true[: len(scores)])
            true, count = true[len(scores) :], count + len(scores)
    _require_rows(count, source)
    return tally.compute(), count


def _scores(model: Model, raw: Raw, notes: list[str]) -> Iterator[Tensor]:
    return model.score_slabs(model.preprocessing.slabs(raw, notes, model.layer.out_features))


def _require_rows(count: int, source: str) -> None:
    if count == 0:
        raise ValueError(f"{source} has no rows")
