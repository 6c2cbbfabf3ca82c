"""What the readers return: rows as the file has them, before any preprocessing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import torch
from torch import Tensor

from perceptron_torch.data.settings import MISSING, Format
from perceptron_torch.inputs import rows
from perceptron_torch.output import text

if TYPE_CHECKING:
    from perceptron_torch.data.schema.matching import Matcher


@dataclass
class Request:
    """What a reader needs to know besides the path."""

    format: Format = field(default_factory=Format)
    label: int | str | None = None
    missing: Sequence[str] = MISSING
    # What a trained model knows of its files:
    expected: "Matcher | None" = None
    features: int | None = None
    first_index: int | None = None
    label_column: int | None = None
    cuts_label: bool = True  # False where the model finds its label among an array's columns.


@dataclass
class Table:
    """Columns of any type, among which the label may be."""

    columns: list[Any]  # Arrow arrays
    names: list[str] | None
    source: str
    delimiter: str | None = None
    first_row: int = 0  # Of the file's rows, where this is one batch of them.
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def title(self, position: int) -> str:
        return (self.names[position] if self.names else "") or f"column {position}"

    def place(self, position: int, row: int) -> str:
        """A cell, for an error message."""
        name = f"column {self.names[position]!r}" if self.names else self.title(position)
        return f"{self.source}: {name}, data row {self.first_row + row + 1:,}"

    def find_all(self, wanted: Sequence[str]) -> list[int | None]:
        """The column of each name; failing that, of that name in another letter case."""
        exact, loose = defaultdict(list), defaultdict(list)
        for position in range(len(self.names or [])):
            exact[self.title(position)].append(position)
            loose[name_key(self.title(position))].append(position)
        found: list[int | None] = []
        for name in wanted:
            # A column that is itself wanted cannot stand in for another: X is not x.
            alike = (at for at in loose[name_key(name)] if self.title(at) not in wanted)
            matches = exact[name] or list(alike)
            if len(matches) > 1:
                raise ValueError(f"{self.source} has {len(matches)} columns named {name!r}")
            found.append(matches[0] if matches else None)
        return found

    def position(self, column: int | str, setting: str) -> int:
        """The column that a user's `setting` means."""
        if isinstance(column, int) and -len(self.columns) <= column < len(self.columns):
            return column % len(self.columns)
        position = self.find_all([str(column)])[0]
        if position is None:
            known = text.listed(self.names, 20) if self.names else f"0 to {len(self.columns) - 1}"
            raise ValueError(f"{setting}: {self.source} has no column {column!r}; it has {known}")
        return position


@dataclass
class Matrix:
    """Numeric features, with their labels apart."""

    x: Tensor  # (rows, features), dense or CSR
    labels: pa.Array | None
    source: str
    image_shape: list[int] | None = None
    first_index: int | None = None  # svmlight: the number of the first feature.
    is_mapped: bool = False
    label_column: int | None = None  # Where the labels were cut out of the array.
    first_row: int = 0
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return self.x.shape[0]

    def require_usable(self, features: int) -> None:
        try:
            if self.x.shape[1] != features:
                raise ValueError(f"it has {self.x.shape[1]:,} features; the model has {features:,}")
            rows.require_finite(self.x, first_row=self.first_row)
        except ValueError as error:
            raise ValueError(f"{self.source}: {error}") from None


Raw = Table | Matrix


def name_key(name: str) -> str:
    return " ".join(name.split()).casefold()


def stacked(slabs: list[Tensor]) -> Tensor:
    """`torch.cat`, which torch does not offer for sparse rows."""
    if not slabs[0].is_sparse_csr:
        return torch.cat(slabs)
    lengths = torch.cat([torch.zeros(1).long(), *(slab.crow_indices().diff() for slab in slabs)])
    columns = torch.cat([slab.col_indices() for slab in slabs]).long()
    values = torch.cat([slab.values() for slab in slabs])
    return rows.csr(lengths.cumsum(0), columns, values, (len(lengths) - 1, slabs[0].shape[1]))
