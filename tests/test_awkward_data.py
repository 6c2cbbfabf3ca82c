"""The defaults on rare classes, noisy labels and ordinary accidents."""

import copy
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from problems import assert_same_bits
from scipy import sparse
from scipy.special import expit
from sklearn import datasets
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, log_loss
from test_defaults import ESTIMATORS, clouds, separable

from perceptron_torch import (
    MultiLayerPerceptronClassifier,
    PerceptronClassifier,
    Probe,
    SigmoidPerceptronClassifier,
    load,
)
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.learning.folds import Rows, held_out_parts
from perceptron_torch.learning.orders import FILE_ORDER

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def streamed(probe, x, y, batch):
    for rows, targets in zip(*(torch.as_tensor(a).split(batch) for a in (x, y)), strict=True):
        probe.update(rows, targets)
    return probe


def accuracy(model, x, y):
    return (np.asarray(model.predict(x)) == y).mean()


def patients(count=5000):
    """No group is likely to be ill, but the old are at five times the risk."""
    random = np.random.default_rng(0)
    x = np.c_[random.uniform(1, 85, count), random.random((count, 8)) < 0.2]
    risk = expit(0.07 * x[:, 0] + 0.5 * x[:, 1] - 7.2)
    return x, random.random(count) < risk, risk


def test_the_risks_of_a_class_that_is_never_the_likeliest():
    x, y, risk = patients()
    model, is_old = PerceptronClassifier().fit(x, y), x[:, 0] > 70
    assert model.predict_proba(x)[is_old, 1].mean() == pytest.approx(risk[is_old].mean(), rel=0.15)
    assert model.coef_[0, 1] > 0
    selector = SelectFromModel(model, importance_getter="effects_", max_features=1).fit(x, y)
    assert selector.get_support()[0]


@pytest.mark.parametrize("seed", range(5))
def test_a_far_and_rare_class(seed):
    random = np.random.default_rng(seed)
    x, y = random.standard_normal((100_000, 30), np.float32), random.permutation(100_000) < 30
    x[:, 0] = np.where(y, random.uniform(5000, 10_000, len(y)), 50 + 10 * x[:, 0])
    assert (PerceptronClassifier().fit(x, y).predict(x) == y).all()


def one_hot_and_a_year():
    random = np.random.default_rng(0)
    kinds, years = random.integers(200, size=6000), 2010 + 5 * random.standard_normal(6000)
    return np.c_[np.eye(200)[kinds], years], kinds, years


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("way", ["rule", "mlp", "stream"])
def test_one_zero_among_years(form, way):
    x, _, years = one_hot_and_a_year()
    x[1700, -1], y = 0, years > 2010
    model = MultiLayerPerceptronClassifier() if way == "mlp" else PerceptronClassifier()
    if way == "stream":
        for part in np.array_split(np.arange(4000), 40):
            model.partial_fit(form(x[part]), y[part], classes=[False, True])
    else:
        model.fit(form(x[:4000]), y[:4000])
    assert model.score(x[4000:], y[4000:]) >= 0.95


def test_a_column_that_is_mostly_rounding_noise():
    x, kinds, years = one_hot_and_a_year()
    x[:, -1], y = (years - 2010) * np.where(np.arange(6000) % 10 < 7, 1e-17, 1), kinds % 2
    assert PerceptronClassifier().fit(x[:4000], y[:4000]).score(x[4000:], y[4000:]) > 0.995


def test_a_pattern_in_the_rows_order_does_not_matter():
    random, y = np.random.default_rng(0), np.arange(5000) % 2
    x = (random.standard_normal((5000, 300)) + 0.1 * y[:, None]) * np.where(y, 1, 0.05)[:, None]
    in_turn, shuffled = (
        PerceptronClassifier().fit(x[rows], y[rows]).score(x[1000:], y[1000:])
        for rows in (np.arange(1000), random.permutation(1000))
    )
    assert in_turn == pytest.approx(shuffled, abs=0.02)


def test_a_balanced_rare_class_gets_no_false_warning():
    random = np.random.default_rng(0)
    y = random.permutation(30_000) < 30
    x = random.standard_normal((30_000, 10)) + 1.2 * y[:, None]
    predicted = PerceptronClassifier(class_weight="balanced").fit(x, y).predict(x)
    assert predicted[y].mean() > 0.85 and predicted[~y].mean() < 0.08


