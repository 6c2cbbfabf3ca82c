"""How long a default fit takes on public data, with its accuracy beside it."""

import warnings
from functools import partial
from typing import Any

from joblib import Memory
from sklearn import datasets
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import train_test_split
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

from benchmarks import accuracy, public_sets
from benchmarks.measuring import Bench, Rows, added_megabytes, times
from benchmarks.public_sets import Sample
from perceptron_torch import MultiLayerPerceptronClassifier, PerceptronClassifier


def defaults(bench: Bench) -> Rows:
    warnings.simplefilter("ignore")  # The peers' fits that are cut short.
    race = partial(_race, bench)
    for name in "iris", "wine", "breast_cancer":
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        x, x_test, y, y_test = train_test_split(x, y, random_state=0, stratify=y)
        yield race(name, Sample(x, y, x_test, y_test), _scaled(LogisticRegressionCV(Cs=7, cv=3)))
    for name, sample in public_sets.embeddings(bench.data):
        yield race(name, sample, _scaled(LogisticRegression(C=accuracy.peer_of(bench, sample)[1])))
    if bench.fashion:
        sample = Sample.of(public_sets.raw(bench.fashion).split(0))
        yield race("Fashion-MNIST pixels", sample, _scaled(LogisticRegression()))
    if not bench.data:
        return
    yield race("banking77, TF-IDF", public_sets.words(bench.data, "banking77"), LinearSVC())
    for name, sample in public_sets.embeddings(bench.data / "labels"):
        _, c = Memory(bench.cache, verbose=0).cache(accuracy.best_precision)(**vars(sample))
        yield race(name, sample, OneVsRestClassifier(LogisticRegression(C=c)))
    for name, sample in public_sets.embeddings(bench.data, "fashion*"):
        peer = _scaled(MLPClassifier((128,), early_stopping=True, random_state=0))
        yield race(f"{name}, MLP", sample, peer, MultiLayerPerceptronClassifier())


def _scaled(model: Any) -> Any:
    return make_pipeline(StandardScaler(), model)


def _race(
    bench: Bench, name: str, sample: Sample, peer: Any, ours: Any = None
) -> tuple[str, dict[str, Any]]:
    """The peer gets the better of one thread and all."""
    ours = ours or PerceptronClassifier()
    fit_ours = partial(ours.fit, sample.x, sample.y)

    def fit_peer(threads: int | None) -> None:
        with threadpool_limits(threads):
            peer.fit(sample.x, sample.y)

    we, *they = bench.time(fit_ours, partial(fit_peer, 1), partial(fit_peer, None))
    return "a default fit", {
        "set": name,
        "ours": f"{ours.score(sample.x_test, sample.y_test):.4f} in {we}",
        "epochs": ours.n_iter_,
        "peer": f"{peer.score(sample.x_test, sample.y_test):.4f} in {min(they)}",
        "speed-up": times(min(they), we),
        "MB added": round(added_megabytes(fit_ours)),
    }
