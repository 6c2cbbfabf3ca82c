"""The `data.*` keys of a config."""

from dataclasses import dataclass, field
from typing import Any, Literal

MISSING = ("NA", "N/A", "#N/A", "NaN", "null", "?")

Columns = list[int | str] | int | str  # Names, or positions from 0.


def as_list(columns: Any) -> list[Any]:
    if columns is None or columns is False:
        return []
    return list(columns) if isinstance(columns, list | tuple) else [columns]


@dataclass
class Format:
    """How a file is written, for the cases where it cannot be told.

    Args:
        header: Whether a table's first row holds the column names.
        delimiter: The character between cells; " " for runs of blanks; none for plain lines.
        decimal: The decimal mark.
        encoding: A text encoding other than Unicode, such as cp1252.
        sheet: The name of an .xlsx file's sheet.
    """

    header: bool | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    sheet: str | None = None


@dataclass
class DataSettings(Format):
    """What to train on.

    Args:
        source: A built-in set (digits, iris, wine, breast_cancer, moons, blobs, xor, and, or,
            worked_example), a file, or a folder of IDX files.
        test_source: A separate test file. Without one, a stratified split.
        label: The label column's name or position from 0 (default: the last); an array's name;
            or, for .npy features, a .npy file of labels. Or a list of 0/1 columns, one for each
            of several labels.
        label_separator: What stands between the labels, where a cell holds several.
        group: A column (or array) whose groups are never split between training and testing.
        weight: A column (or array) of row weights.
        test_label: The label of test_source, where it differs.
        drop: Columns to ignore.
        categorical: Columns to treat as categories whatever they look like.
        text: The columns of sentences; false or [] for none. By default they are recognised.
        missing: The cells that mean a missing value, in any letter case, besides an empty one.
        match_case: Whether "a" and "A" are different categories or labels.
        test_fraction: The share of each class held out for testing.
        validation_fraction: The share of the rest held out for the learning curve.
        standardize: Scale each feature by the training rows' mean and deviation.
        memory_map: Leave .npy features on disk. By default, those above 512 MB.
    """

    source: str = "digits"
    test_source: str | None = None
    label: Columns | None = None
    test_label: Columns | None = None
    drop: Columns = field(default_factory=list)
    categorical: Columns = field(default_factory=list)
    text: list[int | str] | bool | int | str | None = None
    missing: list[str] = field(default_factory=lambda: list(MISSING))
    match_case: bool | None = None
    test_fraction: float = 0.2
    validation_fraction: float = 0.1
    standardize: bool = True
    memory_map: bool | None = None
    label_separator: str | None = None
    group: int | str | None = None
    weight: int | str | None = None
