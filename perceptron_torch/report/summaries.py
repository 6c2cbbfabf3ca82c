"""Results as text for a terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from perceptron_torch.learning.stopping import CONVERGED, EPOCH_LIMIT, PLATEAU
from perceptron_torch.output import text

if TYPE_CHECKING:
    from perceptron_torch.metrics import Quality
    from perceptron_torch.report.comparison import Comparison
    from perceptron_torch.training.recorded_run import RecordedRun

_MOST_CLASSES_LISTED, _MOST_CLASSES_IN_MATRIX = 50, 30
_POOR_RECALL = 0.5
_TITLES = {
    "accuracy": "accuracy",
    "baseline_accuracy": "baseline",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro F1",
    "log_loss": "log loss",
    "roc_auc": "ROC AUC",
    "top5_accuracy": "top-5",
}
_STOPS = {
    CONVERGED: "converged: an epoch made no update",
    PLATEAU: "stopped improving",
    EPOCH_LIMIT: "reached the epoch limit",
}


def of_run(run: RecordedRun) -> str:
    trained = run.trained
    reason = _STOPS.get(trained.stop_reason, "needs no more")
    if trained.stop_reason == EPOCH_LIMIT and "mistakes" in trained.history[-1]:
        updates = trained.history[-1]["mistakes"]
        reason += f", and did not converge: the last one made {updates:,} updates"
    lines = [
        f"Stopped after {len(trained.history):,} epoch(s) in {trained.seconds:.2f} s; it {reason}"
    ]
    lines += [f"  {name:11}{_headline(quality)}" for name, quality in run.quality.items()]
    lines.append("The baseline is the accuracy of always predicting the most frequent class.")

    name = next(name for name in ("test", "validation", "train") if name in run.quality)
    quality, labels = run.quality[name], run.dataset.preprocessing.classes.values
    worst, recall = quality.worst_recall()
    count = int(quality.class_figures["rows"][worst])
    lines.append(
        f"Worst recall: {recall:.4f}, for {text.printable(labels[worst], 40)} "
        f"({round(recall * count):,} of its {count:,} {name} rows found)"
    )
    is_rare = count < quality.class_figures["rows"].double().mean() / 2
    settings = run.job.settings
    can_weigh = "class_weight" in settings.effective_keys and settings.class_weight is None
    if recall < _POOR_RECALL and is_rare and can_weigh:
        lines.append("That class is rare; --model.class_weight balanced would find more of it.")
    # With class weights, accuracy is given up on purpose.
    has_learned = quality.accuracy > quality.baseline_accuracy or (
        settings.class_weight is not None and quality.balanced_accuracy > 1 / len(labels)
    )
    if not has_learned and quality.baseline_accuracy < 1:
        lines.append(
            f"Warning: on the {name} rows, this model is no better than always predicting the "
            "most frequent class."
        )
    return "\n".join(lines)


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
        spread = row["test_accuracy_std"]
        return f"{row['test_accuracy']:.4f}" + ("" if spread is None else f" ± {spread:.4f}")

    names = {"contender": column("contender"), "device": column("device")}
    quality = {"test accuracy": list(map(with_spread, comparison.rows))}
    quality |= {title: column(f"test_{key}", ".4f") for key, title in list(_TITLES.items())[1:]}
    cost = {
        "epochs": column("epochs", "g"),
        "stopped by": [reason.replace("_", " ") for reason in column("stop_reason")],
        "seconds": column("seconds", ".3f"),
        "rows/s": column("rows_per_second", ",.0f"),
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
