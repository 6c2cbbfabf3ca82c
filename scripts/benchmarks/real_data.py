"""Accuracy and time on public data, which the user supplies with --fashion and --data."""

import json
import statistics
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from sklearn import linear_model
from sklearn.datasets import load_svmlight_files
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

from benchmarks.interfaces import command
from benchmarks.measuring import Bench, Rows, Seconds, times
from benchmarks.rule import ours, theirs
from perceptron_torch import PerceptronClassifier
from perceptron_torch.data.dataset import Source
from perceptron_torch.data.settings import DataSettings
from perceptron_torch.learning.margins import automatic_margin


def real(bench: Bench) -> Rows:
    warnings.simplefilter("ignore", ConvergenceWarning)
    if bench.fashion:
        yield from _fashion(bench, bench.fashion)
    if not bench.data:
        return
    x, y, test_x, test_y = load_svmlight_files([bench.data / "a9a", bench.data / "a9a.t"])
    x.indices, x.indptr = x.indices.astype(np.int32), x.indptr.astype(np.int32)
    models = [PerceptronClassifier(), linear_model.Perceptron()]
    yield from _contest(bench, "a9a", models, x, y, test_x, test_y)

    cells = np.loadtxt(bench.data / "sonar.csv", str, delimiter=",")
    x, y = cells[:, :-1].astype(float), cells[:, -1]
    we = ours(300_000, shuffle=False).fit(x, y)
    models = [we, theirs(we.n_iter_, shuffle=False)]
    yield from _contest(bench, f"sonar, separated at epoch {we.n_iter_:,}", models, x, y, x, y)


def _contest(bench: Bench, title: str, models: list[Any], x: Any, y: Any, *test: Any) -> Rows:
    seconds = bench.time(*(partial(model.fit, x, y) for model in models))
    for model, taken in zip(models, seconds, strict=True):
        figures = {"accuracy": f"{model.score(*test):.4f}", "epochs": int(np.max(model.n_iter_))}
        name = f"`{' '.join(str(model).split())}`"
        yield (
            title,
            {
                "model": name,
                **figures,
                "time": taken,
                "against the first": times(taken, seconds[0]),
            },
        )


def _fashion(bench: Bench, folder: Path) -> Rows:
    dataset = Source(DataSettings(source=str(folder), validation_fraction=0)).split(0)
    arrays = [t.numpy() for split in (dataset.train, dataset.test) for t in (split.x, split.y)]
    models = [
        PerceptronClassifier(max_iter=5),
        PerceptronClassifier(),
        theirs(5, n_jobs=-1),
        linear_model.LogisticRegression(),
        MLPClassifier(random_state=0),
    ]
    yield from _contest(bench, "Fashion-MNIST, estimators", models, *arrays)
    for config in "rule", "sigmoid", "mlp":
        with TemporaryDirectory() as run:
            began = time.perf_counter()
            command(f"train --config {config} --data.source {folder} --output {run}")
            whole = time.perf_counter() - began
            metrics = json.loads(Path(run, "metrics.json").read_text())
        rate = metrics["rows"]["train"] * metrics["epochs"] / metrics["train_seconds"]
        yield (
            "Fashion-MNIST, configs",
            {
                "config": f"{config}.yaml",
                "accuracy": f"{metrics['test_accuracy']:.4f}",
                "epochs": metrics["epochs"],
                "training": Seconds.of([metrics["train_seconds"]]),
                "rows a second": f"{rate:,.0f}",
                "whole command": Seconds.of([whole]),
            },
        )


def defaults(bench: Bench) -> Rows:
    """The mean test accuracy over several sets and splits, for other margins and patiences."""
    sets = [DataSettings(source=name) for name in ("digits", "iris", "wine", "breast_cancer")]
    if bench.fashion:
        sets.append(DataSettings(source=str(bench.fashion)))
    if bench.data:
        names = "sonar.csv ionosphere.csv banknote_authentication.csv winequality-red.csv"
        names += " adult-train.csv a9a"
        sets += [DataSettings(source=str(bench.data / name)) for name in names.split()]
        sets.append(DataSettings(source=str(bench.data / "letter-recognition.data"), label=0))
    sources = [Source(replace(settings, validation_fraction=0)) for settings in sets]
    splits = [
        [source.split(seed) for seed in range(10 if len(source.y) < 5000 else 1)]
        for source in sources
    ]
    choices: list[tuple[float, Any, str]] = [(0, "auto", "last")]
    choices += [(share, "auto", "average") for share in (0, 0.25, 1, 4)]
    choices += [(1, patience, "average") for patience in (2, 20)]
    for share, patience, keep in choices:
        accuracies, epochs = [], []
        for datasets in splits:
            scores = []
            for dataset in datasets:
                margin = share * automatic_margin(dataset.train.x, lr=0.5)
                model = PerceptronClassifier(margin=margin, patience=patience, keep=keep)
                scores.append(
                    model.fit(dataset.train.x, dataset.train.y).score(
                        dataset.test.x, dataset.test.y
                    )
                )
            accuracies.append(statistics.fmean(scores))
            epochs.append(model.n_iter_)
        yield (
            f"defaults, over {len(sets)} sets",
            {
                "keep": keep,
                "margin / auto": share,
                "patience": patience,
                "mean accuracy": f"{statistics.fmean(accuracies):.4f}",
                "median epochs": statistics.median(epochs),
            },
        )
