"""The picture of a probing study."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from perceptron_torch.report import style

_REFERENCES: dict[str, Any] = {
    "control_accuracy": ("control", "--"),
    "baseline": ("most frequent class", ":"),
}


def accuracy_by_depth(
    accuracies: Mapping[str, float], ax: Axes | None = None, label: str | None = None
) -> Axes:
    """Draw what `probe_layers` returned, or any dict of accuracies by layer, and return the Axes.

    Each label set and test loader gets a line with its 95% interval, baseline and control.
    To compare studies, draw them on one `ax`, each with a `label`.

    >>> ax = accuracy_by_depth({"h.0": 0.8, "h.1": 0.9}, label="trained")
    >>> ax = accuracy_by_depth({"h.0": 0.7, "h.1": 0.6}, ax, label="untrained")
    """
    ax = style.axes_or_new(ax, (max(7.2, min(16, 0.25 * len(accuracies))), 3.8))
    plain = [{"layer": layer, "accuracy": value} for layer, value in accuracies.items()]
    records = getattr(accuracies, "records", plain)
    varying = [key for key in ("labels", "test") if len({r.get(key) for r in records}) > 1]
    series: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for record in records:
        parts = [label, *(record[key] for key in varying)]
        series[", ".join(style.label(part) for part in parts if part is not None)].append(record)

    for name, points in series.items():
        index = sum(line.get_gid() == "accuracy" for line in ax.lines)
        colour, marker = style.colours(10)[index % 10], style.MARKERS[index % 10]
        # Matplotlib gives each name a place, so that studies on one axis line up.
        layers = [style.label(point["layer"], 200) for point in points]
        columns = {key: [point[key] for point in points] for key in points[0]}
        name = name or (f"probe {index + 1}" if index else "probe")
        ax.plot(
            layers, columns["accuracy"], color=colour, marker=marker, label=name, gid="accuracy"
        )
        if "low" in columns:
            ax.fill_between(layers, columns["low"], columns["high"], color=colour, alpha=0.2, lw=0)
        for key, (_, dashes) in _REFERENCES.items():
            if key in columns:
                ax.plot(layers, columns[key], dashes, color=colour, lw=1.2, gid=key)

    drawn = {line.get_gid() for line in ax.lines}
    handles = [line for line in ax.lines if line.get_gid() == "accuracy"] + [
        Line2D([], [], color="grey", linestyle=dashes, label=name)
        for key, (name, dashes) in _REFERENCES.items()
        if key in drawn
    ]
    font = {"family": style.fonts(), "size": 9}
    ax.legend(handles=handles, prop=font, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for tick in ax.get_xticklabels():
        tick.set(rotation=45, ha="right", rotation_mode="anchor", fontproperties=font)
    interval = " (95% interval)" if ax.collections else ""
    ax.set(xlabel="layer", ylabel=f"accuracy of a linear probe{interval}")
    ax.grid(True, alpha=0.25)
    return ax
