"""Text values as category or class numbers, however they are spelled."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any, Self

import numpy as np

from perceptron_torch.data.schema import numbers

UNSEEN, ABSENT = -1, -2


@dataclass
class Categories:
    """The values known from training, each as it was most often spelled."""

    values: list[str]
    match_case: bool = False
    dtype: str | None = None  # NumPy's name for the values' type, where they came from an array.

    @classmethod
    def of_array(cls, labels: Any) -> Self:
        """An estimator's classes, which stay apart however alike they are spelled."""
        labels = np.asarray(labels)
        labels = np.array(labels.tolist()) if labels.dtype == object else labels
        if labels.dtype.kind not in "biufU":
            raise ValueError(f"saved labels must be numbers, booleans or text, not {labels.dtype}")
        dtype = "str" if labels.dtype.kind == "U" else labels.dtype.name
        return cls(list(map(str, labels.tolist())), match_case=True, dtype=dtype)

    @classmethod
    def fit(
        cls,
        counts: dict[str, int],
        match_case: bool | None,
        where: str,
        most: int | None = None,
    ) -> Self:
        """`counts` says how often each spelling occurs. Keeps the `most` frequent values."""
        if match_case is None:
            _require_clear_case(list(counts), where)
        keyed = cls([], bool(match_case))
        spellings: dict[Any, str] = {}
        totals: dict[Any, int] = {}
        for spelling in sorted(counts, key=lambda spelling: (-counts[spelling], spelling)):
            key = keyed.key(spelling)
            spellings.setdefault(key, spelling)
            totals[key] = totals.get(key, 0) + counts[spelling]
        kept = sorted(sorted(totals), key=lambda key: -totals[key])[:most]
        return cls([spellings[key] for key in sorted(kept)], keyed.match_case)

    def key(self, value: str) -> tuple[Any, ...]:
        """Equal for spellings of one value (1, +1 and 1.0), and sorting numbers as numbers."""
        if numbers.any_number(value) is not None:
            with suppress(InvalidOperation):
                number = Decimal(value if numbers.is_ambiguous(value) else value.replace(",", "."))
                # 1.1 and 1.10, or 7 and 007, may well be two entries of a catalogue.
                decimals = 0 if number == number.to_integral_value() else number.as_tuple().exponent
                zeros = re.match(r"[+-]?(0*)\d", value)
                return 0, number, -int(decimals), len(zeros[1]) if zeros else 0
        value = unicodedata.normalize("NFKC", " ".join(value.split()))
        return 1, value if self.match_case else value.casefold()

    def places(self, cells: Sequence[str], missing: Sequence[str]) -> np.ndarray:
        """Each cell's place among the values, or `UNSEEN` or `ABSENT`."""
        spelled = {value: place for place, value in enumerate(self.values)}
        if all(cell in spelled for cell in cells):
            return np.array([spelled[cell] for cell in cells], np.int32)
        keyed = {self.key(value): place for value, place in spelled.items()}
        loose = {self._loose_key(value): place for value, place in spelled.items()}
        sharers, is_missing = Counter(map(self._loose_key, self.values)), _missing_test(missing)

        def place(cell: str) -> int:
            if cell in spelled or is_missing(cell):
                return spelled.get(cell, ABSENT)
            alike = self._loose_key(cell)
            return keyed.get(self.key(cell), loose[alike] if sharers[alike] == 1 else UNSEEN)

        return np.array(list(map(place, cells)), np.int32)

    def doubts(self, name: str) -> list[str]:
        """A note if two values may be one that was typed in two ways."""
        known = set(self.values)
        twins = [v for v in self.values if v[-1:] in ".,;:" and v[:-1] in known][:1]
        return [f"{name} has both {v[:-1]!r} and {v!r}, which count as different" for v in twins]

    def _loose_key(self, value: str) -> tuple[Any, ...]:
        """What survives a spreadsheet or a data frame: 007 becomes 7, and true becomes 1."""
        truth = numbers.TRUTH_VALUES.get(value.lower())
        return self.key(value.strip("'") if truth is None else str(truth))[:2]

    def typed(self) -> list[Any]:
        """The values as numbers or booleans, where that changes no spelling."""
        if self.dtype == "bool":
            return [value == "True" for value in self.values]
        if self.dtype is not None:
            return np.array(self.values).astype(self.dtype).tolist()
        if {value.lower() for value in self.values} == {"false", "true"} and not self.match_case:
            return [value.lower() == "true" for value in self.values]
        for kind in int, float:
            try:
                if all(str(kind(value)) == value for value in self.values):
                    return [kind(value) for value in self.values]
            except ValueError:
                continue
        return self.values


def count_spellings(codes: np.ndarray, cells: list[str], missing: Sequence[str]) -> dict[str, int]:
    """How often each of `numbers.distinct`'s cells occurs among `codes`, missing ones apart."""
    is_missing = _missing_test(missing)
    pairs = zip(cells, np.bincount(codes, minlength=len(cells)).tolist(), strict=True)
    return {cell: count for cell, count in pairs if count and not is_missing(cell)}


def _missing_test(missing: Sequence[str]) -> Callable[[str], bool]:
    words, codes = numbers.missing_keys(missing), numbers.missing_numbers(missing)
    return lambda cell: (
        cell.casefold() in words or bool(codes and numbers.any_number(cell) in codes)
    )


def _require_clear_case(spellings: list[str], where: str) -> None:
    """Words mean the same in any letter case, but short codes may not: a and A, Aa and AA."""
    if any(len(spelling) > 2 for spelling in spellings):
        return
    seen: dict[str, str] = {}
    for spelling in spellings:
        other = seen.setdefault(spelling.casefold(), spelling)
        if other != spelling:
            raise ValueError(
                f"{where} has both {other!r} and {spelling!r}; set data.match_case to true if "
                "they differ, or to false if they are the same"
            )
