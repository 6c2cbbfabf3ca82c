"""Results as text for a terminal."""

from typing import TYPE_CHECKING, Any

from perceptron_torch.learning.metrics import Quality, per_class
from perceptron_torch.learning.stopping import CONVERGED, EPOCH_LIMIT, PLATEAU
from perceptron_torch.output import text

if TYPE_CHECKING:
    from perceptron_torch.report.comparison import Comparison
    from perceptron_torch.training.run import Run

_MOST_CLASSES_LISTED, _MOST_CLASSES_IN_MATRIX = 50, 30


def of_run(run: "Run") -> str:
    fit = run.fit
    reason = {
        CONVERGED: "converged: an epoch made no update",
        PLATEAU: "reached a plateau",
        EPOCH_LIMIT: "reached the epoch limit",
    }.get(fit.stop_reason, "needs no more")
    if fit.stop_reason != CONVERGED and "mistakes" in fit.history[-1]:
        reason += (
            f", and did not converge: the last one made {fit.history[-1]['mistakes']:,} updates"
        )
    lines = [f"Stopped after {len(fit.history):,} epoch(s) in {fit.seconds:.2f} s; it {reason}"]
    lines += [f"  {name:11}{_headline(quality)}" for name, quality in run.quality.items()]
    return "\n".join(lines)


def of_evaluation(quality: Quality, count: int, classes: list[str]) -> str:
    parts = [f"{count:,} rows: {_headline(quality)}"]
    if quality.confusion is None:
        return parts[0]
    figures = per_class(quality.confusion, classes)
    if len(figures) > _MOST_CLASSES_LISTED:
        parts.append(f"The {_MOST_CLASSES_LISTED} classes with the lowest F1; --output has all")
        figures = sorted(figures, key=lambda row: (not row["rows"], row["f1"]))[
            :_MOST_CLASSES_LISTED
        ]
    body = ([f"{v:.4f}" if isinstance(v, float) else v for v in row.values()] for row in figures)
    parts.append(text.table([list(figures[0]), *body]))
    if len(classes) <= _MOST_CLASSES_IN_MATRIX:
        counts = (
            [label, *row] for label, row in zip(classes, quality.confusion.tolist(), strict=True)
        )
        heading = ["true \\ predicted", *(text.printable(label, 12) for label in classes)]
        parts.append(text.table([heading, *counts]))
    return "\n\n".join(parts)


def _headline(quality: Quality) -> str:
    f1 = "" if quality.macro_f1 is None else f", macro F1 {quality.macro_f1:.4f}"
    return f"accuracy {quality.accuracy:.4f}{f1}"


def comparison_cells(comparison: "Comparison") -> list[list[str]]:
    """The heading and one line for each contender and device."""

    def shown(value: Any, spec: str) -> str:
        return "-" if value is None else format(value, spec)

    def spread(row: dict[str, Any], key: str) -> str:
        deviation = row.get(f"{key}_std")
        return shown(row.get(key), ".4f") + ("" if deviation is None else f" ± {deviation:.4f}")

    heading = [
        "contender",
        "device",
        "test accuracy",
        "macro F1",
        "epochs",
        "stopped by",
        "seconds",
    ]
    cells = [[*heading, "rows/s", f"s to {comparison.common_accuracy:.2f}", "lr", "search s"]]
    for row in comparison.rows:
        cells.append(
            [
                row["contender"],
                row["device"],
                "failed" if row["error"] else spread(row, "test_accuracy"),
                spread(row, "test_macro_f1"),
                shown(row.get("epochs"), "g"),
                shown(row.get("stop_reason"), "").replace("_", " "),
                shown(row.get("seconds"), ".3f"),
                shown(row.get("rows_per_second"), ",.0f"),
                shown(row.get("seconds_to_common_accuracy"), ".3f"),
                shown(row.get("lr"), ""),
                shown(row.get("search_seconds"), ".2f"),
            ]
        )
    return cells


def of_comparison(comparison: "Comparison") -> str:
    failures = [
        text.printable(f"{row['contender']} failed on {row['device']}: {row['error']}", 400)
        for row in comparison.rows
        if row["error"]
    ]
    machine = ", ".join(f"{name} {value}" for name, value in comparison.environment.items())
    return "\n".join(
        [text.table(comparison_cells(comparison)), *failures, comparison.method, machine]
    )
