"""SGD's step sizes and step counts, where the user gives none."""

import math
from typing import NamedTuple

from perceptron_torch.layers import Layer, MultiLayerPerceptron
from perceptron_torch.learning.starts import is_deep

FEWEST_STEPS, _ROWS_THAT_SUFFICE = 400, 3_000_000
_WARM_UP = 0.2
# One long step can saturate a network's outputs for good, most of all with many classes.
MLP_GRADIENT_LIMIT = 0.3
_MLP_LR = {"relu": 0.2, "sigmoid": 0.3}  # A sigmoid passes on less of the gradient.
_LINEAR_STEP, _LINEAR_LIMIT, _HIGHEST_LINEAR_LR = 0.08, 0.65, 0.2
_CLASSES_WITHOUT_BOOST, _MOST_EASING = 25, 64


def automatic_epochs(layer: Layer, count: int, batch_size: int) -> int:
    """Small data needs more epochs to make up enough steps, and large data needs fewer."""
    usual = 12 if is_deep(layer) else 20
    for_steps = math.ceil(FEWEST_STEPS / math.ceil(count / batch_size))
    return max(for_steps, 3, min(usual, math.ceil(_ROWS_THAT_SUFFICE / count)))


class StepSizes(NamedTuple):
    lr: float
    gradient_limit: float | None


def automatic_steps(
    layer: Layer, row_length: float, step_rows: int, weight_spread: float
) -> StepSizes:
    """`row_length` is a typical row's ‖x‖², and `step_rows` are the rows in a step.

    The rate times the limit is the longest step. The rate is raised and the limit lowered alike
    by the number of classes, since an output that starts at 1/K has a gradient of about 1/K.
    Unequal row weights do the opposite, or the limit would cut heavy rows down to light ones.
    """
    boost = max(1.0, layer.out_features / _CLASSES_WITHOUT_BOOST)
    if isinstance(layer, MultiLayerPerceptron) and is_deep(layer):
        # Hundreds of output units have a longer way to go together, so their steps are longer.
        reach = max(1.0, layer.out_features / 100) ** 0.3
        boost /= min(weight_spread**2, _MOST_EASING)
        return StepSizes(_MLP_LR[layer.activation] * reach * boost, MLP_GRADIENT_LIMIT / boost)
    # The loss is a mean, so this lets each row move its own score by a fixed share.
    lr = min(_HIGHEST_LINEAR_LR, _LINEAR_STEP * step_rows / (1 + row_length))
    if boost == 1:
        return StepSizes(lr, None)
    return StepSizes(lr * boost, _LINEAR_LIMIT * ((1 + row_length) / step_rows) ** 0.5 / boost)


def one_cycle(lr: float, progress: float) -> float:
    """The rate at `progress` from 0 to 1: a straight rise, then a cosine fall.

    Being a function of the position alone, it needs no state to resume.
    """
    if progress < _WARM_UP:
        return lr * (0.04 + 0.96 * progress / _WARM_UP)
    fall = min(1, (progress - _WARM_UP) / (1 - _WARM_UP))
    return lr * (1 + math.cos(math.pi * fall)) / 2
