"""Pictures of training and its result. Each draws on `ax`, or a new Axes, and returns it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from perceptron_torch.report import style
from perceptron_torch.report.depth import accuracy_by_depth
from perceptron_torch.report.regions import decision_regions

__all__ = [
    "accuracy_by_depth",
    "confusion_matrix",
    "decision_regions",
    "learning_curves",
    "strongest_features",
    "weight_images",
]

_MOST_NAMED_CLASSES, _MOST_CELLS_A_SIDE, _MOST_IMAGES = 40, 200, 40
_MOST_PANELS, _BAR_WIDTH = 80, 0.36  # A bar's share of its panel; the names take the rest.
_MEASURES = {
    "validation_accuracy": "validation accuracy",
    "mistakes": "updates in the epoch",
    "loss": "mean squared error",
}


def learning_curves(
    histories: Mapping[str, Any],
    by: str = "epoch",
    measure: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A line for each named `PerceptronModule.history` or fitted estimator.

    `by` is "epoch" or "seconds". `measure` is "validation_accuracy", "mistakes" or "loss"; by
    default the first of them that was recorded. Epochs without it are passed over.

    Example:
        learning_curves({"rule": module.history}, by="seconds")
    """
    histories = {name: _history_of(source) for name, source in histories.items()}
    recorded = {key for history in histories.values() for epoch in history for key in epoch}
    measure = measure or next((key for key in _MEASURES if key in recorded), "loss")
    if by not in recorded:
        raise ValueError(f"these histories do not record {by!r}; an estimator has only 'epoch'")
    ax, colours, lines = style.axes_or_new(ax), style.colours(len(histories)), []
    for index, history in enumerate(histories.values()):
        points = np.array([(e[by], e[measure]) for e in history if measure in e]).reshape(-1, 2)
        marked, every = style.MARKERS[index % 10] + "-", 1 + len(points) // 25
        lines += ax.plot(*points.T, marked, color=colours[index], markersize=4, markevery=every)
    if by == "epoch":
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    elif len(histories) > 1:
        ax.set_xscale("log")
    if measure == "mistakes":
        ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_xlabel("epoch" if by == "epoch" else "seconds of training")
    ax.set_ylabel(_MEASURES.get(measure, measure))
    ax.grid(alpha=0.25)
    if len(histories) > 1:
        ax.legend(lines, list(map(style.label, histories)), fontsize=8, loc="lower right")
    return style.finished(ax)


def _history_of(source: Any) -> Sequence[Mapping[str, float]]:
    for attribute, measure in ("mistakes_", "mistakes"), ("loss_curve_", "loss"):
        if hasattr(source, attribute):
            values = enumerate(getattr(source, attribute), 1)
            return [{"epoch": epoch, measure: value} for epoch, value in values]
    return source


