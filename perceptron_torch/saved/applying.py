"""A saved model on a file of any size, a batch at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from perceptron_torch.data.raw import Raw, Table
from perceptron_torch.data.reading import Reading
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
    threshold: float | None = None


def write_predictions(model: Model, reading: Reading, wanted: PredictionColumns, file: Any) -> int:
    """One line of CSV text for each of the source's rows, in order. Returns their number."""
    about, count = model.preprocessing, 0
    labels, titles = about.classes.values, [wanted.name]
    if wanted.scores:
        titles += ["score"] if about.units == 1 else [f"score_{label}" for label in labels]
    titles += [f"probability_{label}" for label in labels if wanted.probabilities]
    for raw, part, scores in _scored(model, reading):
        copied = _copied(raw, wanted.copied, part)
        predicted = about.spelled(model.decide(scores, wanted.threshold))
        figures = list(scores.float().numpy().T) if wanted.scores else []
        figures += list(model.probabilities(scores).numpy().T) if wanted.probabilities else []
        cells = [*map(_csv_cells, [*copied.values(), pa.array(predicted)])]
        cells += (pa.array(column).cast(pa.string()) for column in figures)
        lines = pc.binary_join_element_wise(*cells, ",").to_pylist()
        file.write(_header([*copied, *titles]) if count == 0 else "")
        file.write("\n".join(line or '""' for line in lines) + "\n")  # Readers skip a blank line.
        count += len(scores)
    return count


def evaluate(model: Model, reading: Reading, threshold: float | None) -> tuple["Quality", int]:
    """The quality on the source's rows, and their number."""
    from perceptron_torch.metrics import Tally  # Slow to import, and `predict` has no use for it.

    tally, count = Tally(len(model.classes), model.preprocessing.is_multi_label), 0
    for raw, part, scores in _scored(model, reading):
        if part.start == 0:
            true = reading.targets(raw)
        tally.update(scores, true[part], model.temperature, model.decide(scores, threshold))
        count += len(scores)
    return tally.compute(), count


def _scored(model: Model, reading: Reading) -> Iterator[tuple[Raw, slice, Tensor]]:
    """Each slab's batch, its place in that batch, and its scores."""
    part = None
    for raw in filter(len, reading):
        part = slice(0, 0)
        for scores in model.score_slabs(reading.slabs(raw, dtype=model.row_dtype)):
            part = slice(part.stop, part.stop + len(scores))
            yield raw, part, scores
    if part is None:
        raise ValueError(f"{reading.source} has no rows")


def _header(titles: list[str]) -> str:
    if repeated := [title for title, count in Counter(titles).items() if count > 1]:
        raise ValueError(f"two output columns would be named {repeated[0]!r}; see --name")
    return ",".join(map(text.csv_cell, titles)) + "\n"


def _csv_cells(column: Any) -> Any:
    encoded = (
        pa.chunked_array(column.cast(pa.string()))
        .combine_chunks()
        .fill_null("")
        .dictionary_encode()
    )
    return pa.array(map(text.csv_cell, encoded.dictionary.to_pylist())).take(encoded.indices)


def _copied(raw: Raw, columns: Sequence[int | str], part: slice) -> dict[str, Any]:
    """The input's cells as they were spelled, under their column's name."""
    if isinstance(raw, Table):
        positions = [raw.position(column, "--copy") for column in columns]
        return {raw.title(at): raw.columns[at][part] for at in positions}
    if columns:
        raise ValueError(f"--copy is for tables, and {raw.source} holds an array")
    return {}
