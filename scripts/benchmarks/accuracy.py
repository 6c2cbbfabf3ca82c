"""Default settings on raw public data, against tuned logistic regression."""

import json
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

from benchmarks import public_sets
from benchmarks.measuring import Bench, Rows, Seconds, added_megabytes, times, train_quietly
from benchmarks.public_sets import Sample
from perceptron_torch import PerceptronClassifier

_CONFIGS = "rule", "sigmoid", "mlp"


@dataclass
class Outcome:
    """Means over the splits."""

    ours: float
    tuned: float
    loss_ratio: float
    best_c: float

    @classmethod
    def on(cls, samples: list[Sample]) -> "Outcome":
        figures = []
        for sample in samples:
            # Weak penalties take minutes on large sets, and never win there.
            grid = np.logspace(-3, 0, 7) if sample.x.size > 2_000_000 else 10
            search = LogisticRegressionCV(Cs=grid, cv=3, scoring="neg_log_loss", max_iter=200)
            with threadpool_limits(1):
                tuned = make_pipeline(StandardScaler(), search).fit(sample.x, sample.y)
            models = PerceptronClassifier().fit(sample.x, sample.y), tuned
            losses = [
                log_loss(sample.y_test, model.predict_proba(sample.x_test), labels=model.classes_)
                for model in models
            ]
            accuracies = [_accuracy(model, sample) for model in models]
            figures.append([*accuracies, *losses, np.ravel(search.C_)[0]])
        ours, theirs, our_loss, their_loss, best_c = np.mean(figures, axis=0).tolist()
        return cls(ours, theirs, our_loss / their_loss, best_c)

    @property
    def points(self) -> float:
        return 100 * (self.ours - self.tuned)

    def cells(self) -> dict[str, str]:
        return {
            "ours": f"{self.ours:.3f}",
            "tuned": f"{self.tuned:.3f}",
            "points": f"{self.points:+.1f}",
            "log loss": f"{self.loss_ratio:.2f}x",
        }


def accuracy(bench: Bench) -> Rows:
    warnings.simplefilter("ignore")  # The peer's: rare classes, and fits cut short.
    on_tables = []
    for name, samples in public_sets.tables(bench.data):
        on_tables.append(outcome := Outcome.on(samples))
        yield "tables, five splits each", {"set": name, **outcome.cells()}

    whole, few, configs = [], [], []
    for name, sample in public_sets.embeddings(bench.data):
        whole.append(outcome := Outcome.on([sample]))
        speed = _speed(bench, sample, partial(_pipeline, C=outcome.best_c))
        yield "embeddings", {"set": name, **outcome.cells(), **speed}
        configs.append({"set": name} | _configs([sample], outcome.tuned))
        for each in 5, 10, 20:
            samples = [sample.few_shot(each, seed) for seed in range(3)]
            few.append((f"{name}, {each}", outcome := Outcome.on(samples)))
            if each == 10:
                configs.append({"set": f"{name}, 10 a class"} | _configs(samples, outcome.tuned))
    yield from (("rows a class, three draws each", {"set": n, **o.cells()}) for n, o in few)
    yield from (("configs, in points against tuned", row) for row in configs)

    everything = [*on_tables, *whole, *(outcome for _, outcome in few)]
    yield (
        "summary",
        {
            "mean points, tables": f"{statistics.fmean(o.points for o in on_tables):+.2f}",
            "worst table": f"{min(o.points for o in on_tables):+.1f}",
            "median log loss": f"{statistics.median(o.loss_ratio for o in everything):.2f}x",
        },
    )


def pixels(bench: Bench) -> Rows:
    if not bench.fashion:
        return
    warnings.simplefilter("ignore")
    sample = Sample.of(public_sets.raw(bench.fashion).split(0))
    ours, theirs = PerceptronClassifier(), _pipeline()
    speed = _speed(bench, sample, lambda: theirs, ours)
    accuracies = {"ours": _accuracy(ours, sample), "the pipeline": _accuracy(theirs, sample)}
    yield "Fashion-MNIST pixels", {k: f"{v:.4f}" for k, v in accuracies.items()} | speed
    for config in _CONFIGS:
        metrics = _metrics_of(f"--config {config} --data.source {bench.fashion}")
        row = {"config": config, "accuracy": f"{metrics['test_accuracy']:.4f}"}
        yield "Fashion-MNIST, configs", row | {"training": Seconds.of([metrics["train_seconds"]])}


def text(bench: Bench) -> Rows:
    if not bench.data:
        return
    train, test = (str(bench.data / name) for name in public_sets.TEXT_FILES)
    sample = Sample.of(public_sets.raw(train, test_source=test).split(0), is_dense=False)
    models = PerceptronClassifier(), LinearSVC()
    seconds = bench.time(*(partial(model.fit, sample.x, sample.y) for model in models))
    metrics = _metrics_of(f"--config rule --data.source {train} --data.test_source {test}")
    yield (
        f"banking77 as {sample.x.shape[1]:,} sparse TF-IDF features",
        {
            "ours": f"{_accuracy(models[0], sample):.4f} in {seconds[0]}",
            "`LinearSVC`": f"{_accuracy(models[1], sample):.4f} in {seconds[1]}",
            "speed-up": times(seconds[1], seconds[0]),
            "the train command": f"{metrics['test_accuracy']:.4f}",
        },
    )


def _accuracy(model: Any, sample: Sample) -> float:
    return float((model.predict(sample.x_test) == sample.y_test).mean())


def _pipeline(**options: Any) -> Any:
    return make_pipeline(StandardScaler(), LogisticRegression(**options))


def _speed(
    bench: Bench, sample: Sample, peer: Callable[[], Any], ours: Any = None
) -> dict[str, Any]:
    """The peer gets the better of one thread and all."""
    fit_ours = partial((ours or PerceptronClassifier()).fit, sample.x, sample.y)

    def fit_peer(threads: int | None) -> None:
        with threadpool_limits(threads):
            peer().fit(sample.x, sample.y)

    we, *they = bench.time(fit_ours, partial(fit_peer, 1), partial(fit_peer, None))
    added = added_megabytes(fit_ours) / (sample.x.nbytes / 2**20)
    speeds = {"our fit": we, "one logistic fit": min(they), "speed-up": times(min(they), we)}
    return speeds | {"memory added": f"{added:.0%}"}


def _configs(samples: list[Sample], tuned: float) -> dict[str, str]:
    """The shipped configs, which hold a tenth of the rows out for validation."""
    accuracies: dict[str, list[float]] = {config: [] for config in _CONFIGS}
    for sample in samples:
        with TemporaryDirectory() as folder:
            np.savez(f"{folder}/train", x=sample.x, y=sample.y)
            np.savez(f"{folder}/test", x=sample.x_test, y=sample.y_test)
            line = f"--data.source {folder}/train.npz --data.test_source {folder}/test.npz"
            for config, found in accuracies.items():
                found.append(_metrics_of(f"--config {config} {line}")["test_accuracy"])
    return {name: f"{100 * (statistics.fmean(v) - tuned):+.1f}" for name, v in accuracies.items()}


def _metrics_of(line: str) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        train_quietly(f"{line} --output {folder}")
        return json.loads(Path(folder, "metrics.json").read_text())
