"""Numbers as people write them: 1.5, 1,5, 1,234.5, 1 234,5, $12, 12%, (1.8), 1.8-."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from perceptron_torch.data.raw import Table

MARKS = ".,"
TRUTH_VALUES = {"false": 0.0, "true": 1.0}


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{group} '’\u00a0\u202f]\d{{3}})+(?:[{decimal}]\d*)?"
    plain = rf"(?:\d+(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?"
    sign = r"([+\-−–(]?)"
    return re.compile(rf"{sign}[$€£¥]?\s?{sign}({grouped}|{plain})\s?([%$€£¥]?)([)\-−]?)")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_SIGNS = {"": 1, "+": 1, "-": -1, "−": -1, "–": -1, "()": -1}
_PLAIN = re.compile(r"-?\d+(\.\d*)?")
_INFINITY = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)
_AMBIGUOUS = r"^[^\d.,]*[1-9]\d?\d?[{}]\d\d\d[^\d.,]*$"
# In a column of numbers these can only mean "no value"; among words they may be a category.
_NO_NUMBER = {"none", "nan", "-nan", "+nan", "<na>", "-", "--", "–", "—", "."}


def to_number(cell: str, decimal: str) -> float | None:
    if decimal == "." and _PLAIN.fullmatch(cell):
        return float(cell)
    match = _PATTERNS[decimal].fullmatch(cell)
    if match is None:
        return float(cell) if _INFINITY.fullmatch(cell) else None
    outer, inner, digits, unit, last = match.groups()
    sign = _SIGNS.get(outer + inner + last)
    value = float(re.sub(rf"[^\d{decimal}eE+-]", "", digits).replace(",", "."))
    return sign and sign * value / (100 if unit == "%" else 1)


def any_number(cell: str) -> float | None:
    value = to_number(cell, ".")
    return to_number(cell, ",") if value is None else value


def is_ambiguous(cell: str) -> bool:
    """Such as 1,234."""
    return len({to_number(cell, mark) for mark in MARKS} - {None}) == 2


def missing_keys(missing: Sequence[str], among_numbers: bool = False) -> set[str]:
    return {"", *(cell.casefold() for cell in missing), *(_NO_NUMBER if among_numbers else ())}


def missing_numbers(missing: Sequence[str]) -> list[float]:
    """Codes such as -999, which are missing however they are spelled."""
    return [number for cell in missing if (number := any_number(cell)) is not None]


def is_text(column: Any) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def distinct(column: Any) -> tuple[np.ndarray, list[str]]:
    """A column as codes and the trimmed text of each code. A null is the empty text."""
    column = pa.chunked_array(column)
    if column.type == pa.float64():
        column = pc.add(column, 0.0)  # -0 is 0.
    elif not pa.types.is_integer(column.type):
        column = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    cells = encoded.dictionary.cast(pa.large_string()).fill_null("")
    return encoded.indices.to_numpy(), cells.to_pylist()


def marks_in(column: Any) -> str:
    """Which of ".", "," and "%" occur in a column of text. Searching its bytes is quickest."""
    chunks = pa.chunked_array(column).chunks if is_text(column) else []
    texts = (chunk.buffers()[2].to_pybytes() for chunk in chunks if len(chunk))
    return "".join(sorted({mark for text in texts for mark in ".,%" if mark.encode() in text}))


def proven_mark(column: Any) -> str | None:
    """The decimal mark of the first cell that can be read in only one way."""
    for start in range(0, len(column) if marks_in(column) else 0, 8192):
        cells = column[start : start + 8192]
        cells = cells.filter(pc.match_substring_regex(cells, "[.,]"))
        cells = cells.filter(pc.invert(pc.match_substring_regex(cells, _AMBIGUOUS.format(MARKS))))
        for cell in pc.unique(cells):
            fits = [mark for mark in MARKS if to_number(cell.as_py().strip(), mark) is not None]
            if len(fits) == 1:
                return fits[0]
    return None


def require_clear(table: Table, position: int, doubtful: Iterable[str]) -> None:
    """Refuse a cell such as 1,234 if its mark is one of the `doubtful` ones."""
    column = table.columns[position]
    if marks := "".join(set(doubtful) & set(marks_in(column))):
        is_clear = pc.invert(pc.match_substring_regex(column, _AMBIGUOUS.format(marks)))
        fault = "may have a decimal mark or a thousands separator; set data.decimal to '.' or ','"
        table.require(position, np.asarray(is_clear.fill_null(True)), fault)


def parse(
    column: Any, decimal: str, missing: Sequence[str], words: dict[str, float] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """A column as float64, NaN where it has no number; and which rows hold something else."""
    absent = missing_keys(missing, among_numbers=True)
    values, strays = _parse_plainly(column, decimal, absent), np.zeros(len(column), bool)
    if values is None:
        codes, cells = distinct(column)
        known = (words or {}) | dict.fromkeys(absent, math.nan)
        found = [known.get(cell.casefold(), to_number(cell, decimal)) for cell in cells]
        values = np.array(found, np.float64)[codes]
        strays = np.array([number is None for number in found], bool)[codes]
    if codes_for_missing := missing_numbers(missing):
        values = np.where(np.isin(values, codes_for_missing), np.nan, values)
    return values, strays


def _parse_plainly(column: Any, decimal: str, absent: set[str]) -> np.ndarray | None:
    """Arrow's own conversion, which serves almost every column, at a hundred times the speed."""
    if decimal == "." or not is_text(column):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if not is_text(column) or (decimal == "," and "." in marks_in(column)):
        return None
    cells = pc.utf8_trim_whitespace(column)
    cells = pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(absent, cells.type)), None, cells)
    cells = pc.replace_substring(cells, ",", ".") if decimal == "," else cells
    with suppress(pa.ArrowInvalid):
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return None


def require_numbers(table: Table, position: int, values: np.ndarray, strays: np.ndarray) -> None:
    if strays.any():
        fault = (
            "is not a number, in a column of numbers; correct it, or see data.missing, "
            "data.categorical and data.drop"
            if any_number(str(table.columns[position][int(strays.argmax())]).strip()) is None
            else "does not have the decimal mark of the other numbers, or of data.decimal"
        )
        table.require(position, ~strays, fault)
    table.require(position, ~(np.abs(values) > 1e150), "is infinity, or too large to square")