def confusion_matrix(counts: Any, classes: Sequence[Any], ax: Axes | None = None) -> Axes:
    """`counts[true, predicted]`, shaded by the share of each true class.

    Example:
        confusion_matrix([[8, 2], [1, 9]], ["no", "yes"])
    """
    counts, count = torch.as_tensor(counts).cpu().numpy(), len(classes)
    ax = style.axes_or_new(ax, (6.4, 5.4) if count <= 12 else (8.4, 7.2))
    # Classes are pooled where the diagonal would be thinner than a pixel.
    firsts = np.arange(0, count, math.ceil(count / _MOST_CELLS_A_SIDE))
    counts = np.add.reduceat(np.add.reduceat(counts, firsts, 0), firsts, 1)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    image = ax.imshow(shares, "Blues", vmin=0, vmax=1, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="share of the true class")
    size = min(12, 300 / count / max(2, len(str(counts.max()))))
    font: dict[str, Any] = {"size": size, "ha": "center", "va": "center", "in_layout": False}
    for (row, column), value in np.ndenumerate(counts) if size >= 4.5 else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        ax.text(column, row, str(value or ""), color=colour, **font)

    is_named = count <= _MOST_NAMED_CLASSES
    places = range(0, len(firsts), 1 if is_named else len(firsts) // 10)
    names = [style.label(classes[place] if is_named else firsts[place]) for place in places]
    ax.set(xticks=places, yticks=places, xticklabels=names, yticklabels=names)
    what = "label" if is_named else "class number"
    ax.set(xlabel=f"Predicted {what}", ylabel=f"True {what}")
    if is_named and max(map(len, names)) * count > 40:
        ax.set_xticklabels(names, rotation=45, ha="right", rotation_mode="anchor")
    ax.tick_params(labelsize=9 if count <= 12 else 7)
    return style.finished(ax)


def weight_images(
    weight: Any, shape: Sequence[int], names: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Each unit's weights (units, height × width) as an image, each on its own scale.

    `weight` may also be a layer or a fitted estimator.

    Example:
        weight_images(model, (8, 8))
    """
    labels = weight.classes_ if hasattr(weight, "coef_") else None
    weight, (height, width) = style.first_weight(weight), shape
    if names is None:
        names = range(len(weight)) if labels is None else labels[-len(weight) :]
    shown = min(len(weight), _MOST_IMAGES)
    columns = min(shown, 5 if shown <= 20 else 8)
    lines = math.ceil(shown / columns)
    ax = style.axes_or_new(ax, (max(6, 1.4 * columns), 0.6 + (3.6 if shown == 1 else 1.55) * lines))
    for unit, values in enumerate(weight[:shown]):
        line, column = divmod(unit, columns)
        left, top = 1.1 * column, (height / width + 0.25) * line
        limit = np.quantile(np.abs(values), 0.99) or 1
        extent = (left, left + 1, top + height / width, top)
        image = values.reshape(height, width) / limit
        ax.imshow(image, "RdBu_r", vmin=-1, vmax=1, extent=extent, interpolation="nearest")
        title = style.label(names[unit], 14)
        ax.text(left + 0.5, top - 0.03, title, ha="center", va="bottom", size=8)
    ax.set(xlim=(-0.05, 1.1 * columns - 0.05), ylim=((height / width + 0.25) * lines - 0.2, -0.25))
    which = f" of the first {shown} of {len(weight):,} units" if shown < len(weight) else ""
    ax.set_title(f"Weights{which}: red for, blue against", size=10)
    ax.set_axis_off()
    return style.finished(ax)


def strongest_features(
    weight: Any,
    names: Sequence[Any] | None = None,
    classes: Sequence[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """For each class, the features that weigh most: red for it, blue against.

    `weight` is (units, features), or a fitted estimator. Sizes compare only where the features
    have like scales.

    Example:
        strongest_features([[2.0, -1.0]], ["age", "dose"], ["well", "ill"])
    """
    if hasattr(weight, "classes_"):
        names = getattr(weight, "feature_names_in_", None) if names is None else names
        classes = weight.classes_ if classes is None else classes
    values = style.first_weight(weight)
    names = [f"feature {place}" for place in range(values.shape[1])] if names is None else names
    classes = range(max(2, len(values))) if classes is None else classes
    is_one_unit = len(values) == 1
    panels = np.vstack([-values, values]) if is_one_unit else values[:_MOST_PANELS]
    bars = min(values.shape[1], 12 if len(panels) <= 4 else 8 if len(panels) <= 12 else 4)
    columns = min(len(panels), 3 if len(panels) <= 12 else 5)
    lines, height = math.ceil(len(panels) / columns), bars + 2
    ax = style.axes_or_new(ax, (max(6.4, 2.7 * columns), 0.6 + 0.19 * height * lines))

    font: dict[str, Any] = {"va": "center", "size": 8, "in_layout": False}
    for number, row in enumerate(panels):
        left, top = number % columns, number // columns * height
        ax.text(
            left + 0.5, top, style.label(classes[number], 32), ha="center", weight="bold", **font
        )
        # With one unit, a weight against one class shows as a weight for the other.
        strengths, start = row if is_one_unit else np.abs(row), left + 0.96 - _BAR_WIDTH
        chosen = [place for place in largest(strengths, bars) if strengths[place] > 0]
        for line, place in enumerate(chosen, top + 1):
            width = _BAR_WIDTH * strengths[place] / np.abs(row).max()
            ax.barh(line, width, 0.7, start, color=style.FOR if row[place] > 0 else style.AGAINST)
            ax.text(start - 0.02, line, style.label(names[place]), ha="right", **font)
    ax.set(xlim=(0, columns), ylim=(lines * height - 1, -1))
    which = f" of the first {len(panels)} classes" if len(panels) < len(values) else ""
    legend = "" if is_one_unit else ": red for, blue against"
    ax.set_title(f"Strongest features{which}{legend}", size=10)
    ax.set_axis_off()
    return style.finished(ax)


def largest(values: np.ndarray, count: int) -> list[int]:
    """The places of the largest values, from the largest down."""
    return torch.from_numpy(values).topk(min(count, len(values))).indices.tolist()
