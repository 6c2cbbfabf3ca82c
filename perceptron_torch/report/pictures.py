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
from perceptron_torch.report.weights import strongest_features

__all__ = [
    "accuracy_by_depth",
    "confusion_matrix",
    "decision_regions",
    "learning_curves",
    "strongest_features",
    "weight_images",
]

_MOST_NAMED_CLASSES, _MOST_CELLS_A_SIDE, _MOST_IMAGES = 40, 200, 40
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
    default the first of them that was recorded.
    """
    histories = {name: _history_of(source) for name, source in histories.items()}
    recorded = {key for history in histories.values() for epoch in history for key in epoch}
    measure = measure or next((key for key in _MEASURES if key in recorded), "loss")
    if by not in recorded:
        raise ValueError(f"these histories do not record {by!r}; an estimator has only 'epoch'")
    ax = style.axes_or_new(ax)
    lines = []
    for index, (history, colour) in enumerate(
        zip(histories.values(), style.colours(len(histories)), strict=True)
    ):
        points = np.array([(e[by], e[measure]) for e in history if measure in e]).reshape(-1, 2)
        marks: dict[str, Any] = {
            "marker": style.MARKERS[index % 10],
            "markevery": 1 + len(points) // 25,
        }
        lines += ax.plot(*points.T, color=colour, markersize=4, linewidth=1.4, **marks)
    if by == "epoch":
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    elif len(histories) > 1:
        ax.set_xscale("log")
    if measure == "mistakes":
        ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(
        xlabel="epoch" if by == "epoch" else "seconds of training",
        ylabel=_MEASURES.get(measure, measure),
    )
    ax.grid(alpha=0.25)
    if len(histories) > 1:
        ax.legend(
            lines,
            list(map(style.label, histories)),
            prop={"family": style.fonts(), "size": 8},
            loc="lower right",
        )
    return ax


def _history_of(source: Any) -> Sequence[Mapping[str, float]]:
    for attribute, measure in ("mistakes_", "mistakes"), ("loss_curve_", "loss"):
        if hasattr(source, attribute):
            values = enumerate(getattr(source, attribute), 1)
            return [{"epoch": epoch, measure: value} for epoch, value in values]
    return source


def confusion_matrix(counts: Any, classes: Sequence[Any], ax: Axes | None = None) -> Axes:
    """`counts[true, predicted]`, shaded by the share of each true class."""
    counts, count = torch.as_tensor(counts).cpu().numpy(), len(classes)
    ax = style.axes_or_new(ax, (6.4, 5.4) if count <= 12 else (8.4, 7.2))
    group = -(-count // _MOST_CELLS_A_SIDE)  # Else the diagonal would be thinner than a pixel.
    edges = np.arange(0, count, group)
    pooled = np.add.reduceat(np.add.reduceat(counts, edges, 0), edges, 1)
    shares = pooled / np.maximum(pooled.sum(axis=1, keepdims=True), 1)
    extent = (-0.5, count - 0.5, count - 0.5, -0.5)
    image = ax.imshow(shares, "Blues", vmin=0, vmax=1, extent=extent, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, shrink=0.8, label="share of the true class")
    if count > _MOST_NAMED_CLASSES:
        pooling = f", in groups of {group}" if group > 1 else ""
        ax.set(xlabel=f"predicted class number{pooling}", ylabel="true class number")
        return ax

    names = [style.label(name) for name in classes]
    font: dict[str, Any] = {"fontfamily": style.fonts(), "fontsize": 9 if count <= 12 else 7}
    slant: dict[str, Any] = (
        {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        if max(map(len, names)) * count > 40
        else {}
    )
    ax.set_xticks(range(count), names, **font, **slant)
    ax.set_yticks(range(count), names, **font)
    ax.set(xlabel="predicted", ylabel="true")
    size = min(12, 240 / count / max(2, len(str(counts.max()))) * (1 if count <= 12 else 1.8))
    for row, column in zip(*np.nonzero(counts), strict=True) if size >= 4.5 else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        ax.text(
            column,
            row,
            str(counts[row, column]),
            ha="center",
            va="center",
            size=size,
            color=colour,
            in_layout=False,
        )
    return ax


def weight_images(
    weight: Any, shape: Sequence[int], names: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Each unit's weights (units, height × width) as an image, each on its own scale.

    `weight` may also be a layer or a fitted estimator.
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
        ax.imshow(
            values.reshape(height, width),
            "RdBu_r",
            vmin=-limit,
            vmax=limit,
            extent=extent,
            interpolation="nearest",
        )
        ax.text(
            left + 0.5,
            top - 0.03,
            style.label(names[unit], 14),
            ha="center",
            va="bottom",
            size=8,
            fontfamily=style.fonts(),
        )
    ax.set(xlim=(-0.05, 1.1 * columns - 0.05), ylim=((height / width + 0.25) * lines - 0.2, -0.25))
    which = f" of the first {shown} of {len(weight):,} units" if shown < len(weight) else ""
    ax.set_title(f"Weights{which}: red for, blue against", size=10)
    ax.set_axis_off()
    return ax
