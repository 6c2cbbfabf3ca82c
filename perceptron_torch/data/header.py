"""Where a table starts among a file's first rows, and whether it starts with a header."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice, pairwise

from perceptron_torch.data.numbers import any_number, missing_keys
from perceptron_torch.data.raw import Request
from perceptron_torch.output import text

SAMPLE_ROWS = 1000
_END_COLUMNS = 32


@dataclass
class Layout:
    first_data_row: int
    width: int
    names: list[str] | None
    notes: list[str]


def at_ends(row: list[str]) -> list[str]:
    """Enough of a very wide row to judge it by."""
    return row if len(row) <= 2 * _END_COLUMNS else row[:_END_COLUMNS] + row[-_END_COLUMNS:]


def find_layout(rows: list[list[str]], request: Request, source: str) -> Layout:
    """`rows` are the file's first rows that are not empty, with trimmed cells."""
    if not rows:
        raise ValueError(f"{source} has no rows")
    widths = Counter(len(row) for row in rows if len(row) > 1) or Counter([1])
    width = widths.most_common(1)[0][0]
    regular = [row for row in rows if len(row) == width]
    used = [i for i, column in enumerate(zip(*regular, strict=True)) if any(column)]

    def is_full(row: list[str]) -> bool:
        # A header may lack the data's trailing delimiter, or have one of its own.
        fits = len(row) > used[-1] and not any(row[width:])
        return fits and sum(map(bool, row)) > len(used) // 2

    start = next((i for i, row in enumerate(rows) if is_full(row)), 0)
    first = (rows[start] + [""] * width)[:width]
    body = [row for row in rows[start + 1 :] if len(row) == width]
    has_header = request.format.header
    if has_header is None:
        has_header = request.is_header(first)
    if has_header is None:
        has_header = _is_header(first, body, missing_keys(request.missing, True), source)
    if not has_header:  # Then a sparse or short row at the top may be data.
        seen = {cell for row in body for cell in row[:1]}
        start = next((i for i in range(start) if not _is_title(rows[i], seen)), start)

    titles = [" ".join(filter(None, row)) for row in rows[:start]]
    notes = [f"skipped above the table: {text.listed(titles)}"] if titles else []
    return Layout(start + has_header, width, first if has_header else None, notes)


def _is_title(row: list[str], first_cells: set[str]) -> bool:
    cells = list(filter(None, row))
    if cells[0].startswith(("#", "sep=")):
        return True
    return len(cells) == 1 and any_number(cells[0]) is None and cells[0] not in first_cells


def _is_header(first: list[str], body: list[list[str]], absent: set[str], source: str) -> bool:
    """Weigh each first cell against the column below it."""
    if not body:
        return all(any_number(cell) is None for cell in first)
    words, numbers, familiar, novel, has_fractions = [], [], 0, 0, False
    columns = zip(*(at_ends(row) for row in body), strict=True)
    for cell, column in zip(at_ends(first), columns, strict=True):
        counts = Counter(map(str.casefold, column))
        for gap in absent:
            del counts[gap]
        if cell.casefold() in absent or not counts:
            continue
        some = dict(islice(counts.items(), 50))
        values = {other: value for other in some if (value := any_number(other)) is not None}
        if sum(some[other] for other in values) > sum(some.values()) / 2:
            number = any_number(cell)
            words += [cell] if number is None else []
            numbers += [] if number is None else [number]
            has_fractions |= any(value % 1 for value in values.values())
        elif cell.casefold() in counts:
            familiar += 1
        elif sum(count == 1 for count in counts.values()) <= counts.total() // 50:
            novel += 1  # The only value that does not repeat.

    # Numbers serve as names when they run in order: 0, 1, 2, or years, or wavelengths.
    gaps = [b - a for a, b in pairwise(numbers)]
    in_order = all(gap > 0 for gap in gaps) or all(gap < 0 for gap in gaps)
    counts_up = len(numbers) > 1 and set(gaps) == {1}
    verdict: bool | None
    if not numbers:
        verdict = (
            None if len(words) + novel == familiar and not words else len(words) + novel >= familiar
        )
        verdict = None if words and not verdict else verdict
    elif words:
        verdict = True if counts_up and not familiar else None
    elif familiar or not in_order:
        verdict = False
    elif novel:
        verdict = True if counts_up or len(numbers) > 4 else None
    elif counts_up and numbers[0] == 0 and has_fractions and len(numbers) > 2:
        verdict = True
    else:
        verdict = None if counts_up and len(numbers) > 4 else False
    if verdict is None:
        stray = f" with a stray word ({words[0]!r})" if words else ""
        raise ValueError(
            f"{source}: the first row ({text.listed(first)}) could be a header or data{stray}; "
            "set data.header to true or false"
        )
    return verdict
