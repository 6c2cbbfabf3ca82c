"""What the readers return: rows as the file has them, before any preprocessing."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from torch import Tensor

from perceptron_torch.inputs import rows
from perceptron_torch.output import text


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

    def require(self, position: int, is_valid: np.ndarray, fault: str) -> None:
        """Raise an error that names the column's first cell that is not valid."""
        if not is_valid.all():
            row = int(is_valid.argmin())
            cell = self.columns[position][row].as_py()
            shown = "" if cell is None else str(cell).strip()[:60]
            title = self.title(position)
            name = title if title.startswith("column ") else f"column {title!r}"
            raise ValueError(
                f"{self.source}: {name}, data row {self.first_row + row + 1:,}: {shown!r} {fault}"
            )

    def select(self, positions: Sequence[int]) -> Self:
        names = list(map(self.title, positions))
        return replace(self, columns=[self.columns[at] for at in positions], names=names)

    def find_all(self, wanted: Sequence[str]) -> list[int | None]:
        """The column of each name; failing that, of that name in another letter case."""
        exact, loose, taken = defaultdict(list), defaultdict(list), set(wanted)
        for position, title in enumerate(map(self.title, range(len(self.names or [])))):
            exact[title].append(position)
            if title not in taken:  # A column that is itself wanted cannot stand in: X is not x.
                loose[name_key(title)].append(position)
        found: list[int | None] = []
        for name in wanted:
            matches = exact[name] or loose[name_key(name)]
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
    labels: Table | None
    source: str
    image_shape: list[int] | None = None
    first_index: int | None = None  # svmlight: the number of the first feature.
    is_mapped: bool = False
    label_column: int | None = None  # Where the labels were cut out of the array.
    first_row: int = 0
    notes: list[str] = field(default_factory=list)
    arrays: dict[str, Any] = field(default_factory=dict)  # All that an archive holds, by name.
    test: "Matrix | None" = None  # The source's own test set.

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


def joined(batches: Iterable[Any], source: str) -> Any:
    """A source's batches as one table or matrix."""
    parts = list(filter(len, batches))
    if not parts:
        raise ValueError(f"{source} has no rows")
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], Matrix):
        x, labels = rows.concatenated([part.x for part in parts]), [part.labels for part in parts]
        notes = list({note for part in parts for note in part.notes})
        return replace(parts[0], x=x, labels=joined(labels, source), notes=notes)
    if any(part.names != parts[0].names for part in parts):
        raise ValueError(f"{source} has a column of lists that differ in length")
    pieces = zip(*(part.columns for part in parts), strict=True)
    chunks = ([c for piece in column for c in pa.chunked_array(piece).chunks] for column in pieces)
    return replace(parts[0], columns=list(map(pa.chunked_array, chunks)))
