"""Decision regions and lines of two features, still and moving."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from PIL import Image

from perceptron_torch.functional import class_indices
from perceptron_torch.inputs import rows
from perceptron_torch.layers import Layer, Perceptron, SigmoidPerceptron
from perceptron_torch.report import style
from perceptron_torch.tracing import Visit

_MOST_POINTS, _MOST_IN_LEGEND, _GRID, _SIZE = 3000, 30, 320, (6.8, 5.0)
_FARTHEST_LINE = 3  # In diagonals of the points' box. To show one farther off would squash them.
_LINE_COLOURS, _LINE_STYLES = ["black", style.FOR, "#117733", "#332288"], ["-", "--", "-.", ":"]


@torch.no_grad()
def decision_regions(
    layer: Any,
    x: Any,
    y: Any,
    classes: Sequence[Any] | None = None,
    names: Sequence[str] = ("x1", "x2"),
    ax: Axes | None = None,
    label: str | None = None,
) -> Axes:
    """The points on the regions that a model gives each class, with one unit's equation.

    Args:
        layer: A layer, or a fitted estimator or pipeline.
        x: (rows, 2).
        y: The rows' labels, or with `classes`, indices into it.
        names: The two features' names.
        ax: On axes that already have regions, only this model's boundary is added.
        label: The model's name, for when axes have several.

    Example:
        ax = decision_regions(straight, x, y, label="straight")
        decision_regions(curved, x, y, ax=ax, label="curved")
    """
    ax, points = style.axes_or_new(ax, _SIZE), rows.as_rows(x).to_dense().cpu().double().numpy()
    if points.ndim != 2 or points.shape[1] != 2:
        raise ValueError(f"regions need rows of two features, not shape {points.shape}")
    is_first, line = not ax.images, _line_of(layer)
    if is_first:
        classes, indices = _class_indices(layer, y, classes)
        _keep_in_view(ax, line, points)
        _scatter(ax, points, indices, classes, names)
    across, up = (np.linspace(*limits, _GRID) for limits in (ax.get_xlim(), ax.get_ylim()))
    grid = np.dstack(np.meshgrid(across, up))
    regions = _predicted(layer, grid.reshape(-1, 2), x).reshape(_GRID, _GRID)
    if classes is not None and is_first:
        tints = 0.75 + 0.25 * np.array(style.colours(len(classes)))[regions]
        extent = (*ax.get_xlim(), *ax.get_ylim())
        ax.imshow(tints, origin="lower", extent=extent, aspect="auto", zorder=0)

    number = len(ax.lines)
    look: dict[str, Any] = {"color": _LINE_COLOURS[number % 4], "linewidth": 1.2}
    if line is None:
        is_edge = (regions[1:, 1:] != regions[:-1, 1:]) | (regions[1:, 1:] != regions[1:, :-1])
        ax.plot(*grid[1:, 1:][is_edge].T, "s", markersize=1, markeredgewidth=0, zorder=0.5, **look)
        equation = "" if is_edge.any() else "no boundary in view"
    elif line[0] == np.inf:
        ax.axvline(line[1], linestyle=_LINE_STYLES[number % 4], **look)
        equation = f"{style.label(names[0])} = {line[1]:.4g}"
    else:
        ax.plot(across, line[0] * across + line[1], _LINE_STYLES[number % 4], **look)
        offset = f"{'−' if line[1] < 0 else '+'} {abs(line[1]):.4g}"
        equation = f"{style.label(names[1])} = {line[0]:.4g} · {style.label(names[0])} {offset}"
    name = style.label(label or f"model {number + 1}", 40)
    ax.lines[-1].set_label(f"{name}: {equation}" if equation else name)
    ax.set_title(equation if is_first else "", size=10)
    if number == 1 and (of_classes := ax.get_legend()):  # Or the next legend would replace it.
        ax.add_artist(of_classes).set_clip_on(False)
    if number:
        below: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.12)}
        labels = [str(each.get_label()) for each in ax.lines]
        ax.legend(ax.lines, labels, markerscale=6, frameon=False, **below)
    return style.finished(ax)


def animate_updates(
    units: Sequence[Layer], updates: Sequence[Visit], x: Any, y: Any, **looks: Any
) -> bytes:
    """A GIF of one unit at the start, and then before and after each update.

    `units` has the first weights, and those after each update. `looks` are `decision_regions`'s.
    """
    ax = style.axes_or_new(None, _SIZE)
    figure: Any = ax.figure

    def frame(number: int) -> Image.Image:
        ax.clear()
        for unit in units:  # Every frame has the same view.
            _keep_in_view(ax, _line_of(unit), x.numpy())
        decision_regions(units[number], x, y, ax=ax, label="after", **looks)
        title = f"at the start: {ax.get_title()}"
        if number:
            visit = updates[number - 1]
            decision_regions(units[number - 1], x, y, ax=ax, label="before", **looks)
            ax.scatter(x[visit.row, 0], x[visit.row, 1], 160, facecolors="none", edgecolors="black")
            title = f"update {number}, in epoch {visit.epoch}, for the ringed row"
        ax.set_title(title, size=10, fontfamily=style.fonts())
        return Image.open(io.BytesIO(style.png(ax, dpi=80))).convert("RGB")

    frame(1)
    figure.set_layout_engine("none")  # Or the axes would shift with each legend.
    first, *others = map(frame, range(len(units)))
    milliseconds, gif = [1500, *[500] * (len(others) - 1), 2500], io.BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=others, duration=milliseconds, loop=0)
    return gif.getvalue()


def _class_indices(model: Any, y: Any, classes: Any) -> tuple[Sequence[Any], np.ndarray]:
    """The classes, and each row's index among them."""
    y = np.asarray(y.cpu() if torch.is_tensor(y) else y).ravel()
    if classes is not None:
        return classes, y
    known = model.classes_ if hasattr(model, "classes_") else np.unique(y)
    if not hasattr(model, "classes_") and len(known) != max(2, model.out_features):
        known = np.arange(max(2, model.out_features))
    if not np.isin(y, known).all():
        raise ValueError(f"y has labels that are not among the classes {known}; pass classes")
    return known.tolist(), np.searchsorted(known, y)


