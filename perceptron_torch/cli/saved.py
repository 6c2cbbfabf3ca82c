"""The commands that take a saved model: predict, evaluate and export. None imports Lightning."""

import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from pathlib import Path

from perceptron_torch.cli import PROGRAM
from perceptron_torch.data.settings import Format
from perceptron_torch.output import files, text
from perceptron_torch.saved import applying
from perceptron_torch.saved.model import load, model_path

_FORMAT_KEYS = [field.name for field in fields(Format)]


def predict(arguments: list[str], purpose: str) -> None:
    parser = _parser("predict", purpose, reads_data=True)
    parser.add_argument("--output", type=Path, help="the CSV file to write (default: print it)")
    parser.add_argument("--no-scores", action="store_true", help="write only the labels")
    parser.add_argument("--probabilities", action="store_true", help="add each class's probability")
    options = _parse(parser, arguments)
    model = load(options.model)
    target = (
        files.replacing(options.output, "wb") if options.output else nullcontext(sys.stdout.buffer)
    )
    with _reading(options) as (format, notes), target as file:
        count = applying.write_predictions(
            model, options.data, format, file, not options.no_scores, options.probabilities, notes
        )
    if options.output:
        print(f"Wrote {count:,} predictions to {text.printable(options.output)}")


def evaluate(arguments: list[str], purpose: str) -> None:
    parser = _parser("evaluate", purpose, reads_data=True)
    parser.add_argument(
        "--label", help="the label column or array, if not as in training; or a .npy file"
    )
    parser.add_argument("--output", type=Path, help="also write the figures to this JSON file")
    options = _parse(parser, arguments)
    from perceptron_torch.report import summaries

    model, label = load(options.model), options.label
    label = int(label) if label and re.fullmatch(r"-?\d+", label) else label
    with _reading(options) as (format, notes):
        quality, count = applying.evaluate(model, options.data, format, label, notes)
    print(summaries.of_evaluation(quality, count, model.preprocessing.classes.values))
    if options.output:
        files.write_json(options.output, {"rows": count, **quality.as_json(model.classes)})


def export(arguments: list[str], purpose: str) -> None:
    parser = _parser("export", purpose, reads_data=False)
    parser.add_argument("--output", type=Path, required=True, help="the .onnx file to write")
    options = _parse(parser, arguments)
    from perceptron_torch.saved.export import export_onnx

    export_onnx(load(options.model), options.output)
    print(f"Wrote {text.printable(options.output)}, checked against onnxruntime")


def _parser(command: str, purpose: str, reads_data: bool) -> ArgumentParser:
    parser = ArgumentParser(f"{PROGRAM} {command}", description=purpose)
    parser.add_argument("--model", required=True, help="a run's folder, or its model.safetensors")
    if reads_data:
        parser.add_argument("--data", required=True, help="a file, an IDX folder or a built-in set")
        group = parser.add_argument_group("the file's format, where it cannot be told")
        group.add_argument(
            "--header", choices=["true", "false"], help="whether the first row holds names"
        )
        group.add_argument("--delimiter", help="the character between cells")
        group.add_argument(
            "--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,"
        )
        group.add_argument("--encoding", help="such as cp1252")
        group.add_argument("--sheet", help="the sheet of an .xlsx file")
    return parser


def _parse(parser: ArgumentParser, arguments: list[str]) -> Namespace:
    options = parser.parse_args(arguments)
    inputs = [model_path(options.model), *(vars(options).get(key) for key in ("data", "label"))]
    if options.output and options.output.exists():
        for path in (Path(given).expanduser() for given in inputs if given):
            if path.exists() and path.samefile(options.output):
                raise ValueError(f"--output would overwrite the input {path}")
    return options


@contextmanager
def _reading(options: Namespace) -> Iterator[tuple[Format, list[str]]]:
    format = Format(**{key: getattr(options, key) for key in _FORMAT_KEYS})
    format.header = None if options.header is None else options.header == "true"
    notes: list[str] = []
    try:
        yield format, notes
    except ValueError as error:  # The readers' advice names config keys, which are options here.
        raise ValueError(
            re.sub(rf"(?<= )data\.({'|'.join(_FORMAT_KEYS)})\b", r"--\1", str(error))
        ) from error
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
