"""The Lightning `Trainer` that `train` and `compare` use."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

from perceptron_torch.data.dataset import Dataset
from perceptron_torch.learning.calibration import NO_BETTER_THAN_GUESSING
from perceptron_torch.learning.settings import require_count
from perceptron_torch.training.settings import TRAINER_DEFAULTS, ModelSettings


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's banners and its advice on set-ups, which a run has chosen on purpose."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            warnings.filterwarnings("ignore", NO_BETTER_THAN_GUESSING)  # The summary says so.
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def make_trainer(
    dataset: Dataset,
    settings: ModelSettings,
    options: dict[str, Any],
    callbacks: Sequence[Callback] = (),
    checkpoint_io: CheckpointIO | None = None,
) -> Trainer:
    def as_list(name: str) -> list[Any]:
        given = options.get(name) or []
        return list(given) if isinstance(given, list | tuple) else [given]

    options = TRAINER_DEFAULTS | {
        name: value for name, value in options.items() if value is not None
    }
    options["callbacks"] = [*callbacks, *as_list("callbacks")]
    options["plugins"] = as_list("plugins") + ([checkpoint_io] if checkpoint_io else [])
    if options["max_epochs"] != -1:
        require_count("trainer.max_epochs", options["max_epochs"])
    if len(dataset.validation) == 0:
        options["limit_val_batches"] = 0
    if options.get("accelerator", "auto") == "auto":
        # Sparse rows run through the CPU kernel anyway.
        wants_cpu = settings.kind == "perceptron" and dataset.train.x.is_sparse_csr
        options["accelerator"] = "cuda" if torch.cuda.is_available() and not wants_cpu else "cpu"
    if options.get("devices", "auto") == "auto":
        # One, since several change the rule's sequence; unless torchrun has started several.
        options["devices"] = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if TorchElasticEnvironment.detect() and (processes := int(os.environ["WORLD_SIZE"])) > 1:
        options["num_nodes"] = processes // int(os.environ["LOCAL_WORLD_SIZE"])
        if options.get("strategy", "auto") == "auto":
            options["strategy"] = "ddp"
    return Trainer(**options)
