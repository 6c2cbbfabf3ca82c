"""New layers, and the weights that training starts from."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs.limits import require_model_size
from perceptron_torch.layers import Layer, MultiLayerPerceptron, Perceptron, SigmoidPerceptron
from perceptron_torch.learning.settings import NetworkSettings


def new_layer(
    kind: str, features: int, units: int, shape: NetworkSettings, seed: int, bias: bool = True
) -> Layer:
    """`kind` is "perceptron", "sigmoid" or "mlp". The caller's random numbers are left alone."""
    hidden = shape.hidden_sizes if kind == "mlp" else ()
    hidden = (hidden,) if isinstance(hidden, int) else tuple(hidden)
    require_model_size(units, features, hidden)
    if kind == "perceptron":
        return Perceptron(features, units, bias)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if kind == "mlp":
            layer: Layer = MultiLayerPerceptron(features, hidden, units, shape.activation, bias)
        else:
            layer = SigmoidPerceptron(features, units, bias)
    return layer


def is_deep(layer: Layer) -> bool:
    return isinstance(layer, MultiLayerPerceptron) and bool(layer.hidden_sizes)


@torch.no_grad()
def prepare_for_sgd(layer: Layer, log_odds: np.ndarray | None = None) -> None:
    """Start each unit at these `log_odds`, or each of K classes at its share, 1/K.

    From 1/2, the rush of all outputs towards -1 saturates them, and a saturated sigmoid has no
    gradient to come back by. Random weights would only add noise that training has to undo, so
    only a network with hidden units, which must differ, keeps them.
    """
    parameters = list(layer.parameters())
    if not is_deep(layer):
        parameters[0].zero_()
    if parameters[-1].dim() == 1 and log_odds is not None:
        parameters[-1].copy_(torch.from_numpy(log_odds))
    elif parameters[-1].dim() == 1:
        parameters[-1].fill_(-math.log(max(1, layer.out_features - 1)))


@torch.no_grad()
def set_parameters(layer: Layer, parameters: Sequence[Tensor]) -> None:
    for parameter, value in zip(layer.parameters(), parameters, strict=True):
        parameter.copy_(value)
