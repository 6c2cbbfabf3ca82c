"""From `data.*` settings to training, validation and test rows."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from perceptron_torch.data import builtin, numbers, sources
from perceptron_torch.data.columns import DROPPED, LABEL, Column, Fitted, describe, fit_column
from perceptron_torch.data.labels import class_indices, fit_classes
from perceptron_torch.data.preprocessing import Preprocessing
from perceptron_torch.data.raw import Matrix, Raw, Request, Table
from perceptron_torch.data.scaling import Scaling
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.data.splitting import Split, hold_out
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
    return Source(settings).split(seed)


class Source:
    """The files, read once. Each `split` fits the preprocessing on its own training rows."""

    def __init__(self, settings: DataSettings) -> None:
        self.settings = settings
        self.raw = raw = sources.read(
            settings.source, Request(settings, settings.label, settings.missing)
        )
        self._test: Raw | None = (
            None if settings.test_source else sources.own_test_set(settings.source)
        )
        self._is_truth_table = settings.source in builtin.TRUTH_TABLES and len(raw) == 4
        if isinstance(raw, Table):
            self._dropped = _positions(raw, settings.drop, "data.drop")
            self._categorical = _positions(raw, settings.categorical, "data.categorical")
            self._label = self._label_position(raw)
            labels, self._label_name = raw.columns[self._label], raw.title(self._label)
            where, is_certain = (
                f"the label column ({self._label_name})",
                self._label in self._categorical,
            )
        else:
            if settings.drop:
                raise ValueError(f"data.drop is for tables, and {raw.source} holds an array")
            if raw.labels is None:
                raise ValueError(
                    f"{raw.source} has no labels; set data.label to their array or file"
                )
            labels, is_certain = raw.labels, bool(settings.categorical)
            self._label_name = {None: "stored with the rows", 0: "first column"}.get(
                raw.label_column, "last column"
            )
            where = "the label column"
        where = f"{raw.source}: {where}"
        self.classes = fit_classes(labels, settings, where, is_certain)
        self.y = class_indices(labels, self.classes, settings.missing, where)

    def split(self, seed: int) -> Dataset:
        settings, random = self.settings, np.random.default_rng(seed % 2**64)
        has_test = bool(settings.test_source or self._test or self._is_truth_table)
        rest, test = hold_out(
            self.y, np.arange(len(self.y)), 0 if has_test else settings.test_fraction, random
        )
        fraction = 0 if self._is_truth_table else settings.validation_fraction
        parts = [*hold_out(self.y, rest, fraction, random), test]
        notes = list(self.raw.notes)
        if isinstance(self.raw, Table):
            preprocessing, splits = self._prepare_table(self.raw, parts, notes)
        else:
            preprocessing, splits = self._prepare_matrix(self.raw, parts, notes)

        if settings.test_source and self._test is None:
            label = settings.test_label
            if label is None and str(settings.label).lower().endswith(".npy"):
                raise ValueError(
                    "data.label is a file, so set data.test_label to the test labels' file"
                )
            label = settings.label if label is None and isinstance(self.raw, Matrix) else label
            self._test = sources.read(
                settings.test_source, preprocessing.request(settings, label, False)
            )
        if self._test is not None:
            splits[2] = self._test_split(self._test, preprocessing, notes)
        elif self._is_truth_table:
            splits[2] = splits[0]
            notes.append("a truth table is tested on its own four rows")

        sizes = (
            f"{len(split):,} {name}"
            for name, split in zip(("train", "validation", "test"), splits, strict=True)
        )
        summary = [
            f"Read {text.printable(settings.source)}: {len(self.y):,} rows, "
            f"{preprocessing.features:,} features",
            f"label: {text.printable(self._label_name)}",
            f"{len(self.classes.values):,} classes: {text.listed(self.classes.values, 12)}",
            *notes,
            f"rows: {', '.join(sizes)}",
        ]
        return Dataset(splits[0], splits[1], splits[2], preprocessing, summary)

    def _label_position(self, table: Table) -> int:
        if self.settings.label is not None:
            position = table.position(self.settings.label, "data.label")
            if position in self._dropped:
                raise ValueError(f"the label, {table.title(position)}, is also in data.drop")
            return position
        for position in reversed(range(len(table.columns))):
            is_padding = not (table.names and table.names[position]) and numbers.distinct(
                table.columns[position]
            )[1][:2].to_pylist() == [""]
            if position not in self._dropped and not is_padding:
                return position
        raise ValueError(f"data.drop leaves no column of {table.source}")

    def _prepare_table(
        self, table: Table, parts: list[np.ndarray], notes: list[str]
    ) -> tuple[Preprocessing, list[Split]]:
        def fit(position: int) -> Fitted:
            if position == self._label or position in self._dropped:
                return Fitted(
                    Column(table.title(position), LABEL if position == self._label else DROPPED)
                )
            return fit_column(
                table, position, parts[0], self.settings, position in self._categorical
            )

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            fitted = list(pool.map(fit, range(len(table.columns))))
        columns = [each.column for each in fitted]
        values = [each.values for each in fitted if each.values is not None]
        notes += describe(fitted, self.settings)
        if not values:
            found = "; ".join(notes) or "only a label"
            raise ValueError(f"{table.source} has no usable feature column ({found})")
        figures = [
            (each.mean, each.deviation) for each in fitted for _ in each.column.feature_names
        ]
        fill, deviation = (
            torch.tensor(row, dtype=torch.float64) for row in zip(*figures, strict=True)
        )
        scaling = (
            Scaling(fill.clone(), deviation)
            if self.settings.standardize
            else Scaling.none(len(fill))
        )
        require_model_size(len(self.classes.values), len(fill))
        preprocessing = Preprocessing(
            self.classes,
            scaling,
            fill,
            self.settings.missing,
            columns,
            bool(table.names),
        )
        preprocessing.targets(
            table.part(slice(0, 1))
        )  # Fails now if later files could not be matched.
        y = torch.from_numpy(self.y)
        return preprocessing, [
            Split(preprocessing.assemble(values, part), y[part], torch.from_numpy(part))
            for part in parts
        ]

    def _prepare_matrix(
        self, matrix: Matrix, parts: list[np.ndarray], notes: list[str]
    ) -> tuple[Preprocessing, list[Split]]:
        x, indices = matrix.x, [torch.from_numpy(part) for part in parts]
        require_model_size(len(self.classes.values), x.shape[1])
        if x.is_sparse_csr:
            require_enough_entries(len(self.classes.values), x.shape[1], len(x.values()))
        if self.settings.standardize:
            with np.errstate(all="ignore"):
                scaling = Scaling.fit(x, indices[0])
            notes.append(
                "sparse, scaled by each feature's largest size"
                if x.is_sparse_csr
                else "standardised"
            )
        else:
            scaling = Scaling.none(x.shape[1])
        shape: dict[str, Any] = {
            name: getattr(matrix, name) for name in ("image_shape", "first_index", "label_column")
        }
        preprocessing = Preprocessing(
            self.classes, scaling, scaling.center.clone(), self.settings.missing, **shape
        )
        preprocessing.check_matrix(matrix)
        if not scaling.scale.isfinite().all():
            raise ValueError(f"{matrix.source}: the features' values overflow")
        notes += ["left on disk, and shuffled in blocks"] if self._stays_on_disk(matrix) else []
        y = torch.from_numpy(self.y)
        return preprocessing, [self._matrix_split(matrix, y, index, scaling) for index in indices]

    def _stays_on_disk(self, matrix: Matrix) -> bool:
        wish = self.settings.memory_map
        return matrix.is_mapped and (
            4 * matrix.x.numel() > _MAP_ABOVE_BYTES if wish is None else wish
        )

    def _matrix_split(
        self, matrix: Matrix, y: torch.Tensor, index: torch.Tensor, scaling: Scaling
    ) -> Split:
        if self._stays_on_disk(matrix) and len(index):
            return Split(matrix.x, y[index], index, pending=scaling)
        return Split(scaling.apply(matrix.x, index), y[index], index)

    def _test_split(self, raw: Raw, preprocessing: Preprocessing, notes: list[str]) -> Split:
        y, index = preprocessing.targets(raw, self.settings.test_label), torch.arange(len(raw))
        if isinstance(raw, Matrix) and not preprocessing.columns:
            preprocessing.check_matrix(raw)
            notes += raw.notes
            return self._matrix_split(raw, y, index, preprocessing.scaling)
        return Split(torch.cat(list(preprocessing.slabs(raw, notes))), y, index)


def _positions(table: Table, columns: Any, setting: str) -> set[int]:
    columns = columns if isinstance(columns, list | tuple) else [columns]
    return {table.position(column, setting) for column in columns}
