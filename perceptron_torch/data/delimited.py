"""Delimited text. A sample settles the layout; Arrow reads the rest."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from perceptron_torch.data import numbers
from perceptron_torch.data.header import SAMPLE_ROWS, at_ends, find_layout
from perceptron_torch.data.raw import Request, Table

BLANKS = " "
BLOCK_BYTES = 16 << 20
QUICK_ABOVE_BYTES = 1 << 20
_DELIMITERS = ";", "\t", ",", "|"  # A tie goes to the earlier one: commas also mark decimals.
_SAMPLE_CHARACTERS = 4 << 20


def open_text(path: Path, encoding: str | None) -> io.TextIOWrapper:
    """Decompressed, decoded, and with every line ending read as \\n."""
    with pa.input_stream(path) as stream:
        encoding = encoding or json.detect_encoding(stream.read(4))  # By the byte order mark.
    return io.TextIOWrapper(pa.input_stream(path), encoding)


@dataclass
class _Body:
    """The part of a file below its header."""

    path: Path
    encoding: str
    delimiter: str
    skip: int
    width: int


def read(path: Path, request: Request) -> Iterator[Table]:
    with open_text(path, request.format.encoding) as file:
        lines, encoding = file.readlines(_SAMPLE_CHARACTERS)[: 2 * SAMPLE_ROWS], file.encoding
    if any("\0" in line for line in lines):
        raise ValueError(f"{path} is not a text file, and its ending names no other format")
    delimiter = request.format.delimiter or _likeliest_delimiter(lines)
    delimiter = {"\\t": "\t", "tab": "\t"}.get(delimiter, delimiter)
    if len(delimiter) != 1:
        raise ValueError(f"data.delimiter must be one character, not {delimiter!r}")

    sample = list(islice(_rows(lines, delimiter), SAMPLE_ROWS))
    layout = find_layout([row for _, row in sample], request, str(path))
    if layout.first_data_row >= len(sample):
        raise ValueError(f"{path} has a header but no rows")
    body = _Body(path, encoding, delimiter, sample[layout.first_data_row][0], layout.width)
    rows = [row for _, row in sample[layout.first_data_row :] if len(row) == layout.width]
    decimal = request.format.decimal or _decimal_mark(rows, body)

    blocks: Iterable[pa.Table] = _blocks(body, request.in_batches)
    is_plain = rows and delimiter != BLANKS and encoding.startswith("utf-8")
    if is_plain and path.stat().st_size > QUICK_ABOVE_BYTES and not request.in_batches:
        from perceptron_torch.data import plain_csv

        whole = plain_csv.read(path, delimiter, body.skip, decimal, rows, request.missing)
        blocks = blocks if whole is None else [whole]
    first_row = 0
    try:
        for block in map(_without_empty_rows, blocks):
            if any(map(_has_line_break, block.columns)):  # An unclosed quote swallows rows.
                _name_bad_line(body)
            yield Table(block.columns, layout.names, str(path), decimal, first_row, layout.notes)
            first_row += len(block)
    except pa.ArrowInvalid as error:
        _name_bad_line(body)
        raise ValueError(f"{path}: {error}") from error


def _decimal_mark(rows: list[list[str]], body: _Body) -> str | None:
    cells = (cell for row in rows for cell in at_ends(row) if "." in cell or "," in cell)
    marked = set(islice(cells, 1000))
    decimal = numbers.decimal_mark(marked)
    unclear = set(filter(numbers.is_ambiguous, marked)) if body.delimiter == ";" else None
    if decimal is None and unclear:
        raise numbers.ambiguity(str(body.path), min(unclear))
    return decimal


def _squeezed(lines: Iterable[str]) -> Iterator[str]:
    return (" ".join(line.split()) + "\n" for line in lines)


def _rows(
    lines: Iterable[str], delimiter: str, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the number of lines above it."""
    csv.field_size_limit(max(csv.field_size_limit(), BLOCK_BYTES))
    lines = _squeezed(lines) if delimiter == BLANKS else lines
    reader, above = csv.reader(lines, delimiter=delimiter, strict=strict), 0
    try:
        for row in reader:
            if any(cells := list(map(str.strip, row))):
                yield above, cells
            above = reader.line_num
    except csv.Error as error:
        raise csv.Error(above) from error


