"""How Lightning's training step drives each learner."""

from collections.abc import Callable
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from perceptron_torch.inputs.batch import Batch
from perceptron_torch.layers import Layer
from perceptron_torch.learning.descent import SGDLearner
from perceptron_torch.learning.rule import RuleLearner
from perceptron_torch.learning.settings import LearnerSettings, RuleSettings, SGDSettings
from perceptron_torch.training.batches import Batches
from perceptron_torch.training.callbacks import EpochBar, RunCheckpoint


class StepCounter(Optimizer):
    """Lightning counts steps, and so writes checkpoints, only through an optimizer's `step`."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return closure() if closure else None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The learner has all the state."""


class RuleDriver:
    """One step for each batch, whatever its size."""

    is_automatic = False
    network = None

    def __init__(self, layer: Layer, settings: LearnerSettings, mix_every: int | None) -> None:
        self.learner = RuleLearner.from_layer(layer, RuleSettings.taken_from(settings))
        self.learner.mix_every = mix_every

    def new_optimizer(self, module: LightningModule) -> Optimizer:
        plugin: Any = module.trainer.precision_plugin
        if getattr(plugin, "scaler", None):  # It would wait for gradients that never come.
            plugin.scaler = None
        return StepCounter(module.get_submodule("layer").parameters(), {"lr": self.learner.lr})

    def step(self, module: LightningModule, batch: Batch, batch_idx: int) -> None:
        with self.learner.threads():
            self.learner.learn(batch)
        optimizer: Any = module.optimizers()
        optimizer.step()

    def before_optimizer_step(self, module: LightningModule, optimizer: Optimizer) -> None:
        """The rule has no gradients to clip."""


class SGDDriver:
    """One step a batch by automatic optimisation, or with `batch_size` several by hand."""

    def __init__(self, layer: Layer, settings: LearnerSettings) -> None:
        self.learner = SGDLearner(layer, SGDSettings.taken_from(settings))
        self.network, self.is_automatic = self.learner.network, settings.batch_size is None

    def new_optimizer(self, module: LightningModule) -> Optimizer:
        is_cycling = self.learner.settings.schedule == "one_cycle"
        if is_cycling and (module.trainer.max_epochs or 0) < 1:
            raise ValueError("schedule='one_cycle' needs the trainer's max_epochs")
        return self.learner.new_optimizer()

    def step(self, module: LightningModule, batch: Batch, batch_idx: int) -> Tensor | None:
        trainer, learner = module.trainer, self.learner
        epochs, batches = trainer.max_epochs or 1, trainer.num_training_batches
        start, end = ((trainer.current_epoch + (batch_idx + i) / batches) / epochs for i in (0, 1))
        learner.place_in_cycle(start, end, len(batch))
        if self.is_automatic:
            losses = list(learner.losses(batch))
            if not losses and trainer.world_size > 1:  # The other ranks wait for a gradient.
                return 0 * torch.stack([tensor.sum() for tensor in learner.parameters()]).sum()
            return losses[0] if losses else None

        optimizer: Any = module.optimizers()
        if _needs_no_hooks(trainer):
            learner.learn(batch)
            optimizer.step()  # There are no gradients left, so it only counts the batch.
            return None

        def take_step(loss: Tensor) -> bool:
            module.manual_backward(loss)
            optimizer.step()
            return not 0 <= trainer.max_steps <= trainer.global_step

        learner.learn(batch, take_step)
        return None

    def before_optimizer_step(self, module: LightningModule, optimizer: Optimizer) -> None:
        scaler = getattr(module.trainer.precision_plugin, "scaler", None)
        if scaler is not None and optimizer.defaults["fused"]:
            scaler.unscale_(optimizer)  # Lightning leaves this to a fused optimizer's step.
        self.learner.clip_gradients()


def _needs_no_hooks(trainer: Trainer) -> bool:
    """Whether this is a plain run of `train` or `compare`, in which nobody watches single steps.

    Lightning's hooks around them would add a third to a small step.
    """
    is_plain = trainer.world_size == 1 and trainer.precision == "32-true" and trainer.max_steps < 0
    callbacks = getattr(trainer, "callbacks", [])
    has_own_callbacks = all(isinstance(each, EpochBar | RunCheckpoint) for each in callbacks)
    return is_plain and has_own_callbacks and isinstance(trainer.train_dataloader, Batches)
