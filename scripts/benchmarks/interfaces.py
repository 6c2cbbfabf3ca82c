"""The same work through each interface, gradient training, and starting up."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.measuring import Bench, Rows, Seconds, Workload, times
from benchmarks.rule import HUNDRED, TEN
from perceptron_torch import Perceptron, PerceptronClassifier, PerceptronRule, load
from perceptron_torch.data.dataset import Dataset, load_dataset
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.training import fitting
from perceptron_torch.training.settings import ModelSettings

QUIET: dict[str, Any] = {"enable_progress_bar": False, "enable_checkpointing": False}


def command(line: str, **environment: str) -> None:
    arguments = [sys.executable, "-m", "perceptron_torch", *line.split()]
    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL, env=os.environ | environment)


def as_dataset(bench: Bench, workload: Workload, folder: str) -> Dataset:
    x, y, _, _ = workload.make(bench.scale)
    np.savez(f"{folder}/rows.npz", x=x, y=y)
    return load_dataset(
        DataSettings(source=f"{folder}/rows.npz", test_fraction=0, validation_fraction=0)
    )


def train(dataset: Dataset, model: ModelSettings, epochs: int, device: str = "cpu") -> fitting.Fit:
    trainer = fitting.make_trainer(
        dataset, model, QUIET | {"max_epochs": epochs, "accelerator": device}
    )
    return fitting.prepare(dataset, model, trainer, seed=0)(None)


def interfaces(bench: Bench) -> Rows:
    workloads = [Workload(1500, 50, 7, 20), Workload(1_000_000, 20, 2, 10), TEN, HUNDRED]
    measured = [_through_each(bench, workload) for workload in workloads]
    yield from (("an epoch through each interface", row) for row, _ in measured)
    yield from (("predict through each interface", row) for _, row in measured)


def _through_each(
    bench: Bench, workload: Workload, epochs: int = 10
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The default rule: joint, with a margin and averaging."""
    with TemporaryDirectory() as folder:
        dataset = as_dataset(bench, workload, folder)
        x, y = dataset.train.x, dataset.train.y
        estimator = PerceptronClassifier(max_iter=epochs, patience=None)

        def by_optimizer() -> None:
            layer = Perceptron(x.shape[1], len(estimator.coef_))
            rule = PerceptronRule(layer.parameters(), 0.5, estimator.margin_, average=True)
            for _ in range(epochs):
                rule.step(inputs=x, targets=y, order=torch.randperm(len(x)))

        by_lightning = partial(train, dataset, ModelSettings(patience=None), epochs)
        totals = bench.time(lambda: estimator.fit(x, y), by_optimizer, by_lightning)
        line = f"train --data.source {folder}/rows.npz --data.test_fraction 0"
        line += " --data.validation_fraction 0 --model.patience null --trainer.accelerator cpu"
        command(f"{line} --trainer.max_epochs {epochs} --output {folder}/run")
        scripted = json.loads(Path(folder, "run", "metrics.json").read_text())["train_seconds"]

        layer, model, array = (
            estimator.layer_.requires_grad_(False),
            load(f"{folder}/run"),
            x.numpy(),
        )
        line = f"predict --model {folder}/run --data {folder}/rows.npz --no-scores"
        predicting = bench.time(
            lambda: estimator.predict(x),
            lambda: layer.predict(x),
            lambda: model.predict(array),
            lambda: command(line),
        )

    name = {"rows × features, classes": str(workload).rpartition(",")[0]}
    faces = zip(("optimizer", "Lightning", "train.py"), [*totals[1:], scripted], strict=True)
    epoch = {"estimator": Seconds.of([totals[0] / epochs])} | {
        face: times(t, totals[0]) for face, t in faces
    }
    return name | epoch, name | dict(
        zip(("estimator", "layer", "saved model", "whole command"), predicting, strict=True)
    )


class _PlainModule(LightningModule):
    """What one would write without this library."""

    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        hidden = [torch.nn.Linear(sizes[0], sizes[1]), torch.nn.ReLU()] if len(sizes) == 3 else []
        self.network = torch.nn.Sequential(*hidden, torch.nn.Linear(sizes[-2], sizes[-1]))

    def training_step(self, batch: Any) -> torch.Tensor:
        return (torch.tanh(self.network(batch[0]) / 2) - batch[1]).square().sum(dim=1).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def sgd(
    bench: Bench, device: str = "cpu", sizes: tuple[int, ...] = (32, 256), epochs: int = 2
) -> Rows:
    with TemporaryDirectory() as folder:
        dataset = as_dataset(bench, TEN, folder)
    rows = TensorDataset(dataset.train.x, 2 * torch.eye(10)[dataset.train.y.long()] - 1)

    def plainly(layers: list[int], batch_size: int) -> None:
        trainer = Trainer(
            accelerator=device,
            devices=1,
            max_epochs=epochs,
            logger=False,
            enable_model_summary=False,
            **QUIET,
        )
        trainer.fit(_PlainModule(layers), DataLoader(rows, batch_size, shuffle=True))

    for kind, layers in ("sigmoid", [784, 10]), ("mlp", [784, 128, 10]):
        for size in sizes:
            model = ModelSettings(kind, batch_size=size, activation="relu")  # type: ignore[arg-type]
            we, plain = bench.time(
                partial(train, dataset, model, epochs, device), partial(plainly, layers, size)
            )
            row = {"model": kind, "batch size": size, "ours": we, "plain script": plain}
            yield (
                f"SGD on {device}, {epochs} epochs of {len(rows):,} × 784",
                row | {"speed-up": times(plain, we)},
            )


def cold(bench: Bench) -> Rows:
    def python(program: str, **environment: str) -> float:
        arguments, began = [sys.executable, "-c", program], time.perf_counter()
        subprocess.run(arguments, check=True, env=os.environ | environment)
        return time.perf_counter() - began

    def uncached(program: str) -> float:
        with TemporaryDirectory() as folder:
            return python(program, NUMBA_CACHE_DIR=folder)

    made = "from perceptron_torch import Perceptron as P, PerceptronRule as R; import torch\n"
    made += "rule = R(P(768, 100).parameters())\n"
    stepped = made + "rule.step(inputs=torch.ones(999, 768), targets=torch.arange(999) % 100)"
    fitted = "; P().fit([[0.0], [1.0]], [0, 1])"
    programs = {
        "import torch": partial(python, "import torch"),
        "import ours, make a layer and a rule": partial(python, made),
        "and a first step, kernel cached": partial(python, stepped),
        "and a first step, compiling the kernel": partial(uncached, stepped),
        "import our estimator and fit": partial(
            python, f"from perceptron_torch import PerceptronClassifier as P{fitted}"
        ),
        "import scikit-learn's and fit": partial(
            python, f"from sklearn.linear_model import Perceptron as P{fitted}"
        ),
    }
    seconds = bench.time(*programs.values(), own_clock=True)
    for name, taken in zip(programs, seconds, strict=True):
        yield (
            "a new process",
            {"work": name, "time": taken, "against import torch": times(taken, seconds[0])},
        )
