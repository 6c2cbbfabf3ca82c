"""From `data.*` settings to training, validation and test rows."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from perceptron_torch.data.preprocessing import Features, Preprocessing, Scaling
from perceptron_torch.data.raw import Matrix, Table, joined
from perceptron_torch.data.readers import arrays, sources
from perceptron_torch.data.readers.layout import Request
from perceptron_torch.data.reading import Reading
from perceptron_torch.data.schema import labels
from perceptron_torch.data.schema.columns import GROUP, LABEL, NUMBER, WEIGHT
from perceptron_torch.data.schema.fitting import ColumnFitter, chosen_roles, present
from perceptron_torch.data.schema.totals import Totals
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.data.splitting import Split, fold_numbers, hold_out
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.limits import require_enough_entries, require_model_size
from perceptron_torch.kernels.threads import for_columns
from perceptron_torch.learning.scaling import Moments, Part, measure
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


class Source:
    """The files, read once. Each split fits the preprocessing on its own training rows."""

    fitter, doubts_labels = ColumnFitter, True

    def __init__(self, settings: DataSettings) -> None:
        self.settings = settings
        request = Request(settings, settings.label, settings.missing)
        self.raw = raw = joined(sources.read_batches(settings.source, request), settings.source)
        self._is_truth_table = settings.source in sources.TRUTH_TABLES and len(raw) == 4
        separator, is_certain = settings.label_separator, bool(settings.categorical)
        if isinstance(raw, Table):
            self._roles, is_certain = chosen_roles(raw, settings)
        elif settings.drop or settings.text:
            raise ValueError(f"data.drop and data.text are for tables; {raw.source} is an array")
        elif raw.labels:
            separator = separator or raw.labels.delimiter
        self._known = {role: self._columns(role) for role in (LABEL, GROUP, WEIGHT)}
        label, group, weight = self._known.values()
        if label is None:
            raise ValueError(f"{raw.source} has no labels; set data.label to their array or file")
        self._is_certain = is_certain or not self.doubts_labels
        self._about = labels.fit_labels(label, separator, settings, self._is_certain)
        self.classes = self._about.classes
        self.y = labels.encode_labels(label, self._about)
        self.groups = labels.read_groups(group, settings.missing) if group else None
        self.weights = labels.read_weights(weight, settings) if weight else None

    def _columns(self, role: str) -> Table | None:
        """The column of groups or weights, or the columns of labels."""
        if isinstance(self.raw, Table):
            positions = sorted(at for at, chosen in self._roles.items() if chosen == role)
            return self.raw.select(positions) or None
        if role == LABEL:
            return self.raw.labels
        name = getattr(self.settings, role)
        return None if name is None else arrays.named_column(self.raw, str(name), f"data.{role}")

    def split(self, seed: int) -> Dataset:
        settings, random = self.settings, np.random.default_rng(seed % 2**64)
        own_test = self.raw.test if isinstance(self.raw, Matrix) else None
        separate = settings.test_source or own_test
        fraction = 0 if separate or self._is_truth_table else settings.test_fraction
        if fraction > 0 and self.groups is not None and self.groups.any():
            fraction = max(fraction, 1 / (self.groups.max() + 1))  # At least one group is tested.
        rest, test = hold_out(self.y, self.groups, np.arange(len(self.y)), fraction, random)
        return self._prepare(rest, test, random, separate)

    def folds(self, k: int, seed: int) -> Iterator[Dataset]:
        """Stratified cross-validation: each row is a test row in one of the `k` datasets."""
        if self.settings.test_source:
            raise ValueError("folds take their test rows from data.source; unset data.test_source")
        if self._is_truth_table and k >= 2:
            return (self.split(seed) for _ in range(k))
        random = np.random.default_rng(seed % 2**64)
        folds = fold_numbers(self.y, self.groups, k, random)
        return (
            self._prepare(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold), random)
            for fold in range(k)
        )

    def _prepare(
        self,
        rest: np.ndarray,
        test: np.ndarray,
        random: np.random.Generator,
        separate_test: str | Matrix | None = None,
    ) -> Dataset:
        settings, notes = self.settings, list(self.raw.notes)
        fraction = 0 if self._is_truth_table else settings.validation_fraction
        train, validation = hold_out(self.y, self.groups, rest, fraction, random)
        about, features = self._fit(train, notes)

        def part(index: np.ndarray) -> Split:
            split = self._split(about, features, self.y, index)
            split.weights = None if self.weights is None else torch.from_numpy(self.weights[index])
            split.groups = None if self.groups is None else torch.from_numpy(self.groups[index])
            return split

        dataset = Dataset(part(train), part(validation), part(test), about)
        notes += ["left on disk, and shuffled in blocks"] if dataset.train.pending else []
        if separate_test:
            dataset.test = self._separate_test(about, separate_test, notes)
        elif self._is_truth_table:
            dataset.test = dataset.train
            notes.append("a truth table is tested on its own four rows")
        sizes = (f"{len(split):,} {name}" for name, split in dataset.splits.items())
        kind = "labels, any number a row" if about.is_multi_label else "classes"
        dataset.summary = [
            f"Read {text.printable(settings.source)}: {len(self.y):,} rows, "
            f"{about.features:,} features",
            *(f"{role}: {text.listed(t.names or [])}" for role, t in self._known.items() if t),
            f"{len(self.classes.values):,} {kind}: {text.listed(self.classes.values, 12)}",
            *self.classes.doubts("the label"),
            *notes,
            f"rows: {', '.join(sizes)}",
        ]
        return dataset

    def _fit(self, train: np.ndarray, notes: list[str]) -> tuple[Preprocessing, Features]:
        raw, settings, about = self.raw, self.settings, replace(self._about)
        if isinstance(raw, Table):
            fitted = self.fitter(raw, train, settings, self._roles, about.units).fit(notes)
            about.columns = columns = [each.column for each in fitted]
            about.has_header, about.delimiter = bool(raw.names), raw.delimiter
            features: Features = [each.values for each in fitted if each.column.is_feature]
            numbers: Any = [each.values for each in fitted if each.column.role == NUMBER]
            if not self._is_certain and Totals().add(numbers).is_last_row():
                raise ValueError(
                    f"{raw.source}: data row {len(raw):,} holds the totals of the rows above; "
                    "remove it, or add the label column to data.categorical if it is data"
                )
            is_measured = np.repeat([c.role == NUMBER for c in columns], [c.width for c in columns])
        else:
            about.image_shape, about.first_index = raw.image_shape, raw.first_index
            about.label_column, features, numbers = raw.label_column, raw, raw.x
            if raw.x.is_sparse_csr:
                require_enough_entries(
                    len(about.classes.values), raw.x.shape[1], len(raw.x.values())
                )
            raw.require_usable(raw.x.shape[1])
            is_measured = np.full(raw.x.shape[1], settings.standardize)
            notes += ["standardised"] if settings.standardize else []
        require_model_size(len(about.classes.values), len(is_measured))
        about.scaling = Scaling.none(len(is_measured))
        if is_measured.any():
            mean, center, size = map(torch.from_numpy, self._measure(numbers, train))
            about.scaling.fill[is_measured] = mean
            if settings.standardize:
                about.scaling.center[is_measured], about.scaling.scale[is_measured] = center, size
        return about, features

    def _measure(self, numbers: Any, train: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each feature's mean, centre and size, from a matrix or from each column's numbers."""
        if isinstance(numbers, list):
            moments = _moments_of_columns(numbers, train)
        else:
            moments = measure(lambda: [Part(numbers, torch.from_numpy(train))])
        return moments.mean, *moments.center_and_size()

    def _split(
        self, about: Preprocessing, features: Features, y: np.ndarray, index: np.ndarray
    ) -> Split:
        labels, source_rows = torch.from_numpy(y[index]), torch.from_numpy(index)
        if isinstance(features, Matrix) and features.is_mapped and len(index):
            wish = self.settings.memory_map
            if 4 * features.x.numel() > _MAP_ABOVE_BYTES if wish is None else wish:
                return Split(features.x, labels, source_rows, pending=about.scaling)
        return Split(about.prepare(features, index), labels, source_rows)

    def _separate_test(self, about: Preprocessing, source: str | Matrix, notes: list[str]) -> Split:
        settings, label = self.settings, self.settings.test_label
        if label is None and str(settings.label).lower().endswith(".npy"):
            raise ValueError(
                "data.label is a file, so set data.test_label to the test labels' file"
            )
        if label is None and isinstance(settings.label, str) and isinstance(self.raw, Matrix):
            label = settings.label
        reading = Reading(about, source, settings, label)
        raw = joined(reading, settings.test_source or settings.source)
        y = reading.targets(raw).numpy()
        split = self._split(about, reading.features(raw), y, np.arange(len(y)))
        notes += reading.notes
        return split


def load_dataset(settings: DataSettings, seed: int = 0, source: type[Source] = Source) -> Dataset:
    dataset = source(settings).split(seed)
    pa.default_memory_pool().release_unused()  # Arrow would keep the cells' memory for itself.
    return dataset


def _moments_of_columns(columns: list[np.ndarray], train: np.ndarray) -> Moments:
    """Missing values leave columns of different lengths. Those of one length make a matrix."""
    lengths = np.array(for_columns(lambda each: len(present(each, train)), columns, len(train)))
    figures = np.empty((3, len(columns)))

    def measure_together(places: np.ndarray) -> None:
        x = torch.from_numpy(np.column_stack([present(columns[at], train) for at in places]))
        figures[:, places] = astuple(measure(lambda: [Part(x)]))

    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        for part in rows.slabs(len(alike), 8 * length):
            measure_together(alike[part])
    return Moments(*figures)
