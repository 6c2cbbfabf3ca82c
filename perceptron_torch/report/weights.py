"""What a model without hidden layers learned: its weights, by feature and class."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from perceptron_torch.data.splitting import Split
from perceptron_torch.learning.starts import is_deep
from perceptron_torch.report import style
from perceptron_torch.saved.model import Model

_MOST_LINES, _FEWEST_LINES_A_CLASS = 100_000, 20
_MOST_PANELS = 80
_BAR_WIDTH = 0.36  # Of a panel; the names take the rest.


def has_named_weights(model: Model) -> bool:
    return not is_deep(model.layer)


def csv_lines(model: Model, train: Split) -> Iterator[Sequence[Any]]:
    """The lines of weights.csv: for each unit its bias, then its features, strongest first.

    `weight` is for the feature as the file has it, and `effect` is what a usual change in that
    feature adds to the score.
    """
    about = model.preprocessing
    weight, *bias = (tensor.detach().double().numpy() for tensor in model.layer.parameters())
    raw, effects = weight / about.scaling.scale.numpy(), weight * _usual_changes(model, train)
    most, names = max(_FEWEST_LINES_A_CLASS, _MOST_LINES // len(weight)), about.feature_names
    yield "class", "feature", "weight", "effect"
    for unit, label in enumerate(about.classes.values[-len(weight) :]):
        offset = (bias[0][unit] if bias else 0.0) - raw[unit] @ about.scaling.center.numpy()
        yield label, "(bias)", *_rounded(offset, 0)
        for place in _largest(np.abs(effects[unit]), most):
            yield label, names[place], *_rounded(raw[unit, place], effects[unit, place])


def picture(model: Model, train: Split) -> Axes:
    """Pieces of words are left out, as they say little to a reader."""
    about = model.preprocessing
    effects = style.first_weight(model.layer) * _usual_changes(model, train)
    shown = [place for place, kind in enumerate(about.feature_kinds) if kind != "piece"]
    shown, names = shown or list(range(about.features)), about.feature_names
    names = [names[place] for place in shown]
    if len({name.partition(": ")[0] for name in names}) == 1:  # All are words of one column.
        names = [name.partition(": ")[2] or name for name in names]
    return strongest_features(effects[:, shown], names, about.classes.values)


def _usual_changes(model: Model, train: Split) -> np.ndarray:
    """Each feature's deviation, as the layer takes it; for a word, its mean size where it occurs.

    By their weights alone, rare categories and words like "the" would look the strongest.
    """
    features = model.preprocessing.features
    sums, squares, counts = np.zeros((3, features))
    for x in train.slabs():
        if x.is_sparse_csr:
            places, values = x.col_indices().numpy(), x.values().numpy()
            sums += np.bincount(places, values, features)
            squares += np.bincount(places, values**2, features)
            counts += np.bincount(places, minlength=features)
        else:
            sums += x.sum(dim=0, dtype=torch.float64).numpy()
            squares += x.double().square_().sum(dim=0).numpy()
    deviations = np.sqrt((squares / len(train) - (sums / len(train)) ** 2).clip(min=0))
    if not counts.any():
        return deviations
    is_term = np.isin(model.preprocessing.feature_kinds, ["word", "piece"])
    return np.where(is_term, sums / counts.clip(min=1), deviations)


def strongest_features(
    weight: Any,
    names: Sequence[Any] | None = None,
    classes: Sequence[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """For each class, the features that weigh most: red for it, blue against.

    `weight` is (units, features), or a fitted estimator. Sizes compare only where the features
    have like scales.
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

    font: dict[str, Any] = {"fontfamily": style.fonts(), "size": 8, "in_layout": False}
    boxes, colours = [], []
    for number, row in enumerate(panels):
        left, top = number % columns, number // columns * height
        title = style.label(classes[number], 32)
        ax.text(left + 0.5, top, title, ha="center", va="center", weight="bold", **font)
        # With one unit, a weight against one class shows as a weight for the other.
        strengths = row if is_one_unit else np.abs(row)
        chosen = [place for place in _largest(strengths, bars) if strengths[place] > 0]
        longest, start = np.abs(values if is_one_unit else row).max(), left + 0.96 - _BAR_WIDTH
        for line, place in enumerate(chosen, top + 1):
            end = start + _BAR_WIDTH * strengths[place] / longest
            boxes.append(
                [(start, line - 0.35), (end, line - 0.35), (end, line + 0.35), (start, line + 0.35)]
            )
            colours.append(style.FOR if row[place] > 0 else style.AGAINST)
            ax.text(start - 0.02, line, style.label(names[place]), ha="right", va="center", **font)
    ax.add_collection(PolyCollection(boxes, facecolors=colours))
    ax.set(xlim=(0, columns), ylim=(lines * height - 1, -1))
    which = f" of the first {len(panels)} classes" if len(panels) < len(values) else ""
    legend = "" if is_one_unit else ": red for, blue against"
    ax.set_title(f"Strongest features{which}{legend}", size=10)
    ax.set_axis_off()
    return ax


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    places = np.argpartition(-values, min(count, len(values)) - 1)[:count]
    return places[np.lexsort((places, -values[places]))]


def _rounded(*values: float) -> list[float]:
    return [float(f"{value:.7g}") for value in values]
