"""A run's progress bar and its checkpoint."""

import time
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from tqdm import tqdm

from perceptron_torch.output import files
from perceptron_torch.training import folder

_TRAINING_PER_SAVING = 20


class EpochBar(Callback):
    """One bar for the whole run, shown only on a terminal."""

    _bar: Any = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._bar = tqdm(
            total=trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None,
            initial=trainer.current_epoch,
            bar_format="epoch {n:.1f}/{total_fmt} |{bar:25}| {elapsed}{postfix}",
            leave=False,
            miniters=0,
            disable=None if trainer.is_global_zero else True,
        )

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        latest = module.history[-1] if module.history else {}
        figures = {name: latest[name] for name in latest if name not in ("epoch", "seconds")}
        epochs = trainer.current_epoch + (index + 1) / trainer.num_training_batches
        self._bar.set_postfix(figures, refresh=False)
        self._bar.update(epochs - self._bar.n)

    def on_train_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()


class AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(Path(path), "wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch hides a full disk's error behind its own.
                raise (error.__context__ or error) from None


class RunCheckpoint(Checkpoint):
    """Saves between epochs: the first, the last, and as often as costs a twentieth of the time.

    An interrupted run repeats the epochs since then, and so ends with the same bits.
    """

    # Set once they are known. Only the first rank, which writes, needs them.
    home: Path = Path()
    about_run: dict[str, Any] | None = None
    _due = 0.0

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        is_last = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        is_last |= 0 <= trainer.max_steps <= trainer.global_step
        began = time.perf_counter()
        if not trainer.strategy.broadcast(is_last or began >= self._due):
            return
        trainer.save_checkpoint(self.home / folder.CHECKPOINT, weights_only=False)
        if trainer.is_global_zero:
            files.write_records(self.home / folder.EPOCHS, module.history)
        self._due = time.perf_counter() + _TRAINING_PER_SAVING * (time.perf_counter() - began)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["run"] = self.about_run
