"""A later file or frame, read by the schema that was fitted in training."""

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.data.preprocessing import Features, Preprocessing
from perceptron_torch.data.raw import Matrix, Raw, Table
from perceptron_torch.data.readers import frames, sources
from perceptron_torch.data.readers.layout import Request
from perceptron_torch.data.schema import numbers
from perceptron_torch.data.schema.categories import UNSEEN
from perceptron_torch.data.schema.columns import NUMBER, Column
from perceptron_torch.data.schema.labels import encode_labels
from perceptron_torch.data.schema.matching import Matcher, Places
from perceptron_torch.data.schema.totals import Totals
from perceptron_torch.data.settings import Columns, Format
from perceptron_torch.inputs import rows
from perceptron_torch.kernels.threads import read_ahead
from perceptron_torch.output import text


class Reading:
    """Iterating gives batches. What the file leaves open is settled once, for all of them."""

    def __init__(
        self,
        about: Preprocessing,
        source: str | Raw,
        format: Format | None = None,
        label: Columns | None = None,
    ) -> None:
        self.about, self.source, self._matcher = about, source, Matcher(about, label)
        self._request = Request(format or Format(), label, about.missing, self._matcher)
        self._places: Places | None = None
        self._proofs: list[tuple[str, Column]] | None = None
        self._notes: list[str] = []
        self._has_values: dict[str, bool] = {}  # For each column, in any batch so far.
        self._totals = Totals()

    @property
    def notes(self) -> list[str]:
        """What the user should know of the rows that were read."""
        empty = text.listed([name for name, has in self._has_values.items() if not has])
        last = [f"no usable value in the column(s) {empty}"] if empty else []
        if self._totals.is_last_row():
            last.append("the last row holds the totals of the rows above, and was scored as data")
        return [*map(text.printable, dict.fromkeys(self._notes)), *last]

    def __iter__(self) -> Iterator[Raw]:
        if isinstance(self.source, str):
            batches = read_ahead(sources.read_batches(self.source, self._request))
        else:
            batches = iter([self.source])
        for raw in batches:
            self._notes += raw.notes
            if isinstance(raw, Matrix) and self.about.columns:
                yield from self._as_tables(raw)
            else:
                yield raw

    def targets(self, raw: Raw) -> Tensor:
        """Each row's class index, or for several labels a row a bool matrix (rows, labels)."""
        labels = raw.select(self._places_in(raw).labels) if isinstance(raw, Table) else raw.labels
        if labels is None or not labels.columns:
            raise ValueError(f"{raw.source} has no label column; name it with data.test_label")
        return torch.from_numpy(encode_labels(labels, self.about))

    def features(self, raw: Raw) -> Features:
        if isinstance(raw, Matrix):
            raw.require_usable(self.about.features)
            if raw.labels and raw.label_column is not None and self._request.label is None:
                self._matcher.require_labels(raw.labels, 0)
            return raw
        places = zip(self._matcher.features, self._places_in(raw).features, strict=True)
        values = [self._values(raw, position, column) for column, position in places]
        pairs = list(zip(self._matcher.features, values, strict=True))
        self._totals.add([v for column, v in pairs if column.role == NUMBER])
        gaps = [column.gaps(v) for column, v in pairs]
        for column, is_gap in zip(self._matcher.features if len(raw) else [], gaps, strict=False):
            self._has_values[column.name] = self._has_values.get(column.name) or not is_gap.all()
        if isinstance(self.source, str) and reduce(np.logical_and, gaps).any():
            self._notes.append("a row without any usable value was predicted as an average row")
        return values

    def slabs(self, raw: Raw, scaled: bool = True, dtype: Any = np.float32) -> Iterator[Tensor]:
        """The rows as the model takes them, in slabs that leave room for their scores."""
        about, features = self.about, self.features(raw)
        size = 4 * (min(about.features, 1024) if about.is_sparse else about.features)
        if isinstance(raw, Matrix) and raw.x.is_sparse_csr:
            size = rows.row_bytes(raw.x) + 12 * int(about.scaling.center.count_nonzero())
        for part in rows.slabs(len(raw), size + 8 * about.units):
            yield about.prepare(features, np.arange(part.start, part.stop), scaled, dtype)

    def _as_tables(self, matrix: Matrix) -> Iterator[Table]:
        """An array for a model that was trained on a table. Its labels become the last columns."""
        labels = matrix.labels.columns if matrix.labels else []
        if labels:
            self._matcher.label = list(range(-len(labels), 0))
        for part in rows.slabs(len(matrix), 8 * matrix.x.shape[1]):
            x = rows.take(matrix.x, part).to_dense()
            array = (x.double() if x.is_floating_point() else x).numpy()
            table = frames.from_array(array, matrix.source, matrix.first_row + part.start)
            table.columns += [column[part] for column in labels]
            yield table

    def _places_in(self, table: Table) -> Places:
        self._places = self._places or self._matcher.places(table)
        return self._places

    def _values(self, table: Table, position: int, column: Column) -> Any:
        cells, missing = table.columns[position], self.about.missing
        if column.vocabulary:
            return column.encode_text(cells, missing, self._notes)
        if column.categories:
            codes, spellings = numbers.distinct(cells)
            places = column.categories.places(spellings, missing)
            if UNSEEN in places:
                self._notes.append(f"{column.name}: unknown categories count as missing")
            return places[codes]
        marks, given = numbers.marks_in(cells), self._request.format.decimal
        if ("%" in marks) != ("%" in column.marks) and len(cells):
            advice = "check its % signs against training; 12% is read as 0.12, and 12 as 12"
            self._notes.append(f"{column.name}: {advice}")
        decimal = given or (self._decimal(table, position, column) if marks else column.decimal)
        values, strays = numbers.parse(cells, decimal, missing, numbers.TRUTH_VALUES)
        numbers.require_numbers(table, position, values, strays)
        return values

    def _decimal(self, table: Table, position: int, column: Column) -> str:
        """Other rows can make a cell such as 1.234 readable, but never change its value."""
        if self._proofs is None:  # Earlier batches had no marks. Later ones are read if needed.
            self._proofs = list(islice(self._proofs_in(chain([table], self)), 1))
        familiar = column.familiar_marks(table.delimiter)
        if not self._proofs:
            numbers.require_clear(table, position, set(numbers.MARKS) - familiar)
            return column.decimal
        mark, proving_column = self._proofs[0]
        if mark in (proving_column.decimal, column.decimal):
            return column.decimal
        numbers.require_clear(table, position, familiar)
        return mark

    def _proofs_in(self, tables: Iterable[Any]) -> Iterator[tuple[str, Column]]:
        """Each decimal mark that a cell proves, and that cell's column."""
        for table in tables:
            places = zip(self._matcher.features, self._places_in(table).features, strict=True)
            for column, at in places:
                if column.role == NUMBER and (mark := numbers.proven_mark(table.columns[at])):
                    yield mark, column
