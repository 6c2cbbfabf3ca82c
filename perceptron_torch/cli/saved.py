"""The options of the commands that take a saved model: predict, evaluate and export."""

import re
from argparse import ArgumentParser
from importlib import import_module
from pathlib import Path

from perceptron_torch.cli import PROGRAM


def predict(arguments: list[str], purpose: str) -> None:
    parser = _parser("predict", purpose, reads_data=True)
    add = parser.add_argument
    add("--output", type=Path, help="the CSV file to write (default: print it)")
    add("--no-scores", action="store_true", help="leave out the scores")
    add("--probabilities", action="store_true", help="add each class's probability")
    copy_help = "an input column to write first, such as an id; may be repeated"
    add("--copy", type=_column, action="append", default=[], metavar="COLUMN", help=copy_help)
    add("--name", default="prediction", help="the name of the column of predictions")
    _run("predict", parser, arguments)


def evaluate(arguments: list[str], purpose: str) -> None:
    parser = _parser("evaluate", purpose, reads_data=True)
    parser.add_argument("--output", type=Path, help="also write the figures to this JSON file")
    _run("evaluate", parser, arguments)


def export(arguments: list[str], purpose: str) -> None:
    parser = _parser("export", purpose, reads_data=False)
    parser.add_argument("--output", type=Path, required=True, help="the .onnx file to write")
    _run("export", parser, arguments)


def _run(command: str, parser: ArgumentParser, arguments: list[str]) -> None:
    options = parser.parse_args(arguments)  # Before torch is imported, so that --help is quick.
    getattr(import_module("perceptron_torch.cli.applying"), command)(options)


def _parser(command: str, purpose: str, reads_data: bool) -> ArgumentParser:
    parser = ArgumentParser(f"{PROGRAM} {command}", description=purpose)
    parser.add_argument("--model", required=True, help="a run's folder, or its model.safetensors")
    if reads_data:
        parser.add_argument("--data", required=True, help="a file, an IDX folder or a built-in set")
        label_help = "the label's column, array or .npy file, if not as in training"
        parser.add_argument("--label", type=_column, help=label_help)
        threshold_help = "pick a label, or the second of two classes, above this probability"
        parser.add_argument("--threshold", type=float, help=threshold_help)
        add = parser.add_argument_group("the file's format, where it cannot be told").add_argument
        add("--header", choices=["true", "false"], help="whether the first row holds names")
        add("--delimiter", help="the character between cells; none for plain lines")
        add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
        add("--encoding", help="such as cp1252")
        add("--sheet", help="the sheet of an .xlsx file")
    return parser


def _column(given: str) -> int | str:
    return int(given) if re.fullmatch(r"-?\d+", given) else given
