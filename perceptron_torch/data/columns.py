"""What to do with each column of a table, decided from its training rows."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from perceptron_torch.data import numbers
from perceptron_torch.data.categories import Categories, count_spellings
from perceptron_torch.data.raw import Table
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.output import text

MAX_CATEGORIES = 256

NUMBER, CATEGORY, LABEL, DROPPED = "number", "category", "label", "dropped"
EMPTY, CONSTANT, DATE, IDENTIFIER = "empty", "constant", "date", "identifier or free text"

_ID_NAME = re.compile(r"(?i:(.*[ _.-])?id|index|unnamed: 0|row([ _]?(no|number))?)|.*[a-z]I[Dd]")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{1,4}}([-/.])\d{{1,2}}\2\d{{1,4}}|\d{{1,2}}[ -]{_MONTH}[ -]\d{{2,4}}"
    rf"|{_MONTH} \d{{1,2}},? \d{{4}})([ T]\d{{1,2}}:.*)?",
    re.IGNORECASE,
)


@dataclass
class Column:
    name: str
    role: str  # NUMBER, CATEGORY, LABEL, or the reason for leaving the column out.
    categories: Categories | None = None

    @property
    def is_feature(self) -> bool:
        return self.role in (NUMBER, CATEGORY)

    @property
    def feature_names(self) -> list[str]:
        if self.categories is not None:
            return [f"{self.name}={value}" for value in self.categories.values]
        return [self.name] if self.is_feature else []


@dataclass
class Fitted:
    column: Column
    values: np.ndarray | None = None  # Of all rows: numbers, or category numbers.
    gaps: int = 0
    mean: float = 0.0
    deviation: float = 1.0


def fit_column(
    table: Table, position: int, train: np.ndarray, settings: DataSettings, is_category: bool
) -> Fitted:
    column, name = table.columns[position], table.title(position)
    if not is_category and pa.types.is_temporal(column.type):
        return Fitted(Column(name, DATE))
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        return Fitted(Column(name, IDENTIFIER))

    if not is_category and not pa.types.is_boolean(column.type) and _has_numbers(column, settings):
        values, words = numbers.parse(table, position, settings.missing)
        if not _is_text(column, values, words):
            numbers.require_numbers(table, position, values, words)
            return _fit_numbers(table, position, values, train)

    codes, cells = numbers.distinct(column)
    counts = np.bincount(codes[train], minlength=len(cells))
    if not is_category:
        dates = [_DATE.fullmatch(cell) is not None for cell in cells[:100].to_pylist()]
        if 2 * counts[:100][dates].sum() > counts[:100].sum() or sum(dates) > 0.8 * len(dates):
            return Fitted(Column(name, DATE))
        if np.count_nonzero(counts) > max(10, len(train) / 2):
            return Fitted(Column(name, IDENTIFIER))
    spellings = count_spellings(codes[train], cells, settings.missing)
    most = None if is_category else MAX_CATEGORIES
    categories = Categories.fit(spellings, settings.match_case, f"{table.source}: {name}", most)
    places = categories.encode(column, settings.missing)
    if len(categories.values) == 0 or (len(categories.values) == 1 and not places[train].any()):
        return Fitted(Column(name, CONSTANT if categories.values else EMPTY))
    if len(spellings) > MAX_CATEGORIES and not is_category:
        covered = (places[train] >= 0).sum() / sum(spellings.values())
        if covered < 0.5:
            return Fitted(Column(name, IDENTIFIER))
    return Fitted(Column(name, CATEGORY, categories), places, int((places < 0).sum()))


def _has_numbers(column: Any, settings: DataSettings) -> bool:
    """False for a column that a sample shows to be words, which saves parsing it."""
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return True
    sample = [column[row].as_py() for row in range(0, len(column), 1 + len(column) // 32)]
    cells = {str(cell).strip().casefold() for cell in sample if cell is not None}
    cells -= numbers.missing_keys(settings.missing, among_numbers=True)
    return len(cells) < 8 or any(numbers.any_number(cell) is not None for cell in cells)


def _is_text(column: Any, values: np.ndarray, words: np.ndarray) -> bool:
    """Whether the words belong there, as in 2, 3, 4, "more", and are not strays among numbers."""
    if len(words) == 0:
        return False
    present = values[~np.isnan(values)]
    share, few_numbers = len(words) / (len(words) + len(present)), len(np.unique(present)) <= 10
    many_words = len(numbers.distinct(column.take(words))[1]) > 20
    if few_numbers and (share > 0.5 or (share > 0.05 and len(words) > 4)):
        return True
    return share > 0.9 or (many_words and share > 0.1)


def _fit_numbers(table: Table, position: int, values: np.ndarray, train: np.ndarray) -> Fitted:
    title, seen = table.title(position), values.take(train, mode="clip")
    gaps = np.count_nonzero(np.isnan(values))
    if gaps:
        seen = seen[~np.isnan(seen)]
    if len(seen) == 0:
        return Fitted(Column(title, EMPTY))
    if seen[0] == seen[-1] and (seen == seen[0]).all():
        return Fitted(Column(title, CONSTANT))
    if len(seen) > 10 and len(table.columns) > 2 and _numbers_rows(table, position, values, seen):
        return Fitted(Column(title, IDENTIFIER))
    with np.errstate(all="ignore"):
        mean = seen.mean()
        seen -= mean
        deviation = np.sqrt(np.einsum("i,i", seen, seen) / len(seen))
    if not np.isfinite(deviation):
        raise ValueError(f"{table.source}: the values of {title} overflow")
    return Fitted(Column(title, NUMBER), values, int(gaps), mean, deviation or 1.0)


def _numbers_rows(table: Table, position: int, values: np.ndarray, seen: np.ndarray) -> bool:
    """In a file sorted by class, a row number would give the label away."""
    if position == 0 and values[0] in (0, 1) and (np.diff(values) == 1).all():
        return True
    name = table.names[position] if table.names else None
    is_named_so = name is not None and (_ID_NAME.fullmatch(name) or (position == 0 and not name))
    return bool(is_named_so) and not (seen % 1).any() and len(np.unique(seen)) > 0.9 * len(seen)


def describe(fitted: list[Fitted], settings: DataSettings) -> list[str]:
    """What was done with each kind of column."""
    columns = [each.column for each in fitted]
    by_role: dict[str, list[str]] = {}
    for column in columns:
        count = f" ({len(column.categories.values)})" if column.categories else ""
        by_role.setdefault(column.role, []).append(column.name + count)
    headings = {
        NUMBER: "numbers, standardised" if settings.standardize else "numbers",
        CATEGORY: "categories, a feature for each value",
        DROPPED: "dropped as asked",
    }
    notes = [
        f"{headings.get(role, f'left out as {role}')}: {text.listed(names)}"
        for role, names in by_role.items()
        if role != LABEL
    ]
    gaps = sum(each.gaps for each in fitted)
    if gaps:
        notes.append(f"missing or rare values: {gaps:,}, given the training mean or no category")
    likely = [
        c.name for c in columns if c.is_feature and c.name.lower() in ("label", "class", "target")
    ]
    if likely and settings.label is None:
        notes.append(f"{likely[0]!r} is used as a feature; if it is the label, set data.label")
    return notes
