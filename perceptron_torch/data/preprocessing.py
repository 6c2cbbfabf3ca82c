"""Everything learned from the training rows that later files need: saved with the model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.data.raw import Matrix
from perceptron_torch.data.schema.categories import Categories
from perceptron_torch.data.schema.columns import LABEL, NUMBER, TEXT, Column
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.targets import unit_count
from perceptron_torch.kernels import Standardizer
from perceptron_torch.kernels.threads import for_columns

_CACHED_BYTES = 4 << 20

Features = Matrix | list[Any]
"""An array's rows, or for each feature column of a table its numbers, codes or sparse rows."""


@dataclass
class Scaling:
    """(x - center) / scale, for each feature. The figures are float64."""

    center: Tensor
    scale: Tensor
    fill: Tensor  # Stands in for a missing value.

    @classmethod
    def none(cls, features: int) -> Self:
        return cls(*(torch.full((features,), value).double() for value in (0.0, 1.0, 0.0)))

    def to_raw(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """The parameters that give unscaled rows the same scores, in float64."""
        return Standardizer(self.center, 1 / self.scale).to_raw(parameters)

    def apply(self, x: Tensor, index: Tensor, dtype: Any = np.float32) -> Tensor:
        """Rows `x[index]`, scaled a slab at a time, as new rows of NumPy's `dtype`."""
        if x.is_sparse_csr:
            x = rows.with_stored_columns(rows.take(x, index), self.center != 0)
            columns = x.col_indices()
            scaled = (x.values() - self.center[columns]) / self.scale[columns]
            values = torch.from_numpy(scaled.numpy().astype(dtype))
            return rows.csr(x.crow_indices(), columns, values, x.shape)
        is_wide = x.element_size() == 8 or x.dtype == torch.int32  # Then float32 would lose digits.
        working = torch.float64 if is_wide else torch.float32
        center, scale = self.center.to(working), self.scale.to(working)
        scaled = torch.from_numpy(np.empty((len(index), x.shape[1]), dtype))
        for part in rows.slabs(len(scaled), rows.row_bytes(x), _CACHED_BYTES):
            piece = rows.take(x, index[part]).to(working)
            torch.div(piece - center, scale, out=scaled[part])
        return scaled


@dataclass
class Preprocessing:
    classes: Categories
    missing: list[str]
    scaling: Scaling = field(default_factory=lambda: Scaling.none(0))
    columns: list[Column] = field(default_factory=list)  # Empty where the data was a matrix.
    has_header: bool = False
    delimiter: str | None = None
    image_shape: list[int] | None = None
    first_index: int | None = None
    label_column: int | None = None
    is_multi_label: bool = False  # Then `classes` are the labels, of which a row has any number.
    label_separator: str | None = None

    @property
    def units(self) -> int:
        """The layer's outputs: one for each label or class, but two classes share one."""
        count = len(self.classes.values)
        return count if self.is_multi_label else unit_count(count)

    @property
    def features(self) -> int:
        return len(self.scaling.center)

    @property
    def feature_names(self) -> list[str]:
        return [name for column in self.as_columns() for name, _ in column.features()]

    @property
    def feature_kinds(self) -> list[str]:
        """For each feature: "number", "category", "word" (or pair of words) or "piece"."""
        return [kind for column in self.as_columns() for _, kind in column.features()]

    @property
    def is_sparse(self) -> bool:
        """Whether a table's rows are mostly zeros. It never depends on the number of rows."""
        roles = [column.role for column in self.columns if column.is_feature]
        return TEXT in roles or (bool(roles) and self.features > max(256, 8 * len(roles)))

    @property
    def label_names(self) -> list[str]:
        """Of the columns in which a table has its labels."""
        has_many = self.is_multi_label and not self.label_separator
        own = [column.name for column in self.columns if column.role == LABEL]
        return own or (self.classes.values if has_many else ["label"])

    def as_columns(self) -> list[Column]:
        """A model trained on a matrix takes a table of its features, and perhaps its label."""
        if self.columns:
            return self.columns
        columns = [Column(f"feature {position}", NUMBER) for position in range(self.features)]
        labels = [Column(name, LABEL) for name in self.label_names]
        return labels + columns if self.label_column == 0 else columns + labels

    def prepare(
        self, features: Features, index: np.ndarray, scaled: bool = True, dtype: Any = np.float32
    ) -> Tensor:
        """Rows `index`, with categories one-hot. With `scaled`, filled in and scaled too."""
        scaling = self.scaling if scaled else Scaling.none(self.features)
        if isinstance(features, Matrix):
            return scaling.apply(features.x, torch.from_numpy(index), dtype)
        fill, center, scale = scaling.fill.numpy(), scaling.center.numpy(), scaling.scale.numpy()
        columns = [column for column in self.as_columns() if column.is_feature]
        starts, is_sparse = np.cumsum([0, *(column.width for column in columns)]), self.is_sparse

        def block(at: int) -> Any:
            column, values, start = columns[at], features[at][index], starts[at]
            if column.role == NUMBER and scaled:
                values[np.isnan(values)] = fill[start]
                values = (values - center[start]) / scale[start]
            return (column.sparse if is_sparse else column.dense)(values, dtype)

        blocks = for_columns(block, range(len(columns)), len(index))
        if is_sparse:
            from scipy.sparse import hstack

            return rows.as_rows(hstack(blocks, "csr"))
        by_feature = torch.from_numpy(np.vstack(blocks, dtype=dtype))
        del blocks  # Before the next copy is made.
        return by_feature.T.clone(memory_format=torch.contiguous_format)

    def spelled(self, predicted: Tensor) -> list[str]:
        """Class indices, or a bool matrix (rows, labels), as the text of a cell for each row."""
        names = np.array(self.classes.values, object)
        if not self.is_multi_label:
            return names[predicted.numpy()].tolist()
        return [(self.label_separator or ",").join(names[row]) for row in predicted.bool().numpy()]

    def describe(self) -> dict[str, Any]:
        """All but the tensors, as JSON values."""
        left_out = ["scaling"]
        if not self.is_multi_label:  # Earlier runs resume only if their description is the same.
            left_out += "is_multi_label", "label_separator"
        plain = {key: value for key, value in vars(self).items() if key not in left_out}
        return plain | {
            "classes": asdict(self.classes),
            "columns": list(map(Column.describe, self.columns)),
        }

    @classmethod
    def restore(cls, described: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        columns = list(map(Column.restore, described["columns"]))
        parts: dict[str, Any] = {"classes": Categories(**described["classes"]), "columns": columns}
        return cls(**described | parts, scaling=Scaling(**tensors))
