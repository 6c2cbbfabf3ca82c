"""One LightningModule for the rule and for gradient training. The learners do the training."""

import inspect
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from perceptron_torch.earlier_formats import states as earlier_formats
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import mixing
from perceptron_torch.kernels.mixing import Ranks
from perceptron_torch.layers import Layer, Perceptron, describe, is_untrained
from perceptron_torch.learning.calibration import NO_BETTER_THAN_GUESSING
from perceptron_torch.learning.learner import Learner
from perceptron_torch.learning.settings import (
    LearnerSettings,
    RuleSettings,
    SGDSettings,
    check,
    class_weight_by_index,
    names_in,
    require_effect,
    require_one_of,
    taken_from,
    with_settings_described,
)
from perceptron_torch.learning.starts import set_parameters
from perceptron_torch.learning.states import checksum, under
from perceptron_torch.learning.stopping import EPOCH_LIMIT
from perceptron_torch.learning.training import Training
from perceptron_torch.training import checkpoints, drivers
from perceptron_torch.training.evaluating import EvaluatingModule, can_be_read_again


@with_settings_described(LearnerSettings)
class PerceptronModule(EvaluatingModule):
    """Trains a layer by the perceptron rule, or by SGD on the squared error.

    A batch is (x, y), (x, y, row weights) or a dict. Training moves a copy of the weights, and
    after each epoch `layer` receives the kept ones, for raw rows. So validation, test, prediction
    and your own reference to the layer all use those. With the default settings, the validation
    loader decides when training ends; without one, the number of epochs is fixed.

    >>> module = PerceptronModule(Perceptron(in_features=784, out_features=10))
    >>> Trainer().fit(module, train_loader, validation_loader)  # doctest: +SKIP

    Attributes:
        history: a dict for each epoch.
        quality: the figures and confusion matrix of the latest "val" and "test".

    Args:
        layer: A Perceptron, SigmoidPerceptron or MultiLayerPerceptron. It may be left out only in
            load_from_checkpoint.
        encoder: A frozen module that turns a batch's inputs into the layer's rows.
        method: By default a Perceptron gets the rule, and the others SGD.
        mix_every: Rule, on several devices: the batches between averagings of their weights.
        seed: Rule: seeds the noise.
    """

    is_watched = True  # Whether anybody may look at the layer between epochs, or at single steps.

    def __init__(
        self,
        layer: Layer | None = None,
        *,
        encoder: nn.Module | None = None,
        method: Literal["rule", "sgd"] | None = None,
        mix_every: int | None = 1,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        super().__init__(encoder)
        self.settings = LearnerSettings(**settings)
        check(self.settings)
        require_one_of("method", method, ("rule", "sgd", None))
        mixing.require_interval(mix_every)
        self.method, self.mix_every, self.seed = method, mix_every, seed
        self._allows_idle_settings = earlier_formats.are_version_1_settings(settings)
        self._is_restored = self._is_in_epoch = self._is_layer_behind = False
        self._published: int | None = None  # The checksum of what the layer last received.
        if layer is not None:
            self._adopt(layer)
        hyperparameters = {"method": self.method, "mix_every": mix_every, "seed": seed}
        hyperparameters |= vars(self.settings)
        # Given no frame, Lightning makes a reference cycle that keeps our callers' rows alive.
        self.save_hyperparameters(
            hyperparameters, ignore=["layer", "encoder"], frame=inspect.currentframe()
        )

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """As in Lightning. The layer is rebuilt from the checkpoint; an encoder must be passed."""
        if isinstance(checkpoint_path, str | Path) and Path(checkpoint_path).is_file():
            checkpoints.require_undamaged(Path(checkpoint_path))
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    @property
    def stop_reason(self) -> str:
        """One of "converged" (an epoch without updates), "plateau" and "epoch_limit"."""
        return self.run.stopping.reason or EPOCH_LIMIT

    def setup(self, stage: str) -> None:
        if not hasattr(self, "layer"):
            raise ValueError("PerceptronModule needs a layer, unless it comes from a checkpoint")
        if stage != "fit":
            return
        if self.run.learner.rows_learned == 0:
            self._start_anew()  # The layer may have been given other weights meanwhile.
        elif checksum(self.layer.parameters()) != self._published:
            self.run.start_from(list(self.layer.parameters()))
        self._is_restored = False
        # DDP would wait for these gradients, which never come. It is set up by `on_fit_start`.
        idle = [self.encoder, self.layer if self.network is not None else None]
        parameters = (p for module in idle if module is not None for p in module.parameters())
        self._thawed = [parameter for parameter in parameters if parameter.requires_grad]
        for parameter in self._thawed:
            parameter.requires_grad_(False)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.run.to(self.device, next(self.layer.parameters()).dtype)
        self.run.ranks = Ranks(self.trainer.world_size)
        return drivers.new_optimizer(self, self.run)

    def on_fit_start(self) -> None:
        self._seconds = self.history[-1]["seconds"] if self.history else 0.0
        for parameter in self._thawed:
            parameter.requires_grad_(True)

    def on_train_start(self) -> None:
        with self._outside_epochs():
            self._begin()
        self.trainer.should_stop |= self.run.stopping.reason is not None

    def on_train_epoch_start(self) -> None:
        self._began = time.perf_counter()
        self._epochs_before = len(self.history)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        self._is_in_epoch = self._is_layer_behind = True
        with self._starting_over_on_error():
            checked = self.checked(batch, is_training=True)
            return drivers.training_step(self, self.run, checked, batch_idx)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        drivers.before_optimizer_step(self, self.run, optimizer)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.automatic_optimization:
            self.run.learner.method.after_step()  # type: ignore[union-attr]
        # Lightning validates before it ends the epoch, and validation must see the kept weights.
        if self.trainer.is_last_batch or batch_idx + 1 >= self.trainer.num_training_batches:
            self._close_epoch()

    def on_validation_start(self) -> None:
        if self._is_layer_behind:
            self._publish()

    def on_validation_end(self) -> None:
        is_after_epoch = self.trainer.state.fn == "fit" and not self.trainer.sanity_checking
        if is_after_epoch and self.history and not self._is_in_epoch and "val" in self.quality:
            self.history[-1]["validation_accuracy"] = self.quality["val"].accuracy

    def on_train_epoch_end(self) -> None:
        if self._is_in_epoch:  # It was cut short, so it proves neither convergence nor a plateau.
            self._close_epoch()
            self.run.stopping.restart()
            self._publish()
        if len(self.history) == self._epochs_before:  # A loader that can be read once is used up.
            self.trainer.should_stop = True
            return
        name = self.run.learner.method.measure_name
        self.log(f"train_{name}", float(self.history[-1][name]), prog_bar=True, sync_dist=True)
        if not self.trainer.enable_validation:
            known = [e["validation_accuracy"] for e in self.history if "validation_accuracy" in e]
            self.log_dict({"val_accuracy": known[-1]} if known else {}, sync_dist=True)
        self.trainer.should_stop |= self.run.stopping.reason is not None

    def on_fit_end(self) -> None:
        """Checkpoints have the state from before this, so a resumed run ends the same way."""
        run = self.run
        run.ranks = Ranks()
        if self.network is not None:  # Lightning has moved it, and its momentum, to the CPU.
            run.learner.load_state_dict(run.learner.state_dict())
        with self._outside_epochs():
            beats_guessing = run.finish()
        run.to(self.device)
        if not beats_guessing and self.trainer.is_global_zero:
            warnings.warn(NO_BETTER_THAN_GUESSING, stacklevel=1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._is_layer_behind:
            self._publish()  # In place, so the checkpoint's state dict sees it.
        checkpoint["perceptron"] = {
            "format_version": checkpoints.CHECKPOINT_VERSION,
            "layer": describe(self.layer),
            "learner": self.run.state_dict(),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved, tensors = checkpoint["perceptron"], checkpoint["state_dict"]
        checkpoints.require_readable(saved.get("format_version", 1), "this checkpoint")
        if self.encoder is None and under("encoder", tensors):
            raise ValueError("this checkpoint was trained behind an encoder; pass encoder=")
        if hasattr(self, "layer"):
            checkpoints.require_layer(checkpoint, self.layer)
        else:
            self._adopt(checkpoints.layer_in(checkpoint))
        earlier_formats.update_checkpoint(checkpoint, self.run)
        if not self.run.learner.method.can_load(saved["learner"]):
            raise ValueError("this checkpoint was trained with another method or keep setting")
        self.run.load_state_dict(saved["learner"])
        self._published = checksum(under("layer", tensors).values())
        self._is_restored = True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Half precision would round the updates away, so only an encoder is converted to it."""
        parts = [getattr(self, name, None) for name in ("layer", "network")]
        own = {id(tensor) for part in parts if part is not None for tensor in part.parameters()}

        def convert(tensor: Tensor) -> Tensor:
            new = fn(tensor)
            return tensor.to(new.device) if id(tensor) in own and new.element_size() < 4 else new

        return super()._apply(convert, recurse)

    def _adopt(self, layer: Layer) -> None:
        self.layer = layer
        self.method = self.method or ("rule" if isinstance(layer, Perceptron) else "sgd")
        effective = names_in(RuleSettings if self.method == "rule" else SGDSettings)
        if self._allows_idle_settings:
            self.settings = LearnerSettings(**{k: getattr(self.settings, k) for k in effective})
        require_effect(self.settings, effective, "the rule" if self.method == "rule" else "SGD")
        if self.method == "sgd" and self.mix_every != 1:
            raise ValueError(f"mix_every={self.mix_every} has no effect on SGD; remove it")
        self.logs_loss = self.method == "sgd"
        self.automatic_optimization = self.method == "sgd" and self.settings.batch_size is None
        self._start_anew()

    def _start_anew(self) -> None:
        """From the layer's weights, unless it still has those that it was made with."""
        layer, parameters = self.layer, list(self.layer.parameters())
        # One unit's negative class may be called -1, 0 or False, and a config may spell it.
        labels = [-1, 0, 1, False, True] if layer.out_features == 1 else range(layer.out_features)
        indices = {name: max(0, int(label)) for label in labels for name in (label, str(label))}
        class_weight = class_weight_by_index(self.settings.class_weight, indices)
        settings = replace(self.settings, class_weight=class_weight)
        if self.method == "sgd":
            learner = Learner.for_sgd(layer, taken_from(settings, SGDSettings))
        elif sum(parameter.dim() == 2 for parameter in parameters) > 1:
            raise ValueError("the rule trains one layer's weight; hidden layers need SGD")
        else:
            weight, rule = parameters[0], taken_from(settings, RuleSettings)
            learner = Learner.for_rule(weight.shape, len(parameters) > 1, weight, rule, self.seed)
            learner.method.mix_every = self.mix_every  # type: ignore[union-attr]
        self.run = Training(learner, self.seed)
        # A submodule, so that DDP shares its gradients.
        self.network: nn.Module | None = learner.method.network
        if not self._is_blank() and (self.method == "sgd" or any(map(Tensor.any, parameters))):
            self.run.start_from(parameters)

    def _is_blank(self) -> bool:
        """Who names a rate or a margin expects plain training, from the weights as they are."""
        return self.run.learner.profile.standardizes and is_untrained(self.layer)

    def _begin(self) -> None:
        run, loader = self.run, self.trainer.train_dataloader
        if run.learner.method.keep == "best" and isinstance(loader, Iterator):
            raise ValueError("keep='best' reads the rows again, which an iterator does not allow")
        judging = self._validation_sample(run.ranks) if run.wants_judge else None
        run.begin_reading(self._training_rows if can_be_read_again(loader) else None, judging)
        if not self._is_restored:
            run.go_on(self._training_rows)

    def _training_rows(self) -> Iterator[Batch]:
        return self._read(self.trainer.train_dataloader, self.trainer.num_training_batches)

    def _close_epoch(self) -> None:
        self._is_in_epoch, run = False, self.run
        with self._starting_over_on_error(), self._learners_threads():
            measure = run.end_epoch(self._training_rows)
            if self.is_watched:
                self._publish()
        self._seconds += time.perf_counter() - self._began
        record = {"epoch": run.stopping.epochs, "seconds": self._seconds}
        record[run.learner.method.measure_name] = measure
        if run.judge and run.judge.latest and not self.trainer.enable_validation:
            record["validation_accuracy"], run.judge.latest = run.judge.latest.accuracy(), None
        self.history.append(record)

    def _publish(self) -> None:
        self._is_layer_behind = False
        if self.run.learner.rows_learned:
            set_parameters(self.layer, self.run.kept())
            self._published = checksum(self.layer.parameters())

    def _learners_threads(self) -> AbstractContextManager[None]:
        return self.run.learner.method.threads() if self.encoder is None else nullcontext()

    @contextmanager
    def _outside_epochs(self) -> Iterator[None]:
        """For the learner's work before and after the epochs, which counts as training time."""
        began = time.perf_counter()
        with self._learners_threads():
            yield
        self._seconds += time.perf_counter() - began

    @contextmanager
    def _starting_over_on_error(self) -> Iterator[None]:
        """After bad input, another `fit` starts from the layer, which still has sound weights."""
        try:
            yield
        except ValueError:
            self._is_in_epoch = self._is_layer_behind = False
            self._start_anew()
            raise
