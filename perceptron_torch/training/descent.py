"""Gradient training's optimizer, and its step sizes where the user gives none."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from perceptron_torch.functional import row_errors
from perceptron_torch.layers import Layer, MultiLayerPerceptron
from perceptron_torch.learning.stopping import require_count

_WARM_UP = 0.2
_WORK_PER_THREAD = 1_000_000  # Multiply-adds in a step's forward pass.
# One long step can saturate a network's outputs for good, most of all with many classes.
_MLP_GRADIENT_NORM = 0.3


@dataclass
class Descent:
    """SGD on the squared error. `PerceptronModule` explains the settings."""

    learner: Layer
    lr: float
    batch_size: int | None
    momentum: float
    weight_decay: float
    schedule: str
    max_grad_norm: Any

    def __post_init__(self) -> None:
        if self.schedule not in ("constant", "one_cycle"):
            raise ValueError(f"schedule must be 'constant' or 'one_cycle', not {self.schedule!r}")
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size)
        if self.max_grad_norm == "auto":
            is_deep = isinstance(self.learner, MultiLayerPerceptron)
            self.max_grad_norm = _MLP_GRADIENT_NORM if is_deep else None
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above 0, not {self.max_grad_norm}")

    def optimizer(self, device: torch.device) -> torch.optim.SGD:
        # Fused is quicker, and needs no wait for the GPU in mixed precision. Lightning's own
        # clipping, which only automatic optimisation has, refuses it.
        fused = device.type in ("cpu", "cuda") and self.batch_size is not None
        options: dict[str, Any] = {"momentum": self.momentum, "weight_decay": self.weight_decay}
        return torch.optim.SGD(self.learner.parameters(), self.lr, **options, fused=fused or None)

    def loss(self, x: Tensor, signs: Tensor, optimizer: torch.optim.SGD, progress: float) -> Tensor:
        """Begin a step: set its rate, and return its loss."""
        if self.schedule == "one_cycle":
            optimizer.param_groups[0]["lr"] = self._rate_at(progress)
        outputs = self.learner(x)
        if outputs.element_size() < 4:
            outputs = outputs.float()
        return row_errors(outputs, signs).mean()

    @contextmanager
    def suitable_threads(self) -> Iterator[None]:
        """Small steps gain nothing from threads, and on a busy computer lose fifty-fold by them."""
        threads = torch.get_num_threads()
        work = (self.batch_size or 1) * sum(p.numel() for p in self.learner.parameters())
        torch.set_num_threads(max(1, min(threads, work // _WORK_PER_THREAD)))
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def _rate_at(self, progress: float) -> float:
        """One cycle, at `progress` from 0 to 1: a straight rise, then a cosine fall.

        Being a function of the position alone, it needs no state to resume.
        """
        if progress < _WARM_UP:
            return self.lr * (0.04 + 0.96 * progress / _WARM_UP)
        fall = min(1, (progress - _WARM_UP) / (1 - _WARM_UP))
        return self.lr * (1 + math.cos(math.pi * fall)) / 2

    def clip(self, optimizer: torch.optim.Optimizer, scaler: Any) -> None:
        if self.max_grad_norm is None:
            return
        if scaler is not None and optimizer.defaults["fused"]:
            scaler.unscale_(optimizer)  # Lightning leaves this to a fused optimizer's step.
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], self.max_grad_norm)


def automatic_lr(layer: Layer) -> float:
    """For standardised features.

    More classes leave each unit fewer rows to learn from. More features make the error's valleys
    steeper, which in an MLP the clipping makes up for.
    """
    boost = math.sqrt(max(1, layer.out_features / 10))
    if isinstance(layer, MultiLayerPerceptron):
        return min(0.45, 0.22 * boost)
    return min(0.1, 1.5 / math.sqrt(layer.in_features)) * boost


def automatic_batch_size(rows: int) -> int:
    """Small data gets small batches, or an epoch would be a handful of steps."""
    size = max(4, min(16, rows / 64), rows / 256)
    return min(256, 2 ** round(math.log2(size)))
