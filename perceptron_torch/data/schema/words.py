"""Sentences as sparse TF-IDF features: words, pairs of words, and pieces of words."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from perceptron_torch.inputs.limits import MAX_TEXT_CHARACTERS, MAX_VOCABULARY_CHARACTERS

WORD, PIECE = "word", "piece"
# Thai, Lao, Tibetan, Myanmar, Khmer, Japanese and Chinese are written without spaces.
_UNSPACED = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{1,2}")


@dataclass
class Vocabulary:
    """The terms of each kind, in the order of their features, with how many texts held each."""

    texts: int
    terms: dict[str, dict[str, int]]

    @classmethod
    def fit(cls, texts: Sequence[str], most: int) -> Self:
        """Keeps the `most` widespread terms, half of each kind. Of many texts, every nth counts."""
        texts = list(map(_normalized, texts))
        texts = texts[:: 1 + sum(map(len, texts)) // MAX_VOCABULARY_CHARACTERS]
        terms = {}
        for kind in WORD, PIECE:
            counts, names = _count(kind, texts, None)
            spread = np.bincount(counts.indices, minlength=len(names))
            kept = np.sort(np.argsort(-spread, kind="stable")[: most // 2])
            terms[kind] = {names[at]: int(spread[at]) for at in kept}
        return cls(len(texts), terms)

    def encode(self, texts: Sequence[str]) -> Any:
        """A SciPy CSR matrix. Each kind's part of a row has length 1, or is empty."""
        from scipy import sparse
        from sklearn.preprocessing import normalize

        texts, parts = list(map(_normalized, texts)), []
        for kind, spread in self.terms.items():
            counts = _count(kind, texts, list(spread))[0].astype(np.float32).sorted_indices()
            rarity = 1 + np.log((1 + self.texts) / (1 + np.array(list(spread.values()))))
            counts.data[:] = (1 + np.log(counts.data)) * rarity[counts.indices]
            parts.append(normalize(counts, copy=False) if counts.nnz else counts)
        return sparse.hstack(parts, "csr")


def are_sentences(cells: Sequence[str]) -> bool:
    """Three words a cell or more, and varied ones: not names, codes or "sample number 17"."""
    sample = cells[:: 1 + len(cells) // 200]
    spaced = (_UNSPACED.sub(r" \g<0> ", cell[:MAX_TEXT_CHARACTERS]) for cell in sample)
    tokens = (token for cell in spaced for token in cell.split())
    words = [t for t in tokens if any(map(str.isalpha, t)) and not any(map(str.isdigit, t))]
    may_be_names = sum(map(str.istitle, words)) > 0.9 * len(words)
    return len(words) >= (5 if may_be_names else 3) * len(sample) and len(set(words)) > 6


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFKC", text[:MAX_TEXT_CHARACTERS]).casefold()


def _count(kind: str, texts: list[str], terms: list[str] | None) -> tuple[Any, Any]:
    """How often each of `terms`, or else each term that occurs, is in each text; and the terms."""
    from scipy import sparse
    from sklearn.feature_extraction.text import CountVectorizer

    token = r"\b\w{1,40}\b" if kind == WORD else r"\S+"
    if terms == [] or not any(re.search(token, text) for text in texts):  # scikit-learn refuses.
        return sparse.csr_matrix((len(texts), len(terms or []))), terms or []
    # With `lowercase`, scikit-learn would warn of capitals that have no small letter, such as 🅱.
    make = partial(CountVectorizer, lowercase=False, preprocessor=str.lower)
    if kind == WORD:
        counter = make(token_pattern=token, ngram_range=(1, 2), vocabulary=terms)
        return counter.fit_transform(texts), counter.get_feature_names_out()
    # Cutting up each different word once is several times quicker than cutting up every text.
    words = make(token_pattern=token)
    counter = make(analyzer="char_wb", ngram_range=(1, 5), vocabulary=terms)
    counts = words.fit_transform(texts) @ counter.fit_transform(words.get_feature_names_out())
    return counts, counter.get_feature_names_out()
