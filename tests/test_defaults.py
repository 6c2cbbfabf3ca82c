"""What the default settings promise on raw features."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

from perceptron_torch import (
    MultiLayerPerceptronClassifier,
    PerceptronClassifier,
    SigmoidPerceptronClassifier,
    load,
)

ESTIMATORS = [PerceptronClassifier, SigmoidPerceptronClassifier, MultiLayerPerceptronClassifier]


def separable(rows=5000, features=20):
    random = np.random.default_rng(0)
    x = random.standard_normal((rows + 2000, features))
    y = x @ random.standard_normal(features) > 0
    return x[:rows], y[:rows], x[rows:], y[rows:]


def clouds(rows, features, classes, distance):
    random = np.random.default_rng(0)
    y = random.permutation(rows + 3000) % classes
    means = random.standard_normal((classes, features)) * distance / features**0.5
    x = (random.standard_normal((len(y), features)) + means[y]).astype(np.float32)
    return x[:rows], y[:rows], x[rows:], y[rows:]


def words(rows=1500, features=2000):
    random = np.random.default_rng(0)
    y = random.integers(3, size=rows)
    x = np.zeros((rows, features), np.float32)
    x[np.arange(rows)[:, None], random.integers(features, size=(rows, 8))] = 1
    x[np.arange(rows)[:, None], 30 * y[:, None] + random.integers(30, size=(rows, 2))] = 2
    x[:, -1] = 2000 + random.standard_normal(rows)  # Never zero, and far from it.
    return x, y


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_units_and_offsets_do_not_matter(kind):
    x, y, test_x, test_y = separable(1500)
    units, offsets = 10.0 ** np.linspace(-6, 6, 20), np.linspace(-1e4, 1e4, 20)
    plain, changed = kind().fit(x, y), kind().fit((x + offsets) * units, y)
    assert plain.score(test_x, test_y) > 0.97
    assert (changed.predict((test_x + offsets) * units) == plain.predict(test_x)).mean() > 0.98


@pytest.mark.parametrize("unit", [1e-25, 1e-3, 1e25])
def test_extreme_units_in_float32(unit):
    x, y, test_x, test_y = (a.astype(np.float32) for a in separable())
    assert PerceptronClassifier().fit(x * unit, y).score(test_x * unit, test_y) > 0.98


@pytest.mark.parametrize("value", [300, 1e4, -1e6, 1e30])
@pytest.mark.parametrize("row", [0, 5, 4999])
def test_a_wild_cell_does_no_harm(row, value):
    x, y, test_x, test_y = separable()
    x[row, 3] = value
    model = PerceptronClassifier().fit(x, y)
    assert model.score(test_x, test_y) > 0.98
    assert log_loss(test_y, model.predict_proba(test_x)) < 0.06


@pytest.mark.parametrize("batch_rows", [5, 250])
def test_a_stream_uses_running_statistics(batch_rows):
    x, y, test_x, test_y = separable(2500)
    x, test_x, model = x * 1e-3 + 7, test_x * 1e-3 + 7, PerceptronClassifier()
    x[101, 3] = 1e6
    for start in range(0, len(x), batch_rows):
        model.partial_fit(x[start:][:batch_rows], y[start:][:batch_rows], classes=[False, True])
    assert model.score(test_x, test_y) > 0.96
    assert log_loss(test_y, model.predict_proba(test_x)) < 0.12


def test_raw_wine():
    x, y = datasets.load_wine(return_X_y=True)
    assert PerceptronClassifier().fit(x, y).score(x, y) > 0.97


def test_a_few_huge_features_among_many_as_in_language_models():
    x, y, test_x, test_y = clouds(600, 256, 20, distance=5)
    units, offsets = np.where(np.arange(256) < 3, 40, 0.2), np.where(np.arange(256) < 3, 200, 1)
    model = PerceptronClassifier().fit(x * units + offsets, y)
    best = LogisticRegression(C=0.1).fit(x, y).score(test_x, test_y)
    assert model.score(test_x * units + offsets, test_y) > best - 0.02


def test_a_very_rare_feature_is_scaled_too():
    x, y, _, _ = separable(20_000, 5)
    rare = np.zeros(len(x))
    rare[[1, 3, 4, 6]] = 1
    one, other = (PerceptronClassifier().fit(np.c_[x, rare * unit], y) for unit in (1, 1024))
    assert_allclose(one.coef_, other.coef_ * [1, 1, 1, 1, 1, 1024])


def test_mostly_zeros_give_one_model_dense_or_sparse_in_any_units():
    x, y = words()
    dense, stored = (
        PerceptronClassifier().fit(x, y),
        PerceptronClassifier().fit(sparse.csr_array(x), y),
    )
    assert_array_equal(stored.coef_, dense.coef_)
    units = (10.0 ** np.linspace(-3, 3, x.shape[1])).astype(np.float32)
    scaled = PerceptronClassifier().fit(sparse.csr_array(x[:1000] * units), y[:1000])
    assert scaled.score(sparse.csr_array(x[1000:] * units), y[1000:]) > 0.98


def test_sparse_rows_stay_sparse():
    x = sparse.random_array((20_000, 500_000), density=1e-5, format="csr", rng=0, dtype="f4")
    y = np.arange(20_000) % 2
    assert PerceptronClassifier(max_iter=3).fit(x, y).score(x, y) > 0.9  # Dense, 40 GB.


def test_the_rows_are_not_copied():
    x, y, _, _ = clouds(100_000, 200, 3, distance=3)
    PerceptronClassifier().fit(x[:20_000], y[:20_000])
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        PerceptronClassifier().fit(x, y)
    by_numpy = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    by_torch = np.cumsum([event.self_cpu_memory_usage for event in events]).max()
    assert by_numpy + by_torch < x.nbytes / 4


@pytest.mark.parametrize(("features", "noise"), [(16, 4), (128, 1)])
def test_the_margin_and_the_noise_are_multiples_of_one_update(features, noise):
    x, y, _, _ = clouds(900, features, 2, distance=1)
    x = np.sign(x)  # Every row has a squared length of `features`.
    model = PerceptronClassifier(lr=0.25, standardize=False).fit(x, y, np.full(900, 3))
    update = 2 * 0.25 * 3 * features
    assert (model.margin_, model.noise_) == (3 * update, noise * update)
    assert PerceptronClassifier(margin=1).fit(x, y).noise_ == 0


@pytest.mark.parametrize("margin", [None, 2])
def test_an_explicit_margin_takes_the_rows_as_given(margin):
    model = PerceptronClassifier(margin=margin, keep="last", max_iter=1, shuffle=False)
    assert model.fit([[100.0], [300.0]], [1, 0]).coef_.tolist() == [[-200]]


def test_training_ends_once_the_kept_weights_stop_improving():
    x, y, test_x, test_y = clouds(20_000, 100, 10, distance=2.5)
    model, long = PerceptronClassifier().fit(x, y), PerceptronClassifier(patience=None).fit(x, y)
    assert model.stop_reason_ == "plateau" and model.n_iter_ < 12
    assert model.score(test_x, test_y) > long.score(test_x, test_y) - 0.01
    assert model.validation_score_ == pytest.approx(model.score(test_x, test_y), abs=0.04)
    assert long.validation_score_ is None


def test_a_model_no_better_than_guessing_says_so(recwarn):
    x, y, _, _ = separable(3000, 4)
    PerceptronClassifier().fit(x, y)
    assert not recwarn
    with pytest.warns(ConvergenceWarning, match="most frequent class"):
        PerceptronClassifier().fit(x, y[::-1])


@pytest.mark.parametrize(
    ("rows", "features", "classes", "distance"),
    [(5000, 20, 2, 1), (3000, 50, 10, 3), (300, 200, 30, 7), (100, 500, 2, 0)],
    ids=["two classes", "ten", "few-shot", "separable noise"],
)
def test_probabilities_are_calibrated(rows, features, classes, distance):
    x, y, test_x, test_y = clouds(rows, features, classes, distance)
    peers = (LogisticRegression(C=c).fit(x, y) for c in (1e-4, 0.01, 0.1, 1))
    best = min(log_loss(test_y, peer.predict_proba(test_x)) for peer in peers)
    model = PerceptronClassifier().fit(x, y)
    assert log_loss(test_y, model.predict_proba(test_x)) < 1.25 * best


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_probabilities_with_class_weights_and_a_class_of_one_row(kind, tmp_path):
    x, y, test_x, _ = clouds(200, 6, 3, distance=3)
    labels = np.array(["a", "b", "c", "lone"])[np.r_[3, y[1:]]]
    model = kind(class_weight="balanced").fit(x + 50, labels)
    probabilities = model.predict_proba(test_x + 50)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert_array_equal(model.classes_[probabilities.argmax(axis=1)], model.predict(test_x + 50))
    assert_allclose(np.exp(model.predict_log_proba(test_x + 50)), probabilities, atol=1e-12)

    model.save(tmp_path / "model")
    assert_allclose(load(tmp_path / "model").predict_proba(test_x + 50), probabilities, atol=1e-3)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(test_x + 50), probabilities)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_balanced_weights_find_a_rare_class(kind):
    x, y, test_x, test_y = clouds(3000, 10, 30, distance=1.6)
    recalls = [
        kind(class_weight=weight).fit(x, y == 0).predict(test_x[test_y == 0]).mean()
        for weight in (None, "balanced")
    ]
    assert recalls[0] < 0.4 < 0.55 < recalls[1]


@pytest.mark.parametrize("kind", ESTIMATORS[1:])
@pytest.mark.parametrize(("rows", "classes"), [(100, 2), (600, 60), (3000, 300)])
def test_gradient_training_works_with_few_rows_and_many_classes(kind, rows, classes):
    x, y, test_x, test_y = clouds(rows, 64, classes, distance=7)
    x, test_x = map(StandardScaler().fit(x).transform, (x, test_x))
    assert kind().fit(x, y).score(test_x, test_y) > 0.93


@pytest.mark.parametrize(
    ("config", "estimator"),
    [
        ("rule", PerceptronClassifier()),
        ("sigmoid", SigmoidPerceptronClassifier()),
        ("mlp", MultiLayerPerceptronClassifier(activation="relu")),
    ],
)
def test_a_shipped_config_gives_the_estimators_model(cli, config, estimator):
    x, y, _, _ = clouds(300, 10, 3, distance=3)
    np.savez("rows.npz", x=x, y=y)
    options = "--data.test_fraction 0 --data.standardize false --trainer.accelerator cpu"
    cli(f"train --config {config} --data.source rows.npz {options} --output run")
    assert_allclose(load("run").predict_proba(x), estimator.fit(x, y).predict_proba(x), atol=1e-4)
