"""What predict, evaluate and export do. A file of any size is read a batch at a time."""

import codecs
import re
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from perceptron_torch.data.raw import Raw, Table
from perceptron_torch.data.reading import Reading
from perceptron_torch.data.settings import Format
from perceptron_torch.output import files, text
from perceptron_torch.saved.export import export_onnx
from perceptron_torch.saved.model import Model, load, model_path

_TRAINED_SUFFIXES = ".ckpt", ".safetensors"
_RUN_FILE = re.compile(
    r"config\.yaml|metrics\.json|(epochs|test_predictions|weights|updates)\.csv|.*\.(png|gif)"
)


class _Slab(NamedTuple):
    batch: Raw
    rows: slice  # Of the batch.
    scores: Tensor
    true: Any  # The labels of the batch, if they were asked for.


def predict(options: Namespace) -> None:
    """One line of CSV for each of the source's rows, in order."""
    model, count, stdout = _open_model(options), 0, sys.stdout
    # The rows are UTF-8 on any console. A stand-in such as StringIO takes only text.
    console = codecs.getwriter("utf-8")(stdout.buffer) if hasattr(stdout, "buffer") else stdout
    with files.replacing(options.output) if options.output else nullcontext(console) as file:
        for slab in _scored(model, options):
            titles, columns = zip(*_columns(model, slab, options), strict=True)
            if repeated := [title for title, times in Counter[str](titles).items() if times > 1]:
                raise ValueError(f"two output columns would be named {repeated[0]!r}; see --name")
            lines = [] if count else [",".join(map(text.csv_cell, titles))]
            lines += pc.binary_join_element_wise(*columns, ",").to_pylist()
            file.write("\n".join([line or '""' for line in lines]) + "\n")  # Blank is no row.
            count += len(slab.scores)
    if options.output:
        _say(f"Wrote {count:,} predictions to {text.printable(options.output)}", options)


def evaluate(options: Namespace) -> None:
    from perceptron_torch.metrics import Tally  # Slow to import, and `predict` has no use for it.
    from perceptron_torch.report import summaries

    model = _open_model(options)
    tally, count = Tally(len(model.classes), model.preprocessing.is_multi_label), 0
    for _, rows, scores, true in _scored(model, options, needs_labels=True):
        tally.update(scores, true[rows], model.temperature, model.decide(scores, options.threshold))
        count += len(scores)
    quality = tally.compute()
    _say(summaries.of_evaluation(quality, count, model.preprocessing.classes.values), options)
    if options.output:
        files.write_json(options.output, {"rows": count, **quality.as_json(model.classes)})


def export(options: Namespace) -> None:
    export_onnx(_open_model(options), options.output)
    _say(f"Wrote {text.printable(options.output)}, checked against onnxruntime", options)


def _scored(model: Model, options: Namespace, needs_labels: bool = False) -> Iterator[_Slab]:
    given = {field.name: getattr(options, field.name) for field in fields(Format)}
    given["header"] = None if options.header is None else options.header == "true"
    reading, rows = Reading(model.preprocessing, options.data, Format(**given), options.label), None
    try:
        for batch in filter(len, reading):
            rows, true = slice(0, 0), reading.targets(batch) if needs_labels else None
            for scores in model.score_slabs(reading.slabs(batch, dtype=model.row_dtype)):
                rows = slice(rows.stop, rows.stop + len(scores))
                yield _Slab(batch, rows, scores, true)
    except ValueError as error:  # The readers' advice names config keys, which are options here.
        keys = rf"(?<= )data\.(?:test_(?=label))?({'|'.join(given)}|(?<=_)label)\b"
        raise ValueError(re.sub(keys, r"--\1", str(error))) from error
    if rows is None:
        raise ValueError(f"{options.data} has no rows")
    for note in reading.notes:
        print(f"note: {note}", file=sys.stderr)


def _columns(model: Model, slab: _Slab, options: Namespace) -> Iterator[tuple[str, Any]]:
    """Each output column's title, and its cells as they are written."""
    about, batch, labels = model.preprocessing, slab.batch, model.preprocessing.classes.values
    for column in options.copy:
        if not isinstance(batch, Table):
            raise ValueError(f"--copy is for tables, and {batch.source} holds an array")
        position = batch.position(column, "--copy")
        cells = batch.columns[position][slab.rows].cast(pa.string()).to_pylist()
        yield batch.title(position), _csv_cells(cells)
    yield options.name, _csv_cells(about.spelled(model.decide(slab.scores, options.threshold)))
    figures = {} if options.no_scores else {"score": slab.scores.float()}
    if options.probabilities:
        figures["probability"] = model.probabilities(slab.scores)
    for kind, matrix in figures.items():
        for label, values in zip(labels, matrix.numpy().T, strict=False):
            title = kind if matrix.shape[1] == 1 else f"{kind}_{label}"
            yield title, pa.array(values).cast(pa.string())


def _csv_cells(cells: list[Any]) -> Any:
    written = {cell: text.csv_cell(cell) for cell in set(cells)}
    return pa.array([written[cell] for cell in cells], pa.string())


def _say(message: str, options: Namespace) -> None:
    is_taken = options.output and files.is_open_as(options.output, 1)
    print(message, file=sys.stderr if is_taken else sys.stdout)


def _open_model(options: Namespace) -> Model:
    """Also refuses an output that would destroy an input, or a file that training wrote."""
    if options.output and options.output.is_file():
        output, given = options.output.resolve(), map(vars(options).get, ["data", "label"])
        inputs = [Path(path).expanduser() for path in given if isinstance(path, str)]
        inputs += [file for folder in inputs for file in folder.glob("*idx*")]
        for path in model_path(options.model), *inputs:
            if path.exists() and path.samefile(output):
                raise ValueError(f"--output would overwrite the input {path}")
        is_in_run = any(path.suffix in _TRAINED_SUFFIXES for path in output.parent.glob("*"))
        is_in_run &= output.with_name("config.yaml").exists()
        if output.suffix in _TRAINED_SUFFIXES or (is_in_run and _RUN_FILE.fullmatch(output.name)):
            raise ValueError(f"--output would overwrite {output}, which training wrote")
    return load(options.model)
