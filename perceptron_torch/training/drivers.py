"""How Lightning's training step drives each method."""

from collections.abc import Callable
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from perceptron_torch.inputs.batch import Batch
from perceptron_torch.learning.descent import SGDMethod
from perceptron_torch.learning.learner import Learned
from perceptron_torch.learning.training import Training


class StepCounter(Optimizer):
    """Lightning counts steps, and so writes checkpoints, only through an optimizer's `step`."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return closure() if closure else None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The learner has all the state."""


def new_optimizer(module: LightningModule, run: Training) -> Optimizer:
    method, plugin = run.learner.method, module.trainer.precision_plugin
    if isinstance(method, SGDMethod):
        if method.settings.schedule == "one_cycle" and (module.trainer.max_epochs or 0) < 1:
            raise ValueError("schedule='one_cycle' needs the trainer's max_epochs")
        return method.new_optimizer()
    if getattr(plugin, "scaler", None):  # It would wait for gradients that never come.
        plugin.scaler = None  # type: ignore[attr-defined]
    return StepCounter(module.get_submodule("layer").parameters(), {"lr": method.lr})


def training_step(module: LightningModule, run: Training, batch: Batch, index: int) -> Any:
    """One step for the rule or for automatic optimisation; with `batch_size`, several by hand."""
    trainer, method = module.trainer, run.learner.method
    epochs, batches = trainer.max_epochs or 1, trainer.num_training_batches
    start, end = ((trainer.current_epoch + (index + i) / batches) / epochs for i in (0, 1))
    run.place_in_cycle(start, end, len(batch))
    if isinstance(method, SGDMethod) and module.automatic_optimization:
        return _loss_of(run, method, batch)
    optimizer: Any = module.optimizers()

    def descend(loss: Tensor) -> bool:
        module.manual_backward(loss)
        optimizer.step()
        return not 0 <= trainer.max_steps <= trainer.global_step

    is_watched = isinstance(method, SGDMethod) and module.is_watched
    with method.threads():
        run.learn(batch, descend if is_watched else None)
    if not is_watched:
        optimizer.step()  # There are no gradients, so it only counts the batch.
    return None


def before_optimizer_step(module: LightningModule, run: Training, optimizer: Optimizer) -> None:
    if isinstance(method := run.learner.method, SGDMethod):
        scaler = getattr(module.trainer.precision_plugin, "scaler", None)
        if scaler is not None and optimizer.defaults["fused"]:
            scaler.unscale_(optimizer)  # Lightning leaves this to a fused optimizer's step.
        method.clip_gradients()


def _loss_of(run: Training, method: SGDMethod, batch: Batch) -> Tensor | None:
    for step in method.steps(run.learner.admit(batch), size=max(1, len(batch))):
        loss = method.loss(step)
        run.count(Learned(loss.detach() * len(step.signs), len(step.signs)))
        return loss
    if run.ranks.count > 1:  # The other ranks wait for a gradient.
        return 0 * torch.stack([tensor.sum() for tensor in method.network.parameters()]).sum()
    return None
