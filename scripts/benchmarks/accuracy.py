"""Default settings on raw public data, against tuned logistic regression."""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from joblib import Memory
from scipy import sparse
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks import public_sets
from benchmarks.measuring import Bench, Rows, Seconds, train_quietly
from benchmarks.public_sets import Sample
from perceptron_torch import (
    MultiLayerPerceptronClassifier,
    PerceptronClassifier,
    SigmoidPerceptronClassifier,
)

NOISY_TEXT = "emotion", "irony"
_FEW_SHOT_DRAWS, _FEW_SHOT_TEST_ROWS = 5, 3100


class Figures(NamedTuple):
    accuracy: float
    auc: float  # With several classes, the mean of each one's against the rest.
    log_loss: float

    @classmethod
    def of(cls, model: Any, sample: Sample) -> "Figures":
        y = sample.y_test
        shares = np.zeros((len(y), 1 + max(y.max(), sample.y.max())))
        shares[:, model.classes_] = model.predict_proba(sample.x_test)
        aucs = [roc_auc_score(y == label, shares[:, label]) for label in np.unique(y)]
        loss = -np.log(shares[np.arange(len(y)), y].clip(min=1e-15)).mean()
        return cls((shares.argmax(axis=1) == y).mean(), float(np.mean(aucs)), loss)


def tuned(x: Any, y: np.ndarray, x_test: Any, y_test: np.ndarray) -> tuple[list[float], float]:
    """The peer's figures, and its C. Text is left unscaled, which suits it better."""
    # Weak penalties take minutes on large sets, and never win there.
    grid = np.logspace(-3, 0, 7) if x.size > 2_000_000 else 10
    grid = np.logspace(-3, -1.5, 4) if x.size > 12_000_000 else grid
    grid = np.logspace(-1, 2, 7) if sparse.issparse(x) else grid
    search = LogisticRegressionCV(Cs=grid, cv=3, scoring="neg_log_loss", max_iter=200)
    model = search if sparse.issparse(x) else make_pipeline(StandardScaler(), search)
    with threadpool_limits(1):
        figures = Figures.of(model.fit(x, y), Sample(x, y, x_test, y_test))
    return list(figures), float(np.ravel(search.C_)[0])


def peer_of(bench: Bench, sample: Sample) -> tuple[list[float], float]:
    return Memory(bench.cache, verbose=0).cache(tuned)(**vars(sample))


class Gap(NamedTuple):
    """Means over a set's splits. A point is 0.01."""

    ours: float
    tuned: float
    points: float
    auc_points: float
    loss_ratio: float

    @classmethod
    def on(cls, bench: Bench, samples: list[Sample], model: Any = None) -> "Gap":
        model = model or PerceptronClassifier()
        own = [Figures.of(model.fit(sample.x, sample.y), sample) for sample in samples]
        ours = Figures(*np.mean(own, axis=0))
        peer = Figures(*np.mean([peer_of(bench, sample)[0] for sample in samples], axis=0))
        points = 100 * (ours.accuracy - peer.accuracy), 100 * (ours.auc - peer.auc)
        return cls(ours.accuracy, peer.accuracy, *points, ours.log_loss / peer.log_loss)

    def cells(self) -> dict[str, str]:
        return {
            "ours": f"{self.ours:.3f}",
            "tuned": f"{self.tuned:.3f}",
            "points": f"{self.points:+.1f}",
            "AUC points": f"{self.auc_points:+.1f}",
            "log loss": f"{self.loss_ratio:.2f}x",
        }


def accuracy(bench: Bench) -> Rows:
    warnings.simplefilter("ignore")  # The peer's: rare classes, and fits cut short.
    groups = {
        "tables, five splits each": public_sets.tables(bench.data),
        "text and embeddings": _text_and_embeddings(bench),
        "a few rows a class": _few_shot(bench),
    }
    summaries = []
    for title, sets in groups.items():
        gaps = []
        for name, samples in sets:
            gaps.append(Gap.on(bench, samples))
            yield title, {"set": name, **gaps[-1].cells()}
        summaries += [{"sets": f"{len(gaps)} of {title}", **_summary(gaps)}] if gaps else []
    yield from (("summary", row) for row in summaries)

    models = {
        "sigmoid": SigmoidPerceptronClassifier(),
        "MLP": MultiLayerPerceptronClassifier(),
        "MLP of ReLUs": MultiLayerPerceptronClassifier(activation="relu"),
    }
    for name, sample in public_sets.embeddings(bench.data):
        row = {kind: f"{Gap.on(bench, [sample], m).points:+.1f}" for kind, m in models.items()}
        yield "gradient training, in points against tuned", {"set": name, **row}


