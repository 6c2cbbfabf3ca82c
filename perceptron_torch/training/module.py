"""One LightningModule for the rule and for gradient training. The learners do the training."""

import inspect
import math
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from perceptron_torch.inputs.batch import Batch, Converted
from perceptron_torch.kernels import mixing
from perceptron_torch.layers import Layer, Perceptron
from perceptron_torch.learning.calibration import NO_BETTER_THAN_GUESSING
from perceptron_torch.learning.learner import Learner
from perceptron_torch.learning.ranks import Ranks
from perceptron_torch.learning.settings import (
    LearnerSettings,
    RuleSettings,
    SGDSettings,
    names_in,
    require_effect,
    require_one_of,
)
from perceptron_torch.learning.starts import set_parameters
from perceptron_torch.learning.states import moved
from perceptron_torch.learning.stopping import EPOCH_LIMIT
from perceptron_torch.training import checkpoints
from perceptron_torch.training.batches import Batches
from perceptron_torch.training.drivers import RuleDriver, SGDDriver
from perceptron_torch.training.evaluating import EvaluatingModule, LabelStyle


class PerceptronModule(EvaluatingModule):
    """Trains a layer by the perceptron rule, or by SGD on the squared error.

    A batch is (x, y), (x, y, row weights) or a dict. Training moves a copy of the weights, and
    after each epoch `layer` receives the kept ones, for raw rows. So validation, test, prediction
    and your own reference to the layer all use those. Other keyword arguments are the fields of
    `perceptron_torch.learning.settings.LearnerSettings`.

    Args:
        layer: A Perceptron, SigmoidPerceptron or MultiLayerPerceptron. It may be left out only in
            load_from_checkpoint.
        encoder: A frozen module that turns a batch's inputs into the layer's rows.
        method: By default a Perceptron gets the rule, and the others SGD.
        mix_every: Rule, on several devices: the batches between averagings of their weights.

    Attributes:
        history: a dict for each epoch.
        quality: the figures and confusion matrix of the latest "val" and "test".
    """

    def __init__(
        self,
        layer: Layer | None = None,
        *,
        encoder: nn.Module | None = None,
        method: Literal["rule", "sgd"] | None = None,
        mix_every: int | None = 1,
        **settings: Any,
    ) -> None:
        super().__init__(encoder)
        self.settings = LearnerSettings(**settings)
        self.settings.check()
        require_one_of("method", method, ("rule", "sgd", None))
        mixing.require_interval(mix_every)
        self.method, self.mix_every = method, mix_every
        self.history: list[dict[str, float]] = []
        self._allows_idle_settings = checkpoints.are_version_1_settings(settings)
        self._is_restored = self._is_in_epoch = False
        self.starts_from_layer = False  # Even if its weights look untrained; see `SGDLearner`.
        if layer is not None:
            self._adopt(layer)
        hyperparameters = {"method": self.method, "mix_every": mix_every} | vars(self.settings)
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
    def learner(self) -> Learner:
        return self._driver.learner

    @property
    def stop_reason(self) -> str:
        """One of "converged" (an epoch without updates), "plateau" and "epoch_limit"."""
        return self.learner.stopping.reason or EPOCH_LIMIT

    def setup(self, stage: str) -> None:
        if not hasattr(self, "layer"):
            raise ValueError("PerceptronModule needs a layer, unless it comes from a checkpoint")
        if stage != "fit":
            return
        if self.learner.rows_learned == 0:
            self._new_driver()  # The layer may have been given other weights meanwhile.
        given = [parameter.detach() for parameter in self.layer.parameters()]
        if not self.learner.has_given(given) or (self.starts_from_layer and not self.history):
            self.learner.start_from(given)
        self._is_restored = False
        # DDP would wait for these gradients, which never come. It is set up by `on_fit_start`.
        idle = [self.encoder, self.layer if self.network is not None else None]
        parameters = (p for module in idle if module is not None for p in module.parameters())
        self._thawed = [parameter for parameter in parameters if parameter.requires_grad]
        for parameter in self._thawed:
            parameter.requires_grad_(False)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.learner.to(self.device, next(self.layer.parameters()).dtype)
        self.learner.ranks = Ranks(self.trainer.world_size)
        return self._driver.new_optimizer(self)

    def on_fit_start(self) -> None:
        for parameter in self._thawed:
            parameter.requires_grad_(True)

    def on_train_start(self) -> None:
        began, loader, learner = time.perf_counter(), self.trainer.train_dataloader, self.learner
        with self._reading_again() as batches, self._learners_threads():
            if isinstance(loader, Batches):
                learner.survey(loader.in_file_order())
            elif learner.wants_survey and _can_be_read_again(loader):
                learner.survey(batches)
            if not self._is_restored:
                learner.go_on(batches)
        self._survey_seconds = 0.0 if self.history else time.perf_counter() - began
        self.trainer.should_stop |= learner.stopping.reason is not None

    def on_train_epoch_start(self) -> None:
        self._began, self._epochs_before = (
            time.perf_counter() - self._survey_seconds,
            len(self.history),
        )
        self._survey_seconds = 0.0

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        self._is_in_epoch = True
        with self._starting_over_on_error():
            return self._driver.step(self, self._checked(batch, is_training=True), batch_idx)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._driver.before_optimizer_step(self, optimizer)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Lightning validates before it ends the epoch, and validation must see the kept weights.
        if self.trainer.is_last_batch or batch_idx + 1 >= self.trainer.num_training_batches:
            self._close_epoch()

    def on_validation_start(self) -> None:
        if self._is_in_epoch:
            self._publish()

    def on_validation_end(self) -> None:
        is_after_epoch = self.trainer.state.fn == "fit" and not self.trainer.sanity_checking
        if is_after_epoch and self.history and not self._is_in_epoch and "val" in self.quality:
            self.history[-1]["validation_accuracy"] = self.quality["val"].accuracy

    def on_train_epoch_end(self) -> None:
        if self._is_in_epoch:  # It was cut short, so it proves neither convergence nor a plateau.
            self._close_epoch()
            self.learner.stopping.restart()
            self._publish()
        if len(self.history) == self._epochs_before:  # A loader that can be read once is used up.
            self.trainer.should_stop = True
            return
        name = self.learner.measure_name
        self.log(f"train_{name}", float(self.history[-1][name]), prog_bar=True, sync_dist=True)
        self.trainer.should_stop |= self.learner.stopping.reason is not None

    def on_train_end(self) -> None:
        self.learner.finish()
        if not self.learner.beats_guessing() and self.trainer.is_global_zero:
            warnings.warn(NO_BETTER_THAN_GUESSING, stacklevel=1)

    def on_fit_end(self) -> None:
        self.learner.ranks = Ranks()
        self.learner.to(self.device)  # Lightning has moved the module back to the CPU.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._is_in_epoch:
            self._publish()  # In place, so the checkpoint's state dict sees it.
        checkpoint["perceptron"] = {
            "format_version": checkpoints.CHECKPOINT_VERSION,
            "layer": checkpoints.layer_description(self.layer),
            "learner": self.learner.state_dict(),
            "label_style": dict(vars(self.label_style)),
            "history": self.history,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint["perceptron"]
        if saved.get("format_version", 1) > checkpoints.CHECKPOINT_VERSION:
            raise ValueError("this checkpoint is from a newer release; upgrade perceptron_torch")
        if self.encoder is None and any(k.startswith("encoder.") for k in checkpoint["state_dict"]):
            raise ValueError("this checkpoint was trained behind an encoder; pass encoder=")
        if not hasattr(self, "layer"):
            self._adopt(checkpoints.layer_in(checkpoint))
        checkpoints.require_same_layer(checkpoint, self.layer)
        learner, like = self.learner, self.learner.profile.like
        if checkpoints.is_version_1(checkpoint):
            checkpoints.restore_version_1(checkpoint, learner)
            state = learner.state_dict()
        else:
            state, self.label_style = saved["learner"], LabelStyle(**saved["label_style"])
        if not learner.is_same_kind(state):
            raise ValueError("this checkpoint was trained with another method or keep setting")
        learner.load_state_dict(moved(state, like.device, like.dtype))
        self.history, self._is_restored = list(saved["history"]), True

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
        self._new_driver()

    def _new_driver(self) -> None:
        class_weight = _by_class_index(self.settings.class_weight, self.layer.out_features)
        settings = replace(self.settings, class_weight=class_weight)
        self._driver: RuleDriver | SGDDriver = (
            RuleDriver(self.layer, settings, self.mix_every)
            if self.method == "rule"
            else SGDDriver(self.layer, settings)
        )
        self.network = self._driver.network  # A submodule, so that DDP shares its gradients.
        self.automatic_optimization = self._driver.is_automatic

    def _close_epoch(self) -> None:
        self._is_in_epoch, learner = False, self.learner
        with self._starting_over_on_error(), self._learners_threads():
            if learner.keep == "best":
                with self._reading_again() as batches:
                    measure = learner.end_epoch(batches)
            else:
                measure = learner.end_epoch()
            self._publish()
        earlier = self.history[-1]["seconds"] if self.history else 0
        times = {
            "epoch": learner.stopping.epochs,
            "seconds": earlier + time.perf_counter() - self._began,
        }
        self.history.append(times | {learner.measure_name: measure})

    def _publish(self) -> None:
        if self.learner.rows_learned:
            set_parameters(self.layer, self.learner.kept())

    def _learners_threads(self) -> AbstractContextManager[None]:
        return self.learner.threads() if self.encoder is None else nullcontext()

    @contextmanager
    def _reading_again(self) -> Iterator[Iterable[Batch]]:
        """The training batches, to be read without a trace on the run's random numbers."""
        loader: Any = self.trainer.train_dataloader
        limit = self.trainer.num_training_batches

        def convert(batch: Any) -> Batch:
            batch = self.on_before_batch_transfer(batch, 0)
            batch = self.on_after_batch_transfer(
                self.transfer_batch_to_device(batch, self.device, 0), 0
            )
            return self._checked(batch)

        if self.learner.keep == "best" and isinstance(loader, Iterator):
            raise ValueError("keep='best' reads the rows again, which an iterator does not allow")
        with torch.random.fork_rng(devices=[]):
            yield Converted(loader, convert, None if math.isinf(limit) else int(limit))
            if getattr(loader, "persistent_workers", False):
                iter(loader)  # Rewinds the one iterator that such a loader shares with Lightning.

    @contextmanager
    def _starting_over_on_error(self) -> Iterator[None]:
        """After bad input, another `fit` starts from the layer, which still has sound weights."""
        try:
            yield
        except ValueError:
            self._is_in_epoch = False
            self._new_driver()
            raise


def _can_be_read_again(loader: Any) -> bool:
    if isinstance(loader, DataLoader):
        return not isinstance(loader.dataset, IterableDataset)
    return hasattr(loader, "__len__") and not isinstance(loader, Iterator | IterableDataset)


def _by_class_index(class_weight: Any, units: int) -> Any:
    """One unit's negative class may be called -1, 0 or False."""
    if not isinstance(class_weight, dict):
        return class_weight
    labels = range(-1, 2) if units == 1 else range(units)
    indices = {str(label): max(0, label) for label in labels} | {"False": 0, "True": 1}
    if strangers := [label for label in class_weight if str(label) not in indices]:
        raise ValueError(f"class_weight names {strangers}, which are not classes of this layer")
    return {indices[str(label)]: weight for label, weight in class_weight.items()}