def _likeliest_delimiter(lines: list[str]) -> str:
    """The one that gives rows of one width, and the most numbers."""

    def merit(delimiter: str) -> float:
        rows = [row for _, row in _rows(lines[:100], delimiter)]
        width, agreeing = max(
            Counter(map(len, rows)).items(), key=lambda item: item[::-1], default=(1, 0)
        )
        if width == 1:
            return 0
        cells = [cell for row in rows[-12:] for cell in at_ends(row) if cell]
        numeric = sum(numbers.any_number(cell) is not None for cell in cells)
        return agreeing / len(rows) + numeric / len(cells)

    best = max(_DELIMITERS, key=merit)
    # Blanks also occur inside cells, so they must do clearly better, except than uneven tabs.
    return BLANKS if merit(BLANKS) > merit(best) + (0 if best == "\t" else 0.5) else best


def _blocks(body: _Body, in_batches: bool) -> Iterator[pa.Table]:
    def on_other_width(row: Any) -> str:
        return "error" if row.text.strip(f" \t{body.delimiter}") else "skip"

    def options(**reading: Any) -> tuple[Any, ...]:
        names = list(map(str, range(body.width)))
        column_types = dict.fromkeys(names, pa.string())
        block_size = min(max(4 << 20, 8192 * body.width), 1 << 28)
        return (
            arrow_csv.ReadOptions(column_names=names, block_size=block_size, **reading),
            arrow_csv.ParseOptions(
                delimiter=body.delimiter,
                newlines_in_values=True,
                invalid_row_handler=on_other_width,
            ),
            arrow_csv.ConvertOptions(column_types=column_types),
        )

    if body.delimiter == BLANKS:
        with open_text(body.path, body.encoding) as file:
            list(islice(file, body.skip))
            while lines := file.readlines(BLOCK_BYTES):
                block = pa.py_buffer("".join(_squeezed(lines)).encode())
                yield arrow_csv.read_csv(block, *options())
        return
    whole_file = options(skip_rows=body.skip, encoding=body.encoding.removesuffix("-sig"))
    if not in_batches:
        yield arrow_csv.read_csv(body.path, *whole_file)
        return
    with arrow_csv.open_csv(body.path, *whole_file) as batches:
        while several := list(islice(batches, 4)):
            yield pa.Table.from_batches(several)


def _without_empty_rows(block: pa.Table) -> pa.Table:
    empty = None
    for column in block.columns:
        is_text = column.type == pa.string()
        blank = (
            pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)) if is_text else column.is_null()
        )
        empty = blank if empty is None else pc.and_(empty, blank)
        if not pc.any(empty).as_py():
            return block
    return block.filter(pc.invert(empty))


def _has_line_break(column: pa.ChunkedArray) -> bool:
    chunks = column.chunks if column.type == pa.string() else []
    texts = (chunk.buffers()[2].to_pybytes() for chunk in chunks if len(chunk))
    return any(b"\n" in text or b"\r" in text for text in texts)


def _name_bad_line(body: _Body) -> None:
    """Arrow does not count lines, so read the file again to say where it goes wrong."""
    with open_text(body.path, body.encoding) as file:
        try:
            for above, row in _rows(islice(file, body.skip, None), body.delimiter, strict=True):
                if len(row) != body.width:
                    raise ValueError(
                        f"{body.path}: line {body.skip + above + 1} has {len(row)} cells, but the "
                        f"other rows have {body.width} (split at {body.delimiter!r})"
                    )
        except csv.Error as error:
            line = body.skip + error.args[0] + 1
            raise ValueError(f"{body.path}: a quote on line {line} is not closed") from None
