"""What the default settings promise on raw features."""

import pickle
import tracemalloc
from dataclasses import fields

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
from perceptron_torch.learning.settings import LearnerSettings
from perceptron_torch.training.settings import ModelSettings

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
    assert (changed.predict((test_x + offsets) * units) == plain.predict(test_x)).mean() > 0.995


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


def test_a_feature_that_the_sample_misses_is_still_scaled():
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
    x, y, _, _ = clouds(60_000, 100, 3, distance=3)
    PerceptronClassifier().fit(x[:2000], y[:2000])
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        PerceptronClassifier().fit(x, y)
    by_numpy = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    by_torch = max(event.cpu_memory_usage for event in profile.events())
    assert by_numpy + by_torch < x.nbytes / 4


@pytest.mark.parametrize(("rows", "features", "updates"), [(900, 9, 1), (900, 64, 2), (200, 64, 4)])
def test_the_automatic_margin_is_one_to_four_updates(rows, features, updates):
    x, y, _, _ = clouds(rows, features, 2, distance=1)
    x = np.sign(x)  # Every row has a squared length of `features`.
    model = PerceptronClassifier(lr=0.25, standardize=False).fit(x, y, np.full(rows, 3))
    assert model.margin_ == updates * 2 * 0.25 * 3 * features


@pytest.mark.parametrize("margin", [None, 2])
def test_an_explicit_margin_takes_the_rows_as_given(margin):
    model = PerceptronClassifier(margin=margin, keep="last", max_iter=1, shuffle=False)
    assert model.fit([[100.0], [300.0]], [1, 0]).coef_.tolist() == [[-200]]


def test_the_average_is_kept_even_where_the_rows_get_separated():
    x, y, _, _ = clouds(100, 5, 2, distance=30)
    average, last = (PerceptronClassifier(keep=keep).fit(x, y) for keep in (None, "last"))
    assert average.stop_reason_ == last.stop_reason_ == "converged"
    assert not np.allclose(average.coef_, last.coef_)


def test_training_ends_once_the_kept_weights_stop_improving():
    x, y, test_x, test_y = clouds(20_000, 100, 10, distance=2.5)
    model, long = PerceptronClassifier().fit(x, y), PerceptronClassifier(patience=None).fit(x, y)
    assert model.stop_reason_ == "plateau" and model.n_iter_ < 8
    assert model.score(test_x, test_y) > long.score(test_x, test_y) - 0.01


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


def test_each_setting_has_one_default():
    defaults = {field.name: field.default for field in fields(LearnerSettings)}
    for face in [ModelSettings(), *(kind() for kind in ESTIMATORS)]:
        assert all(getattr(face, name, default) == default for name, default in defaults.items())
    assert "margin: Rule:" in PerceptronClassifier.__doc__
