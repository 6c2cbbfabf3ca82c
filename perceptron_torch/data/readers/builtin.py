"""Sets that need no download."""

import numpy as np
import pyarrow as pa

from perceptron_torch.data.raw import Raw, Table
from perceptron_torch.data.readers.arrays import matrix_of

TRUTH_TABLES = {"xor": [0, 1, 1, 0], "and": [0, 0, 0, 1], "or": [0, 1, 1, 1]}
NAMES = (
    "digits",
    "iris",
    "wine",
    "breast_cancer",
    "moons",
    "blobs",
    "worked_example",
    *TRUTH_TABLES,
)


def read(name: str) -> Raw:
    if name in TRUTH_TABLES:
        return _points(name, np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), TRUTH_TABLES[name])
    if name == "worked_example":
        return _points(name, np.array([[2, 3], [1, 1]]), [-1, 1])
    from sklearn import datasets

    if name == "moons":
        return _points(name, *datasets.make_moons(600, noise=0.15, random_state=0))
    if name == "blobs":  # Linearly separable.
        centers = [[1.0, 3.5], [4.0, 1.0]]
        return _points(
            name, *datasets.make_blobs(100, centers=centers, cluster_std=0.7, random_state=0)
        )
    bunch = getattr(datasets, f"load_{name}")()
    if name == "digits":
        return matrix_of(bunch.images, bunch.target, name)
    columns = [*bunch.data.T, bunch.target_names[bunch.target]]
    return Table(list(map(pa.array, columns)), [*map(str, bunch.feature_names), "label"], name)


def _points(name: str, x: np.ndarray, y: object) -> Table:
    return Table(list(map(pa.array, [*x.T, y])), ["x1", "x2", "label"], name)
