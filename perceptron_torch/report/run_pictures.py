"""The pictures that suit a trained model and its data."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from matplotlib.axes import Axes
from torch import Tensor

from perceptron_torch.data.dataset import Dataset
from perceptron_torch.kernels import Rule
from perceptron_torch.kernels.cpu.shuffle import shuffled_orders
from perceptron_torch.layers import MultiLayerPerceptron
from perceptron_torch.learning.margins import automatic_margin
from perceptron_torch.learning.metrics import Quality
from perceptron_torch.output import files
from perceptron_torch.report import pictures, regions, style
from perceptron_torch.training.fitting import Fit
from perceptron_torch.training.run import Run
from perceptron_torch.training.settings import RunSettings


def of_model(fit: Fit, quality: Quality, dataset: Dataset) -> dict[str, Callable[[], Axes]]:
    """Each picture's name, and the function that draws it."""
    layer, about = fit.model.layer, dataset.preprocessing
    classes = about.classes.values
    drawings: dict[str, Callable[[], Axes]] = {}
    if quality.confusion is not None:
        drawings["confusion_matrix"] = partial(
            pictures.confusion_matrix, quality.confusion, classes
        )
    if about.features == 2:
        x, y = _points(dataset)
        drawings["decision_regions"] = partial(
            pictures.decision_regions, layer, x, y, classes, about.feature_names, about.scaling
        )
    if about.image_shape:
        weight = next(layer.parameters())
        names = classes[-len(weight) :]
        if isinstance(layer, MultiLayerPerceptron) and layer.hidden_sizes:
            names = [f"hidden {unit}" for unit in range(len(weight))]
        drawings["weights"] = partial(pictures.weight_images, weight, about.image_shape, names)
    return drawings


def save(run: Run, settings: RunSettings) -> list[str]:
    """Draw into the run's folder. Returns what could not be drawn."""
    history, quality = run.fit.history, run.quality.get("test") or run.quality["train"]
    drawings = of_model(run.fit, quality, run.dataset)
    recorded = {key for epoch in history for key in epoch}
    for measure in [key for key in ("validation_accuracy", "mistakes", "loss") if key in recorded][
        :1
    ]:
        for by in "epoch", "seconds":
            drawings[f"learning_by_{by}"] = partial(
                pictures.learning_curves, {"": history}, by, measure
            )
    for name, draw in drawings.items():
        files.write(run.folder / f"{name}.png", style.png(draw))
    return _animate(run, settings) if settings.animate else []


def _points(dataset: Dataset) -> tuple[Tensor, Tensor]:
    return dataset.train.take(slice(None)).to_dense(), dataset.train.y


def _animate(run: Run, settings: RunSettings) -> list[str]:
    about, model = run.dataset.preprocessing, settings.model
    if model.kind != "perceptron" or about.features != 2 or len(about.classes.values) != 2:
        return ["No animation: it needs the perceptron rule, two features and two classes"]
    (x, y), lr = _points(run.dataset), run.fit.lr or 0.0
    margin = automatic_margin(x, lr) if isinstance(model.margin, str) else model.margin

    def order_of(epoch: int) -> Tensor:
        return (
            shuffled_orders(len(x), settings.seed, epoch) if model.shuffle else torch.arange(len(x))
        )

    with TemporaryDirectory() as folder:
        path = Path(folder, "updates.gif")
        looks = about.classes.values, about.feature_names, about.scaling
        regions.animate_rule(path, x, y, Rule(lr, margin), order_of, len(run.fit.history), *looks)
        files.write(run.folder / path.name, path.read_bytes())
    return []