def _predicted(model: Any, grid: np.ndarray, x: Any) -> np.ndarray:
    """Class indices. An estimator gets the grid in the form of `x`, which may be a data frame."""
    if hasattr(model, "classes_"):
        given = type(x)(grid, columns=x.columns) if hasattr(x, "iloc") else grid
        return np.searchsorted(model.classes_, model.predict(given))
    parts = torch.from_numpy(grid).to(next(model.parameters())).split(4096)
    return torch.cat([class_indices(model.scores(part)) for part in parts]).cpu().numpy()


def _line_of(model: Any) -> tuple[float, float] | None:
    """(slope, intercept), if the boundary is one straight line."""
    layer = getattr(model, "layer_", model)
    is_unit = isinstance(layer, Perceptron | SigmoidPerceptron) and layer.out_features == 1
    return layer.decision_line() if is_unit and layer.weight.any() else None


def _keep_in_view(ax: Axes, line: tuple[float, float] | None, points: np.ndarray) -> None:
    """Widen the view until the line's part nearest to the points is well inside it."""
    if line is not None:
        normal = np.array([1.0, 0.0] if line[0] == np.inf else [-line[0], 1.0])
        centre = (points.min(axis=0) + points.max(axis=0)) / 2
        way = normal * (line[1] - normal @ centre) / (normal @ normal)
        if np.hypot(*way) < _FARTHEST_LINE * np.hypot(*np.ptp(points, axis=0)):
            ax.update_datalim([centre + 1.25 * way])


def _scatter(
    ax: Axes, points: np.ndarray, y: np.ndarray, classes: Sequence[Any], names: Sequence[str]
) -> None:
    shown = np.random.default_rng(0).choice(len(y), min(len(y), _MOST_POINTS), replace=False)
    (across, up), y = points[shown].T, y[shown]
    colours, size = style.colours(len(classes)), float(np.clip(6000 / len(y), 6, 50))
    look: dict[str, Any] = {"s": size, "edgecolors": "white", "linewidths": 0.3}
    if len(classes) > _MOST_IN_LEGEND:
        ax.scatter(across, up, c=np.array(colours)[y], **look)
    else:
        handles = [
            ax.scatter(across[y == k], up[y == k], color=c, marker=style.MARKERS[k % 10], **look)
            for k, c in enumerate(colours)
        ]
        beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
        labels, font = list(map(style.label, classes)), 8 if len(classes) <= 12 else 6
        ax.legend(handles, labels, fontsize=font, markerscale=(30 / size) ** 0.5, **beside)
    ax.margins(0.08)
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())  # The lines' ends must not stretch them.
    ax.set(xlabel=style.label(names[0], 40), ylabel=style.label(names[1], 40))
