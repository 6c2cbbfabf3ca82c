"""The options of the commands that take a saved model: predict, evaluate and export."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

_OUTPUTS = {
    "predict": "the CSV file to write (default: print it)",
    "evaluate": "also write the figures to this JSON file",
    "export": "the .onnx file to write",
}


def parsed(command: str, parser: ArgumentParser, arguments: list[str]) -> Namespace:
    add = parser.add_argument
    add("--model", required=True, help="a run's folder, or its model.safetensors")
    add("--output", type=Path, required=command == "export", help=_OUTPUTS[command])
    if command == "predict":
        add("--no-scores", action="store_true", help="leave out the scores")
        add("--probabilities", action="store_true", help="add each class's probability")
        copy_help = "an input column to write first, such as an id; may be repeated"
        add("--copy", type=_column, action="append", default=[], metavar="COLUMN", help=copy_help)
        add("--name", default="prediction", help="the name of the column of predictions")
    if command != "export":
        add("--data", required=True, help="a file, an IDX folder or a built-in set")
        label_help = "the label's column, array or .npy file, if not as in training"
        add("--label", type=_column, help=label_help)
        threshold_help = "pick a label, or the second of two classes, above this probability"
        add("--threshold", type=float, help=threshold_help)
        add = parser.add_argument_group("the file's format, where it cannot be told").add_argument
        add("--header", choices=["true", "false"], help="whether the first row holds names")
        add("--delimiter", help="the character between cells; none for plain lines")
        add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
        add("--encoding", help="such as cp1252")
        add("--sheet", help="the sheet of an .xlsx file")
    return parser.parse_args(arguments)


def _column(given: str) -> int | str:
    return int(given) if re.fullmatch(r"-?\d+", given) else given
