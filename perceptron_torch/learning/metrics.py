"""Accuracy, macro F1 and the confusion matrix, from torchmetrics."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import (
    MulticlassAccuracy,
    MulticlassConfusionMatrix,
    MulticlassF1Score,
)

# torchmetrics counts F1, too, in a square matrix, which beyond this outgrows the model.
MAX_CONFUSION_CLASSES = 4096


@dataclass
class Quality:
    accuracy: float
    macro_f1: float | None = None
    confusion: Tensor | None = None  # [true class, predicted class]

    def as_json(self, classes: list[Any]) -> dict[str, Any]:
        figures = {"accuracy": self.accuracy, "macro_f1": self.macro_f1, "classes": classes}
        if self.confusion is not None:
            figures["per_class"] = per_class(self.confusion, classes)
            figures["confusion_matrix"] = self.confusion.tolist()
        return figures


class Tally:
    """Counts predictions batch by batch; with `across_ranks`, those of all processes."""

    def __init__(self, classes: int, device: Any = "cpu", across_ranks: bool = False) -> None:
        options: dict[str, Any] = {"validate_args": False, "sync_on_compute": across_ranks}
        self.metrics: list[Metric] = [MulticlassAccuracy(average="micro", **options)]
        if classes <= MAX_CONFUSION_CLASSES:
            self.metrics += [
                MulticlassF1Score(classes, **options),
                MulticlassConfusionMatrix(classes, **options),
            ]
        for metric in self.metrics:
            metric.to(device)

    def update(self, predicted: Tensor, true: Tensor) -> None:
        """Both are class indices."""
        for metric in self.metrics:
            metric.update(predicted.long(), true.long())

    def compute(self) -> Quality:
        accuracy, *others = (metric.compute() for metric in self.metrics)
        # The shortest decimal that names the float32, so that 0.9 does not read 0.899999976.
        ratios = [
            float(str(ratio.to("cpu", torch.float32).numpy())) for ratio in (accuracy, *others[:1])
        ]
        return Quality(*ratios, *(matrix.cpu() for matrix in others[1:]))  # type: ignore[arg-type]


def per_class(confusion: Tensor, classes: list[Any]) -> list[dict[str, Any]]:
    hits, rows, predicted = confusion.diag().double(), confusion.sum(1), confusion.sum(0)
    figures = hits / predicted, hits / rows, 2 * hits / (rows + predicted)
    columns = classes, *(figure.nan_to_num().tolist() for figure in figures), rows.tolist()
    names = "class", "precision", "recall", "f1", "rows"
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
