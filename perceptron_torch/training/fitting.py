"""Training one model on one dataset: the code that `train` and `compare` share."""

import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch import Tensor

from perceptron_torch import kernels
from perceptron_torch.data.dataset import Dataset
from perceptron_torch.data.splitting import Split
from perceptron_torch.functional import class_indices
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.inputs.limits import require_model_size
from perceptron_torch.inputs.targets import unit_count
from perceptron_torch.kernels import Rule, Weights
from perceptron_torch.kernels.cpu.shuffle import shuffled_orders
from perceptron_torch.layers import Layer, Perceptron
from perceptron_torch.learning.metrics import Quality, Tally
from perceptron_torch.learning.stopping import require_count
from perceptron_torch.saved.model import KINDS, Model
from perceptron_torch.training import descent
from perceptron_torch.training.batches import SplitData
from perceptron_torch.training.module import PerceptronModule
from perceptron_torch.training.settings import TRAINER_DEFAULTS, ModelSettings

_STEPS_PER_BATCH = 256  # Enough to hide Lightning's cost, few enough to answer a signal soon.


@dataclass
class Fit:
    model: Model
    history: list[dict[str, float]]
    stop_reason: str
    lr: float | None
    device: torch.device

    @property
    def seconds(self) -> float:
        """Spent in training, without validation and checkpoints."""
        return self.history[-1]["seconds"]

    def judge(self, split: Split) -> tuple[Quality, Tensor]:
        """The quality on a split, and each row's predicted class index."""
        slabs = split.slabs(self.model.layer.out_features)
        predicted = rows.joined(map(class_indices, self.model.score_slabs(slabs, self.device)))
        tally = Tally(len(self.model.classes))
        tally.update(predicted, split.y)
        return tally.compute(), predicted


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's banners and its advice on set-ups, which a run has chosen on purpose."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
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
        # Sparse rows run through the CPU kernel anyway, and MPS has neither it nor float64.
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


def prepare(
    dataset: Dataset, settings: ModelSettings, trainer: Trainer, seed: int
) -> Callable[[Path | None], Fit]:
    """Check the settings, and return the function that trains, from a checkpoint or afresh."""
    device = trainer.strategy.root_device
    if settings.kind == "class_means":
        return lambda checkpoint: _class_means(dataset, device)

    count, ranks = len(dataset.train), trainer.world_size
    if count < ranks:
        raise ValueError(f"{count} training rows cannot be shared among {ranks} devices")
    is_rule = settings.kind == "perceptron"
    names = "lr", "keep", "patience", "margin", "multiclass", "momentum", "weight_decay", "schedule"
    options = {name: getattr(settings, name) for name in (*names, "max_grad_norm")}
    if is_rule:
        require_count("model.mix_rows", settings.mix_rows)
        most_rows = None if ranks == 1 else settings.mix_rows * ranks
    else:
        size = (
            descent.automatic_batch_size(count)
            if settings.batch_size is None
            else settings.batch_size
        )
        require_count("model.batch_size", size)
        # These two need automatic optimisation, where a batch is one step.
        if trainer.gradient_clip_val or trainer.accumulate_grad_batches > 1:
            most_rows = size
        else:
            most_rows, options["batch_size"] = size * _STEPS_PER_BATCH, -(-size // ranks)

    module = PerceptronModule(new_layer(dataset, settings, seed), **options)
    data = SplitData(dataset, seed, settings.shuffle, most_rows, is_rule)

    def fit(checkpoint: Path | None) -> Fit:
        _load_kernels(dataset, module, device)
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
        if not module.history:
            raise ValueError("the trainer's limits left no epoch to run")
        model = Model(module.layer.cpu(), dataset.preprocessing)
        return Fit(model, module.history, module.stop_reason, module.lr, device)

    return fit


def _load_kernels(dataset: Dataset, module: PerceptronModule, device: torch.device) -> None:
    """Train throwaway weights on a few rows, so that no epoch's time includes compiling."""
    few = shuffled_orders(min(len(dataset.train), 1024), seed=0, first_epoch=0)
    if module.is_rule:
        weight, bias = (torch.zeros_like(p, device=device) for p in module.layer.parameters())
        weights = Weights(weight, bias)
        if module.stopping.keep == "average":
            weights.weight_lag, weights.bias_lag = map(torch.zeros_like, weights.last())
        x = dataset.train.take(few).to(device)
        examples = Batch.checked(x, dataset.train.y[few], features=x.shape[1], units=len(weight))
        margin = None if module.hparams["margin"] is None else 0
        kernels.run(examples, weights, Rule(0, margin, module.hparams["multiclass"]))


def new_layer(dataset: Dataset, settings: ModelSettings, seed: int) -> Layer:
    features, classes = dataset.preprocessing.features, len(dataset.preprocessing.classes.values)
    options: dict[str, Any] = {}
    if settings.kind == "mlp":
        options = {"hidden_sizes": tuple(settings.hidden_sizes), "activation": settings.activation}
    require_model_size(classes, features, options.get("hidden_sizes", ()))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return KINDS[settings.kind](features, out_features=unit_count(classes), **options)


def _class_means(dataset: Dataset, device: torch.device) -> Fit:
    began = time.perf_counter()
    classes, train = len(dataset.preprocessing.classes.values), dataset.train
    y, sums, start = train.y.to(device).long(), torch.zeros((), device=device), 0
    for x in train.slabs():
        sums = sums + rows.class_sums(x.to(device), y[start : start + x.shape[0]], classes)
        start += x.shape[0]
    layer = Perceptron.from_means(sums / torch.bincount(y)[:, None]).cpu()
    history = [{"epoch": 1, "seconds": time.perf_counter() - began}]
    return Fit(Model(layer, dataset.preprocessing), history, "closed_form", None, device)
