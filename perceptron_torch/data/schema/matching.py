"""Finding the training columns in a later table."""

from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
import pyarrow as pa

from perceptron_torch.data.preprocessing import Preprocessing
from perceptron_torch.data.raw import Table, name_key
from perceptron_torch.data.schema import numbers
from perceptron_torch.data.schema.categories import ABSENT, UNSEEN, Categories
from perceptron_torch.data.schema.columns import (
    DROPPED,
    EMPTY,
    GROUP,
    LABEL,
    NUMBER,
    WEIGHT,
    Column,
)
from perceptron_torch.data.schema.labels import split_cells
from perceptron_torch.data.settings import Columns, as_list
from perceptron_torch.output import text


@dataclass
class Places:
    features: list[int]  # Where each feature column is.
    labels: list[int]  # Empty if the table has none.


class Matcher:
    def __init__(self, about: Preprocessing, label: Columns | None) -> None:
        """`label` is where the user says that the later table's label is."""
        self.about, self.label, self.missing = about, as_list(label), about.missing
        self.label_names = about.label_names

    @cached_property
    def columns(self) -> list[Column]:
        return self.about.as_columns()  # Only when needed: a sparse model may have millions.

    @cached_property
    def features(self) -> list[Column]:
        return [column for column in self.columns if column.is_feature]

    def places(self, table: Table) -> Places:
        """By name if both tables have names, else in order. The label is never a feature."""
        labels = [table.position(column, "the label") for column in self.label]
        if not (self.about.has_header and table.names):
            places = self._in_order(len(table.columns), labels)
            if places is None:
                raise ValueError(
                    f"{table.source} has {len(table.columns)} columns, which without names to "
                    f"match must be the training data's {len(self.columns)}, or those without "
                    "the label"
                )
            if not labels and places.labels:
                self.require_labels(table, places.labels[0])
            elif not labels and len(table.columns) > len(self.features):
                self._require_no_labels(table, places)
            return places
        names = [column.name for column in self.features]
        found = table.find_all(names + self.label_names)
        if absent := [name for name, at in zip(names, found, strict=False) if at is None]:
            raise ValueError(
                f"{table.source} lacks the column(s) {text.listed(absent)}; "
                f"it has {text.listed(table.names, 20)}"
            )
        present = [at for at in found if at is not None]
        features, own_labels = present[: len(names)], present[len(names) :]
        if both := set(labels) & set(features):
            raise ValueError(
                f"the label, {table.title(min(both))!r}, is one of the model's features"
            )
        return Places(features, labels or (own_labels if present == found else []))

    def is_header(self, row: list[str]) -> bool | None:
        """What the training columns say of a file's first (or only) row. `None` is doubt."""
        if self._has_names(row):
            return True
        places = self._in_row(len(row))
        if places is None:  # An error follows either way.
            return all(numbers.any_number(cell) is None for cell in row)
        if len(row) > 2 and row == list(map(str, range(len(row)))):
            return None  # What pandas writes for columns without names.
        pairs = zip(self.features, places.features, strict=True)
        suits = [(column.role, self._suits(column, row[at])) for column, at in pairs]
        classes = self._classes([row[at] for at in places.labels])
        has_data = any(is_suited for _, is_suited in suits) or (classes >= 0).any()
        has_word_for_number = (NUMBER, False) in suits
        return None if has_word_for_number == has_data else has_word_for_number

    def has_label(self, names: list[str] | None, width: int) -> bool:
        if self.about.has_header and names and not self.label:
            return name_key(self.label_names[0]) in map(name_key, names)
        places = self._in_row(width)
        return bool(self.label or (places and places.labels))

    def merit(self, rows: list[list[str]], width: int, delimiter: str) -> float:
        """How well a file's first rows suit the model when they are split at `delimiter`."""
        if any(self._has_names(row) for row in rows[:10] if len(row) > 1):
            return 6
        places, row = self._in_row(width), next(row for row in rows[::-1] if len(row) == width)
        if places is None:
            return 0
        pairs = zip(self.features[:64], places.features, strict=False)
        suits = [self._suits(column, row[at]) for column, at in pairs]
        suits += list(self._classes([row[at] for at in places.labels]) != UNSEEN)
        is_as_trained = delimiter == self.about.delimiter != ","  # Commas also mark decimals.
        # This breaks a tie: in new|1,5 the bar leaves more characters explained than the comma.
        explained = sum(len(row[at]) for at in compress(places.features[:64], suits))
        return 1 + 3 * sum(suits) / len(suits) + 0.5 * is_as_trained + 1e-9 * explained

    def is_one_column(self, rows: list[list[str]]) -> bool:
        """Whether the lines hold the only feature alone, so that their commas belong to it."""
        if len(self.features) > 1 or self.label:
            return False
        if header := next(filter(self._has_names, rows[:10]), None):
            return len(header) == 1
        places = self._in_row(len(rows[-1]))
        if places is None or not places.labels:
            return places is None or len(rows[-1]) == 1
        labels = [row[places.labels[0]] if len(row) == len(rows[-1]) else "\0" for row in rows]
        return (self._classes(labels) == UNSEEN).mean() > 0.5

    def _classes(self, cells: list[str]) -> np.ndarray:
        """`Categories.places` for cells of a label column. In a list, any unseen label decides."""
        classes = Categories(["0", "1"]) if len(self.label_names) > 1 else self.about.classes
        owners, labels = split_cells(pa.array(cells, pa.string()), self.about.label_separator)
        found, places = (
            classes.places(labels.to_pylist(), self.missing),
            np.full(len(cells), ABSENT),
        )
        places[owners] = found
        places[owners[found == UNSEEN]] = UNSEEN
        return places

    def _suits(self, column: Column, cell: str) -> bool:
        """Whether the column could hold this cell without a doubt."""
        if cell.casefold() in numbers.missing_keys(self.missing, among_numbers=True):
            return True
        if column.role == NUMBER:
            return numbers.any_number(cell) is not None or cell.lower() in numbers.TRUTH_VALUES
        if column.categories:
            return bool(column.categories.places([cell], self.missing)[0] >= 0)
        return not (cell.isascii() and cell.isidentifier())  # Text, unless it might be a name.

    def _has_names(self, row: list[str]) -> bool:
        names = {name_key(column.name) for column in self.features}
        found = names & set(map(name_key, row))
        words = [name for name in found if numbers.any_number(name) is None]
        return self.about.has_header and (found == names or 2 * len(words) > len(names))

    def _in_row(self, width: int) -> Places | None:
        return self._in_order(width, [at % width for at in self.label if isinstance(at, int)])

    def _in_order(self, width: int, labels: list[int]) -> Places | None:
        """A table without names has the training columns, less perhaps those not needed."""
        free = [position for position in range(width) if position not in labels]
        unused = {column.role for column in self.columns if not column.is_feature}
        known = {LABEL, GROUP, WEIGHT}
        for left_out in {LABEL}, known, known | {DROPPED, EMPTY}, unused, set(), {GROUP, WEIGHT}:
            kept = [column for column in self.columns if column.role not in left_out]
            if len(kept) == len(free) and (LABEL in left_out or not labels):
                pairs = list(zip(kept, free, strict=True))
                labels = labels or [at for column, at in pairs if column.role == LABEL]
                return Places([at for column, at in pairs if column.is_feature], labels)
        return None

    def require_labels(self, table: Table, position: int) -> None:
        """A feature's values where the label stood show that the columns have shifted."""
        codes, cells = numbers.distinct(table.columns[position][:1000])
        is_feature = np.array([numbers.any_number(cell) is not None for cell in cells], bool)
        for categories in filter(None, (column.categories for column in self.features)):
            is_feature |= categories.places(cells, self.missing) >= 0
        is_feature &= self._classes(cells) == UNSEEN
        if len(cells) > 1 and is_feature[codes].mean() > 0.5:  # One value is a placeholder.
            raise ValueError(
                f"{table.source}: {table.title(position)} held the label in training, but here has "
                f"labels never seen in training ({text.listed(cells, 3)}); if the label has moved, "
                "give its position as data.test_label"
            )

    def _require_no_labels(self, table: Table, places: Places) -> None:
        """A table that lacks its id but has its label is as wide as one the other way round."""
        end = 0 if self.columns[0].role == LABEL else -1
        position, mean = places.features[end], float(self.about.scaling.fill[end])
        cells = numbers.distinct(table.columns[position][:1000])[1]
        if len(table) < 10 or (self._classes(cells) < 0).any():
            return
        known = [n for n in map(numbers.any_number, self.about.classes.values) if n is not None]
        is_number = self.features[end].role == NUMBER
        if is_number and known and len(cells) > 1 and not min(known) <= mean <= max(known):
            raise ValueError(
                f"{table.source}: {table.title(position)} should be a feature, but holds only "
                "labels; if it is the label, give its position as data.test_label"
            )
