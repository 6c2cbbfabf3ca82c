"""Results as text for a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from perceptron_torch.learning.stopping import CONVERGED, EPOCH_LIMIT, PLATEAU
from perceptron_torch.output import text

if TYPE_CHECKING:
    from perceptron_torch.metrics import Quality
    from perceptron_torch.report.comparison import Comparison
    from perceptron_torch.training.recorded_run import RecordedRun

_MOST_CLASSES_LISTED, _MOST_CLASSES_IN_MATRIX = 50, 30
_POOR_RECALL, _USEFUL_AUC = 0.5, 0.7
_TITLES = {
    "accuracy": "accuracy",
    "baseline_accuracy": "baseline",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro F1",
    "log_loss": "log loss",
    "roc_auc": "ROC AUC",
    "top5_accuracy": "top-5",
    "micro_f1": "micro F1",
    "micro_average_precision": "micro AP",
    "macro_average_precision": "macro AP",
}
_STOPS = {
    CONVERGED: "converged: an epoch made no update",
    PLATEAU: "stopped improving",
    EPOCH_LIMIT: "reached the epoch limit",
}


def of_run(run: RecordedRun) -> str:
    trained = run.trained
    reason = _STOPS.get(trained.stop_reason, "needs no more")
    # The default rule is noisy, and not meant to converge.
    is_exact_rule = "mistakes" in trained.history[-1] and not run.settings.model.is_automatic
    if trained.stop_reason == EPOCH_LIMIT and is_exact_rule:
        updates = trained.history[-1]["mistakes"]
        reason += f", and did not converge: the last one made {updates:,} updates"
    lines = [
        f"Stopped after {len(trained.history):,} epoch(s) in {trained.seconds:.2f} s; it {reason}"
    ]
    # A trace without test rows is homework, which figures for choosing a model would bury.
    if run.settings.trace and "test" not in run.quality:
        rows, accuracy = len(run.dataset.train), run.quality["train"].accuracy
        return f"{lines[0]}\nAccuracy on the {rows:,} training rows is now {accuracy:.4g}"
    lines += [f"  {name:11}{_headline(quality)}" for name, quality in run.quality.items()]
    if trained.held_out_accuracy is not None:
        lines.append(
            f"Accuracy on the held-out rows that chose the epochs: {trained.held_out_accuracy:.4f}"
        )
    name = next(name for name in ("test", "validation", "train") if name in run.quality)
    return "\n".join([*lines, *_remarks(run, name)])


def _remarks(run: RecordedRun, split: str) -> Iterator[str]:
    quality, labels = run.quality[split], run.dataset.preprocessing.classes.values
    worst, recall = quality.worst_recall()
    counts, settings = quality.class_figures["rows"], run.job.settings
    count = int(counts[worst])
    if quality.is_multi_label:
        yield "AP is average precision. Accuracy counts every label of every row."
    yield "The baseline is the accuracy of always giving the most frequent answer."
    if count:
        yield (
            f"Worst recall: {recall:.4f}, for {text.printable(labels[worst], 40)} "
            f"({round(recall * count):,} of its {count:,} {split} rows found)"
        )
    if quality.is_multi_label:
        return
    is_rare = count < counts.double().mean() / 2
    can_weigh = "class_weight" in settings.effective_keys and settings.class_weight is None
    if recall < _POOR_RECALL and is_rare and can_weigh:
        yield "That class is rare; --model.class_weight balanced would find more of it."
    # Accuracy alone would condemn a model that gives it up for a rare class, or only ranks well.
    has_learned = (
        quality.accuracy > quality.baseline_accuracy
        or (
            settings.class_weight is not None and (quality.balanced_accuracy or 0) > 1 / len(labels)
        )
        or (quality.roc_auc or 0) > _USEFUL_AUC
    )
    if not has_learned and quality.baseline_accuracy < 1:
        baseline = "always predicting the most frequent class"
        yield f"Warning: on the {split} rows, this model is no better than {baseline}."


def of_evaluation(quality: Quality, count: int, classes: list[str]) -> str:
    parts = [f"{count:,} rows: {_headline(quality)}"]
    figures = quality.per_class(classes)
    if len(figures) > _MOST_CLASSES_LISTED:
        parts.append(f"The {_MOST_CLASSES_LISTED} classes with the lowest F1; --output has all")
        figures.sort(key=lambda row: (not row["rows"], row["f1"]))
        del figures[_MOST_CLASSES_LISTED:]
    body = ([f"{v:.4f}" if isinstance(v, float) else v for v in row.values()] for row in figures)
    parts.append(text.table([list(figures[0]), *body]))
    if quality.confusion is not None and len(classes) <= _MOST_CLASSES_IN_MATRIX:
        counts = (
            [label, *row] for label, row in zip(classes, quality.confusion.tolist(), strict=True)
        )
        heading = ["true \\ predicted", *(text.printable(label, 12) for label in classes)]
        parts.append(text.table([heading, *counts]))
    return "\n\n".join(parts)


def _headline(quality: Quality) -> str:
    figures = ((_TITLES[name], value) for name, value in quality.figures().items())
    return ", ".join(f"{title} {value:.4f}" for title, value in figures if value is not None)


def comparison_tables(comparison: Comparison) -> list[list[list[str]]]:
    """How good and how costly each contender is. Each table starts with its heading."""

    def column(key: str, spec: str = "") -> list[str]:
        values = (row.get(key) for row in comparison.rows)
        return ["-" if value is None else format(value, spec) for value in values]

    def with_spread(row: dict[str, Any]) -> str:
        if row["error"]:
            return "failed"
        spread = row[f"test_{first}_std"]
        return f"{row[f'test_{first}']:.4f}" + ("" if spread is None else f" ± {spread:.4f}")

    examples = [quality for _, quality in comparison.examples.values()]
    first, *others = examples[0].figures() if examples else ["accuracy"]
    names = {"contender": column("contender"), "device": column("device")}
    quality = {f"test {_TITLES[first]}": list(map(with_spread, comparison.rows))}
    quality |= {_TITLES[key]: column(f"test_{key}", ".4f") for key in others}
    cost = {
        "epochs": column("epochs", "g"),
        "stopped by": [reason.replace("_", " ") for reason in column("stop_reason")],
        "seconds": column("seconds", ".3f"),
        f"s to {comparison.common_accuracy:.2f}": column("seconds_to_common_accuracy", ".3f"),
        "lr": column("lr"),
        "search s": column("search_seconds", ".2f"),
    }
    tables = []
    for columns in names | quality, names | cost:
        filled = [[title, *cells] for title, cells in columns.items() if set(cells) != {"-"}]
        tables.append([list(line) for line in zip(*filled, strict=True)])
    return tables


def of_comparison(comparison: Comparison) -> str:
    failures = [
        text.printable(f"{row['contender']} failed on {row['device']}: {row['error']}", 400)
        for row in comparison.rows
        if row["error"]
    ]
    machine = ", ".join(f"{name} {value}" for name, value in comparison.environment.items())
    tables = [f"{text.table(table)}\n" for table in comparison_tables(comparison)]
    return "\n".join([*tables, *failures, comparison.method, machine])
