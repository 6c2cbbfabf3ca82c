"""Probes on an unchanged LightningModule."""

from collections.abc import Sequence
from typing import Any, Literal

from lightning import Callback, LightningModule, Trainer

from perceptron_torch.probe.streaming import Probe
from perceptron_torch.probe.taps import Labels, Pool, Taps


class ProbeCallback(Callback):
    """Trains a `Probe` on each named layer from the training batches, and logs its accuracy.

    The names logged are `probe/<layer>/val_accuracy` and `probe/<layer>/val_top5_accuracy`, and
    the same with `test_`. It adds no forward pass, and only training rows train the probes.

    Args:
        layers: Names from the module's named_modules().
        classes: The number of classes.
        labels: A key or position in the batch, or a function of it. By default the second item,
            or a dict's entry y, label(s) or target(s).
        pool: How tokens or pixels become one row, unless each has a label of its own: mean, max,
            first or last, heeding a dict's attention_mask. Or a function of (output, batch).
        memory: As for Probe. By default it follows a model that is still learning.
    """

    def __init__(
        self,
        layers: Sequence[str] | str,
        classes: int,
        *,
        labels: Labels = None,
        pool: Pool = "mean",
        memory: int | Literal["auto"] | None = "auto",
    ) -> None:
        self._taps = Taps(layers, classes, labels, pool, memory=memory, across_ranks=True)

    @property
    def probes(self) -> dict[str, Probe]:
        """Each layer's probe, from the first training batch on."""
        return self._taps.probes

    @property
    def state_key(self) -> str:
        taps = self._taps
        choices = [choice for choice in (taps.labels, taps.pool) if isinstance(choice, str | int)]
        return f"{type(self).__name__}{[*taps.layers, taps.classes, *choices]}"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._taps.attach(pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._taps.detach()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._taps.detach()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._taps.expect(batch)

    on_validation_batch_start = on_test_batch_start = on_train_batch_start

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._taps.learn()

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        self._log(pl_module, "val")

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        self._log(pl_module, "test")

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {"in_features": probe.in_features, "state": probe.state_dict()}
            for name, probe in self.probes.items()
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.probes.clear()
        for name, saved in state_dict.items():
            self._taps.add_probe(name, saved["in_features"]).load_state_dict(saved["state"])

    def _log(self, module: LightningModule, stage: str) -> None:
        for name, hits in self._taps.judge().items():
            for figure, count in ("accuracy", hits.top1), ("top5_accuracy", hits.top5):
                module.log(
                    f"probe/{name}/{stage}_{figure}",
                    count / max(1, hits.rows),
                    batch_size=hits.rows,
                    sync_dist=True,
                )
