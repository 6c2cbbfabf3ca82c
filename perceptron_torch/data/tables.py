"""Tables that carry their own types: .xlsx, Parquet and data frames."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from perceptron_torch.data.header import SAMPLE_ROWS, find_layout
from perceptron_torch.data.raw import Request, Table
from perceptron_torch.inputs.limits import MAX_SHEET_CELLS
from perceptron_torch.output import text


def read_xlsx(path: Path, request: Request) -> Iterator[Table]:
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (BadZipFile, KeyError, SyntaxError) as error:
        raise ValueError(f"{path} is not a readable .xlsx file: {error}") from error
    try:
        sheets = {sheet.title: sheet for sheet in book.worksheets if sheet.sheet_state == "visible"}
        name = request.format.sheet
        if name is None:
            filled = [title for title, sheet in sheets.items() if next(_cells(sheet), None)]
            if len(filled) > 1:
                raise ValueError(
                    f"{path} has several sheets ({text.listed(filled)}); set data.sheet"
                )
            name = filled[0] if filled else next(iter(sheets))
        if name not in sheets:
            raise ValueError(f"{path} has no sheet {name!r}; it has {text.listed(list(sheets))}")
        rows, width = [], 0
        for row in _cells(sheets[name]):
            rows.append(row)
            width = max(width, len(row))
            if len(rows) * width > MAX_SHEET_CELLS:
                raise ValueError(f"{path} spans more than the limit of {MAX_SHEET_CELLS:,} cells")
    finally:
        book.close()

    rows = [row + [""] * (width - len(row)) for row in rows]
    layout = find_layout(rows[:SAMPLE_ROWS], request, str(path))
    columns = [pa.array(column) for column in zip(*rows[layout.first_data_row :], strict=True)]
    yield Table(columns, layout.names, str(path), request.format.decimal, notes=layout.notes)


def _cells(sheet: Any) -> Iterator[list[str]]:
    """The rows that are not empty, as text."""
    sheet.reset_dimensions()  # The size that a sheet claims is often wrong.
    for values in sheet.iter_rows(values_only=True):
        row = ["" if value is None else str(value).strip() for value in values]
        while row and not row[-1]:
            row.pop()
        if row:
            yield row


def read_parquet(path: Path, request: Request) -> Iterator[Table]:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        # pandas stores its index as a last column, where the label is expected.
        index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        names = [name for name in file.schema_arrow.names if name in index]
        names += [name for name in file.schema_arrow.names if name not in index]
        names = [name for name in names if not name.startswith("__index_level_")]
        first_row = 0
        for batch in (
            file.iter_batches(16384, columns=names) if request.in_batches else [file.read(names)]
        ):
            yield _from_arrow(
                dict(zip(batch.column_names, batch.columns, strict=True)), str(path), first_row
            )
            first_row += len(batch)


def from_frame(frame: Any) -> Table:
    """A pandas or Polars frame, an Arrow table, or a dict of columns."""
    if isinstance(frame, dict) or hasattr(frame, "iloc"):
        columns = {name: _arrow(values) for name, values in frame.items()}
        if len(columns) != len(frame.keys()):
            raise ValueError("the data has several columns of one name")
        if len({len(column) for column in columns.values()}) > 1:
            raise ValueError("the data's columns differ in length")
    else:
        arrow = pa.table(frame)
        columns = dict(zip(arrow.column_names, arrow.columns, strict=True))
    return _from_arrow(columns, "the data")


def from_array(array: np.ndarray, source: str, first_row: int = 0) -> Table:
    return Table([_arrow(column) for column in array.T], None, source, first_row=first_row)


def _arrow(values: Any) -> Any:
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):  # Numbers and words in one column.
        return pa.array([None if value is None else str(value) for value in values])


def _from_arrow(given: dict[Any, Any], source: str, first_row: int = 0) -> Table:
    """A column of equal-length lists, such as embeddings, becomes a column for each place."""
    table = Table([], [], source, first_row=first_row)
    assert table.names is not None
    for name, column in given.items():
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if not hasattr(column.type, "value_type"):
            table.columns.append(column)
            table.names.append(str(name).strip())
            continue
        lengths = pc.unique(pc.list_value_length(column)).to_pylist()
        if len(lengths) != 1 or not lengths[0]:
            raise ValueError(
                f"{source}: the lists in column {name!r} are missing or differ in length"
            )
        values = pc.list_flatten(column).to_numpy(zero_copy_only=False).reshape(-1, lengths[0])
        table.columns += map(_arrow, values.T)
        table.names += [f"{name}[{place}]" for place in range(lengths[0])]
    if list(given) == list(range(len(given))):  # pandas' stand-in for no header.
        table.names = None
    return table
