"""The Lightning `Trainer` that `train` and `compare` use, with its progress bar and checkpoint."""

import logging
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from tqdm import tqdm

from perceptron_torch.data.dataset import Dataset
from perceptron_torch.data.settings import as_list
from perceptron_torch.learning.calibration import NO_BETTER_THAN_GUESSING
from perceptron_torch.learning.settings import require_count
from perceptron_torch.output import files
from perceptron_torch.training import folder
from perceptron_torch.training.settings import TRAINER_DEFAULTS, ModelSettings

# Both are estimates from counting kernel launches; neither has been measured on a GPU. With fewer
# weights, launching a block of rows costs more than the CPU takes for it. With fewer products in
# an epoch, the CPU has finished before the GPU has started up.
_FEWEST_WEIGHTS_FOR_GPU, _FEWEST_PRODUCTS_FOR_GPU = 100_000, 2e10
_TRAINING_PER_SAVING = 20


class DeviceChoice(NamedTuple):
    accelerator: Any
    reason: str


def choose_device(dataset: Dataset, model: ModelSettings, options: dict[str, Any]) -> DeviceChoice:
    """What the user named, or else the device that should be faster for this much work."""
    if options.get("accelerator") not in (None, "auto"):
        return DeviceChoice(options["accelerator"], "as asked")
    if not torch.cuda.is_available():
        return DeviceChoice("cpu", "as there is no CUDA device")
    names_devices = options.get("devices") not in (None, "auto", 1, "1")
    if names_devices or TorchElasticEnvironment.detect() or model.backend in ("torch", "triton"):
        return DeviceChoice("cuda", "for the devices or the back end asked for")
    if dataset.train.x.is_sparse_csr:
        return DeviceChoice("cpu", "as the rows are sparse; trainer.accelerator overrides that")
    about = dataset.preprocessing
    hidden = np.ravel(model.hidden_sizes).tolist() if model.kind == "mlp" else []
    weights = sum(n * m for n, m in pairwise([about.features, *hidden, about.units]))
    rows = len(dataset.train)
    is_large = weights >= _FEWEST_WEIGHTS_FOR_GPU and rows * weights >= _FEWEST_PRODUCTS_FOR_GPU
    reason = f"likely the faster for {rows:,} rows and {weights:,} weights"
    return DeviceChoice(
        "cuda" if is_large else "cpu", f"{reason}; trainer.accelerator overrides that"
    )


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's banners and its advice on set-ups, which a run has chosen on purpose.

    Its complaints about the settings become a `ValueError`, like all other bad input.
    """
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            warnings.filterwarnings("ignore", NO_BETTER_THAN_GUESSING)  # The summary says so.
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
    except (MisconfigurationException, torch.OutOfMemoryError) as error:
        raise ValueError(str(error)) from error
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def make_trainer(dataset: Dataset, settings: ModelSettings, options: dict[str, Any]) -> Trainer:
    """`options` are the Trainer's arguments, where `None` stands for the default."""
    given = {name: value for name, value in options.items() if value is not None}
    options = TRAINER_DEFAULTS | {"max_epochs": settings.most_epochs} | given
    if options["max_epochs"] != -1:
        require_count("trainer.max_epochs", options["max_epochs"])
    if len(dataset.validation) == 0:
        options["limit_val_batches"] = 0
    options["accelerator"] = choose_device(dataset, settings, options).accelerator
    if options.get("devices", "auto") == "auto":
        # One, since several change the rule's sequence; unless torchrun has started several.
        options["devices"] = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    own = {"enable_progress_bar": EpochBar(), "enable_checkpointing": RunCheckpoint()}
    callbacks = [callback for key, callback in own.items() if options.get(key, True)]
    options["callbacks"] = [*callbacks, *as_list(options.get("callbacks"))]
    options["plugins"] = [*as_list(options.get("plugins")), AtomicCheckpointIO()]
    options["enable_progress_bar"] = False  # Lightning's has a bar for each epoch.
    if TorchElasticEnvironment.detect() and (processes := int(os.environ["WORLD_SIZE"])) > 1:
        options["num_nodes"] = processes // int(os.environ["LOCAL_WORLD_SIZE"])
        if options.get("strategy", "auto") == "auto":
            options["strategy"] = "ddp"
    return Trainer(**options)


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
