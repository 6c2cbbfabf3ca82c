"""The label column: which it is, its classes, and the signs that it is the wrong one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from perceptron_torch.data.raw import Table
from perceptron_torch.data.schema import numbers
from perceptron_torch.data.schema.categories import ABSENT, UNSEEN, Categories, count_spellings
from perceptron_torch.data.schema.columns import CATEGORY, DROPPED, TEXT
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.inputs.limits import MAX_CLASSES
from perceptron_torch.output import text

_ADVICE = "set data.label to the column of classes (or, for .npy features, to a file of labels)"


def chosen_roles(table: Table, settings: DataSettings) -> tuple[dict[int, str], int]:
    """The roles that the settings give to columns, and the label's position."""
    if settings.text is True:
        raise ValueError("data.text takes the columns of text, or false for none")
    roles = {}
    for key, role in ("text", TEXT), ("categorical", CATEGORY), ("drop", DROPPED):
        given = getattr(settings, key)
        given = [] if given is None or given is False else given
        for column in given if isinstance(given, list | tuple) else [given]:
            roles[table.position(column, f"data.{key}")] = role
    if settings.label is not None:
        label = table.position(settings.label, "data.label")
        if roles.get(label) in (DROPPED, TEXT):
            raise ValueError(f"the label, {table.title(label)}, is also in data.drop or data.text")
        return roles, label
    for label in reversed(range(len(table.columns))):
        is_named = bool(table.names and table.names[label])
        is_padding = not is_named and numbers.distinct(table.columns[label])[1] == [""]
        if roles.get(label) not in (DROPPED, TEXT) and not is_padding:
            return roles, label
    raise ValueError(f"data.drop and data.text leave no column of {table.source} for the label")


def fit_classes(column: Any, settings: DataSettings, where: str, is_certain: bool) -> Categories:
    """`is_certain`: the user or the format says that these are classes, however many."""
    codes, cells = numbers.distinct(column)
    if len(cells) > MAX_CLASSES:
        raise ValueError(
            f"{where} has {len(cells):,} different values, past the limit of {MAX_CLASSES:,} "
            f"classes, so it looks continuous or like an identifier; {_ADVICE}"
        )
    counts = count_spellings(codes, cells, settings.missing)
    values = [numbers.any_number(spelling) for spelling in counts]
    words = [spelling for spelling, value in zip(counts, values, strict=True) if value is None]
    word_rows = sum(counts[word] for word in words)
    if word_rows == 1 and len(codes) > 10 and not is_certain:  # Such as a row of units, or a total.
        row = int((codes == cells.index(words[0])).argmax())
        raise ValueError(
            f"{where} holds numbers, but data row {row + 1:,} has {words[0][:60]!r}; correct or "
            "remove that row, or add the column to data.categorical if that is a class"
        )
    has_fractions = None not in values and any(value % 1 for value in values if value)
    rare_share = sum(count == 1 for count in counts.values()) / max(1, len(counts))
    if has_fractions:
        suspicious = len(counts) > 20 or (len(counts) > 3 and rare_share > 0.2)
    else:
        suspicious = len(counts) > 20 and rare_share > (0.5 if None in values else 0.2)
    if suspicious and not is_certain:
        raise ValueError(
            f"{where} looks {'like an identifier' if None in values else 'continuous'}, with "
            f"{len(counts):,} different values ({text.listed(list(counts), 3)}); {_ADVICE}, or "
            "add it to data.categorical if these are classes"
        )
    classes = Categories.fit(counts, settings.match_case, where)
    if len(classes.values) < 2:
        found = f"only one class, {classes.values[0]!r}" if classes.values else "no labels"
        raise ValueError(f"{where} has {found}; training needs two classes or more")
    return classes


def encode_labels(
    column: Any, classes: Categories, missing: Sequence[str], where: str, first_row: int = 0
) -> np.ndarray:
    codes, cells = numbers.distinct(column)
    indices = classes.places(cells, missing)[codes]
    if (indices == ABSENT).any():
        rows = np.flatnonzero(indices == ABSENT)
        raise ValueError(
            f"{where} has no label in {len(rows):,} row(s), the first being data row "
            f"{first_row + rows[0] + 1:,} ({column[int(rows[0])].as_py()!r}); fill in or remove "
            "them, or change data.missing if that is a class"
        )
    if (indices == UNSEEN).any():
        strangers = [cells[code] for code in np.unique(codes[indices == UNSEEN])]
        raise ValueError(
            f"{where} has labels never seen in training: "
            f"{text.listed(list(map(repr, strangers)))}; "
            f"the training labels are {text.listed(list(map(repr, classes.values)))}"
        )
    return indices
