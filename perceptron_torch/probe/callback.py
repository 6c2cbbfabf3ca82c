"""Probes on an unchanged LightningModule."""

import warnings
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torchmetrics.functional.classification import multiclass_accuracy

from perceptron_torch.metrics import Tally
from perceptron_torch.output import text
from perceptron_torch.probe.streaming import Probe
from perceptron_torch.probe.taps import Labels, Pool, Rows, Taps, evaluating

# Scoring a batch costs about as much as learning it, so a long run scores only one in a few.
_SCORED_ROWS, _SCORED_EVERY = 10_000, 5
_RECENT_BATCHES = 20  # The training accuracy is that of the latest scored batches.
_LOGGED = "accuracy", "top5_accuracy", "micro_f1"


class ProbeCallback(Callback):
    """Trains a `Probe` on each named layer from the training batches, and logs its accuracy.

    Under `probe/<layer>/` it logs `train_accuracy`, from rows scored before they are learned;
    `val_accuracy`; with over five classes `val_top5_accuracy`; and the same for `test_`.

    Args:
        layers: Names from the module's `named_modules()`, or patterns such as "blocks.*".
        classes: The number of classes, or of labels if a row has several.
        name: Logs under `probe/<name>/<layer>/`, which tells two callbacks on one layer apart.
        labels: A key or position in the batch, or a function of it. By default the second item,
            or a dict's entry y, label(s) or target(s). They are class indices (batch,) or
            (batch, tokens), with -100 for none, or a 0/1 matrix (batch, classes).
        pool: How tokens or pixels become one row, unless each has a label of its own: mean, max,
            first or last, heeding a dict's attention_mask. Or a function of (output, batch).
        memory: As for `Probe`. By default it follows a model that is still learning.

    Attributes:
        probes: Each layer's `Probe`, from the first training batch on.

    >>> trainer_options = {"callbacks": [ProbeCallback("encoder.blocks.*", classes=10)]}
    """

    def __init__(
        self,
        layers: Sequence[str] | str,
        classes: int,
        *,
        name: str | None = None,
        labels: Labels = None,
        pool: Pool = "mean",
        memory: int | Literal["auto"] | None = "auto",
    ) -> None:
        self.name, self.classes, self.memory = name, classes, memory
        self._new_probe(1)  # Reports bad settings now.
        self.probes: dict[str, Probe] = {}
        self._taps = Taps(layers, classes, {"labels": labels}, pool)
        self._recent: dict[str, deque[Tensor]] = {}  # Predictions stacked on their targets.
        self._tallies: dict[int, dict[str, Tally]] = defaultdict(dict)  # By loader and layer.
        self._has_warned = False

    @property
    def state_key(self) -> str:
        choices = self._taps.labels["labels"], self._taps.pool, self.name
        named = [choice for choice in choices if isinstance(choice, str | int)]
        return f"{type(self).__name__}{[*self._taps.patterns, self.classes, *named]}"

    def state_dict(self) -> dict[str, Any]:
        return {
            layer: {
                "in_features": probe.in_features,
                "multi_label": probe.is_multi_label,
                "state": probe.state_dict(),
            }
            for layer, probe in self.probes.items()
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        probes = {}
        for layer, saved in state_dict.items():
            probes[layer] = self._new_probe(saved["in_features"], saved.get("multi_label", False))
            probes[layer].load_state_dict(saved["state"])
        self.probes = probes

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """`setup` would be too early: layers may still be built, or swapped for SyncBatchNorm."""
        if self._taps.layers:
            return
        self._taps.attach(pl_module)
        layers = set(self._taps.layers)
        for other in trainer.callbacks:  # type: ignore[attr-defined]
            is_namesake = isinstance(other, ProbeCallback) and other.name == self.name
            if is_namesake and other is not self and (self.name or layers & {*other._taps.layers}):
                raise ValueError("two ProbeCallbacks would log as one; give each its own name=")

    on_validation_start = on_test_start = on_train_start

    def teardown(self, *_: Any, **__: Any) -> None:
        self._taps.detach()
        self._tallies.clear()

    on_exception = teardown

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        with self._sparing_the_host():
            if batch is not None:
                self._taps.expect(batch)

    on_validation_batch_start = on_test_batch_start = on_train_batch_start

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        found: dict[str, Rows] = {}
        with self._sparing_the_host():
            found = {rows.layer: rows for rows in self._taps.rows(has_views=True)}
        for layer in self._taps.layers:
            # The ranks learn together, so a layer that did not run on one is skipped on all.
            if trainer.strategy.reduce_boolean_decision(layer in found):
                with self._sparing_the_host():
                    self._learn(found[layer], batch_idx)
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and trainer.global_step % every == 0:
            self._log_training(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_training(pl_module)
        self._recent.clear()
        if not is_overridden("validation_step", pl_module):
            with self._sparing_the_host():
                self._validate_alone(trainer, pl_module)
            self.on_validation_epoch_end(trainer, pl_module)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._judge(dataloader_idx)

    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        silent = [layer for layer in self._taps.layers if layer not in self.probes]
        if silent and not trainer.sanity_checking:
            message = f"{text.listed(silent)} has no probe, since it ran in no training step"
            warnings.warn(message, stacklevel=1)
        stage = "test" if trainer.testing else "val"
        for loader, tallies in self._tallies.items():
            ending = f"/dataloader_idx_{loader}" if len(self._tallies) > 1 else ""
            for layer, tally in tallies.items():
                quality = tally.compute()
                for figure in _LOGGED if quality.class_figures["rows"].any() else ():
                    if (value := getattr(quality, figure)) is not None:
                        self._log(pl_module, layer, f"{stage}_{figure}{ending}", value)
        self._tallies.clear()

    on_test_epoch_end = on_validation_epoch_end

    def _new_probe(self, in_features: int, multi_label: bool = False) -> Probe:
        return Probe(
            in_features,
            self.classes,
            memory=self.memory,
            across_ranks=True,
            multi_label=multi_label,
        )

    def _learn(self, rows: Rows, batch_idx: int) -> None:
        layer, features, targets = rows.layer, rows.features, rows.targets["labels"]
        if layer not in self.probes:
            self.probes[layer] = self._new_probe(features.shape[1], targets.dim() == 2)
        probe = self.probes[layer].to(features.device)
        if probe.rows_seen < _SCORED_ROWS or batch_idx % _SCORED_EVERY == 0:
            recent = self._recent.setdefault(layer, deque(maxlen=_RECENT_BATCHES))
            recent.append(torch.stack([probe.predict(features), targets]).flatten(1))
        probe.update(features, targets)

    def _judge(self, loader: int) -> None:
        tallies = self._tallies[loader]
        for layer, probe in self.probes.items():  # Every rank needs the same tallies.
            if layer not in tallies:
                tallies[layer] = Tally(
                    probe.classes, probe.is_multi_label, is_brief=True, across_ranks=True
                )
        with self._sparing_the_host():
            for layer, features, targets in self._taps.rows(has_views=True):
                if layer in self.probes and len(features):
                    scores = self.probes[layer].to(features.device).scores(features)
                    tallies[layer].update(scores, targets["labels"])

    def _validate_alone(self, trainer: Trainer, module: LightningModule) -> None:
        """Lightning ignores the validation loader of a module that has no `validation_step`."""
        source = trainer.fit_loop.epoch_loop.val_loop._data_source
        is_due = (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0
        if not (source.is_defined() and is_due and (limit := trainer.limit_val_batches)):
            return
        outermost = self._taps.layers[0].split(".")[0]
        model = module if is_overridden("forward", module) else module.get_submodule(outermost)
        precision = trainer.precision_plugin
        # Starting a loader draws a random number, which would change the host's training.
        with isolate_rng(), evaluating(module), precision.forward_context(), ExitStack() as undo:
            undo.callback(setattr, trainer, "training", True)
            trainer.validating = True  # The module's batch hooks may ask.
            loaders = CombinedLoader(source.dataloader(), "sequential")
            if isinstance(limit, int):
                loaders.limits = limit
            elif limit < 1:
                loaders.limits = [int(limit * len(each)) for each in loaders.flattened]
            for batch, _, loader in loaders:
                batch = trainer.strategy.batch_to_device(
                    precision.convert_input(batch), None, loader
                )
                self._taps.run(model, batch)
                self._judge(loader)

    def _log_training(self, module: LightningModule) -> None:
        for layer, recent in self._recent.items():
            predicted, true = torch.cat(list(recent), dim=1)
            accuracy = multiclass_accuracy(
                predicted, true, int(self.classes), "micro", validate_args=False
            )
            self._log(module, layer, "train_accuracy", accuracy)

    def _log(self, module: LightningModule, layer: str, figure: str, value: Any) -> None:
        path = "/".join(filter(None, ["probe", self.name, layer, figure]))
        module.log(path, value, batch_size=1, sync_dist=True, add_dataloader_idx=False)

    @contextmanager
    def _sparing_the_host(self) -> Iterator[None]:
        """Trouble at the start is a mistake in the settings. Later it costs only a batch."""
        try:
            yield
        except Exception as error:
            if not any(probe.rows_seen for probe in self.probes.values()):
                raise
            if not self._has_warned:
                warnings.warn(f"ProbeCallback skips batches after {error!r}", stacklevel=1)
            self._has_warned = True
