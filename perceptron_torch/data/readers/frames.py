"""Tables that carry their own types: Parquet files and data frames."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from perceptron_torch.data.raw import Table
from perceptron_torch.data.readers.layout import Request
from perceptron_torch.data.schema.numbers import is_ambiguous
from perceptron_torch.inputs.limits import require_modest_expansion


def read_parquet(path: Path, request: Request) -> Iterator[Table]:
    from pyarrow import parquet

    about = parquet.read_metadata(path)
    groups = map(about.row_group, range(about.num_row_groups))
    chunks = [group.column(at) for group in groups for at in range(about.num_columns)]
    size = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks)
    require_modest_expansion(path, size)
    # Text stays in its dictionary until it is known how long its repeats would be.
    schema = about.schema.to_arrow_schema()
    texts = [each.name for each in schema if each.type in (pa.string(), pa.large_string())]
    with parquet.ParquetFile(path, metadata=about, read_dictionary=texts) as file:
        # pandas stores its index as a last column, where the label is expected.
        index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        names = sorted(schema.names, key=lambda name: name not in index)
        names = [name for name in names if not name.startswith("__index_level_")]
        first_row = 0
        for batch in file.iter_batches(16384, columns=names):
            for column in map(batch.column, set(texts) & set(names)):
                lengths = pc.binary_length(column.dictionary).take(column.indices)
                size += pc.sum(lengths).as_py() or 0
            require_modest_expansion(path, size)
            yield _from_arrow(batch.column_names, batch.columns, str(path), first_row)
            first_row += len(batch)


def from_frame(frame: Any) -> Table:
    """A pandas or Polars frame, an Arrow table, a dict of columns, or a dict of one row's cells."""
    if isinstance(frame, dict) and any(map(np.isscalar, frame.values())):
        frame = {name: [cell] for name, cell in frame.items()}
    if isinstance(frame, dict) or hasattr(frame, "iloc"):
        names, columns = list(frame), [column_of(values) for _, values in frame.items()]
        if len(set(map(len, columns))) > 1:
            raise ValueError("the data's columns differ in length")
        return _from_arrow(names, columns, "the data")
    arrow = pa.table(frame)
    return _from_arrow(arrow.column_names, arrow.columns, "the data")


def from_array(array: np.ndarray, source: str, first_row: int = 0) -> Table:
    return Table(list(map(column_of, array.T)), None, source, first_row=first_row)


def column_of(values: Any, decimal: str | None = None) -> Any:
    """Values of one type keep it. Numbers among words become text that reads back the same."""

    def spelled(value: Any) -> str:
        if not isinstance(value, float):
            return "" if value is None else str(value)
        return str(value).replace(".", decimal or ".") + "e0" * is_ambiguous(str(value))

    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        return pa.array(list(map(spelled, values)))


def _from_arrow(names: list[Any], columns: list[Any], source: str, first_row: int = 0) -> Table:
    """A column of equal-length lists, such as embeddings, becomes a column for each place."""
    flat, titles = [], []
    for name, column in zip(names, columns, strict=True):
        if isinstance(column.type, pa.BaseExtensionType):
            column = column.cast(column.type.storage_type)
        if pa.types.is_dictionary(column.type):
            kind = column.type.value_type
            kind = pa.string() if kind == pa.string_view() else kind  # Polars' text.
            column = column.cast(pa.dictionary(column.type.index_type, kind)).cast(kind)
        if getattr(column.type, "value_type", None) in (pa.string(), pa.large_string()):
            column = pc.binary_join(column.cast(pa.list_(pa.string())), ",")  # Such as labels.
        if not hasattr(column.type, "value_type"):
            flat.append(column.cast(pa.string()) if column.type == pa.string_view() else column)
            titles.append(str(name).strip())
            continue
        lengths = pc.unique(pc.list_value_length(column)).to_pylist()
        if len(lengths) != 1 or not lengths[0]:
            raise ValueError(f"{source}: the lists in {name!r} are missing or differ in length")
        values = pc.list_flatten(column).to_numpy(zero_copy_only=False).reshape(-1, lengths[0])
        flat += map(column_of, values.T)
        titles += [f"{name}[{place}]" for place in range(lengths[0])]
    is_unnamed = names == list(range(len(names)))  # pandas' stand-in for no header.
    return Table(flat, None if is_unnamed else titles, source, first_row=first_row)