def test_very_unequal_row_weights():
    x, y, test_x, test_y = clouds(5000, 20, 3, distance=1.5)
    weights = np.exp(2 * np.random.default_rng(1).standard_normal(5000))
    best = LogisticRegression().fit(x, y, weights).score(test_x, test_y)
    assert PerceptronClassifier().fit(x, y, weights).score(test_x, test_y) > best - 0.015


def test_one_row_for_each_class():
    x, y = np.random.default_rng(0).standard_normal((200, 64)), np.arange(200)
    model = PerceptronClassifier().fit(x, y)
    assert model.score(x, y) == 1 and model.predict_proba(x).max(axis=1).mean() > 0.5


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_noisy_wide_rows_are_not_overfitted(kind):
    x, y, test_x, test_y = clouds(2000, 300, 4, distance=1.2)
    best = LogisticRegression(C=0.003).fit(x, y)
    model = kind().fit(x, y)
    assert model.score(test_x, test_y) > best.score(test_x, test_y) - 0.03
    losses = [log_loss(test_y, each.predict_proba(test_x)) for each in (model, best)]
    assert losses[0] < 1.1 * losses[1]


def test_a_wild_cell_in_a_stream_of_single_rows():
    x, y, test_x, test_y = separable(3000, 5)
    x[500, 1] = 99999
    assert accuracy(streamed(Probe(5, 2), x, y, 1), test_x, test_y) > 0.99


@pytest.mark.parametrize("first_row", [-99999.0, np.eye(128)[0]], ids=["wild", "nearly empty"])
@pytest.mark.parametrize("batch", [1, 8])
def test_a_strange_first_row(first_row, batch):
    x, y, test_x, test_y = clouds(1500, 128, 5, distance=3)
    clean = accuracy(streamed(Probe(128, 5), x + 50, y, 8), test_x + 50, test_y)
    x += 50
    x[0] = first_row
    probe = streamed(streamed(Probe(128, 5), x[:batch], y[:batch], 8), x[batch:], y[batch:], 8)
    assert accuracy(probe, test_x + 50, test_y) > clean - 0.02


def test_a_long_memory_survives_some_rows_of_one_class():
    x, y, test_x, test_y = clouds(20_000, 16, 4, distance=4)
    probe = streamed(Probe(16, 4, memory=10**9), x, y, 100)
    before = accuracy(probe, test_x, test_y)
    streamed(probe, x[y == 0][:200], y[y == 0][:200], 50)
    assert accuracy(probe, test_x, test_y) > before - 0.005


def test_a_huge_cell_is_clipped_and_an_infinite_one_changes_nothing():
    x, y, test_x, _ = clouds(2000, 8, 3, distance=5)
    probe = streamed(Probe(8, 3), x / 100, y, 50)
    expected, rows = probe.predict(test_x / 100), x[:50] / 100
    rows[49, 2] = 3e38
    assert accuracy(streamed(probe, rows, y[:50], 50), test_x / 100, expected.numpy()) > 0.99
    before, rows[49, 2] = copy.deepcopy(probe.state_dict()), np.inf
    with pytest.raises(ValueError, match="row 49 contains infinity"):
        streamed(probe, rows, y[:50], 50)
    assert_same_bits(probe.state_dict(), before)


def test_one_more_row_leaves_the_probabilities():
    x, y = datasets.load_digits(return_X_y=True)
    model = PerceptronClassifier().fit(x[::2], y[::2])
    before = log_loss(y[1::2], model.predict_proba(x[1::2]))
    after = log_loss(y[1::2], model.partial_fit(x[:1], y[:1]).predict_proba(x[1::2]))
    assert after == pytest.approx(before, rel=0.02)


def test_batches_sorted_by_class_are_named():
    x, y, _, _ = clouds(300, 5, 3, distance=3)
    model = SigmoidPerceptronClassifier().partial_fit(x[y == 0], y[y == 0], classes=[0, 1, 2])
    with pytest.warns(UserWarning, match="sorted by class"):
        model.partial_fit(x[y == 1], y[y == 1])


