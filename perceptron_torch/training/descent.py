"""The step sizes of gradient training."""

import math

from perceptron_torch.layers import Layer

SCHEDULES = ("constant", "one_cycle")
_WARM_UP = 0.2


def automatic_lr(layer: Layer) -> float:
    """For standardised features.

    More features make the error's valleys steeper; more classes leave each unit fewer rows.
    """
    return min(0.1, 1.5 / math.sqrt(layer.in_features)) * math.sqrt(max(1, layer.out_features / 10))


def automatic_batch_size(rows: int) -> int:
    """Small data gets small batches, or an epoch would be a handful of steps."""
    size = max(4, min(16, rows / 64), rows / 256)
    return min(256, 2 ** round(math.log2(size)))


def one_cycle(progress: float) -> float:
    """The share of the peak rate at `progress` from 0 to 1: a straight rise, then a cosine fall.

    Being a function of the position alone, it needs no state to resume.
    """
    if progress < _WARM_UP:
        return 0.04 + 0.96 * progress / _WARM_UP
    return (1 + math.cos(math.pi * min(1, (progress - _WARM_UP) / (1 - _WARM_UP)))) / 2
