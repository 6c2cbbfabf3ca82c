"""From `data.*` settings to training, validation and test rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import torch

from perceptron_torch.data.preprocessing import Preprocessing
from perceptron_torch.data.raw import Matrix, Raw, Request, Table, stacked
from perceptron_torch.data.readers import builtin, sources
from perceptron_torch.data.reading import Reading
from perceptron_torch.data.scaling import Scaling
from perceptron_torch.data.schema.columns import CATEGORY, LABEL
from perceptron_torch.data.schema.fitting import ColumnFitter, summarize
from perceptron_torch.data.schema.labels import chosen_roles, encode_labels, fit_classes
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.data.splitting import Split, fold_numbers, hold_out
from perceptron_torch.inputs.limits import require_enough_entries, require_model_size
from perceptron_torch.output import text

_MAP_ABOVE_BYTES = 512 << 20


@dataclass
class Dataset:
    train: Split
    validation: Split
    test: Split
    preprocessing: Preprocessing
    summary: list[str] = field(default_factory=list)  # What was read, and what was done with it.

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "validation": self.validation, "test": self.test}


def load_dataset(settings: DataSettings, seed: int = 0) -> Dataset:
    dataset = Source(settings).split(seed)
    pa.default_memory_pool().release_unused()  # Arrow would keep the cells' memory for itself.
    return dataset


class Source:
    """The files, read once. Each split fits the preprocessing on its own training rows."""

    def __init__(self, settings: DataSettings) -> None:
        self.settings = settings
        request = Request(settings, settings.label, settings.missing)
        self.raw = raw = sources.joined(
            sources.read_batches(settings.source, request), settings.source
        )
        self._test: Raw | None = None
        self._is_truth_table = settings.source in builtin.TRUTH_TABLES and len(raw) == 4
        if isinstance(raw, Table):
            self._roles, label = chosen_roles(raw, settings)
            labels, self._label_name = raw.columns[label], raw.title(label)
            is_certain, self._roles[label] = self._roles.get(label) == CATEGORY, LABEL
        else:
            if settings.drop or settings.text:
                raise ValueError(
                    f"data.drop and data.text are for tables; {raw.source} is an array"
                )
            if raw.labels is None:
                raise ValueError(
                    f"{raw.source} has no labels; set data.label to their array or file"
                )
            labels, is_certain = raw.labels, bool(settings.categorical)
            names = {None: "stored with the rows", 0: "first column"}
            self._label_name = names.get(raw.label_column, "last column")
        where = f"{raw.source}: the label column ({self._label_name})"
        self.classes = fit_classes(labels, settings, where, is_certain)
        self.y = encode_labels(labels, self.classes, settings.missing, where)

    def split(self, seed: int) -> Dataset:
        settings, random = self.settings, np.random.default_rng(seed % 2**64)
        if not settings.test_source:
            self._test = self._test or sources.own_test_set(settings.source)
        has_test = bool(settings.test_source or self._test)
        fraction = 0 if has_test or self._is_truth_table else settings.test_fraction
        return self._prepare(
            *hold_out(self.y, np.arange(len(self.y)), fraction, random), random, has_test
        )

    def folds(self, k: int, seed: int) -> Iterator[Dataset]:
        """Stratified cross-validation: each row is a test row in one of the `k` datasets."""
        if self.settings.test_source:
            raise ValueError("folds take their test rows from data.source; unset data.test_source")
        if k < 2 or (k > len(self.y) and not self._is_truth_table):
            raise ValueError(f"folds must be from 2 to the {len(self.y):,} rows, not {k}")
        if self._is_truth_table:
            return (self.split(seed) for _ in range(k))
        random = np.random.default_rng(seed % 2**64)
        folds = fold_numbers(self.y, k, random)
        return (
            self._prepare(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold), random)
            for fold in range(k)
        )

    def _prepare(
        self,
        rest: np.ndarray,
        test: np.ndarray,
        random: np.random.Generator,
        has_test: bool = False,
    ) -> Dataset:
        fraction = 0 if self._is_truth_table else self.settings.validation_fraction
        parts, notes = [*hold_out(self.y, rest, fraction, random), test], list(self.raw.notes)
        if isinstance(self.raw, Table):
            dataset = self._prepare_table(self.raw, parts, notes)
        else:
            dataset = self._prepare_matrix(self.raw, parts, notes)
        if has_test:
            dataset.test = self._separate_test(dataset.preprocessing, notes)
        elif self._is_truth_table:
            dataset.test = dataset.train
            notes.append("a truth table is tested on its own four rows")
        sizes = (f"{len(split):,} {name}" for name, split in dataset.splits.items())
        dataset.summary = [
            f"Read {text.printable(self.settings.source)}: {len(self.y):,} rows, "
            f"{dataset.preprocessing.features:,} features",
            f"label: {text.printable(self._label_name)}",
            f"{len(self.classes.values):,} classes: {text.listed(self.classes.values, 12)}",
            *self.classes.doubts("the label"),
            *notes,
            f"rows: {', '.join(sizes)}",
        ]
        return dataset

    def _prepare_table(self, table: Table, parts: list[np.ndarray], notes: list[str]) -> Dataset:
        settings = self.settings
        fitted = ColumnFitter(table, parts[0], settings, self._roles).fit()
        columns = [each.column for each in fitted]
        notes += summarize(fitted, settings)
        widths = [column.width for column in columns]
        if not any(widths):
            found = "; ".join(notes) or "only a label"
            raise ValueError(f"{table.source} has no usable feature column ({found})")
        require_model_size(len(self.classes.values), sum(widths))
        # Later files are matched by name, so a repeated one must fail now.
        table.find_all([c.name for c in columns if c.is_feature or c.role == LABEL])
        fill = torch.from_numpy(np.repeat([each.mean for each in fitted], widths))
        deviation = torch.from_numpy(np.repeat([each.deviation for each in fitted], widths))
        scaling = (
            Scaling(fill.clone(), deviation) if settings.standardize else Scaling.none(len(fill))
        )
        about = Preprocessing(self.classes, scaling, fill, settings.missing, columns)
        about.has_header, about.delimiter = bool(table.names), table.delimiter
        values = [each.values for each in fitted if each.column.is_feature]
        y = torch.from_numpy(self.y)
        train, validation, test = (
            Split(about.assemble(values, part), y[part], torch.from_numpy(part), is_table=True)
            for part in parts
        )
        return Dataset(train, validation, test, about)

    def _prepare_matrix(self, matrix: Matrix, parts: list[np.ndarray], notes: list[str]) -> Dataset:
        x, indices = matrix.x, [torch.from_numpy(part) for part in parts]
        require_model_size(len(self.classes.values), x.shape[1])
        if x.is_sparse_csr:
            require_enough_entries(len(self.classes.values), x.shape[1], len(x.values()))
        matrix.require_usable(x.shape[1])
        scaling = Scaling.none(x.shape[1])
        if self.settings.standardize:
            with np.errstate(all="ignore"):
                scaling = Scaling.fit(x, indices[0])
            sparse_note = "sparse, scaled by each feature's largest size"
            notes.append(sparse_note if x.is_sparse_csr else "standardised")
        if not scaling.scale.isfinite().all():
            raise ValueError(f"{matrix.source}: the features' values overflow")
        about = Preprocessing(self.classes, scaling, scaling.center.clone(), self.settings.missing)
        about.image_shape, about.first_index = matrix.image_shape, matrix.first_index
        about.label_column = matrix.label_column
        y = torch.from_numpy(self.y)
        train, validation, test = (self._matrix_split(matrix, y, at, scaling) for at in indices)
        notes += ["left on disk, and shuffled in blocks"] if train.pending else []
        return Dataset(train, validation, test, about)

    def _matrix_split(
        self, matrix: Matrix, y: torch.Tensor, index: torch.Tensor, scaling: Scaling
    ) -> Split:
        wish = self.settings.memory_map
        is_large = 4 * matrix.x.numel() > _MAP_ABOVE_BYTES if wish is None else wish
        if matrix.is_mapped and is_large and len(index):
            return Split(matrix.x, y[index], index, pending=scaling)
        return Split(scaling.apply(matrix.x, index), y[index], index)

    def _separate_test(self, about: Preprocessing, notes: list[str]) -> Split:
        settings, label = self.settings, self.settings.test_label
        if label is None and str(settings.label).lower().endswith(".npy"):
            raise ValueError(
                "data.label is a file, so set data.test_label to the test labels' file"
            )
        if label is None and isinstance(settings.label, str) and isinstance(self.raw, Matrix):
            label = settings.label
        source = settings.test_source or settings.source
        self._test = raw = self._test or sources.joined(
            Reading(about, source, settings, label), source
        )
        reading = Reading(about, raw, settings, label)
        y, index = reading.targets(raw), torch.arange(len(raw))
        if isinstance(raw, Matrix) and not about.columns:
            raw.require_usable(about.features)
            notes += raw.notes
            return self._matrix_split(raw, y, index, about.scaling)
        split = Split(stacked(list(reading.slabs(raw))), y, index)
        notes += reading.notes
        return split
