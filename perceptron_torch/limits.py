"""Sizes past which input is refused before anything is allocated for it."""

from itertools import pairwise

from perceptron_torch.targets import unit_count

MAX_CLASSES = 100_000
MAX_FEATURES = 1 << 27
MAX_SHEET_CELLS = 100_000_000
MAX_WEIGHTS = 1 << 30  # 4 GB in float32, of which training holds several copies.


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
