"""Everything learned from the training rows that later files need: saved with the model."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.data import numbers, tables
from perceptron_torch.data.categories import UNSEEN, Categories
from perceptron_torch.data.columns import DROPPED, EMPTY, LABEL, NUMBER, Column
from perceptron_torch.data.labels import class_indices
from perceptron_torch.data.raw import Matrix, Raw, Request, Table, name_key
from perceptron_torch.data.scaling import Scaling
from perceptron_torch.data.settings import Format
from perceptron_torch.inputs import rows
from perceptron_torch.output import text


@dataclass
class Preprocessing:
    classes: Categories
    scaling: Scaling
    fill: Tensor  # What stands in for each feature's missing value.
    missing: list[str]
    columns: list[Column] = field(default_factory=list)  # Empty where the data was a matrix.
    has_header: bool = False
    image_shape: list[int] | None = None
    first_index: int | None = None
    label_column: int | None = None

    @property
    def features(self) -> int:
        return len(self.fill)

    @property
    def feature_names(self) -> list[str]:
        names = [name for column in self.columns for name in column.feature_names]
        return names or [f"feature {position}" for position in range(self.features)]

    def request(self, format: Format, label: int | str | None, in_batches: bool) -> Request:
        """How to read another file for this model."""
        return Request(
            format,
            self.label_column if label is None else label,
            self.missing,
            in_batches,
            self._is_header,
            features=sum(column.is_feature for column in self.columns) or self.features,
            first_index=self.first_index,
        )

    def slabs(self, raw: Raw, notes: list[str], width: int = 0) -> Iterator[Tensor]:
        """The rows as the model takes them, in slabs that leave room for `width` scores a row."""
        is_sparse = (
            isinstance(raw, Matrix) and raw.x.is_sparse_csr and not self.scaling.center.any()
        )
        size = rows.row_bytes(raw.x) if is_sparse else 4 * self.features  # type: ignore[union-attr]
        notes += [note for note in raw.notes if note not in notes]
        if isinstance(raw, Matrix) and not self.columns:
            self.check_matrix(raw)
        size += 8 * width
        # Small slabs stay in the cache, but a table's cost for each column wants long ones.
        budget = (
            rows.SLAB_BYTES if self.columns or isinstance(raw, Table) else rows.cached_budget(size)
        )
        for part in rows.slabs(len(raw), size, budget):
            if isinstance(raw, Table):
                table = raw.part(part)
            elif self.columns:
                array = rows.take(raw.x, part).to_dense().double().numpy()
                table = tables.from_array(array, raw.source, raw.first_row + part.start)
            else:
                yield self.scaling.apply(rows.take(raw.x, part))
                continue
            yield self.assemble(self.values_of(table, notes), np.arange(len(table)))

    def check_matrix(self, matrix: Matrix) -> None:
        if matrix.x.shape[1] != self.features:
            raise ValueError(
                f"{matrix.source} has {matrix.x.shape[1]:,} features; "
                f"the model has {self.features:,}"
            )
        try:
            rows.require_finite(matrix.x, first_row=matrix.first_row)
        except ValueError as error:
            raise ValueError(f"{matrix.source}: {error}") from None

    def targets(self, raw: Raw, label: int | str | None = None) -> Tensor:
        """Each row's class index."""
        if isinstance(raw, Matrix):
            column = raw.labels
        else:
            found = self._positions(raw)
            known = [p for c, p in zip(self._columns(), found, strict=True) if c.role == LABEL]
            position = known[0] if label is None else raw.position(label, "the label")
            column = None if position is None else raw.columns[position]
        if column is None:
            name = "".join(f" {column.name!r}" for column in self.columns if column.role == LABEL)
            raise ValueError(f"{raw.source} has no label column{name}")
        return torch.from_numpy(
            class_indices(column, self.classes, self.missing, raw.source, raw.first_row)
        )

    def values_of(self, table: Table, notes: list[str]) -> list[np.ndarray]:
        """The numbers or category numbers of each feature column."""
        values = []
        for column, position in zip(self._columns(), self._positions(table), strict=True):
            if position is None or not column.is_feature:
                continue
            if column.categories is None:
                parsed, words = numbers.parse(table, position, self.missing)
                numbers.require_numbers(table, position, parsed, words)
            else:
                parsed = column.categories.encode(table.columns[position], self.missing)
                note = f"{text.printable(column.name)}: unknown categories count as missing"
                notes += [note] if (parsed == UNSEEN).any() and note not in notes else []
            values.append(parsed)
        return values

    def assemble(
        self, values: Sequence[np.ndarray], index: np.ndarray, scaled: bool = True
    ) -> Tensor:
        """Rows `index` of the feature columns as float32: filled in, one-hot and scaled."""
        columns = [column for column in self._columns() if column.is_feature]
        widths = [len(column.categories.values) if column.categories else 1 for column in columns]
        starts = np.cumsum([0, *widths]).tolist()
        fill, center, scale = (
            t.numpy()[:, None] for t in (self.fill, self.scaling.center, self.scaling.scale)
        )
        x = rows.empty(len(index), self.features)

        def fill_in(part: slice) -> None:
            chosen = index[part]
            block = np.empty((self.features, len(chosen)))
            for column, cells, start, width in zip(columns, values, starts, widths, strict=False):
                if column.categories is None:
                    cells.take(chosen, out=block[start], mode="clip")
                else:
                    block[start : start + width] = cells[chosen] == np.arange(width)[:, None]
            if scaled:
                if np.isnan(block.sum()):
                    np.copyto(block, fill, where=np.isnan(block))
                block -= center
                block /= scale
            x.numpy()[part] = block.T

        # Not a power of two, or the transposition would hit one cache set over and over.
        block_rows = max(63, min(8184, (16 << 20) // (8 * self.features)))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fill_in, rows.slabs(len(index), 1, block_rows)))
        return x

    def _columns(self) -> list[Column]:
        """A model trained on a matrix takes a table of its features, and perhaps a last label."""
        return self.columns or [
            *(Column(name, NUMBER) for name in self.feature_names),
            Column("label", LABEL),
        ]

    def _positions(self, table: Table) -> list[int | None]:
        """Where each training column is in `table`: by name if both have names, else in order."""
        columns = self._columns()
        if self.has_header and table.names:
            found = table.find_all(
                [c.name if c.is_feature or c.role == LABEL else None for c in columns]
            )
            absent = [
                c.name for c, at in zip(columns, found, strict=True) if c.is_feature and at is None
            ]
            if absent:
                raise ValueError(
                    f"{table.source} lacks the column(s) {text.listed(absent)}; "
                    f"it has {text.listed(table.names, 20)}"
                )
            return found
        positions = self._in_order(len(table.columns))
        if positions is None:
            raise ValueError(
                f"{table.source} has {len(table.columns)} columns, which without names to match "
                f"must be the training data's {len(columns)}, or one less without the label"
            )
        return positions

    def _in_order(self, width: int) -> list[int | None] | None:
        """A table without names has the training columns, less perhaps those not needed."""
        columns = self._columns()
        unused = {column.role for column in columns if not column.is_feature}
        for left_out in set(), {LABEL}, {LABEL, DROPPED, EMPTY}, unused:
            if sum(column.role not in left_out for column in columns) == width:
                places = iter(range(width))
                return [None if column.role in left_out else next(places) for column in columns]
        return None

    def _is_header(self, row: list[str]) -> bool | None:
        """What the training columns say of another file's first row, which may be its only one."""
        names = {name_key(column.name) for column in self.columns if column.is_feature}
        if self.has_header and 2 * len(names & set(map(name_key, row))) > len(names):
            return True
        positions = self._in_order(len(row)) or []
        cells = [
            (c, row[at])
            for c, at in zip(self._columns(), positions, strict=False)
            if at is not None
        ]
        known = [
            column.categories.key(cell) in map(column.categories.key, column.categories.values)
            for column, cell in cells
            if column.categories is not None
        ]
        absent = numbers.missing_keys(self.missing, among_numbers=True)
        is_word = [
            cell.casefold() not in absent and numbers.any_number(cell) is None
            for c, cell in cells
            if c.role == NUMBER
        ]
        return False if any(known) and not any(is_word) else None

    def describe(self) -> dict[str, Any]:
        """All but the tensors, as JSON values."""
        plain = {
            name: value for name, value in vars(self).items() if name not in ("scaling", "fill")
        }
        return plain | {"classes": asdict(self.classes), "columns": list(map(asdict, self.columns))}

    def tensors(self) -> dict[str, Tensor]:
        return {"center": self.scaling.center, "scale": self.scaling.scale, "fill": self.fill}

    @classmethod
    def restore(cls, described: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        columns = [
            Column(c["name"], c["role"], c["categories"] and Categories(**c["categories"]))
            for c in described["columns"]
        ]
        scaling = Scaling(tensors["center"], tensors["scale"])
        parts: dict[str, Any] = {"classes": Categories(**described["classes"]), "columns": columns}
        return cls(**described | parts, scaling=scaling, fill=tensors["fill"])
