"""Decision regions and lines of two features, still and moving."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.animation import FuncAnimation, PillowWriter
from matplotlib.axes import Axes
from torch import Tensor

from perceptron_torch.data.scaling import Scaling
from perceptron_torch.functional import class_indices, decision_line
from perceptron_torch.inputs import rows
from perceptron_torch.layers import MultiLayerPerceptron
from perceptron_torch.learning.replay import Visit
from perceptron_torch.report import style

_MOST_POINTS, _MOST_IN_LEGEND, _GRID = 3000, 30, 320
MOST_FRAMES = 100


@torch.no_grad()
def decision_regions(
    layer: Any,
    x: Any,
    y: Any,
    classes: Sequence[Any] | None = None,
    names: Sequence[str] = ("x1", "x2"),
    scaling: Scaling | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The points `x` (rows, 2) on the regions that a layer or fitted estimator gives each class.

    With `classes`, `y` holds indices into it. Without, `y` holds the labels, which in sorted order
    are the layer's classes. With the `scaling` that made `x`, the axes show the original units.
    """
    ax, scaling = style.axes_or_new(ax, (6.8, 4.8)), scaling or Scaling.none(2)
    y = np.asarray(y.cpu() if isinstance(y, Tensor) else y).ravel()
    if hasattr(layer, "classes_") and classes is None:
        if not np.isin(y, layer.classes_).all():
            raise ValueError(f"y has labels that are not among the classes {layer.classes_}")
        classes, y = layer.classes_.tolist(), np.searchsorted(layer.classes_, y)
    layer = getattr(layer, "layer_", layer)
    count = max(2, layer.out_features)
    if classes is None:
        found, indices = np.unique(y, return_inverse=True)
        if len(found) != count and not np.isin(found, range(count)).all():
            raise ValueError(
                f"y has {len(found)} labels, but the layer {count} classes; pass classes"
            )
        classes, y = (found.tolist(), indices) if len(found) == count else (range(count), y)
    colours = np.array(style.colours(count))
    _scatter(ax, x, y, classes, names, scaling)

    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    grid = torch.cartesian_prod(
        *(
            torch.linspace(a, b, _GRID, dtype=torch.float64)
            for a, b in [(left, right), (bottom, top)]
        )
    )
    like = next(layer.parameters())
    picks = torch.cat(
        [
            class_indices(layer.scores(part.to(like.device))).cpu()
            for part in scaling.apply(grid).split(4096)
        ]
    )
    regions = picks.view(_GRID, _GRID).T.numpy()
    tints = 1 - 0.25 * (1 - colours[regions])
    if count > 2:  # Neighbours may have similar colours, so outline them.
        tints[1:, 1:][
            (regions[1:, 1:] != regions[:-1, 1:]) | (regions[1:, 1:] != regions[1:, :-1])
        ] = 0.55
    ax.imshow(tints, origin="lower", extent=(left, right, bottom, top), aspect="auto", zorder=0)
    if layer.out_features == 1 and not isinstance(layer, MultiLayerPerceptron):
        _, equation = _draw_line(ax, layer.weight, layer.bias, names, scaling)
        ax.set_title(equation, size=10, fontfamily=style.fonts())
    return ax


