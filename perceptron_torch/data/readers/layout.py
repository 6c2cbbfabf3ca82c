"""What readers are told, where a table starts in a file, and whether it has a header."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from statistics import mode
from typing import Any

import pyarrow.compute as pc

from perceptron_torch.data.raw import Table, name_key
from perceptron_torch.data.schema.matching import Matcher
from perceptron_torch.data.schema.numbers import any_number, is_text, missing_keys
from perceptron_torch.data.settings import MISSING, Columns, Format, as_list
from perceptron_torch.output import text

SAMPLE_ROWS = 1000
_END_COLUMNS = 32
_LISTING = re.compile(r"\s*[,;|]\s*")


@dataclass
class Request:
    """What a reader needs to know besides the path."""

    format: Format = field(default_factory=Format)
    label: Columns | None = None
    missing: Sequence[str] = MISSING
    expected: Matcher | None = None  # What a trained model knows of its files.


@dataclass
class Layout:
    source: str
    first_data_row: int
    width: int
    names: list[str] | None
    notes: list[str]
    keeps_empty_rows: bool  # Without a label column, empty cells are a row of missing values.

    def table(self, columns: list[Any], first_row: int = 0, delimiter: str | None = None) -> Table:
        is_empty: Any = not self.keeps_empty_rows
        for column in columns:
            blank = pc.equal(pc.utf8_trim_whitespace(column), "") if is_text(column) else False
            is_empty = pc.and_(is_empty, pc.or_kleene(column.is_null(), blank))
            if not pc.any(is_empty).as_py():
                break
        else:
            columns = [column.filter(pc.invert(is_empty)) for column in columns]
        return Table(columns, self.names, self.source, delimiter, first_row, self.notes)


def at_ends(row: list[str]) -> list[str]:
    """Enough of a very wide row to judge it by."""
    return row if len(row) <= 2 * _END_COLUMNS else row[:_END_COLUMNS] + row[-_END_COLUMNS:]


def find_layout(rows: list[list[str]], request: Request, source: str) -> Layout:
    """`rows` are the file's first rows, with trimmed cells."""
    if not rows:
        raise ValueError(f"{source} has no rows")
    filled = [row for row in rows if any(row)] or rows
    width = mode([len(row) for row in filled if len(row) > 1] or [1])
    regular = [row for row in filled if len(row) == width]
    used = [i for i, column in enumerate(zip(*regular, strict=True)) if any(column)] or [0]

    def is_full(row: list[str]) -> bool:
        # A header may lack the data's trailing delimiter, or have one of its own.
        fits = len(row) >= max(used[-1] + 1, min(2, width)) and not any(row[width:])
        return fits and sum(map(bool, row)) > len(used) // 2

    start = next((i for i, row in enumerate(rows) if is_full(row)), 0)
    first = (rows[start] + [""] * width)[:width]
    body = [row for row in rows[start + 1 :] if len(row) == width and any(row)]
    has_header, expected = request.format.header, request.expected
    if has_header is None:
        has_header = expected.is_header(first) if expected else _is_header(first, body, request)
    if has_header is None:
        raise ValueError(
            f"{source}: the first row ({text.listed(first)}) could be a header or data with a "
            "stray word or a rare value; set data.header to true or false"
        )
    if not has_header:  # Then only a line that cannot be a row of the table is a title.
        start = next((i for i in range(start) if not _is_title(rows[i], width, body)), start)
        top = next(filter(any, rows[start:]), [])
        is_lone = len(top) == width and not is_full(top) and not any(top[1:]) and any(top)
        if is_lone and _is_new_word(top[0], body) and request.format.header is None:
            raise ValueError(
                f"{source}: the first row ({text.listed(top[:1])}) could be a title or data; "
                "remove it, or set data.header to false if it is data"
            )
    titles = [" ".join(filter(None, row)) for row in rows[:start] if any(row)]
    notes = [f"skipped above the table: {text.listed(titles)}"] if titles else []
    names = first if has_header else None
    keeps_empty_rows = expected is not None and not expected.has_label(names, width)
    return Layout(source, start + has_header, width, names, notes, keeps_empty_rows)


def _is_title(row: list[str], width: int, body: list[list[str]]) -> bool:
    is_remark = row[0].startswith("# ") or (len(row) == 1 and _is_new_word(row[0], body))
    return row[0].startswith("sep=") or (is_remark and len(row) != width)


def _is_new_word(cell: str, body: list[list[str]]) -> bool:
    return any_number(cell) is None and all(cell != row[0] for row in body)


def _is_header(first: list[str], body: list[list[str]], request: Request) -> bool | None:
    """Weigh each first cell against the column below it. `None` is doubt."""
    labels = {name_key(label) for label in as_list(request.label) if isinstance(label, str)}
    if labels & set(map(name_key, first)):
        return True
    if not body:
        return all(any_number(cell) is None for cell in first)
    absent = missing_keys(request.missing, among_numbers=True)
    names = 0  # Words above numbers.
    novel = 0  # The only value of its column that does not repeat.
    familiar = 0  # Words that come again below.
    numbers, has_fractions = [], False
    for cell, *column in zip(at_ends(first), *map(at_ends, body), strict=True):
        counts = Counter(other for other in map(str.casefold, column) if other not in absent)
        if cell.casefold() in absent or not counts:
            continue
        some = dict(islice(counts.items(), 50))
        values = {other: value for other in some if (value := any_number(other)) is not None}
        if sum(some[other] for other in values) > sum(some.values()) / 2:
            number = any_number(cell)
            names += number is None and None in map(any_number, _LISTING.split(cell))
            numbers += [] if number is None else [number]
            has_fractions |= any(value % 1 for value in values.values())
            continue
        # In lists of labels, the labels repeat even where their combinations do not.
        counts = Counter(part for other in counts.elements() for part in _LISTING.split(other))
        if all(part in counts for part in _LISTING.split(cell.casefold())):
            familiar += 1
        elif sum(count == 1 for count in counts.values()) <= counts.total() // 50:
            novel += 1

    # Numbers serve as names when they run in order: 0, 1, 2, or years, or wavelengths.
    steps = {b - a for a, b in pairwise(numbers)}
    counts_up = steps == {1} and len(numbers) + names > 2
    is_series = counts_up or (novel and len(numbers) > 4 and (min(steps) > 0 or max(steps) < 0))
    if is_series:
        novel += numbers[0] == 0 and has_fractions
    data = 0 if is_series else len(numbers)  # Values that can hardly be names.
    if not data and 2 * names + novel > familiar:
        return True
    return False if not names and data + familiar > 2 * novel else None
