"""Large, plain delimited files, which Polars reads in a third of Arrow's time.

Polars pads a short row without a word, so this gives up on anything that needs a closer look, and
`delimited` then reads the file its careful way.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

_INTEGER = re.compile(r"0|-?[1-9]\d{0,8}")
_MEASUREMENT = re.compile(r"-?(0|[1-9]\d{0,8})([.,]\d+)?([eE][+-]?\d+)?")


def read(
    path: Path,
    delimiter: str,
    skip: int,
    decimal: str | None,
    sample: list[list[str]],
    missing: Sequence[str],
) -> pa.Table | None:
    """Columns that the `sample` shows to be numbers come as float64, the others as text."""
    schema: dict[str, Any] = {
        str(position): pl.Float64 if _are_numbers(set(cells) - {"", *missing}) else pl.String
        for position, cells in enumerate(zip(*sample[:200], strict=True))
    }
    has_gaps = any(not set(missing).isdisjoint(row) for row in sample)
    try:
        frame = pl.read_csv(
            path,
            has_header=False,
            separator=delimiter,
            skip_lines=skip,
            schema=schema,
            null_values=list(missing) if has_gaps else None,  # Looking for them is slow.
            decimal_comma=decimal == ",",
            glob=False,
        )
    except pl.exceptions.PolarsError:
        return None
    # A short or empty row ends in a null, and bare carriage returns give too few rows.
    if frame.to_series(-1).has_nulls() or len(frame) < len(sample):
        return None
    columns = (pa.chunked_array(series) for series in frame)  # `to_arrow` would copy them.
    typed = [c if c.type == pa.float64() else c.cast(pa.string()).fill_null("") for c in columns]
    return pa.table(typed, frame.columns)


def _are_numbers(cells: set[str]) -> bool:
    """A label's spelling must survive: so plain integers, or too many values to be classes."""
    pattern = _MEASUREMENT if len(cells) > 50 else _INTEGER
    return bool(cells) and all(map(pattern.fullmatch, cells))
