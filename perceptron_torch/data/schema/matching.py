"""Finding the training columns in a later table."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from perceptron_torch.data.preprocessing import Preprocessing
from perceptron_torch.data.raw import Table, name_key
from perceptron_torch.data.schema import numbers
from perceptron_torch.data.schema.categories import UNSEEN, Categories
from perceptron_torch.data.schema.columns import DROPPED, EMPTY, LABEL, NUMBER, Column
from perceptron_torch.output import text


@dataclass
class Places:
    features: list[int]  # Where each feature column is.
    label: int | None


class Matcher:
    def __init__(self, about: Preprocessing, label: int | str | None) -> None:
        """`label` is where the user says that the later table's label is."""
        self.about, self.label = about, label
        self.classes, self.missing, self.has_header = about.classes, about.missing, about.has_header

    @cached_property
    def columns(self) -> list[Column]:
        return self.about.as_columns()  # Only when needed: a sparse model may have millions.

    @cached_property
    def features(self) -> list[Column]:
        return [column for column in self.columns if column.is_feature]

    def places(self, table: Table) -> Places:
        """By name if both tables have names, else in order. The label is never a feature."""
        label = None if self.label is None else table.position(self.label, "the label")
        if not (self.has_header and table.names):
            places = self._in_order(len(table.columns), label)
            if places is None:
                raise ValueError(
                    f"{table.source} has {len(table.columns)} columns, which without names to "
                    f"match must be the training data's {len(self.columns)}, or one less without "
                    "the label"
                )
            if label is None and places.label is not None:
                self.require_labels(table, places.label)
            elif label is None and len(table.columns) > len(self.features):
                self._require_no_labels(table, places)
            return places
        *found, own_label = table.find_all([c.name for c in (*self.features, self._label_column())])
        if absent := [c.name for c, at in zip(self.features, found, strict=True) if at is None]:
            raise ValueError(
                f"{table.source} lacks the column(s) {text.listed(absent)}; "
                f"it has {text.listed(table.names, 20)}"
            )
        if label is not None and label in found:
            raise ValueError(f"the label, {table.title(label)!r}, is one of the model's features")
        return Places([at for at in found if at is not None], own_label if label is None else label)

    def is_header(self, row: list[str]) -> bool | None:
        """What the training columns say of a file's first row, which may be its only one."""
        if self._has_names(row):
            return True
        places = self._in_row(len(row))
        if places is None:  # An error follows either way.
            return all(numbers.any_number(cell) is None for cell in row)
        if len(row) > 2 and row == list(map(str, range(len(row)))):
            return None  # What pandas writes for columns without names.
        pairs = zip(self.features, places.features, strict=True)
        suits = [(column.role, self._suits(column, row[at])) for column, at in pairs]
        has_class = places.label is not None and self._is_among(self.classes, row[places.label])
        as_data = has_class or any(is_suited for _, is_suited in suits)
        as_names = (NUMBER, False) in suits
        return None if as_data == as_names else as_names

    def has_label(self, names: list[str] | None, width: int) -> bool:
        if self.has_header and names and self.label is None:
            return name_key(self._label_column().name) in map(name_key, names)
        places = self._in_row(width)
        return self.label is not None or (places is not None and places.label is not None)

    def merit(self, rows: list[list[str]], width: int, delimiter: str) -> float:
        """How well a file's first rows suit the model when they are split at `delimiter`."""
        if any(self._has_names(row) for row in rows[:10] if len(row) > 1):
            return 6
        places, row = self._in_row(width), next(row for row in rows[::-1] if len(row) == width)
        if places is None:
            return 0
        pairs = zip(self.features[:64], places.features, strict=False)
        suits = [self._suits(column, row[at]) for column, at in pairs]
        if places.label is not None:
            suits.append(self.classes.places([row[places.label]], self.missing)[0] != UNSEEN)
        is_as_trained = delimiter == self.about.delimiter != ","  # Commas also mark decimals.
        return 1 + 3 * sum(suits) / len(suits) + 0.5 * is_as_trained

    def is_one_column(self, rows: list[list[str]]) -> bool:
        """Whether the lines hold the only feature alone, so that their commas belong to it."""
        if len(self.features) > 1 or self.label is not None:
            return False
        if header := next(filter(self._has_names, rows[:10]), None):
            return len(header) == 1
        places = self._in_row(len(rows[-1]))
        if places is None or places.label is None:
            return places is None or len(rows[-1]) == 1
        labels = [row[places.label] if len(row) == len(rows[-1]) else "\0" for row in rows]
        return (self.classes.places(labels, self.missing) == UNSEEN).mean() > 0.5

    def _label_column(self) -> Column:
        return next(column for column in self.columns if column.role == LABEL)

    def _suits(self, column: Column, cell: str) -> bool:
        """Whether the column could hold this cell without a doubt."""
        if cell.casefold() in numbers.missing_keys(self.missing, among_numbers=True):
            return True
        if column.role == NUMBER:
            return numbers.any_number(cell) is not None or cell.lower() in numbers.TRUTH_VALUES
        if column.categories:
            return self._is_among(column.categories, cell)
        return not (cell.isascii() and cell.isidentifier())  # Text, unless it might be a name.

    def _is_among(self, categories: Categories, cell: str) -> bool:
        return bool(categories.places([cell], self.missing)[0] >= 0)

    def _has_names(self, row: list[str]) -> bool:
        names = {name_key(column.name) for column in self.features}
        found = names & set(map(name_key, row))
        words = [name for name in found if numbers.any_number(name) is None]
        return self.has_header and (found == names or 2 * len(words) > len(names))

    def _in_row(self, width: int) -> Places | None:
        return self._in_order(width, self.label % width if isinstance(self.label, int) else None)

    def _in_order(self, width: int, label: int | None) -> Places | None:
        """A table without names has the training columns, less perhaps those not needed."""
        free = [position for position in range(width) if position != label]
        unused = {column.role for column in self.columns if not column.is_feature}
        for left_out in {LABEL}, {LABEL, DROPPED, EMPTY}, unused, set():
            kept = [column for column in self.columns if column.role not in left_out]
            if len(kept) == len(free) and (left_out or label is None):
                pairs = list(zip(kept, free, strict=True))
                label = next((at for column, at in pairs if column.role == LABEL), label)
                return Places([at for column, at in pairs if column.is_feature], label)
        return None

    def require_labels(self, table: Table, position: int) -> None:
        """A feature's values where the label stood show that the columns have shifted."""
        codes, cells = numbers.distinct(table.columns[position][:1000])
        is_feature = np.array([numbers.any_number(cell) is not None for cell in cells], bool)
        for categories in filter(None, (column.categories for column in self.features)):
            is_feature |= categories.places(cells, self.missing) >= 0
        is_feature &= self.classes.places(cells, self.missing) == UNSEEN
        if len(cells) > 1 and is_feature[codes].mean() > 0.5:  # One value is a placeholder.
            raise ValueError(
                f"{table.source}: {table.title(position)} held the label in training, but here has "
                f"labels never seen in training ({text.listed(cells, 3)}); if the label has moved, "
                "give its position as data.test_label"
            )

    def _require_no_labels(self, table: Table, places: Places) -> None:
        """A table that lacks its id but has its label is as wide as one the other way round."""
        end = 0 if self.columns[0].role == LABEL else -1
        position, mean = places.features[end], float(self.about.fill[end])
        cells = numbers.distinct(table.columns[position][:1000])[1]
        if len(table) < 10 or (self.classes.places(cells, self.missing) < 0).any():
            return
        known = [n for n in map(numbers.any_number, self.classes.values) if n is not None]
        is_number = self.features[end].role == NUMBER
        if is_number and known and len(cells) > 1 and not min(known) <= mean <= max(known):
            raise ValueError(
                f"{table.source}: {table.title(position)} should be a feature, but holds only "
                "labels; if it is the label, give its position as data.test_label"
            )
