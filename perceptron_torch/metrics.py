"""How good predictions are, by torchmetrics, in memory that grows with the classes.

torchmetrics is slow to import, so code that only fits or predicts must not import this module.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torchmetrics as tm
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torchmetrics import classification
from torchmetrics.functional.classification import binary_auroc, binary_average_precision

from perceptron_torch.functional import class_indices
from perceptron_torch.kernels.mixing import Ranks

MAX_CONFUSION_CLASSES = 4096  # Beyond this a square matrix outgrows the model.
TOP_CLASSES = 5


@dataclass(kw_only=True)
class Quality:
    """The figures for some rows. A figure is `None` where it does not apply.

    With several labels a row, accuracy and log loss are means over each row's every label.
    """

    micro_f1: float | None = None  # These three are for several labels a row.
    micro_average_precision: float | None = None
    macro_average_precision: float | None = None  # Over the labels that have rows.
    accuracy: float
    baseline_accuracy: float  # Of always giving these rows' most frequent answer.
    balanced_accuracy: float | None  # The mean recall of the classes that have rows.
    macro_f1: float
    log_loss: float | None
    roc_auc: float | None = None
    top5_accuracy: float | None
    confusion: Tensor | None  # [true class, predicted class]
    class_figures: dict[str, Tensor] = field(repr=False)  # precision, recall, f1 and rows

    @property
    def is_multi_label(self) -> bool:
        return self.micro_f1 is not None

    def figures(self) -> dict[str, float | None]:
        """The single numbers, led by micro F1 or else by accuracy."""
        names = [name for name in vars(self) if name not in ("confusion", "class_figures")]
        first = 0 if self.is_multi_label else names.index("accuracy")
        return {name: getattr(self, name) for name in names[first:]}

    def per_class(self, classes: list[Any]) -> list[dict[str, Any]]:
        columns = {"class": classes} | {k: v.tolist() for k, v in self.class_figures.items()}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def worst_recall(self) -> tuple[int, float]:
        """The class whose rows are found least often, and how often."""
        recalls = self.class_figures["recall"].where(self.class_figures["rows"] > 0, torch.inf)
        return int(recalls.argmin()), float(recalls.min())

    def as_json(self, classes: list[Any]) -> dict[str, Any]:
        figures = self.figures() | {"classes": classes, "per_class": self.per_class(classes)}
        matrix = {} if self.confusion is None else {"confusion_matrix": self.confusion.tolist()}
        return figures | matrix


class Tally:
    """Takes scores batch by batch, from any device, and gives their `Quality`.

    Args:
        classes: The number of classes, or of labels.
        is_multi_label: Whether a row has any number of labels.
        is_brief: Leaves out AUC and average precision, for which every score is kept.
        across_ranks: `compute` counts the rows of all ranks, and every rank must call it.

    >>> tally = Tally(2)
    >>> tally.update(torch.tensor([[-1.0], [2.0], [0.0], [3.0]]), torch.tensor([0, 1, 1, 1]))
    >>> tally.compute().accuracy
    0.75
    """

    def __init__(
        self,
        classes: int,
        is_multi_label: bool = False,
        is_brief: bool = False,
        across_ranks: bool = False,
    ) -> None:
        self.classes, self.is_multi_label = classes, is_multi_label
        self._keeps_scores = not is_brief and (is_multi_label or classes == 2)
        self._has_top = classes > TOP_CLASSES and not is_multi_label
        sync: dict[str, Any] = {"sync_on_compute": across_ranks, "dist_sync_fn": _from_all_ranks}
        self._decisions = _decision_metrics(classes, is_multi_label, validate_args=False, **sync)
        sync["nan_strategy"] = "disable"
        self._top, self._loss = (tm.MeanMetric(**sync).set_dtype(torch.float64) for _ in range(2))
        self._scores, self._true = tm.CatMetric(**sync), tm.CatMetric(**sync)

    def update(
        self,
        scores: Tensor,
        true: Tensor,
        temperature: float | None = None,
        guesses: Tensor | None = None,
    ) -> None:
        """`scores` is (rows, units). `true` has class indices, or is a bool (rows, labels).

        The log loss needs the `temperature` that turns scores into probabilities. `guesses`, in the
        form of `true`, replace those that follow from the scores.
        """
        scores = scores.detach()
        if guesses is None:
            guesses = scores > 0 if self.is_multi_label else class_indices(scores)
        true = true.to("cpu", guesses.dtype)
        self._decisions.update(guesses.cpu(), true)
        if self._has_top:
            self._top.update(is_among_top(scores, true.to(scores.device)).cpu())
        if self._keeps_scores:
            is_two_units = scores.shape[1] == 2 and not self.is_multi_label
            self._scores.update((scores.diff() if is_two_units else scores).cpu().flatten())
            self._true.update(true.flatten())
        if temperature is not None:
            logits = scores.cpu().double() / temperature
            loss: Any = cross_entropy
            if self.is_multi_label or logits.shape[1] == 1:
                true, loss = true.view_as(logits).double(), binary_cross_entropy_with_logits
            self._loss.update(loss(logits, true, reduction="none"))

    def compute(self) -> Quality:
        found = self._decisions.compute()
        counts = found["counts"]  # A row for each class: tp, fp, tn, fn and tp + fn.
        rows, total = counts[:, 4].long(), max(1, int(counts[0, :4].sum()))
        # Each label has its own most frequent answer.
        most = rows.maximum(total - rows).double().mean() if self.is_multi_label else rows.max()
        mean_recall = float(found["recall"][rows > 0].mean())
        by_class = {name: found[name] for name in ("precision", "recall", "f1")}
        quality = Quality(
            accuracy=float(found["accuracy"]),
            baseline_accuracy=float(most) / total,
            balanced_accuracy=None if self.is_multi_label else mean_recall,
            macro_f1=float(found["macro_f1"]),
            class_figures=by_class | {"rows": rows},
            confusion=found.get("confusion"),
            log_loss=float(self._loss.compute()) if self._loss.update_called else None,
            top5_accuracy=float(self._top.compute()) if self._has_top else None,
            micro_f1=float(found["micro_f1"]) if self.is_multi_label else None,
        )
        if self._keeps_scores and rows.any():
            self._add_ranking_figures(quality, has_rows=rows > 0)
        return quality

    def _add_ranking_figures(self, quality: Quality, has_rows: Tensor) -> None:
        scores, true = self._scores.compute().double(), self._true.compute().long()
        # torchmetrics puts scores outside [0, 1] through a sigmoid, where large ones would tie.
        scores = 0.5 + 0.5 * scores / scores.abs().max().clamp(min=torch.finfo().tiny)
        if self.is_multi_label:
            scores, true = scores.view(-1, self.classes), true.view(-1, self.classes)
            by_label = map(binary_average_precision, scores.T[has_rows], true.T[has_rows])
            quality.micro_average_precision = float(binary_average_precision(scores, true))
            quality.macro_average_precision = float(torch.stack(list(by_label)).mean())
        elif has_rows.all():
            quality.roc_auc = float(binary_auroc(scores, true))


def is_among_top(scores: Tensor, labels: Tensor, count: int = TOP_CLASSES) -> Tensor:
    """Whether each row's class is one of its `count` best. A tie goes to the lower class.

    torchmetrics' own `top_k` breaks ties in no fixed order.
    """
    own = scores.gather(1, labels[:, None])
    is_earlier = torch.arange(scores.shape[1], device=scores.device) < labels[:, None]
    return ((scores > own) | ((scores == own) & is_earlier)).sum(dim=1) < count


def _decision_metrics(classes: int, is_multi_label: bool, **options: Any) -> tm.MetricCollection:
    """The figures that need only predicted labels. The first counts for its whole group."""
    kind = "multilabel" if is_multi_label else "multiclass"
    task: dict[str, Any] = {"task": kind, "num_classes": classes, "num_labels": classes, **options}
    counter = classification.MultilabelStatScores if is_multi_label else _ClassCounts
    metrics: dict[str, Any] = {
        "counts": counter(classes, average="none", **options),
        "precision": tm.Precision(average="none", **task),
        "recall": tm.Recall(average="none", **task),
        "f1": tm.F1Score(average="none", **task),
        "macro_f1": tm.F1Score(average="macro", **task),
        "micro_f1": tm.F1Score(average="micro", **task),
        "accuracy": tm.Accuracy(average="micro", **task),
    }
    groups = [list(metrics)]
    if not is_multi_label and classes <= MAX_CONFUSION_CLASSES:
        metrics["confusion"] = _Confusion(classes, **options)
        groups.append(["confusion"])
    metrics["counts"].set_dtype(torch.float64)  # Otherwise the figures are rounded to float32.
    return tm.MetricCollection(metrics, compute_groups=groups)


# torchmetrics' own updates allocate classes² numbers for each batch, and in deterministic mode
# that many for each row. These two fill the same states without.


class _ClassCounts(classification.MulticlassStatScores):
    def update(self, preds: Tensor, target: Tensor) -> None:
        hits, predicted, rows = (
            labels.bincount(minlength=self.num_classes or 0)
            for labels in (target[preds == target], preds, target)
        )
        tn = len(target) - predicted - rows + hits
        self._update_state(tp=hits, fp=predicted - hits, tn=tn, fn=rows - hits)


class _Confusion(classification.MulticlassConfusionMatrix):
    def update(self, preds: Tensor, target: Tensor) -> None:
        self.confmat.index_put_((target, preds), torch.ones_like(target), accumulate=True)


def _from_all_ranks(state: Tensor, group: Any = None) -> list[Any]:
    """The states are on the CPU, which NCCL can send only as objects."""
    return Ranks(dist.get_world_size()).gather(state)