def best_precision(x: Any, y: np.ndarray, x_test: Any, y_test: np.ndarray) -> tuple[float, float]:
    """The peer's micro average precision at the C that is best on the test rows, and that C."""
    found = []
    for c in 0.1, 0.3, 1, 3, 10:
        fits = (LogisticRegression(C=c).fit(x, label) for label in y.T)
        shares = np.stack([fit.predict_proba(x_test)[:, 1] for fit in fits], axis=1)
        found.append((float(average_precision_score(y_test, shares, average="micro")), c))
    return max(found)


def labels(bench: Bench) -> Rows:
    for name, sample in public_sets.several_labels(bench.data) if bench.data else []:
        shares = PerceptronClassifier().fit(sample.x, sample.y).predict_proba(sample.x_test)
        ours = average_precision_score(sample.y_test, shares, average="micro")
        peer, _ = Memory(bench.cache, verbose=0).cache(best_precision)(**vars(sample))
        row = {"set": name, "ours": f"{ours:.3f}", "one logistic fit a label": f"{peer:.3f}"}
        yield "several labels a row: micro average precision", row


def commands(bench: Bench) -> Rows:
    """The shipped configs, on files as they are."""
    runs: list[tuple[str, str, str | None]] = []
    if bench.data:
        runs += [("rule", str(path), None) for path in bench.data.glob("tables/stroke.csv")]
        for name in *NOISY_TEXT, "banking77":
            train, test = public_sets.text_files(bench.data, name)
            runs.append(("rule", train, test))
    runs += [(config, str(bench.fashion), None) for config in ("rule", "sigmoid", "mlp")]
    for config, source, test_source in runs if bench.fashion else runs[:-3]:
        with TemporaryDirectory() as folder:
            line = f"--config {config} --data.source {source} --output {folder}"
            train_quietly(line + (f" --data.test_source {test_source}" if test_source else ""))
            found = json.loads(Path(folder, "metrics.json").read_text())
        figures = {
            n: round(found[f"test_{n}"] or np.nan, 4) for n in ("accuracy", "roc_auc", "log_loss")
        }
        times = {"epochs": found["epochs"], "training": Seconds.of([found["train_seconds"]])}
        yield "the train command", {"config": config, "set": Path(source).name} | figures | times


def _text_and_embeddings(bench: Bench) -> Iterator[tuple[str, list[Sample]]]:
    for name in NOISY_TEXT if bench.data else ():
        assert bench.data is not None
        yield f"{name}, TF-IDF", [public_sets.words(bench.data, name)]
    yield from ((name, [sample]) for name, sample in public_sets.embeddings(bench.data))


def _few_shot(bench: Bench) -> Iterator[tuple[str, list[Sample]]]:
    for name, sample in public_sets.embeddings(bench.data):
        some = slice(_FEW_SHOT_TEST_ROWS)
        sample = Sample(sample.x, sample.y, sample.x_test[some], sample.y_test[some])
        draws = _FEW_SHOT_DRAWS if sample.y.max() < 50 else 2  # Many classes average enough.
        for each in (5, 10, 20) if np.bincount(sample.y).min() >= 20 else ():
            yield f"{name}, {each}", [sample.few_shot(each, seed) for seed in range(draws)]


def _summary(gaps: list[Gap]) -> dict[str, Any]:
    _, _, points, auc_points, loss_ratios = np.array(gaps).T
    return {
        "mean points": f"{points.mean():+.2f}",
        "worst": f"{points.min():+.1f}",
        "mean AUC points": f"{auc_points.mean():+.2f}",
        "over 2 behind in AUC": int((auc_points < -2).sum()),
        "median log loss": f"{np.median(loss_ratios):.3f}x",
        "worst log loss": f"{loss_ratios.max():.2f}x",
    }
