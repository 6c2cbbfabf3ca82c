"""What is known of a row besides its features: its label or labels, its group and its weight."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from perceptron_torch.data.preprocessing import Preprocessing
from perceptron_torch.data.raw import Table
from perceptron_torch.data.schema import numbers
from perceptron_torch.data.schema.categories import ABSENT, UNSEEN, Categories, count_spellings
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.inputs.limits import MAX_CLASSES
from perceptron_torch.output import text

_ADVICE = "set data.label to the column of classes (or, for .npy features, to a file of labels)"


def fit_labels(
    labels: Table, separator: str | None, settings: DataSettings, is_certain: bool
) -> Preprocessing:
    """All but the features. With `is_certain` these are classes, whatever they look like."""
    if len(labels.columns) > 1:
        if separator:
            raise ValueError("data.label_separator is for one column of labels, not for several")
        classes = Categories(list(labels.names or []), match_case=True)
        return Preprocessing(classes, settings.missing, is_multi_label=True)
    where = f"{labels.source}: the label column ({labels.title(0)})"
    owners, column = split_cells(labels.columns[0], separator)
    codes, cells = numbers.distinct(column)
    if len(cells) > MAX_CLASSES:
        raise ValueError(
            f"{where} has {len(cells):,} different values, past the limit of {MAX_CLASSES:,} "
            f"classes, so it looks continuous or like an identifier; {_ADVICE}"
        )
    counts = count_spellings(codes, cells, settings.missing)
    words = [spelling for spelling in counts if numbers.any_number(spelling) is None]
    if not (is_certain or separator):
        _require_no_lists(list(counts), bool(words), where)
    if not is_certain and len(codes) > 10 and sum(counts[word] for word in words) == 1:
        row = owners[(codes == cells.index(words[0])).argmax()]
        raise ValueError(
            f"{where} holds numbers, but data row {row + 1:,} has {words[0][:60]!r}, as a row of "
            "units or totals would; correct or remove that row, or add the column to "
            "data.categorical if that is a class"
        )
    rare_share = sum(count == 1 for count in counts.values()) / max(1, len(counts))
    if not words and any((numbers.any_number(spelling) or 0) % 1 for spelling in counts):
        suspicious = len(counts) > 20 or (len(counts) > 3 and rare_share > 0.2)
    else:  # Among several labels a row, many rare ones are normal.
        suspicious = len(counts) > 20 and rare_share > (0.5 if words else 0.2) and not separator
    if suspicious and not is_certain:
        raise ValueError(
            f"{where} looks {'like an identifier' if words else 'continuous'}, with "
            f"{len(counts):,} different values ({text.listed(list(counts), 3)}); {_ADVICE}, or "
            "add it to data.categorical if these are classes"
        )
    classes = Categories.fit(counts, settings.match_case, where)
    if len(classes.values) < 2:
        found = f"only one class, {classes.values[0]!r}" if classes.values else "no labels"
        raise ValueError(f"{where} has {found}; training needs two classes or more")
    return Preprocessing(
        classes, settings.missing, is_multi_label=bool(separator), label_separator=separator
    )


def split_cells(column: Any, separator: str | None) -> tuple[np.ndarray, Any]:
    """The row of each label in `column`, and the labels. A cell may be written ['a', 'b']."""
    if not separator:
        return np.arange(len(column)), column
    cells = pa.chunked_array(column).cast(pa.large_string()).combine_chunks()
    lists = pc.split_pattern(
        pc.replace_substring_regex(cells, r"^\s*\[(.*)\]\s*$", r"\1"), separator
    )
    labels = pc.utf8_trim_whitespace(pc.list_flatten(lists))
    labels = pc.replace_substring_regex(labels, "^['\"](.*)['\"]$", r"\1")
    is_filled = pc.not_equal(labels, "")
    return pc.list_parent_indices(lists).filter(is_filled).to_numpy(), labels.filter(is_filled)


def _require_no_lists(cells: list[str], has_words: bool, where: str) -> None:
    """Lists show by a cell that joins labels which also stand alone, or by many combinations."""
    for separator in ",;|/+ ":
        owners, split = split_cells(pa.array(cells, pa.string()), separator)
        labels, lengths = np.array(split.to_pylist(), object), np.bincount(owners)
        alone = set(labels[lengths[owners] == 1])
        strangers = np.bincount(owners, [label not in alone for label in labels])
        # Names of classes share words, and decimal commas share digits.
        most_cells = len(set(labels)) * (1 if has_words and separator in ",;|" else 3)
        if (lengths > 1).any() and (
            ((lengths > 1) & (strangers == 0)).any() or len(cells) > most_cells
        ):
            raise ValueError(
                f"{where} looks like lists of labels, such as {cells[lengths.argmax()][:60]!r}; "
                f"set data.label_separator to {separator!r}, or add the column to "
                "data.categorical if each cell is one class"
            )


def encode_labels(labels: Table, about: Preprocessing) -> np.ndarray:
    """Class indices (rows,), or for several labels a row a bool matrix (rows, labels)."""
    known, given = about.classes.values, len(labels.columns)
    if about.is_multi_label and given == len(known):
        return np.column_stack([_flags(labels, at) for at in range(given)])
    if given > 1:
        raise ValueError(f"{labels.source} has {given:,} columns of labels, unlike in training")
    separator = (about.label_separator or ",") if about.is_multi_label else None
    owners, column = split_cells(labels.columns[0], separator)
    codes, cells = numbers.distinct(column)
    indices = about.classes.places(cells, about.missing)[codes]
    if len(gaps := owners[indices == ABSENT].tolist()):
        raise ValueError(
            f"{labels.source} has no label in {len(gaps):,} row(s), the first being data row "
            f"{labels.first_row + gaps[0] + 1:,} ({labels.columns[0][gaps[0]].as_py()!r}); fill "
            "in or remove them, or change data.missing if that is a class"
        )
    if strangers := [repr(cells[code]) for code in np.unique(codes[indices == UNSEEN])]:
        raise ValueError(
            f"{labels.source} has labels never seen in training: {text.listed(strangers)}; "
            f"the training labels are {text.listed(list(map(repr, known)))}"
        )
    if not about.is_multi_label:
        return indices
    matrix = np.zeros((len(labels), len(known)), bool)
    matrix[owners, indices] = True
    return matrix


def _flags(labels: Table, position: int) -> np.ndarray:
    column = labels.columns[position]
    values, _ = numbers.parse(column, numbers.proven_mark(column) or ".", (), numbers.TRUTH_VALUES)
    labels.require(position, np.isin(values, (0, 1)), "is not 0 or 1, in a column for one label")
    return values == 1


def read_groups(column: Table, missing: Sequence[str]) -> np.ndarray:
    """Each row's group number. Spellings that may be one group are, since that cannot leak."""
    codes, cells = numbers.distinct(column.columns[0])
    known = Categories.fit(count_spellings(codes, cells, missing), False, column.source)
    groups = known.places(cells, missing)[codes]
    column.require(0, groups >= 0, "is no group; fill it in or remove the row")
    return groups.astype(np.int64)


def read_weights(column: Table, settings: DataSettings) -> np.ndarray:
    decimal = settings.decimal or numbers.proven_mark(column.columns[0])
    if decimal is None:
        numbers.require_clear(column, 0, numbers.MARKS if column.delimiter == ";" else ",")
    values, _ = numbers.parse(column.columns[0], decimal or ".", settings.missing)
    is_usable = (values >= 0) & (values <= np.finfo(np.float32).max)
    column.require(0, is_usable, "is no weight, which must be a number of 0 or more")
    if not values.any():
        raise ValueError(f"{column.source}: the weights in {column.title(0)} are all 0")
    return values.astype(np.float32)
