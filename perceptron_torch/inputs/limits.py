"""Sizes past which input is refused before anything is allocated for it."""

from itertools import pairwise
from pathlib import Path

from perceptron_torch.inputs.targets import unit_count

MAX_CLASSES = 100_000
MAX_FEATURES = 1 << 27
MAX_SHEET_CELLS = 100_000_000
MAX_COLUMNS = 500_000
MAX_ROW_CHARACTERS = 16_000_000
MAX_EXPANSION, FREE_EXPANSION_BYTES = 250, 128_000_000
MAX_TERMS = 100_000  # The features of a table's text columns together.
MAX_TEXT_CHARACTERS = 20_000  # The rest of a longer text is ignored.
MAX_VOCABULARY_CHARACTERS = 3_000_000  # Terms are chosen from a sample of about this size.
MAX_WEIGHTS = 1 << 30  # 4 GB in float32, of which training holds several copies.
_FREE_WEIGHTS, _WEIGHTS_PER_ENTRY = 1 << 22, 10_000


def require_model_size(classes: int, features: int, hidden_sizes: tuple[int, ...] = ()) -> None:
    sizes = (features, *hidden_sizes, unit_count(classes))
    weights = sum(n * m for n, m in pairwise(sizes))
    for what, count, limit in (
        ("classes", classes, MAX_CLASSES),
        ("features", features, MAX_FEATURES),
        ("weights", weights, MAX_WEIGHTS),
    ):
        if count > limit:
            raise ValueError(f"this needs {count:,} {what}, which is past the limit of {limit:,}")


def require_table_width(path: Path, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"{path} has {columns:,} columns, past the limit of {MAX_COLUMNS:,}")


def require_modest_expansion(path: Path, size: int) -> None:
    """A small compressed file must not cost gigabytes. `size` is what it unpacks to."""
    if size > FREE_EXPANSION_BYTES and size > MAX_EXPANSION * path.stat().st_size:
        raise ValueError(
            f"{path} claims more than a file of its size may unpack to: the limit is "
            f"{MAX_EXPANSION} times its size; if it is genuine, save it without compression"
        )


def require_enough_entries(classes: int, features: int, entries: int) -> None:
    """One large index in a tiny sparse file must not cost gigabytes."""
    if features * unit_count(classes) > max(_FREE_WEIGHTS, _WEIGHTS_PER_ENTRY * entries):
        raise ValueError(
            f"{features:,} features for only {entries:,} stored values is past the limit of "
            f"{_WEIGHTS_PER_ENTRY:,} weights a value; look for a mistyped index, or renumber them"
        )
