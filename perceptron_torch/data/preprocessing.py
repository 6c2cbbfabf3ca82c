"""Everything learned from the training rows that later files need: saved with the model."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.data.scaling import Scaling
from perceptron_torch.data.schema.categories import Categories
from perceptron_torch.data.schema.columns import LABEL, NUMBER, TEXT, Column
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.targets import unit_count


@dataclass
class Preprocessing:
    classes: Categories
    scaling: Scaling
    fill: Tensor  # What stands in for each feature's missing value.
    missing: list[str]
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
        return len(self.fill)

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

    def as_columns(self) -> list[Column]:
        """A model trained on a matrix takes a table of its features, and perhaps its label."""
        if self.columns:
            return self.columns
        columns = [Column(f"feature {position}", NUMBER) for position in range(self.features)]
        columns.insert(0 if self.label_column == 0 else len(columns), Column("label", LABEL))
        return columns

    def assemble(
        self, values: Sequence[Any], index: np.ndarray, scaled: bool = True, dtype: Any = np.float32
    ) -> Tensor:
        """Rows `index` of the feature columns' values: filled in, one-hot and scaled."""
        columns = [column for column in self.as_columns() if column.is_feature]
        starts = np.cumsum([0, *(column.width for column in columns)]).tolist()
        parts = list(zip(columns, values, starts, strict=False))
        fill, center, scale = (self.tensors()[name].numpy() for name in ("fill", "center", "scale"))

        def prepared(block: np.ndarray, features: Any) -> np.ndarray:
            if scaled:
                np.copyto(block, fill[features], where=np.isnan(block))
                block -= center[features]
                block /= scale[features]
            return block

        if self.is_sparse:
            from scipy.sparse import hstack

            blocks = [
                _sparse_block(prepared(v[index], at) if c.role == NUMBER else v[index], c, dtype)
                for c, v, at in parts
            ]
            return rows.as_rows(hstack(blocks, "csr"))
        x = np.empty((len(index), self.features), dtype)

        def fill_in(part: slice) -> None:
            block = np.empty((self.features, len(index[part])))
            for column, cells, start in parts:
                chosen = cells.take(index[part], mode="clip")
                ones = np.arange(column.width)[:, None]
                block[start : start + column.width] = (
                    chosen == ones if column.categories else chosen
                )
            x[part] = prepared(block, np.s_[:, None]).T

        # Not a power of two, or the transposition would hit one cache set over and over.
        block_rows = max(63, min(8184, (16 << 20) // (8 * self.features)))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fill_in, rows.slabs(len(index), 1, block_rows)))
        return torch.from_numpy(x)

    def describe(self) -> dict[str, Any]:
        """All but the tensors, as JSON values."""
        left_out = ["scaling", "fill"]
        if not self.is_multi_label:  # Earlier runs resume only if their description is the same.
            left_out += "is_multi_label", "label_separator"
        plain = {key: value for key, value in vars(self).items() if key not in left_out}
        return plain | {"classes": asdict(self.classes), "columns": list(map(asdict, self.columns))}

    def tensors(self) -> dict[str, Tensor]:
        return {"center": self.scaling.center, "scale": self.scaling.scale, "fill": self.fill}

    @classmethod
    def restore(cls, described: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        columns = list(map(Column.restore, described["columns"]))
        scaling = Scaling(tensors["center"], tensors["scale"])
        parts: dict[str, Any] = {"classes": Categories(**described["classes"]), "columns": columns}
        return cls(**described | parts, scaling=scaling, fill=tensors["fill"])


def _sparse_block(values: Any, column: Column, dtype: Any) -> Any:
    """One column's features as CSR. A number is stored even where it is zero."""
    from scipy.sparse import csr_matrix

    if column.role == TEXT:
        return values.astype(dtype, copy=False)
    if column.role == NUMBER:
        entries = values, np.zeros(len(values), np.int32), np.arange(len(values) + 1)
    else:
        is_known = values >= 0
        entries = np.ones(is_known.sum()), values[is_known], np.append(0, is_known.cumsum())
    return csr_matrix(entries, (len(values), column.width), dtype)
