"""What to do with each column of a table, decided from its training rows."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from perceptron_torch.data.raw import Table
from perceptron_torch.data.schema import columns, numbers
from perceptron_torch.data.schema.categories import Categories, count_spellings
from perceptron_torch.data.schema.columns import CATEGORY, IDENTIFIER, LABEL, NUMBER, TEXT, Column
from perceptron_torch.data.schema.words import Vocabulary, are_sentences
from perceptron_torch.data.settings import DataSettings, as_list
from perceptron_torch.inputs.limits import MAX_TERMS
from perceptron_torch.kernels.threads import for_columns
from perceptron_torch.output import text

MAX_CATEGORIES = 256
_FREE_WEIGHTS, _WEIGHTS_A_CHARACTER, _FEWEST_TERMS = 8_000_000, 10, 10_000

_ID_NAME = re.compile(r"(?i:(.*[ _.-])?id|index|unnamed: 0|row([ _]?(no|number))?)|.*[a-z]I[Dd]")
_QUANTITY = re.compile(r"\W{0,2}\d[\d.,' ]*\D{0,8}")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{1,4}}([-/.])\d{{1,2}}\2\d{{1,4}}|\d{{1,2}}[ -]{_MONTH}[ -]\d{{2,4}}"
    rf"|{_MONTH} \d{{1,2}},? \d{{4}})([ T]\d{{1,2}}:.*)?",
    re.IGNORECASE,
)


@dataclass
class FittedColumn:
    column: Column
    values: Any = None  # Of all rows: numbers, category numbers, or sparse rows for text.
    notes: list[str] = field(default_factory=list)


def present(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    """The numbers of these rows, without the missing ones."""
    values = values[index]
    return values[~np.isnan(values)]


def chosen_roles(table: Table, settings: DataSettings) -> tuple[dict[int, str], bool]:
    """The roles that the settings give to columns; and whether the label is called categorical."""
    if settings.text is True:
        raise ValueError("data.text takes the columns of text, or false for none")
    roles: dict[int, str] = {}
    keys = {"text": TEXT, "categorical": CATEGORY, "drop": columns.DROPPED}
    for key, role in (keys | {"group": columns.GROUP, "weight": columns.WEIGHT}).items():
        for column in as_list(getattr(settings, key)):
            position = table.position(column, f"data.{key}")
            if roles.get(position) == columns.GROUP:
                raise ValueError("data.group and data.weight name the same column")
            roles[position] = role
    labels = [table.position(column, "data.label") for column in as_list(settings.label)]
    for at in reversed(range(len(table.columns))):
        if not labels and roles.get(at, CATEGORY) == CATEGORY:
            is_named = bool(table.names and table.names[at])
            labels = [at] if is_named or numbers.distinct(table.columns[at])[1] != [""] else []
    if not labels:
        raise ValueError(f"the data.* keys leave no column of {table.source} for the label")
    if taken := [at for at in labels if roles.get(at, CATEGORY) != CATEGORY]:
        raise ValueError(f"the label, {table.title(taken[0])}, is also set as {roles[taken[0]]}")
    return roles | dict.fromkeys(labels, LABEL), labels[0] in roles


@dataclass
class ColumnFitter:
    table: Table
    train: np.ndarray
    settings: DataSettings
    roles: dict[int, str]  # Those that the user chose.
    units: int

    def fit(self, notes: list[str]) -> list[FittedColumn]:
        """Adds to `notes` what was done with the columns."""
        cells, positions = self.table.columns, range(len(self.table.columns))
        missing = self.settings.missing
        # At random, since a fixed stride can fall in step with a pattern in the rows.
        self._sample_rows = np.random.default_rng(0).integers(len(self.table), size=32).tolist()
        self._shares = {at: self._number_share(cells[at]) for at in positions}
        numeric = [at for at in positions if self._shares[at] > 0.5 and at not in self.roles]
        marks = for_columns(numbers.proven_mark, [cells[at] for at in numeric], len(self.table))
        self._proofs = dict(zip(numeric, marks, strict=True))
        proven = set(self._proofs.values()) - {None}
        self._common_mark = proven.pop() if len(proven) == 1 else None
        fitted = for_columns(self._fit_column, positions, len(self.table))
        texts = [at for at in positions if fitted[at].column.role == TEXT]
        for at in texts:
            column, (codes, sentences) = fitted[at].column, numbers.distinct(cells[at])
            seen = [sentences[code] for code in codes[self.train]]
            column.vocabulary = self._fit_vocabulary(seen, len(texts))
            fitted[at].values = column.encode_text(cells[at], missing, fitted[at].notes)
        notes += _summary(fitted, self.settings)
        if not any(each.column.width for each in fitted):
            found = "; ".join(notes) or "only a label"
            raise ValueError(f"{self.table.source} has no usable feature column ({found})")
        # Later files are matched by name, so a repeated one must fail now.
        needed = (each.column for each in fitted if each.column.width or each.column.role == LABEL)
        self.table.find_all([column.name for column in needed])
        return fitted

    def _fit_vocabulary(self, texts: list[str], text_columns: int) -> Vocabulary:
        # Shuffled, since taking every nth could fall in step with a pattern in the rows.
        np.random.default_rng(0).shuffle(texts)
        # With many classes, the rarest terms of a little text would cost gigabytes.
        weights = max(_FREE_WEIGHTS, _WEIGHTS_A_CHARACTER * sum(map(len, texts)))
        most = min(MAX_TERMS, max(_FEWEST_TERMS, weights // self.units))
        return Vocabulary.fit(texts, most // text_columns)

    def _sample(self, cells: Any) -> set[str]:
        sample = (cells[row].as_py() for row in self._sample_rows)
        spelled = {str(cell).strip().casefold() for cell in sample if cell is not None}
        return spelled - numbers.missing_keys(self.settings.missing, among_numbers=True)

    def _number_share(self, cells: Any) -> float:
        """In a sample. It is 0 only for a column of many words, which need not be parsed."""
        spelled = self._sample(cells)
        count = sum(numbers.any_number(cell) is not None for cell in spelled)
        return max(count / len(spelled), 0.01 * (len(spelled) < 8)) if spelled else 1

    def _fit_column(self, position: int) -> FittedColumn:
        cells, name = self.table.columns[position], self.table.title(position)
        if position in self.roles:
            role = self.roles[position]
            is_category = role == CATEGORY
            return self._fit_words(position) if is_category else FittedColumn(Column(name, role))
        if pa.types.is_temporal(cells.type):
            return FittedColumn(Column(name, columns.DATE))
        if pa.types.is_nested(cells.type) or pa.types.is_binary(cells.type):
            return FittedColumn(Column(name, IDENTIFIER))
        if pa.types.is_boolean(cells.type):
            return self._fit_words(position)
        if not self._shares[position]:
            fitted, sample = self._fit_words(position), self._sample(cells)
            if fitted.column.role != columns.DATE and all(map(_QUANTITY.fullmatch, sample)):
                fitted.notes += [f"{name} looks like numbers, but {min(sample)[:40]!r} is not one"]
            return fitted

        decimal = self.settings.decimal or self._proofs.get(position) or self._common_mark
        column = Column(name, NUMBER, decimal=decimal or ".")
        values, strays = numbers.parse(cells, column.decimal, self.settings.missing)
        if strays.any() and (mixed := self._fit_mixed(position, values, strays)):
            return mixed
        if not decimal:
            familiar = column.familiar_marks(self.table.delimiter)
            numbers.require_clear(self.table, position, set(numbers.MARKS) - familiar)
        numbers.require_numbers(self.table, position, values, strays)
        column.marks = "".join(sorted({*numbers.marks_in(cells), *(self.settings.decimal or "")}))
        return self._fit_numbers(position, column, values)

    def _fit_mixed(self, position: int, values: Any, strays: np.ndarray) -> FittedColumn | None:
        """A column whose words belong there, as in 2, 3, 4, "more"; `None` if they are strays."""
        codes, cells = numbers.distinct(self.table.columns[position].filter(strays))
        is_word = np.array([numbers.any_number(cell) is None for cell in cells])
        present, word_rows = values[~np.isnan(values)], is_word[codes].sum()
        share, has_many_words = word_rows / (strays.sum() + len(present)), is_word.sum() > 20
        has_few_numbers = len(np.unique(present)) + (~is_word).sum() <= 10
        if share > 0.9 or (share > 0.5 and (has_few_numbers or has_many_words)):
            return self._fit_words(position)
        is_scale = has_few_numbers and share > 0.05 and word_rows > 4
        has_codes = has_many_words and share > 0.1 and any(cell[0].isalpha() for cell in cells)
        if not (is_scale or has_codes):
            return None
        fitted, word = self._fit_words(position), cells[int(is_word.argmax())]
        remark = f"is mostly numbers, but not read as numbers because of {word[:40]!r}"
        fitted.notes.append(f"{fitted.column.name} {remark}")
        return fitted if is_scale or fitted.column.role == IDENTIFIER else None

    def _fit_words(self, position: int) -> FittedColumn:
        table, train, settings = self.table, self.train, self.settings
        name, is_chosen = table.title(position), position in self.roles
        codes, cells = numbers.distinct(table.columns[position])
        spellings = count_spellings(codes[train], cells, settings.missing)
        if not is_chosen:
            counts = np.bincount(codes[train], minlength=len(cells))[:100]
            dates = [_DATE.fullmatch(cell) is not None for cell in cells[:100]]
            if 2 * counts[dates].sum() > counts.sum() or sum(dates) > 0.8 * len(dates):
                return FittedColumn(Column(name, columns.DATE))
            is_varied = len(spellings) > min(MAX_CATEGORIES, sum(spellings.values()) / 2)
            if settings.text is None and is_varied and are_sentences(list(spellings)):
                return FittedColumn(Column(name, TEXT))
            if len(np.unique(codes[train])) > max(10, len(train) / 2):
                return FittedColumn(Column(name, IDENTIFIER))
        most = None if is_chosen else MAX_CATEGORIES
        categories = Categories.fit(spellings, settings.match_case, f"{table.source}: {name}", most)
        places = categories.places(cells, settings.missing)[codes]
        if len(categories.values) == 0 or (len(categories.values) == 1 and not places[train].any()):
            role = columns.CONSTANT if categories.values else columns.EMPTY
            return FittedColumn(Column(name, role))
        if 2 * (places[train] >= 0).sum() < sum(spellings.values()):  # Most values are too rare.
            return FittedColumn(Column(name, IDENTIFIER))
        return FittedColumn(Column(name, CATEGORY, categories), places, categories.doubts(name))

    def _fit_numbers(self, position: int, column: Column, values: np.ndarray) -> FittedColumn:
        seen = present(values, self.train)
        if (seen == seen[:1]).all():
            role = columns.CONSTANT if len(seen) else columns.EMPTY
            return FittedColumn(Column(column.name, role))
        if len(seen) > 10 and len(self.table.columns) > 2 and self._numbers_rows(position, values):
            return FittedColumn(Column(column.name, IDENTIFIER))
        return FittedColumn(column, values)

    def _numbers_rows(self, position: int, values: np.ndarray) -> bool:
        """In a file sorted by class, a row number would give the label away."""
        name = self.table.names[position] if self.table.names else None
        is_named_so = name is not None and (_ID_NAME.fullmatch(name) or (position, name) == (0, ""))
        if not (is_named_so or position == 0):
            return False
        values = values[~np.isnan(values)]
        if (values % 1).any() or len(np.unique(values)) <= 0.9 * len(values):
            return False
        are_years = values.min() >= 1500 and values.max() <= 2200
        return bool(is_named_so or (np.ptp(values) < 1.5 * len(values) and not are_years))


def _summary(fitted: list[FittedColumn], settings: DataSettings) -> list[str]:
    by_role: dict[str, list[str]] = {}
    for column in (each.column for each in fitted):
        count = f" ({column.width:,})" if column.role in (CATEGORY, TEXT) else ""
        by_role.setdefault(column.role, []).append(column.name + count)
    headings = {
        NUMBER: "numbers, standardised" if settings.standardize else "numbers",
        CATEGORY: "categories, a feature for each value",
        TEXT: "text, a feature for each word, pair of words and piece of a word",
        IDENTIFIER: "left out as identifier (see data.text and data.categorical)",
        columns.DROPPED: "dropped as asked",
    }
    notes = [
        f"{headings.get(role, f'left out as {role}')}: {text.listed(names)}"
        for role, names in by_role.items()
        if role not in (LABEL, columns.GROUP, columns.WEIGHT)
    ]
    notes += [text.printable(note) for each in fitted for note in each.notes]
    filled = (each for each in fitted if each.column.role in (NUMBER, CATEGORY))
    if gaps := sum(each.column.gaps(each.values).sum() for each in filled):
        notes.append(f"missing or rare values: {gaps:,}, given the training mean or no category")
    names = [each.column.name for each in fitted if each.column.is_feature]
    likely = [name for name in names if name.lower() in ("label", "class", "target")]
    if likely and settings.label is None:
        notes.append(f"{likely[0]!r} is used as a feature; if it is the label, set data.label")
    return notes
