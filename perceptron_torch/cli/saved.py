"""The commands that take a saved model: predict, evaluate and export.

None imports Lightning, and torch is imported only after the arguments are parsed.
"""

import codecs
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from perceptron_torch.cli import PROGRAM
from perceptron_torch.data.settings import Format
from perceptron_torch.output import files, text

if TYPE_CHECKING:
    from perceptron_torch.data.reading import Reading
    from perceptron_torch.saved.model import Model

_FORMAT_KEYS = [field.name for field in fields(Format)]
_TRAINED_SUFFIXES = ".ckpt", ".safetensors"
_RUN_FILE = re.compile(
    r"config\.yaml|metrics\.json|(epochs|test_predictions|weights|updates)\.csv|.*\.(png|gif)"
)


def predict(arguments: list[str], purpose: str) -> None:
    parser = _parser("predict", purpose, reads_data=True)
    add = parser.add_argument
    add("--output", type=Path, help="the CSV file to write (default: print it)")
    add("--no-scores", action="store_true", help="leave out the scores")
    add("--probabilities", action="store_true", help="add each class's probability")
    copy_help = "an input column to write first, such as an id; may be repeated"
    add("--copy", type=_column, action="append", default=[], metavar="COLUMN", help=copy_help)
    add("--name", default="prediction", help="the name of the column of predictions")
    options = parser.parse_args(arguments)
    from perceptron_torch.saved.applying import PredictionColumns, write_predictions

    model, output = _open_model(options), options.output
    wanted = PredictionColumns(
        name=options.name,
        copied=options.copy,
        scores=not options.no_scores,
        probabilities=options.probabilities,
        threshold=options.threshold,
    )
    # The rows are UTF-8 on any console. A stand-in such as StringIO takes only text.
    stdout = (
        codecs.getwriter("utf-8")(sys.stdout.buffer)
        if hasattr(sys.stdout, "buffer")
        else sys.stdout
    )
    target = files.replacing(output) if output else nullcontext(stdout)
    with _reading(model, options) as reading, target as file:
        count = write_predictions(model, reading, wanted, file)
    if output:
        _say(f"Wrote {count:,} predictions to {text.printable(output)}", options)


def evaluate(arguments: list[str], purpose: str) -> None:
    parser = _parser("evaluate", purpose, reads_data=True)
    parser.add_argument("--output", type=Path, help="also write the figures to this JSON file")
    options = parser.parse_args(arguments)
    from perceptron_torch.report import summaries
    from perceptron_torch.saved import applying

    model = _open_model(options)
    with _reading(model, options) as reading:
        quality, count = applying.evaluate(model, reading, options.threshold)
    _say(summaries.of_evaluation(quality, count, model.preprocessing.classes.values), options)
    if options.output:
        files.write_json(options.output, {"rows": count, **quality.as_json(model.classes)})


def export(arguments: list[str], purpose: str) -> None:
    parser = _parser("export", purpose, reads_data=False)
    parser.add_argument("--output", type=Path, required=True, help="the .onnx file to write")
    options = parser.parse_args(arguments)
    from perceptron_torch.saved.export import export_onnx

    export_onnx(_open_model(options), options.output)
    _say(f"Wrote {text.printable(options.output)}, checked against onnxruntime", options)


def _parser(command: str, purpose: str, reads_data: bool) -> ArgumentParser:
    parser = ArgumentParser(f"{PROGRAM} {command}", description=purpose)
    parser.add_argument("--model", required=True, help="a run's folder, or its model.safetensors")
    if reads_data:
        parser.add_argument("--data", required=True, help="a file, an IDX folder or a built-in set")
        label_help = "the label's column, array or .npy file, if not as in training"
        parser.add_argument("--label", type=_column, help=label_help)
        threshold_help = "pick a label, or the second of two classes, above this probability"
        parser.add_argument("--threshold", type=float, help=threshold_help)
        group = parser.add_argument_group("the file's format, where it cannot be told")
        group.add_argument(
            "--header", choices=["true", "false"], help="whether the first row holds names"
        )
        group.add_argument("--delimiter", help="the character between cells; none for plain lines")
        group.add_argument(
            "--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,"
        )
        group.add_argument("--encoding", help="such as cp1252")
        group.add_argument("--sheet", help="the sheet of an .xlsx file")
    return parser


def _column(given: str) -> int | str:
    return int(given) if re.fullmatch(r"-?\d+", given) else given


def _say(message: str, options: Namespace) -> None:
    is_taken = options.output and files.is_open_as(options.output, 1)
    print(message, file=sys.stderr if is_taken else sys.stdout)


def _open_model(options: Namespace) -> "Model":
    from perceptron_torch.saved.model import load, model_path

    if options.output and options.output.is_file():
        given = (vars(options).get(key) for key in ("data", "label"))
        inputs = [Path(path).expanduser() for path in given if isinstance(path, str)]
        inputs += [file for folder in inputs for file in folder.glob("*idx*")]
        _require_expendable(options.output.resolve(), [model_path(options.model), *inputs])
    return load(options.model)


def _require_expendable(output: Path, inputs: list[Path]) -> None:
    for path in inputs:
        if path.exists() and path.samefile(output):
            raise ValueError(f"--output would overwrite the input {path}")
    is_in_run = any(path.suffix in _TRAINED_SUFFIXES for path in output.parent.glob("*"))
    is_in_run &= output.with_name("config.yaml").exists()
    if output.suffix in _TRAINED_SUFFIXES or (is_in_run and _RUN_FILE.fullmatch(output.name)):
        raise ValueError(f"--output would overwrite {output}, which training wrote")


@contextmanager
def _reading(model: "Model", options: Namespace) -> Iterator["Reading"]:
    from perceptron_torch.data.reading import Reading

    format = Format(**{key: getattr(options, key) for key in _FORMAT_KEYS})
    format.header = None if options.header is None else options.header == "true"
    reading = Reading(model.preprocessing, options.data, format, options.label)
    try:
        yield reading
    except ValueError as error:  # The readers' advice names config keys, which are options here.
        keys = rf"(?<= )data\.(?:test_(?=label))?({'|'.join(_FORMAT_KEYS)}|(?<=_)label)\b"
        raise ValueError(re.sub(keys, r"--\1", str(error))) from error
    for note in reading.notes:
        print(f"note: {note}", file=sys.stderr)
