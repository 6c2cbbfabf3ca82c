"""A trained model's pictures and tables, in the terms of its data file."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from perceptron_torch.data.dataset import Dataset
from perceptron_torch.layers import Layer
from perceptron_torch.learning.scaling import Part, measure
from perceptron_torch.learning.starts import is_deep, set_parameters
from perceptron_torch.metrics import Quality
from perceptron_torch.output import files, text
from perceptron_torch.report import pictures, regions, style
from perceptron_torch.saved.model import Model
from perceptron_torch.tracing import Trace, most_visits, replay
from perceptron_torch.training.recorded_run import RecordedRun

_MOST_VISITS_PRINTED, _MOST_COLUMNS_PRINTED, _MOST_FRAMES = 40, 20, 100
_MOST_WEIGHTS_LISTED, _FEWEST_WEIGHTS_A_CLASS = 100_000, 20


def save(run: RecordedRun) -> None:
    """The pictures and weights.csv of a run of the train command."""
    model, history, first = run.trained.model, run.trained.history, run.job.settings.initial_weights
    start = None if first is None else np.atleast_2d(first)
    quality = run.quality.get("test") or run.quality["train"]
    for name, ax in drawings(model, quality, run.dataset, start):
        files.write(run.folder / f"{name}.png", style.png(ax))
    if run.trained.lr is not None:
        curve = pictures.learning_curves({"": history})
        files.write(run.folder / "learning_by_epoch.png", style.png(curve))
    if not is_deep(model.layer):
        files.write_csv(run.folder / "weights.csv", _weight_lines(model, run.dataset))


def drawings(
    model: Model, quality: Quality, dataset: Dataset, start: np.ndarray | None = None
) -> Iterator[tuple[str, Axes]]:
    """The pictures that suit this model, by name. `start` is like `model.initial_weights`."""
    about, weight = model.preprocessing, style.first_weight(model.layer)
    classes = about.classes.values
    if quality.confusion is not None:
        yield "confusion_matrix", pictures.confusion_matrix(quality.confusion, classes)
    if about.features == 2 and not about.is_multi_label:
        points = _points(dataset)
        ax = regions.decision_regions(_in_file_units(model), label="after training", **points)
        if start is not None:
            before = _in_file_units(
                model, [torch.tensor(start[:, :-1]), torch.tensor(start[:, -1])]
            )
            regions.decision_regions(before, ax=ax, label="before", **points)
        yield "decision_regions", ax
    if about.image_shape:
        hidden = [f"hidden {unit}" for unit in range(len(weight))]
        units = hidden if is_deep(model.layer) else classes[-len(weight) :]
        yield "weights", pictures.weight_images(weight, about.image_shape, units)
        return
    # Pieces of words, and numbers without a name, say nothing to a reader.
    shown = ~np.isin(about.feature_kinds, ["piece"] if about.has_header else ["piece", "number"])
    if shown.any() and not is_deep(model.layer):
        names = np.array(about.feature_names, object)[shown].tolist()
        if len({name.partition(": ")[0] for name in names}) == 1:  # All are words of one column.
            names = [name.partition(": ")[2] or name for name in names]
        effects = weight[:, shown] * _usual_changes(dataset)[shown].astype(weight.dtype)
        yield "strongest_features", pictures.strongest_features(effects, names, classes)


def save_trace(run: RecordedRun) -> str:
    """Writes updates.csv, and returns its beginning as a table."""
    layer, file_rows = run.trained.model.layer, run.dataset.train.source_rows.tolist()
    limit = most_visits(layer.in_features, layer.out_features)
    visits = islice(replay(*run.job.rule_from_start(len(run.trained.history))), limit)
    found = Trace(replace(visit, row=file_rows[visit.row]) for visit in visits)
    files.write_records(run.folder / "updates.csv", [visit.columns() for visit in found])
    note = f"updates.csv has {'the first ' * (len(found) == limit)}{len(found):,} visit(s)"
    cells = Trace(found[:_MOST_VISITS_PRINTED]).cells()
    return f"\n{text.table(cells)}\n\n{note}" if len(cells[0]) <= _MOST_COLUMNS_PRINTED else note


def save_animation(run: RecordedRun) -> str:
    """Writes updates.gif, and returns what there is to tell the user."""
    model, is_in_memory = run.trained.model, run.dataset.train.pending is None
    is_one_unit = (model.layer.in_features, model.layer.out_features) == (2, 1)
    if not (model.kind == "perceptron" and run.trained.lr and is_one_unit and is_in_memory):
        return "No animation: it needs the perceptron rule, two features and two classes"
    weights, rule, epochs = run.job.rule_from_start(len(run.trained.history))

    def unit_now() -> Layer:
        standardizer, last = rule.standardizer, weights.last()
        return _in_file_units(model, standardizer.to_raw(last) if standardizer else last)

    units, updates = [unit_now()], []
    for visit in islice(replay(weights, rule, epochs, only_updates=True), _MOST_FRAMES):
        units.append(unit_now())
        updates.append(visit)
    if not updates:
        return "No animation: the rule made no update"
    gif = regions.animate_updates(units, updates, **_points(run.dataset))
    files.write(run.folder / "updates.gif", gif)
    which = "the first " if len(updates) == _MOST_FRAMES else ""
    return f"updates.gif shows {which}{len(updates)} update(s)"


def _points(dataset: Dataset) -> dict[str, Any]:
    """The training rows as the file has them, as arguments of `decision_regions`."""
    about, train = dataset.preprocessing, dataset.train
    x = train.take(slice(None)).to_dense() * about.scaling.scale + about.scaling.center
    return {"x": x, "y": train.y, "classes": about.classes.values, "names": about.feature_names}


def _in_file_units(model: Model, parameters: Sequence[Tensor] = ()) -> Layer:
    """A copy of the layer, with these parameters if given, that takes rows as the file has them."""
    layer, scaling = copy.deepcopy(model.layer).double(), model.preprocessing.scaling
    set_parameters(layer, scaling.to_raw(parameters or list(layer.parameters())))
    return layer


def _weight_lines(model: Model, dataset: Dataset) -> Iterator[Sequence[Any]]:
    """For each unit its bias, then its features, strongest first.

    `weight` is for the feature as the file has it, and `effect` is what a usual change in that
    feature adds to the score.
    """
    about, names = model.preprocessing, model.preprocessing.feature_names
    (weight, bias), changes = model.layer.parameters(), _usual_changes(dataset)
    most = max(_FEWEST_WEIGHTS_A_CLASS, _MOST_WEIGHTS_LISTED // len(weight))
    yield "class", "feature", "weight", "effect"
    for unit, label in enumerate(about.classes.values[-len(weight) :]):
        raw, raw_bias = (t.numpy() for t in about.scaling.to_raw([weight[[unit]], bias[[unit]]]))
        effects = weight[unit].detach().numpy() * changes
        yield label, "(bias)", float(f"{raw_bias[0]:.7g}"), 0.0
        for place in pictures.largest(np.abs(effects), most):
            numbers = raw[0, place], effects[place]
            yield label, names[place], *(float(f"{number:.7g}") for number in numbers)


def _usual_changes(dataset: Dataset) -> np.ndarray:
    """Each feature's deviation, as the layer takes it; for a word, its usual size where it occurs.

    By their weights alone, rare categories and words like "the" would look the strongest.
    """
    moments = measure(lambda: map(Part, dataset.train.slabs()))
    is_term = np.isin(dataset.preprocessing.feature_kinds, ["word", "piece"])
    return np.where(is_term, moments.spread, moments.deviation)
