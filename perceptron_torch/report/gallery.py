"""Which pictures suit a trained model and its data."""

from collections.abc import Callable
from functools import partial

from matplotlib.axes import Axes

from perceptron_torch.data.dataset import Dataset
from perceptron_torch.learning.starts import is_deep
from perceptron_torch.metrics import Quality
from perceptron_torch.report import pictures, weights
from perceptron_torch.training.one_model import TrainedModel


def drawings_for(
    trained: TrainedModel, quality: Quality, dataset: Dataset
) -> dict[str, Callable[[], Axes]]:
    """Each picture's name, and the function that draws it."""
    layer, about = trained.model.layer, dataset.preprocessing
    classes = about.classes.values
    drawings: dict[str, Callable[[], Axes]] = {}
    if quality.confusion is not None:
        drawings["confusion_matrix"] = partial(
            pictures.confusion_matrix, quality.confusion, classes
        )
    if about.features == 2:
        x, y = dataset.train.take(slice(None)).to_dense(), dataset.train.y
        drawings["decision_regions"] = partial(
            pictures.decision_regions, layer, x, y, classes, about.feature_names, about.scaling
        )
    if about.image_shape:
        weight = next(layer.parameters())
        names = classes[-len(weight) :]
        if is_deep(layer):
            names = [f"hidden {unit}" for unit in range(len(weight))]
        drawings["weights"] = partial(pictures.weight_images, weight, about.image_shape, names)
    elif weights.has_named_weights(trained.model):
        drawings["strongest_features"] = partial(weights.picture, trained.model, dataset.train)
    return drawings
