"""The same work through each interface, gradient training, and starting up."""

import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from benchmarks import public_sets
from benchmarks.measuring import Bench, Rows, Seconds, Workload, times
from benchmarks.rule import HUNDRED, TEN
from perceptron_torch import (
    MultiLayerPerceptronClassifier,
    Perceptron,
    PerceptronClassifier,
    PerceptronRule,
    Probe,
    SigmoidPerceptronClassifier,
    load,
)
from perceptron_torch.data.dataset import Dataset, load_dataset
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.kernels.threads import torch_limited_to
from perceptron_torch.training.one_model import ModelJob, TrainedModel
from perceptron_torch.training.settings import ModelSettings
from perceptron_torch.training.trainers import make_trainer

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


def train(dataset: Dataset, model: ModelSettings, epochs: int, device: str = "cpu") -> TrainedModel:
    trainer = make_trainer(dataset, model, QUIET | {"max_epochs": epochs, "accelerator": device})
    return ModelJob(dataset, model, trainer, seed=0).run()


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
            rule = PerceptronRule(layer.parameters(), 0.5, "auto", average=True)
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


def steps(bench: Bench, batches: int = 300) -> Rows:
    """What a baseline costs in each step of someone's training loop."""
    for name, x, y in _batch_sources(bench, batches):
        size, features, classes = len(x) // batches, x.shape[1], int(y.max()) + 1
        pairs = list(zip(*(torch.from_numpy(a).split(size) for a in (x, y)), strict=True))
        linear, layer = torch.nn.Linear(features, classes), Perceptron(features, classes)
        optimizer, rule = (
            torch.optim.SGD(linear.parameters(), 0.1),
            PerceptronRule(layer.parameters()),
        )
        stepping = (
            partial(_sgd_step, linear, optimizer),
            partial(_rule_step, rule),
            Probe(features, classes).update,
            Probe(features, classes, memory="auto").update,
        )
        totals = bench.time(*(partial(_each, step, pairs) for step in stepping))
        row = {"rows × features, classes": f"{size} × {features}, {classes:,}, {name}"}
        row["SGD step"] = f"{totals[0] / batches * 1e6:,.0f} µs"
        faces = "`rule.step`", "`Probe.update`", 'with `memory="auto"`'
        for face, total in zip(faces, totals[1:], strict=True):
            row[face] = times(totals[0], total)
        yield "one batch, against an SGD step of an `nn.Linear`", row


def _batch_sources(bench: Bench, batches: int) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for size, features, classes in (48, 400, 60), (256, 768, 10), (512, 768, 1000):
        x, y, _, _ = Workload(size * batches, features, classes, 1, distance=5).make()
        yield "synthetic", x, y
    for name, sample in public_sets.embeddings(bench.data, "*-gpt2"):
        if len(sample.y) >= 10_000:
            drawn = np.random.default_rng(0).integers(len(sample.y), size=256 * batches)
            yield name, sample.x[drawn], sample.y[drawn]


def _each(step: Callable[..., Any], pairs: list[tuple[Any, Any]]) -> None:
    for x, y in pairs:
        step(x, y)


def _sgd_step(linear: torch.nn.Module, optimizer: Any, x: Any, y: Any) -> None:
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(linear(x), y).backward()
    optimizer.step()


def _rule_step(rule: PerceptronRule, x: Any, y: Any) -> None:
    rule.step(inputs=x, targets=y)


def sgd(
    bench: Bench, device: str = "cpu", sizes: tuple[int, ...] = (32, 256), epochs: int = 2
) -> Rows:
    with TemporaryDirectory() as folder:
        dataset = as_dataset(bench, TEN, folder)
    x, y = dataset.train.x.to(device), dataset.train.y.to(device)
    signs = 2 * torch.eye(10, device=device)[y.long()] - 1

    def bare_loop(kind: str, batch_size: int, threads: int) -> None:
        """The same steps with nothing around them, and so with the MLP's clipping."""
        hidden = [torch.nn.Linear(784, 128), torch.nn.ReLU()] if kind == "mlp" else []
        network = torch.nn.Sequential(*hidden, torch.nn.Linear(128 if hidden else 784, 10)).to(
            device
        )
        parameters = list(network.parameters())
        optimizer = torch.optim.SGD(parameters, lr=0.01, momentum=0.9, fused=True)
        with torch_limited_to(threads):
            for _ in range(epochs):
                for part in torch.randperm(len(x), device=device).split(batch_size):
                    optimizer.zero_grad()
                    (torch.tanh(network(x[part]) / 2) - signs[part]).square().sum(
                        1
                    ).mean().backward()
                    if hidden:
                        torch.nn.utils.clip_grad_norm_(parameters, 0.3)
                    optimizer.step()

    estimators: dict[Any, Any] = {
        "sigmoid": SigmoidPerceptronClassifier,
        "mlp": partial(MultiLayerPerceptronClassifier, activation="relu"),
    }
    for (kind, estimator), size in itertools.product(estimators.items(), sizes):
        model = ModelSettings(kind, batch_size=size, activation="relu").without_idle()
        by_estimator, by_lightning, *bare = bench.time(
            partial(estimator(batch_size=size, max_iter=epochs).fit, x, y),
            partial(train, dataset, model, epochs, device),
            *(partial(bare_loop, kind, size, n) for n in {1, torch.get_num_threads()}),
        )
        yield (
            f"SGD on {device}, {epochs} epochs of {len(x):,} × 784",
            {
                "model": kind,
                "batch size": size,
                "bare loop": min(bare),
                "estimator's speed-up": times(min(bare), by_estimator),
                "Lightning's speed-up": times(min(bare), by_lightning),
            },
        )


def cold(bench: Bench) -> Rows:
    def python(program: str, **environment: str) -> float:
        arguments, began = [sys.executable, "-c", program], time.perf_counter()
        subprocess.run(
            arguments, check=True, stdout=subprocess.DEVNULL, env=os.environ | environment
        )
        return time.perf_counter() - began

    def uncached(program: str) -> float:
        with TemporaryDirectory() as folder:
            return python(program, NUMBA_CACHE_DIR=folder)

    def trained() -> float:
        with TemporaryDirectory() as folder:
            began = time.perf_counter()
            command(f"train --config rule --output {folder}")
            return time.perf_counter() - began

    made = "from perceptron_torch import Perceptron as P, PerceptronRule as R; import torch\n"
    made += "rule = R(P(768, 100).parameters())\n"
    stepped = made + "rule.step(inputs=torch.ones(999, 768), targets=torch.arange(999) % 100)"
    fitted = "; P().fit([[0.0], [1.0]], [0, 1])"
    programs: dict[str, Callable[[], float]] = {
        "import torch": partial(python, "import torch"),
        "import ours, make a layer and a rule": partial(python, made),
        "and a first step, kernel cached": partial(python, stepped),
        "and a first step, compiling the kernel": partial(uncached, stepped),
        "import our estimator and fit": partial(
            python, f"from perceptron_torch import PerceptronClassifier as P{fitted}"
        ),
        "import lightning": partial(python, "import lightning"),
        "train --config rule": trained,
        "--help": partial(python, "from perceptron_torch.cli import main; main(['--help'])"),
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
