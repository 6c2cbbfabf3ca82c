"""One LightningModule for the rule and for gradient training."""

import copy
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from perceptron_torch.inputs import rows
from perceptron_torch.inputs.targets import as_signs, signs_of_classes
from perceptron_torch.kernels import Rule
from perceptron_torch.layers import Layer, Perceptron
from perceptron_torch.learning.margins import automatic_margin
from perceptron_torch.learning.stopping import EPOCH_LIMIT, Stopping, patience_for
from perceptron_torch.optim import PerceptronRule
from perceptron_torch.training.batches import Batch
from perceptron_torch.training.descent import Descent, automatic_lr
from perceptron_torch.training.evaluating import EvaluatingModule, count_errors


class PerceptronModule(EvaluatingModule):
    """Trains a layer on batches of (x, y), by the perceptron rule or by SGD on the squared error.

    Training moves a copy, `learner`. After each epoch `layer` receives the kept weights, so
    validation, test, prediction and your own reference to the layer all use those.

    Args:
        layer: a `Perceptron`, `SigmoidPerceptron` or `MultiLayerPerceptron`.
        method: "rule" or "sgd". By default a `Perceptron` gets the rule.
        lr: by default 0.5 for the rule, and for SGD a rate that suits standardised features.
        keep: "average" (the rule's default), "last" (SGD's), or "best": fewest training errors.
        patience: stop after this many epochs in which the mistakes or the loss fell by less than
            1%. "auto" is 5 epochs or 5,000 rows, whichever is more, but lets one cycle finish.
        margin, multiclass, mix_every: as for `PerceptronRule`; "auto" is 2·lr·mean ‖x‖².
        batch_size: SGD cuts each batch into steps of this many rows, which spares it most of
            Lightning's cost per batch. `None` is one step a batch, by automatic optimisation.
        momentum, weight_decay: as for `torch.optim.SGD`.
        schedule: SGD's rate is "constant", or rises to `lr` and falls to 0 in "one_cycle".
        max_grad_norm: SGD shortens longer gradients to this; "auto" is 0.3, for an MLP only.

    Attributes:
        history: a dict for each epoch.
        quality: accuracy, macro F1 and confusion matrix of the latest "val" and "test".
    """

    def __init__(
        self,
        layer: Layer,
        *,
        method: str | None = None,
        lr: float | None = None,
        keep: str | None = None,
        patience: int | str | None = "auto",
        margin: float | str | None = "auto",
        multiclass: str = "joint",
        mix_every: int | None = 1,
        batch_size: int | None = None,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        schedule: str = "constant",
        max_grad_norm: float | str | None = "auto",
    ) -> None:
        super().__init__(layer)
        self.save_hyperparameters(ignore="layer", logger=False)
        method = method or ("rule" if isinstance(layer, Perceptron) else "sgd")
        if method not in ("rule", "sgd"):
            raise ValueError(f"method must be 'rule' or 'sgd', not {method!r}")
        self.is_rule = method == "rule"
        self.lr = lr if lr is not None else 0.5 if self.is_rule else automatic_lr(layer)
        if not Rule(self.lr).lr > 0:
            raise ValueError("lr must be above 0, or nothing is learned")
        if keep == "average" and not self.is_rule:
            raise ValueError("keep='average' is for the rule; SGD keeps 'last' or 'best'")
        keep = keep or ("average" if self.is_rule else "last")
        self.stopping = Stopping(keep, patience_for(patience, math.inf))
        self.is_cycling = schedule == "one_cycle" and not self.is_rule
        self.automatic_optimization = not self.is_rule and batch_size is None
        self.history: list[dict[str, float]] = []
        self.learner = copy.deepcopy(layer)
        sgd = batch_size, momentum, weight_decay, schedule, max_grad_norm
        self._descent = Descent(self.learner, self.lr, *sgd)
        self._optimizer: Any = None
        self._new_optimizer()  # Reports bad settings now.
        self._is_restored = self._is_in_epoch = False

    @property
    def stop_reason(self) -> str:
        """ "converged" (an epoch without updates), "plateau" or "epoch_limit"."""
        return self.stopping.reason or EPOCH_LIMIT

    def configure_optimizers(self) -> torch.optim.Optimizer:
        earlier, self._optimizer = self._optimizer, self._new_optimizer()
        if earlier is not None:  # A second `fit` goes on where the first stopped.
            self._optimizer.load_state_dict(earlier.state_dict())
        return self._optimizer

    def _new_optimizer(self) -> torch.optim.Optimizer:
        if not self.is_rule:
            return self._descent.optimizer(self.device)
        options = {name: self.hparams[name] for name in ("margin", "multiclass", "mix_every")}
        if options["margin"] == "auto":
            options["margin"] = None  # Until the first batch.
        average = self.stopping.keep == "average"
        return PerceptronRule(self.learner.parameters(), self.lr, average=average, **options)

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        if self.stopping.epochs == 0:
            self.learner.load_state_dict(self.layer.state_dict())
        self._is_restored = False
        # DDP would wait for the kept weights' gradients; it has been set up by `on_fit_start`.
        self._thawed = [
            parameter for parameter in self.layer.parameters() if parameter.requires_grad
        ]
        self.layer.requires_grad_(False)
        if self.is_rule and getattr(self.trainer.precision_plugin, "scaler", None):
            self.trainer.precision_plugin.scaler = None  # type: ignore[attr-defined]

    def on_fit_start(self) -> None:
        for parameter in self._thawed:
            parameter.requires_grad_(True)

    def on_train_start(self) -> None:
        stopping = self.stopping
        if not self._is_restored and stopping.reason is not None:
            stopping.reason, stopping.lowest, stopping.stale_epochs = None, math.inf, 0
        if not self._is_restored and stopping.pocket is not None:  # These may be other rows.
            stopping.pocket_errors = self._training_errors(self.layer)
        if self.is_cycling and (self.trainer.max_epochs or 0) < 1:
            raise ValueError("schedule='one_cycle' needs the trainer's max_epochs")
        self.trainer.should_stop |= stopping.reason is not None

    def on_train_epoch_start(self) -> None:
        self._is_in_epoch, self._began = True, time.perf_counter()
        self._rows_seen = 0
        self._measure: Any = 0  # Mistakes, or summed loss as a tensor that nothing waits for.

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Check SGD's batches here, on the host, where it makes no GPU wait."""
        if self.is_rule or isinstance(batch, Batch) or not self.trainer.training:
            return batch
        x, y = batch[0], batch[1]
        if x.shape[0] == 0:
            raise ValueError("there are no rows to train on")
        rows.require_finite(x)
        return x, as_signs(y, (*x.shape[:-1], self.layer.out_features))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        x, y, order = batch if isinstance(batch, Batch) else (batch[0], batch[1], None)
        self._rows_seen += math.prod(x.shape[:-1])
        if self.is_rule:
            self._apply_rule(x, y, order)
            return None
        units = self.layer.out_features
        if isinstance(batch, Batch) and units == 1:
            y = (2 * y[:, None] - 1).to(torch.int8)
        if order is not None:
            x, y = rows.take(x, order), y[order]
        signs = y if y.dtype == torch.int8 else signs_of_classes(y, units)
        begin, length = self._place_in_cycle(batch_idx)
        if self.automatic_optimization:
            loss = self._descent.loss(x, signs, self._optimizer, begin)
            self._measure += loss.detach() * math.prod(x.shape[:-1])
            return loss

        with self._descent.suitable_threads():
            self._take_steps(x, signs, begin, length)
        return None

    def _take_steps(self, x: Tensor, signs: Tensor, begin: float, length: float) -> None:
        optimizer: Any = self.optimizers()
        count, limit, losses = x.shape[0], self.trainer.max_steps, []
        steps = -(-count // self.hparams["batch_size"])
        for step in range(steps if limit < 0 else min(steps, limit - self.global_step)):
            part = slice(count * step // steps, count * (step + 1) // steps)
            progress = begin + length * step / steps
            loss = self._descent.loss(rows.take(x, part), signs[part], self._optimizer, progress)
            self.manual_backward(loss)
            optimizer.step()
            for parameter in self._optimizer.param_groups[0]["params"]:
                parameter.grad = None  # `zero_grad` would cost a tenth of a small step.
            losses.append(loss.detach())
        self._measure += torch.stack(losses).mean() * math.prod(x.shape[:-1])

    def _place_in_cycle(self, batch_idx: int) -> tuple[float, float]:
        """Where this batch begins, and its length, as shares of the whole run."""
        batches, epochs = self.trainer.num_training_batches, self.trainer.max_epochs or 1
        return (self.current_epoch + batch_idx / batches) / epochs, 1 / batches / epochs

    def _apply_rule(self, x: Tensor, y: Tensor, order: Tensor | None) -> None:
        optimizer: Any = self.optimizers()  # Lightning's wrapper, which counts `global_step`.
        group = self._optimizer.param_groups[0]
        if self.hparams["margin"] == "auto" and group["margin"] is None and x.shape[0]:
            margin = automatic_margin(x if x.dim() == 2 else x.flatten(0, -2), self.lr)
            group["margin"] = self._sum_over_ranks(margin)[0] / self.trainer.world_size
        self._measure += optimizer.step(inputs=x, targets=y, order=order)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.is_rule:
            self._descent.clip(optimizer, getattr(self.trainer.precision_plugin, "scaler", None))

    def on_validation_start(self) -> None:
        trainer = self.trainer
        if not self._is_in_epoch or trainer.state.fn != "fit":
            return
        # Lightning validates before it ends the epoch, and validation must see the kept weights.
        done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        if trainer.is_last_batch or done >= trainer.num_training_batches:
            self._close_epoch()
        else:
            self._publish()

    def on_validation_end(self) -> None:
        if (
            self.trainer.state.fn == "fit"
            and self.history
            and not self.trainer.sanity_checking
            and not self._is_in_epoch
        ):
            self.history[-1]["validation_accuracy"] = self.quality["val"].accuracy

    def on_train_epoch_end(self) -> None:
        self._close_epoch()
        name = "mistakes" if self.is_rule else "loss"
        self.log(f"train_{name}", float(self.history[-1][name]), prog_bar=True, sync_dist=True)
        self.trainer.should_stop |= self.stopping.reason is not None

    def _close_epoch(self) -> None:
        if not self._is_in_epoch:
            return
        self._is_in_epoch = False
        if self.is_rule and self.hparams["mix_every"] != 1:
            self._optimizer.mix()
        measure, count = self._sum_over_ranks(float(self._measure), self._rows_seen)
        if count == 0:
            raise ValueError("there are no rows to train on")
        if not (self.is_rule or (math.isfinite(measure) and self._is_finite())):
            self.learner.load_state_dict(self.layer.state_dict())
            self._optimizer.state.clear()
            raise ValueError("the weights overflowed: lower lr, or scale the features down")

        if self.hparams["patience"] == "auto":
            self.stopping.patience = None if self.is_cycling else patience_for("auto", count)
        self.stopping.record(measure / count, converged=self.is_rule and measure == 0)
        if self.stopping.keep == "best":
            self.stopping.offer(
                list(self.learner.parameters()), self._training_errors(self.learner)
            )
        self._publish()
        seconds = (
            time.perf_counter() - self._began + (self.history[-1]["seconds"] if self.history else 0)
        )
        progress = {"mistakes": int(measure)} if self.is_rule else {"loss": measure / count}
        self.history.append({"epoch": self.stopping.epochs, "seconds": seconds, **progress})

    def _is_finite(self) -> bool:
        return all(parameter.isfinite().all() for parameter in self.learner.parameters())

    def _training_errors(self, layer: Layer) -> float:
        batches: Any = self.trainer.train_dataloader
        limit = self.trainer.num_training_batches
        limited = (
            batches
            if math.isinf(limit)
            else (b for _, b in zip(range(int(limit)), batches, strict=False))
        )
        return self._sum_over_ranks(
            float(sum(count_errors(layer, b, self.device) for b in limited))
        )[0]

    def _sum_over_ranks(self, *values: float) -> Sequence[float]:
        if self.trainer.world_size == 1:
            return values
        sums = torch.tensor(values, dtype=torch.float64, device=self.device)
        return self.trainer.strategy.reduce(sums, reduce_op="sum").tolist()

    @torch.no_grad()
    def _publish(self) -> None:
        last = list(self.learner.parameters())
        average = self.stopping.wants_average()
        kept = (
            self._optimizer.averaged_parameters() if average else self.stopping.last_or_pocket(last)
        )
        for parameter, value in zip(self.layer.parameters(), kept, strict=True):
            parameter.copy_(value)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._is_in_epoch:
            self._publish()  # In place, so the checkpoint's state dict sees it.
        checkpoint["perceptron"] = {"stopping": dict(vars(self.stopping)), "history": self.history}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.stopping = Stopping(**checkpoint["perceptron"]["stopping"])
        self.history, self._is_restored = list(checkpoint["perceptron"]["history"]), True
