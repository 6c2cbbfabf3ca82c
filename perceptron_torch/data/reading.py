"""A later file or frame, read by the schema that was fitted in training."""

from collections.abc import Iterator
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.data.preprocessing import Preprocessing
from perceptron_torch.data.raw import Matrix, Raw, Request, Table
from perceptron_torch.data.readers import frames, sources
from perceptron_torch.data.schema import numbers
from perceptron_torch.data.schema.categories import UNSEEN
from perceptron_torch.data.schema.columns import NUMBER, Column
from perceptron_torch.data.schema.labels import encode_labels
from perceptron_torch.data.schema.matching import Matcher, Places
from perceptron_torch.data.settings import Format
from perceptron_torch.inputs import rows
from perceptron_torch.output import text


class Reading:
    """Iterating gives batches. What the file leaves open is settled once, for all of them."""

    def __init__(
        self,
        preprocessing: Preprocessing,
        source: str | Raw,
        format: Format | None = None,
        label: int | str | None = None,
    ) -> None:
        self.preprocessing, self.source = preprocessing, source
        self.format, self.label = format or Format(), label
        self.notes: list[str] = []
        self._matcher = Matcher(preprocessing, label)
        self._places: Places | None = None

    def __iter__(self) -> Iterator[Raw]:
        if not isinstance(self.source, str):
            return iter([self.source])
        about = self.preprocessing
        features = sum(column.is_feature for column in about.columns) or about.features
        request = Request(self.format, self.label, about.missing, self._matcher, features)
        request.first_index, request.label_column = about.first_index, about.label_column
        request.cuts_label = not about.columns
        return sources.read_batches(self.source, request)

    def targets(self, raw: Raw) -> Tensor:
        """Each row's class index."""
        about, labels = self.preprocessing, getattr(raw, "labels", None)
        if isinstance(raw, Table):
            position = self._places_in(raw).label
            labels = None if position is None else raw.columns[position]
        elif labels is None and about.columns:
            position = self._places_in(_as_table(raw, slice(0, 1000))).label
            labels = None if position is None else frames.column_of(raw.x[:, position].numpy())
        if labels is None:
            raise ValueError(f"{raw.source} has no label column; name it with data.test_label")
        indices = encode_labels(labels, about.classes, about.missing, raw.source, raw.first_row)
        return torch.from_numpy(indices)

    def slabs(
        self, raw: Raw, width: int = 0, scaled: bool = True, dtype: Any = np.float32
    ) -> Iterator[Tensor]:
        """The rows as the model takes them, in slabs that leave room for `width` scores a row."""
        about = self.preprocessing
        self._note(*raw.notes)
        size = 8 * width + 4 * (min(about.features, 1024) if about.is_sparse else about.features)
        if isinstance(raw, Table):
            places = zip(self._matcher.features, self._places_in(raw).features, strict=True)
            values = [self._values(raw, position, column) for column, position in places]
            if isinstance(self.source, str) and _has_row_without_values(values):
                self._note("a row without any usable value was predicted as an average row")
            for part in rows.slabs(len(raw), size):
                yield about.assemble(values, np.arange(part.start, part.stop), scaled, dtype)
        elif about.columns:
            if raw.labels is not None:
                self._matcher.label = None  # It named an array or a file, not a column.
            for part in rows.slabs(len(raw), 8 * raw.x.shape[1]):
                yield from self.slabs(_as_table(raw, part), width, scaled, dtype)
        else:
            raw.require_usable(about.features)
            if raw.label_column is not None and self.label is None:
                name = "the first column" if raw.label_column == 0 else "the last column"
                self._matcher.require_labels(Table([raw.labels], [name], raw.source), 0)
            if raw.x.is_sparse_csr and not about.scaling.center.any():
                size = 8 * width + rows.row_bytes(raw.x)
            for part in rows.slabs(len(raw), size, rows.cached_budget(size)):
                x = rows.take(raw.x, part)
                yield about.scaling.apply(x, dtype=dtype) if scaled else x.float()

    def _note(self, *notes: str) -> None:
        self.notes += [note for note in notes if note not in self.notes]

    def _places_in(self, table: Table) -> Places:
        self._places = self._places or self._matcher.places(table)
        return self._places

    def _values(self, table: Table, position: int, column: Column) -> Any:
        cells, missing = table.columns[position], self.preprocessing.missing
        if column.vocabulary:
            return column.encode_text(cells, missing)
        if column.categories:
            codes, spellings = numbers.distinct(cells)
            places = column.categories.places(spellings, missing)
            if UNSEEN in places:
                self._note(f"{text.printable(column.name)}: unknown categories count as missing")
            return places[codes]
        decimal = self.format.decimal or self._decimal(table, position, column)
        values, strays = numbers.parse(cells, decimal, missing, numbers.TRUTH_VALUES)
        numbers.require_numbers(table, position, values, strays)
        return values

    def _decimal(self, table: Table, position: int, column: Column) -> str:
        """Other rows can make a cell such as 1.234 readable, but never change its value."""
        if not numbers.marks_in(table.columns[position]):
            return column.decimal
        familiar = column.familiar_marks(table.delimiter)
        if self._proof is None:
            numbers.require_clear(table, position, set(numbers.MARKS) - familiar)
            return column.decimal
        mark, proving_column = self._proof
        if mark in (proving_column.decimal, column.decimal):
            return column.decimal
        numbers.require_clear(table, position, familiar)
        return mark

    @cached_property
    def _proof(self) -> tuple[str, Column] | None:
        """The first decimal mark that a cell of the file proves, and that cell's column."""
        for table in self:
            assert isinstance(table, Table)
            for column, at in zip(
                self._matcher.features, self._places_in(table).features, strict=True
            ):
                if column.role == NUMBER and (mark := numbers.proven_mark(table.columns[at])):
                    return mark, column
        return None


def _has_row_without_values(values: list[Any]) -> bool:
    if not all(isinstance(column, np.ndarray) for column in values):  # Text has no gaps.
        return False
    gaps = (np.isnan(column) if column.dtype.kind == "f" else column < 0 for column in values)
    return bool(reduce(np.logical_and, gaps).any())


def _as_table(matrix: Matrix, part: slice) -> Table:
    x = rows.take(matrix.x, part).to_dense()
    array = (x.double() if x.is_floating_point() else x).numpy()
    return frames.from_array(array, matrix.source, matrix.first_row + part.start)
