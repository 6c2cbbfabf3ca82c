"""SGD's step sizes and step counts, where the user gives none."""

import math

from perceptron_torch.layers import Layer, MultiLayerPerceptron
from perceptron_torch.learning.starts import is_deep

_FEWEST_STEPS, _ROWS_THAT_SUFFICE = 400, 3_000_000
_WARM_UP = 0.2
# One long step can saturate a network's outputs for good, most of all with many classes.
_MLP_GRADIENT_LIMIT = 0.3
_MLP_LR = {"relu": 0.2, "sigmoid": 0.3}  # A sigmoid passes on less of the gradient.
_LINEAR_STEP, _HIGHEST_LINEAR_LR = 0.12, 0.2


def automatic_epochs(layer: Layer, count: int, batch_size: int) -> int:
    """Small data needs more epochs to make up enough steps, and large data needs fewer."""
    usual = 12 if is_deep(layer) else 20
    for_steps = math.ceil(_FEWEST_STEPS / math.ceil(count / batch_size))
    return max(for_steps, 3, min(usual, math.ceil(_ROWS_THAT_SUFFICE / count)))


def automatic_lr(layer: Layer, row_length: float, step_rows: int) -> float:
    """`row_length` is a typical row's ‖x‖², and `step_rows` are the rows in a step."""
    if isinstance(layer, MultiLayerPerceptron) and is_deep(layer):
        # Hundreds of output units have a longer way to go together, so their steps are longer.
        reach = max(1.0, layer.out_features / 100) ** 0.3
        return _MLP_LR[layer.activation] * reach * _boost(layer)
    # The loss is a mean, so this lets each row move its own score by a fixed share.
    return min(_HIGHEST_LINEAR_LR, _LINEAR_STEP * step_rows / (1 + row_length))


def automatic_gradient_limit(layer: Layer, is_lr_automatic: bool) -> float | None:
    if not is_deep(layer):
        return None
    return _MLP_GRADIENT_LIMIT / (_boost(layer) if is_lr_automatic else 1)


def _boost(layer: Layer) -> float:
    """An output that starts at 1/K has a gradient of about 1/K, so with many classes the rate is
    raised. The gradient limit is lowered as much, which leaves the longest step as it was."""
    return max(1.0, layer.out_features / 25)


def one_cycle(lr: float, progress: float) -> float:
    """The rate at `progress` from 0 to 1: a straight rise, then a cosine fall.

    Being a function of the position alone, it needs no state to resume.
    """
    if progress < _WARM_UP:
        return lr * (0.04 + 0.96 * progress / _WARM_UP)
    fall = min(1, (progress - _WARM_UP) / (1 - _WARM_UP))
    return lr * (1 + math.cos(math.pi * fall)) / 2
