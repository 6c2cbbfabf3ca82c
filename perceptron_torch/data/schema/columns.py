"""What the model knows of one column of its training table."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from perceptron_torch.data.schema import numbers
from perceptron_torch.data.schema.categories import Categories
from perceptron_torch.data.schema.words import WORD, Vocabulary
from perceptron_torch.inputs.limits import MAX_TEXT_CHARACTERS

NUMBER, CATEGORY, TEXT = "number", "category", "text"
LABEL, GROUP, WEIGHT = "label", "group", "weight"
DROPPED, EMPTY, CONSTANT, DATE, IDENTIFIER = "dropped", "empty", "constant", "date", "identifier"


@dataclass
class Column:
    name: str
    role: str  # A kind of feature, what else the column tells, or why it is left out.
    categories: Categories | None = None
    vocabulary: Vocabulary | None = None
    decimal: str = "."
    marks: str = ""  # Which of ".", "," and "%" its numbers were written with.

    def describe(self) -> dict[str, Any]:
        """`asdict`, without its slow copy of every term."""
        return {key: getattr(value, "__dict__", value) for key, value in vars(self).items()}

    @classmethod
    def restore(cls, described: dict[str, Any]) -> Self:
        kinds = {"categories": Categories, "vocabulary": Vocabulary}
        parts = {key: kind(**described[key]) for key, kind in kinds.items() if described.get(key)}
        return cls(**described | parts)

    @property
    def is_feature(self) -> bool:
        return self.role in (NUMBER, CATEGORY, TEXT)

    @property
    def width(self) -> int:
        if self.vocabulary:
            return sum(map(len, self.vocabulary.terms.values()))
        return len(self.categories.values) if self.categories else int(self.is_feature)

    def features(self) -> Iterator[tuple[str, str]]:
        """The name and kind of each feature. In a piece of a word, _ marks the word's edge."""
        if self.role == NUMBER:
            yield self.name, NUMBER
        for value in self.categories.values if self.categories else []:
            yield f"{self.name}={value}", CATEGORY
        for kind, terms in self.vocabulary.terms.items() if self.vocabulary else []:
            for term in terms:
                shown = term if kind == WORD else f"[{term.replace(' ', '_')}]"
                yield f"{self.name}: {shown}", kind

    def familiar_marks(self, delimiter: str | None) -> set[str]:
        """The marks that need no proof. Semicolons hint at a land where 1.234 is a thousand."""
        return {*self.marks, *("." if self.decimal == "." and delimiter != ";" else "")}

    def encode_text(self, cells: Any, missing: list[str], notes: list[str]) -> Any:
        assert self.vocabulary is not None
        (codes, texts), absent = numbers.distinct(cells), numbers.missing_keys(missing)
        if any(len(text) > MAX_TEXT_CHARACTERS for text in texts):
            notes.append(f"{self.name}: texts are cut at {MAX_TEXT_CHARACTERS:,} characters")
        texts = ["" if text.casefold() in absent else text for text in texts]
        return self.vocabulary.encode(texts)[np.asarray(codes)]

    def gaps(self, values: Any) -> np.ndarray:
        """Which rows have no number, no known category, or no known term."""
        if self.role == TEXT:
            return np.diff(values.indptr) == 0
        return np.isnan(values) if self.role == NUMBER else values < 0

    def dense(self, values: np.ndarray, dtype: Any) -> np.ndarray:
        """(features, rows)"""
        return values == np.arange(self.width)[:, None] if self.categories else values.astype(dtype)

    def sparse(self, values: Any, dtype: Any) -> Any:
        """(rows, features) as SciPy's CSR. A number is stored even where it is zero."""
        from scipy.sparse import csr_matrix

        if self.role == TEXT:
            return values.astype(dtype, copy=False)
        if self.role == NUMBER:
            entries = values, np.zeros(len(values), np.int32), np.arange(len(values) + 1)
        else:
            is_known = values >= 0
            entries = np.ones(is_known.sum()), values[is_known], np.append(0, is_known.cumsum())
        return csr_matrix(entries, (len(values), self.width), dtype)
