"""Public data, as raw arrays. The user supplies the files with --data and --fashion."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from perceptron_torch.data.dataset import Dataset, Source
from perceptron_torch.data.settings import DataSettings

_BUILT_IN = "iris", "wine", "breast_cancer", "digits"
# What some files, as they are downloaded, leave to be said.
_OPTIONS: dict[str, dict[str, Any]] = {
    "breast-cancer-wisconsin.data": {"drop": [0]},
    "letter-recognition.data": {"label": 0},
    "penguins.csv": {"label": "species"},
}


@dataclass
class Sample:
    x: Any
    y: np.ndarray
    x_test: Any
    y_test: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset, is_dense: bool = True) -> "Sample":
        def array(x: Any) -> Any:
            if is_dense or not x.is_sparse_csr:
                return x.to_dense().numpy()
            parts = x.values(), x.col_indices().int(), x.crow_indices().int()
            return sparse.csr_matrix(tuple(part.numpy() for part in parts), x.shape)

        train, test = dataset.train, dataset.test
        return cls(array(train.x), train.y.numpy(), array(test.x), test.y.numpy())

    def few_shot(self, each: int, seed: int) -> "Sample":
        random = np.random.default_rng(seed)
        by_class = (np.flatnonzero(self.y == label) for label in np.unique(self.y))
        chosen = np.concatenate([random.choice(rows, each, replace=False) for rows in by_class])
        chosen = random.permutation(chosen)
        return Sample(self.x[chosen], self.y[chosen], self.x_test, self.y_test)


def raw(source: str | Path, **options: Any) -> Source:
    settings = DataSettings(standardize=False, validation_fraction=0, test_fraction=0.3)
    return Source(replace(settings, source=str(source), **options))


def tables(folder: Path | None, splits: int = 5) -> Iterator[tuple[str, list[Sample]]]:
    """The built-in sets, then each table in the folder, whose last column is the label."""
    paths = sorted(folder.glob("tables/*")) if folder else []
    for source in *_BUILT_IN, *map(str, paths):
        name = Path(source).name
        table = raw(source, **_OPTIONS.get(name, {}))
        yield name, [Sample.of(table.split(seed)) for seed in range(splits)]


def text_files(folder: Path, name: str) -> list[str]:
    return [str(folder / f"{name}-{part}.csv") for part in ("train", "test")]


def words(folder: Path, name: str, **options: Any) -> Sample:
    """A text set as the sparse TF-IDF features that the train command makes."""
    train, test = text_files(folder, name)
    return Sample.of(raw(train, test_source=test, **options).split(0), is_dense=False)


def several_labels(folder: Path) -> Iterator[tuple[str, Sample]]:
    yield "GoEmotions, text", words(folder, "goemotions", label_separator=",")
    bibtex = raw(folder / "bibtex.svm", test_source=str(folder / "bibtex-test.svm"))
    yield "bibtex", Sample.of(bibtex.split(0), is_dense=False)
    yield from embeddings(folder / "labels")


def embeddings(folder: Path | None, pattern: str = "*") -> Iterator[tuple[str, Sample]]:
    """Each .npz file in the folder, with the arrays x, y, x_test and y_test."""
    for path in sorted(folder.glob(f"{pattern}.npz")) if folder else []:
        with np.load(path) as arrays:
            yield path.stem, Sample(**arrays)