def animate_updates(
    path: str | Path,
    x: Tensor,
    y: Tensor,
    updates: Sequence[Visit],
    classes: Sequence[Any] = (-1, 1),
    names: Sequence[str] = ("x1", "x2"),
    scaling: Scaling | None = None,
) -> None:
    """A GIF of one unit's line after each update, with the side where it outputs +1 shaded."""
    ax, scaling = style.axes_or_new(None, (6.8, 4.8)), scaling or Scaling.none(2)
    _scatter(ax, x, (y > 0).long().numpy(), classes, names, scaling)
    corners = torch.cartesian_prod(torch.tensor(ax.get_ylim()), torch.tensor(ax.get_xlim())).flip(1)
    drawn: list[Any] = []

    def draw(number: int) -> list[Any]:
        number = min(number, len(updates) - 1)  # The last frame is held.
        visit = updates[number]
        while drawn:
            drawn.pop().remove()
        weight, bias = torch.tensor([visit.weights]), torch.tensor(visit.bias)
        line, equation = _draw_line(ax, weight, bias, names, scaling)
        point = (x[visit.row] * scaling.scale + scaling.center).tolist()
        ring = ax.scatter(point[0], point[1], s=160, facecolors="none", edgecolors="black")
        drawn.extend([*line, ring])
        scores = (scaling.apply(corners) @ weight[0] + bias).view(2, 2).numpy()
        if scores.max() > 0:  # Scores are linear, so the four corners give the exact region.
            shade: dict[str, Any] = {"colors": [style.colours(2)[1]], "alpha": 0.2, "zorder": 0}
            levels = [0, 2 * scores.max()]
            drawn.append(ax.contourf(ax.get_xlim(), ax.get_ylim(), scores, levels, **shade))
        positive = style.label(classes[1], 16)
        title = f"update {number + 1}, epoch {visit.epoch}; shaded: predicts {positive}\n{equation}"
        ax.set_title(title, size=10, fontfamily=style.fonts())
        return drawn

    figure: Any = ax.figure
    draw(0)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # Or the axes would shift with each title.
    FuncAnimation(figure, draw, len(updates) + 4).save(path, PillowWriter(fps=3), dpi=80)


def _scatter(
    ax: Axes, x: Any, y: np.ndarray, classes: Sequence[Any], names: Sequence[str], scaling: Scaling
) -> None:
    x = rows.as_rows(x).to_dense().cpu()
    if x.dim() != 2 or x.shape[1] != 2:
        raise ValueError(f"regions need rows of two features, not shape {tuple(x.shape)}")
    shown = np.random.default_rng(0).choice(len(x), min(len(x), _MOST_POINTS), replace=False)
    (across, up), y = (x[shown] * scaling.scale + scaling.center).numpy().T, y[shown]
    colours, size = style.colours(len(classes)), float(np.clip(6000 / len(y), 6, 50))
    if len(classes) > _MOST_IN_LEGEND:
        ax.scatter(across, up, s=size, c=np.array(colours)[y], linewidths=0)
    else:
        edge: dict[str, Any] = {"edgecolors": "white", "linewidths": 0.3}
        handles = [
            ax.scatter(
                across[y == index],
                up[y == index],
                s=size,
                color=colour,
                marker=style.MARKERS[index % 10],
                **edge,
            )
            for index, colour in enumerate(colours)
        ]
        font = {"family": style.fonts(), "size": 8 if len(classes) <= 12 else 6}
        ax.legend(
            handles,
            list(map(style.label, classes)),
            prop=font,
            loc="upper left",
            bbox_to_anchor=(1, 1),
            markerscale=(30 / size) ** 0.5,
            frameon=False,
        )
    ax.margins(0.08)
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())  # A far-off line must not stretch them.
    ax.set_xlabel(style.label(names[0], 40), fontfamily=style.fonts())
    ax.set_ylabel(style.label(names[1], 40), fontfamily=style.fonts())


def _draw_line(
    ax: Axes, weight: Tensor, bias: Tensor | None, names: Sequence[str], scaling: Scaling
) -> tuple[list[Any], str]:
    """The line in the original units, and its equation."""
    weight = weight.detach().cpu().double()[0] / scaling.scale
    offset = (0.0 if bias is None else bias.item()) - float(weight @ scaling.center)
    if not weight.any():
        return [], "both weights are zero: no line"
    slope, intercept = decision_line(weight, offset)
    first, second = (style.label(name, 20) for name in names)
    if slope == np.inf:
        return [ax.axvline(intercept, color="black", linewidth=1.3)], f"{first} = {intercept:.4g}"
    ends = np.array(ax.get_xlim())
    line = ax.plot(ends, slope * ends + intercept, color="black", linewidth=1.3)
    return (
        line,
        f"{second} = {slope:.4g} · {first} {'−' if intercept < 0 else '+'} {abs(intercept):.4g}",
    )
