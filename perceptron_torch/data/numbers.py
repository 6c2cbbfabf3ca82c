"""Numbers as people write them: 1.5, 1,5, 1,234.5, 1 234,5, $12, 12%."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from perceptron_torch.data.raw import Table


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{group} '’\u00a0\u202f]\d{{3}})+|\d+"
    digits = rf"(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"([+\-−]?)[$€£¥]?\s?({digits})([eE][+-]?\d+)?\s?([%$€£¥]?)")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_PLAIN = re.compile(r"-?\d+(\.\d*)?")
_INFINITY = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)
# In a column of numbers these can only mean "no value"; among words they may be a category.
_NO_NUMBER = {"none", "-", "--", "–", "—", "."}


def to_number(cell: str, decimal: str) -> float | None:
    if decimal == "." and _PLAIN.fullmatch(cell):
        return float(cell)
    match = _PATTERNS[decimal].fullmatch(cell)
    if match is None:
        return float(cell) if _INFINITY.fullmatch(cell) else None
    sign, digits, exponent, unit = match.groups("")
    value = float(re.sub(rf"[^\d{decimal}]", "", digits).replace(",", ".") + exponent)
    return (-value if sign in ("-", "−") else value) / (100 if unit == "%" else 1)


def any_number(cell: str) -> float | None:
    value = to_number(cell, ".")
    return to_number(cell, ",") if value is None else value


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that the cells prove, if they prove exactly one."""
    proven = set()
    for cell in cells:
        fits = [mark for mark in ".," if to_number(cell, mark) is not None]
        if len(fits) == 1:
            proven.add(fits[0])
    return proven.pop() if len(proven) == 1 else None


def is_ambiguous(cell: str) -> bool:
    """Such as 1,234."""
    return len({to_number(cell, mark) for mark in ".,"} - {None}) == 2


def missing_keys(missing: Sequence[str], among_numbers: bool = False) -> set[str]:
    return {"", *(cell.casefold() for cell in missing), *(_NO_NUMBER if among_numbers else ())}


def distinct(column: Any) -> tuple[np.ndarray, pa.Array]:
    """A column as codes and the trimmed text of each code. A null is the empty text."""
    column = column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])
    if column.type == pa.float64():
        column = pc.add(column, 0.0)  # -0 is 0.
    elif not pa.types.is_integer(column.type):
        column = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy(), encoded.dictionary.cast(pa.large_string()).fill_null("")


def parse(table: Table, position: int, missing: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """A column as float64, NaN where it has no number; and the rows that hold a word instead."""
    values = _parse_plainly(table.columns[position], table.decimal, missing)
    if values is not None:
        codes_for_missing = [number for cell in missing if (number := any_number(cell)) is not None]
        if codes_for_missing:
            values = np.where(np.isin(values, codes_for_missing), np.nan, values)
        return values, np.empty(0, np.intp)

    codes, cells = distinct(table.columns[position])
    texts, absent = cells.to_pylist(), missing_keys(missing, among_numbers=True)
    mark = decimal_mark(texts) or table.decimal
    if mark is None:
        for code, cell in enumerate(texts):
            if "," in cell and is_ambiguous(cell):
                raise ambiguity(table.place(position, int((codes == code).argmax())), cell)
    numbers = [
        math.nan if cell.casefold() in absent else to_number(cell, mark or ".") for cell in texts
    ]
    is_word = np.array([number is None for number in numbers])
    return np.array(numbers, np.float64)[codes], np.flatnonzero(is_word[codes])


def ambiguity(place: str, cell: str) -> ValueError:
    return ValueError(
        f"{place}: {cell!r} may have a decimal mark or a thousands separator; "
        "set data.decimal to '.' or ','"
    )


def _parse_plainly(column: Any, decimal: str | None, missing: Sequence[str]) -> np.ndarray | None:
    """Arrow's own conversion, which serves almost every column, at a hundred times the speed."""
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    if decimal != "," or not is_text:
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if not is_text:
        return None
    cells = pc.utf8_trim_whitespace(column)
    absent = pa.array(missing_keys(missing, among_numbers=True), cells.type)
    cells = pc.if_else(pc.is_in(pc.ascii_lower(cells), absent), None, cells)
    if decimal == ",":
        if pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        cells = pc.replace_substring(cells, ",", ".")
    with suppress(pa.ArrowInvalid):
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return None


def require_numbers(table: Table, position: int, values: np.ndarray, words: np.ndarray) -> None:
    if len(words):
        word = table.columns[position][int(words[0])].as_py()
        raise ValueError(
            f"{table.place(position, int(words[0]))}: {str(word)[:60]!r} is not a number, in a "
            "column of numbers; correct it, or see data.missing, data.categorical and data.drop"
        )
    if np.isinf(values).any():
        raise ValueError(f"{table.place(position, int(np.isinf(values).argmax()))} is infinity")
