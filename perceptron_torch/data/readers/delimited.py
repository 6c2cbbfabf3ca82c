"""Delimited text of any size. Arrow splits it into cells, and every cell stays text."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from perceptron_torch.data.raw import Table
from perceptron_torch.data.readers.layout import SAMPLE_ROWS, Request, at_ends, find_layout
from perceptron_torch.data.readers.lines import (
    ONE_COLUMN,
    QUOTED,
    Lines,
    open_lines,
    standardize_quotes,
    unquoted,
)
from perceptron_torch.data.schema.numbers import any_number
from perceptron_torch.inputs.limits import require_table_width
from perceptron_torch.output.text import quoted

BLANKS, PLAIN_LINES = " ", "\x1e"
SAMPLE_CHARACTERS = 4_000_000
CHARACTERS_A_COLUMN = 1024  # Each column costs time in each block, so wide tables take longer ones.
_NAMED_DELIMITERS = {"\\t": "\t", "tab": "\t", "none": PLAIN_LINES}
_DELIMITERS = ";", "\t", ",", "|"  # A tie goes to the earlier one: commas also mark decimals.


def read(path: Path, request: Request) -> Iterator[Table]:
    with open_lines(path, request.format.encoding) as lines:
        text = lines.read(SAMPLE_CHARACTERS).removeprefix("\ufeff")
        text += lines.read(0)  # A very wide header still needs a row below it.
        if "\0" in text:
            raise ValueError(f"{path} is not a text file, and its ending names no other format")
        if re.match(r"(?i)(?:\s*+%.*+)*+\s*+@relation\s", text):
            raise ValueError(f"{path} is an ARFF or KEEL file; keep only the rows below its @data")
        delimiter = request.format.delimiter or _likeliest_delimiter(text, request, path)
        delimiter = _NAMED_DELIMITERS.get(delimiter, delimiter)
        if len(delimiter) != 1 or not delimiter.isascii():
            raise ValueError(f"data.delimiter must be one ASCII character, not {delimiter!r}")

        text = _standardized(text, delimiter, lines)
        sample = _first_rows(text, delimiter, SAMPLE_ROWS, path)
        layout = find_layout(list(sample.values()), request, str(path))
        start, first_row = [*sample, len(text)][layout.first_data_row], 0
        # In a table of one column a blank line is an empty cell, except at the end of the file.
        if layout.width == 1:
            start = len(re.sub(r"(\r\n|\r|\n)[\r\n]*\Z", r"\1", text[:start]))
        text = text[start:]
        while text:
            least = CHARACTERS_A_COLUMN * layout.width
            while (len(text) < least or (layout.width == 1 and _ends_blank(text))) and (
                more := lines.read()
            ):
                text += _standardized(more, delimiter, lines)
            if layout.width == 1 and not (text := text.rstrip("\r\n")):
                return
            columns = _columns(text, delimiter, layout.width, lines)
            may_be_lines = delimiter == ONE_COLUMN and not layout.names
            if may_be_lines and pc.any(pc.match_substring_regex(columns[0], "[\r\n]")).as_py():
                raise ValueError(
                    f"{path} has quotes that span lines; set data.delimiter to none if each line "
                    "is a row, or to ',' if it is CSV"
                )
            table = layout.table(columns, first_row, delimiter)
            yield table
            first_row += len(table)
            text = _standardized(lines.read(), delimiter, lines)


def _ends_blank(text: str) -> bool:
    return text[-4:].replace("\r\n", "\n").replace("\r", "\n").endswith("\n\n")


def _standardized(text: str, delimiter: str, lines: Lines | None = None) -> str:
    if delimiter == PLAIN_LINES:
        return re.sub(r"[^\r\n]+", lambda line: quoted(line[0]), text)
    if delimiter == BLANKS:
        text = "".join(" ".join(line.split()) + "\n" for line in text.splitlines())
    return standardize_quotes(text, delimiter, lines)


def _columns(text: str, delimiter: str, width: int, lines: Lines) -> list[Any]:
    """`text` is the rows that `lines` has read last."""
    names, content, ragged = list(map(str, range(width))), text.encode(), []

    def on_other_width(row: Any) -> str:
        if not row.text.strip(f" \t{delimiter}"):
            return "skip"
        ragged.append(row)
        return "error"

    try:
        return arrow_csv.read_csv(
            pa.py_buffer(content),
            arrow_csv.ReadOptions(
                column_names=names, block_size=len(content) + 1, use_threads=False
            ),
            arrow_csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=width > 1,
                invalid_row_handler=on_other_width,
            ),
            # Python has just encoded the text, so it needs no check.
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), check_utf8=False
            ),
        ).columns
    except pa.ArrowInvalid:
        if not ragged:
            raise
    found = re.search(rf"(?<![^\r\n]){re.escape(ragged[0].text)}[\r\n]", text)
    line = lines.number_of(text[found.start() if found else 0 :])
    raise ValueError(
        f"{lines.path}: line {line:,} has {ragged[0].actual_columns} cells, but the other rows "
        f"have {width} (split at {delimiter!r})"
    )


def _first_rows(text: str, delimiter: str, most: int, path: Path) -> dict[int, list[str]]:
    """Each row's place in `text`, and its trimmed cells. The rows may differ in width."""
    between, rows = re.escape(delimiter), {}
    cell = rf"(?:{QUOTED}|[^{between}\r\n]*+)"
    records = re.finditer(rf"{cell}(?:{between}{cell})*+", text)
    for record in islice((record for record in records if record[0].strip(" ")), most):
        cells = re.findall(rf"({cell}){between}", record[0] + delimiter)
        require_table_width(path, len(cells))
        rows[record.start()] = [unquoted(cell).strip() for cell in cells]
    return rows


def _likeliest_delimiter(text: str, request: Request, path: Path) -> str:
    """The one that gives rows of one width, the most numbers, and the columns that are expected."""
    text = "".join(line[0] for line in islice(re.finditer(r"[^\r\n]+[\r\n]", text), 100))
    samples, merits, expected = {}, {}, request.expected
    for delimiter in *_DELIMITERS, BLANKS:
        found = _first_rows(_standardized(text, delimiter), delimiter, 100, path)
        samples[delimiter] = rows = [row for row in found.values() if any(row)] or [[""]]
        widths = Counter(map(len, rows))
        width = max(widths, key=lambda width: (widths[width], width))
        cells = [cell for row in rows[-12:] for cell in at_ends(row) if cell]
        numeric = sum(any_number(cell) is not None for cell in cells) / max(1, len(cells))
        known = expected.merit(rows, width, delimiter) if expected else 0
        merits[delimiter] = 0 if width == 1 else widths[width] / len(rows) + numeric + known
    best = max(_DELIMITERS, key=merits.__getitem__)
    # Blanks also occur inside cells, so they must do clearly better, except than uneven tabs.
    is_uneven = best == "\t" and len(set(map(len, samples[best]))) > 1
    best = BLANKS if merits[BLANKS] > merits[best] + (0 if is_uneven else 0.45) else best
    return ONE_COLUMN if expected and expected.is_one_column(samples[best]) else best