@pytest.mark.parametrize("margin", ["auto", 1])
def test_a_saved_estimator_fills_a_gap_with_the_training_mean(tmp_path, margin):
    x, y = datasets.load_wine(return_X_y=True, as_frame=True)
    model = PerceptronClassifier(margin=margin).fit(x, y)
    model.save(tmp_path / "model")
    expected = model.predict(x.assign(alcohol=x.alcohol.mean()))
    with pytest.warns(UserWarning, match="alcohol"):
        assert (load(tmp_path / "model").predict(x.assign(alcohol=np.nan)) == expected).all()


@pytest.mark.parametrize("margin", ["auto", None])
def test_sparse_rows_without_any_value(margin):
    with warnings.catch_warnings(action="ignore"):
        model = PerceptronClassifier(margin=margin).fit(sparse.csr_array((3, 5)), [0, 1, 0])
    assert not model.coef_.any()


def test_a_text_column_is_named():
    with pytest.raises(ValueError, match=r"'city' holds text.*train command"):
        PerceptronClassifier().fit(pd.DataFrame({"age": [1, 2], "city": ["a", "b"]}), [0, 1])


def test_no_group_is_split_between_training_and_held_out_rows():
    groups = torch.arange(600) // 50
    batch = Batch.checked(torch.randn(600, 2), torch.arange(600) % 3, features=2, units=3)
    parts = held_out_parts(Rows(batch, FILE_ORDER, groups), seed=0, most_folds=5)
    assert sorted(np.concatenate(parts)) == list(range(600))
    assert all((np.bincount(groups[part]) % 50 == 0).all() for part in parts)


@pytest.mark.parametrize("labels", [2, 6])
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_several_labels_a_row(kind, labels, tmp_path):
    random = np.random.default_rng(0)
    x = random.standard_normal((4000, 10))
    chances = expit(x @ random.standard_normal((10, labels)) - np.arange(labels))
    y = (random.random(chances.shape) < chances).astype(np.int8)
    model = kind().fit(x[:2000], sparse.csr_array(y[:2000]))
    probabilities = model.predict_proba(x[2000:])
    assert np.abs(probabilities - chances[2000:]).mean() < 0.04
    best = average_precision_score(y[2000:], chances[2000:], average="micro")
    assert average_precision_score(y[2000:], probabilities, average="micro") > best - 0.02
    assert (model.predict(x[2000:]) == (probabilities > 0.5)).all()
    model.partial_fit(x[:50], y[:50]).save(tmp_path / "model")
    assert (load(tmp_path / "model").predict(x) == model.predict(x)).mean() > 0.999


@pytest.mark.parametrize("labels", [2, 3])
def test_a_probe_takes_several_labels_a_row(labels):
    x = torch.randn(2000, 8)
    probe = streamed(Probe(8, labels, multi_label=labels == 2), x, x[:, :labels] > 0, 100)
    assert (probe.predict(x) == (x[:, :labels] > 0)).float().mean() > 0.97
    assert ((probe.predict_proba(x) > 0.5) == probe.predict(x)).all()


@pytest.mark.parametrize("seed", range(3))
def test_a_long_tail_is_not_magnified(seed):
    """Its small values hint at one class, and its rare large ones belong to the other."""
    random = np.random.default_rng(seed)
    y = np.arange(2000) % 25 == 0
    counts = 1 + random.poisson(np.where(y, 2.5, 0.1))
    counts[1::333] = 60, 90, 75, 115, 85, 65, 95
    x = np.c_[counts, 6 * y[:, None] + random.standard_normal((2000, 2))]
    model = PerceptronClassifier().fit(x[:750], y[:750])
    assert log_loss(y[750:], model.predict_proba(x[750:])) < 0.01


@pytest.mark.parametrize("features, folds", [(30, 3), (768, 5)])
def test_only_tiny_data_is_held_out_in_thirds(features, folds):
    batch = Batch.checked(
        torch.ones(300, features), torch.arange(300) % 2, features=features, units=1
    )
    parts = held_out_parts(Rows(batch, FILE_ORDER), seed=0, most_folds=5)
    assert len(parts) == folds and sorted(np.concatenate(parts)) == list(range(300))
