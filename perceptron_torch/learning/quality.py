"""How good predictions are, counted batch by batch in memory that grows with the classes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.functional import class_indices
from perceptron_torch.learning.ranks import Ranks

MAX_CONFUSION_CLASSES = 4096  # Beyond this a square matrix outgrows the model.
TOP_CLASSES, FEWEST_CLASSES_FOR_TOP = 5, 10


@dataclass
class Quality:
    """A figure is `None` where it does not apply."""

    accuracy: float
    baseline_accuracy: float  # Of always predicting these rows' most frequent class.
    balanced_accuracy: float  # The mean recall of the classes that have rows.
    macro_f1: float
    log_loss: float | None
    roc_auc: float | None
    top5_accuracy: float | None
    confusion: Tensor | None  # [true class, predicted class]
    class_figures: dict[str, np.ndarray] = field(repr=False)

    def figures(self) -> dict[str, float | None]:
        return {k: v for k, v in vars(self).items() if k not in ("confusion", "class_figures")}

    def per_class(self, classes: list[Any]) -> list[dict[str, Any]]:
        columns = {"class": classes} | {k: v.tolist() for k, v in self.class_figures.items()}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def worst_recall(self) -> tuple[int, float]:
        """The class whose rows are found least often, and how often."""
        recalls = np.where(self.class_figures["rows"] > 0, self.class_figures["recall"], np.inf)
        return int(recalls.argmin()), float(recalls.min())

    def as_json(self, classes: list[Any]) -> dict[str, Any]:
        figures = self.figures() | {"classes": classes, "per_class": self.per_class(classes)}
        matrix = {} if self.confusion is None else {"confusion_matrix": self.confusion.tolist()}
        return figures | matrix


class Tally:
    """With `is_brief`, it counts only what needs no more than the predicted classes."""

    def __init__(self, classes: int, is_brief: bool = False) -> None:
        self.classes, self.is_brief = classes, is_brief
        self._counts = {name: np.zeros(classes, np.int64) for name in ("rows", "predicted", "hits")}
        if classes <= MAX_CONFUSION_CLASSES:
            self._counts["confusion"] = np.zeros(classes * classes, np.int64)
        self._sums: dict[str, float] = {}
        self._scores_by_class: tuple[list[np.ndarray], ...] = ([], [])

    @property
    def hits(self) -> int:
        return int(self._counts["hits"].sum())

    def update(self, scores: Tensor, true: Tensor, temperature: float | None = None) -> None:
        """`scores` is (rows, units), and `true` has each row's class index."""
        guesses = class_indices(scores).cpu().numpy()
        labels = true.cpu().numpy().astype(np.int64)
        for name, counted in (
            ("rows", labels),
            ("predicted", guesses),
            ("hits", labels[labels == guesses]),
        ):
            self._counts[name] += np.bincount(counted, minlength=self.classes)
        if "confusion" in self._counts:
            np.add.at(self._counts["confusion"], labels * self.classes + guesses, 1)
        if not self.is_brief:
            self._add_scores(scores.cpu(), torch.from_numpy(labels), temperature)

    def compute(self, ranks: Ranks | None = None) -> Quality:
        """With `ranks`, a brief tally counts the rows of all of them."""
        counts = {name: (ranks or Ranks()).sum(values) for name, values in self._counts.items()}
        rows, predicted, hits = counts["rows"], counts["predicted"], counts["hits"]
        total = max(1, int(rows.sum()))
        recall, f1 = hits / rows.clip(min=1), 2 * hits / (rows + predicted).clip(min=1)
        confusion = counts.get("confusion")
        means = {name: value / total for name, value in self._sums.items()}
        return Quality(
            accuracy=float(hits.sum() / total),
            baseline_accuracy=float(rows.max() / total),
            balanced_accuracy=float(recall.sum() / max(1, np.count_nonzero(rows))),
            macro_f1=float(f1.sum() / max(1, np.count_nonzero(rows + predicted))),
            log_loss=means.get("log_loss"),
            roc_auc=self._roc_auc() if self._scores_by_class[0] and rows.all() else None,
            top5_accuracy=means.get("top"),
            confusion=None if confusion is None else torch.tensor(confusion).view(len(rows), -1),
            class_figures={
                "precision": hits / predicted.clip(min=1),
                "recall": recall,
                "f1": f1,
                "rows": rows,
            },
        )

    def _add_scores(self, scores: Tensor, labels: Tensor, temperature: float | None) -> None:
        sums = {}
        if scores.shape[1] == 1:
            for label, kept in enumerate(self._scores_by_class):
                kept.append(scores[labels == label, 0].numpy())
            scores = torch.cat([torch.zeros_like(scores), scores], dim=1)
        if self.classes >= FEWEST_CLASSES_FOR_TOP:
            sums["top"] = is_among_top(scores, labels).sum()
        if temperature is not None:
            logits = scores.double() / temperature
            sums["log_loss"] = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        for name, value in sums.items():
            self._sums[name] = self._sums.get(name, 0.0) + float(value)

    def _roc_auc(self) -> float:
        """The share of (first class, second class) pairs in the right order; a tie counts half."""
        first, second = (np.sort(np.concatenate(kept)) for kept in self._scores_by_class)
        below = np.searchsorted(first, second, "left") + np.searchsorted(first, second, "right")
        return float(below.sum() / (2 * len(first) * len(second)))


def is_among_top(scores: Tensor, labels: Tensor, count: int = TOP_CLASSES) -> Tensor:
    """Whether each row's class is one of its `count` best. A tie goes to the lower class."""
    own = scores.gather(1, labels[:, None])
    is_earlier = torch.arange(scores.shape[1], device=scores.device) < labels[:, None]
    return ((scores > own) | ((scores == own) & is_earlier)).sum(dim=1) < count
