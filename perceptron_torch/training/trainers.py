"""The Lightning `Trainer` that `train` and `compare` use."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

from perceptron_torch.data.dataset import Dataset
from perceptron_torch.learning.calibration import NO_BETTER_THAN_GUESSING
from perceptron_torch.learning.settings import require_count
from perceptron_torch.training.settings import TRAINER_DEFAULTS, ModelSettings

# Both are estimates from counting kernel launches; neither has been measured on a GPU. With fewer
# weights, launching a block of rows costs more than the CPU takes for it. With fewer products in
# an epoch, the CPU has finished before the GPU has started up.
_FEWEST_WEIGHTS_FOR_GPU, _FEWEST_PRODUCTS_FOR_GPU = 100_000, 2e10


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
    options["enable_progress_bar"] = False  # Lightning's has a bar for each epoch.
    if TorchElasticEnvironment.detect() and (processes := int(os.environ["WORLD_SIZE"])) > 1:
        options["num_nodes"] = processes // int(os.environ["LOCAL_WORLD_SIZE"])
        if options.get("strategy", "auto") == "auto":
            options["strategy"] = "ddp"
    return Trainer(**options)
