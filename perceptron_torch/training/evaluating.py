"""The half of `PerceptronModule` that judges the kept weights."""

from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from perceptron_torch.functional import class_indices
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.targets import checked_targets, kind_of
from perceptron_torch.layers import Layer
from perceptron_torch.learning.metrics import Quality, Tally
from perceptron_torch.training.batches import Batch


class EvaluatingModule(LightningModule):
    """Validation, test and prediction with `layer`, on batches of (x, y)."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        self.quality: dict[str, Quality] = {}  # The latest "val" and "test" results.
        self._tally: Tally | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if isinstance(batch, Batch):
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        predicted, true, classes = judged(self.layer, batch[0], batch[1])
        if self._tally is None:
            self._tally = Tally(classes, self.device, across_ranks=True)
        self._tally.update(predicted, true)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            return self.layer.predict(batch if isinstance(batch, Tensor) else batch[0])

    def on_validation_epoch_end(self) -> None:
        self._report("val")

    def on_test_epoch_end(self) -> None:
        self._report("test")

    def _report(self, stage: str) -> None:
        if self._tally is None:
            return
        self.quality[stage] = quality = self._tally.compute()
        self._tally = None
        for name, value in ("accuracy", quality.accuracy), ("macro_f1", quality.macro_f1):
            if value is not None:
                self.log(f"{stage}_{name}", value, prog_bar=name == "accuracy", sync_dist=True)


@torch.no_grad()
def judged(layer: Layer, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, int]:
    """The predicted and true class indices, and the number of classes.

    A ±1 matrix of targets is judged as two classes, unit by unit.
    """
    with torch.autocast(x.device.type, enabled=False):  # As the saved model will.
        scores = layer.scores(x)
    if not scores.sum().isfinite():
        rows.require_finite(x)
        rows.require_finite(scores, "score")
    targets = checked_targets(y, kind_of(y, scores.shape), scores.shape)
    if targets.dtype == torch.int8:
        return (scores > 0).flatten(), (targets > 0).flatten(), 2
    return class_indices(scores).flatten(), targets.flatten(), scores.shape[-1]


def count_errors(layer: Layer, batch: Any, device: torch.device) -> Tensor:
    """The mistakes of fixed weights on a batch, scored a slab at a time."""
    x, y = batch[0], batch[1]
    errors = torch.zeros((), dtype=torch.int64, device=device)
    for part in rows.slabs(x.shape[0], 4 * (layer.out_features + layer.in_features)):
        predicted, true, _ = judged(layer, rows.take(x, part).to(device), y[part].to(device))
        errors += (predicted != true).sum()
    return errors
