"""Users' text stays text: in a terminal, and in a CSV file that a spreadsheet opens."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r"\s*[=+\-@].|[\t\r]", re.DOTALL)
_NEEDS_QUOTES = re.compile(r'[",\r\n]')
_SIGNED_NUMBER = re.compile(r"[+-]\d+([.,]\d*)?([eE][+-]?\d+)?")


def printable(value: Any, longest: int | None = None) -> str:
    """One line without control characters, cut in the middle if it is too long."""
    text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], str(value))
    if longest is not None and len(text) > longest:
        return f"{text[: longest - 1 - longest // 3]}…{text[-(longest // 3) :]}"
    return text


def listed(values: Sequence[Any], most: int = 8) -> str:
    shown = ", ".join(printable(value, 40) for value in values[:most])
    return shown if len(values) <= most else f"{shown} and {len(values) - most:,} more"


def quoted(value: str) -> str:
    return '"' + value.replace('"', '""') + '"'


def csv_cell(value: Any) -> str:
    """Text that a spreadsheet would run gets a leading apostrophe.

    Python's csv module would leave a carriage return unquoted.
    """
    spelled = "" if value is None else str(value)
    if isinstance(value, str) and _FORMULA.match(value) and not _SIGNED_NUMBER.fullmatch(value):
        spelled = f"'{value}"
    return quoted(spelled) if _NEEDS_QUOTES.search(spelled) else spelled


def table(rows: Iterable[Sequence[Any]]) -> str:
    """Aligned columns, the first to the left and the others to the right."""
    cells = [[printable(value, 40) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    )
