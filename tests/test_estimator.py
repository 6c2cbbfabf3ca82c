import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import datasets, linear_model
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from perceptron_torch import (
    MultiLayerPerceptronClassifier,
    PerceptronClassifier,
    SigmoidPerceptronClassifier,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*most frequent class")

X, Y = datasets.load_digits(return_X_y=True)
X, Y = X[:600].astype(np.float32), Y[:600]
NOISY = np.where(np.arange(600) % 7 == 0, (Y + 1) % 10, Y)
PLAIN = {"lr": 0.5, "margin": 0, "multiclass": "ovr", "keep": "last", "patience": None}


@parametrize_with_checks(
    [
        PerceptronClassifier(),
        SigmoidPerceptronClassifier(max_iter=5),
        MultiLayerPerceptronClassifier(hidden_sizes=(16,), max_iter=5),
    ],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": "training depends on the rows' order"
        for kind in ("dense", "sparse")
    },
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_equals_scikit_learn_with_weights(device):
    weights, options = np.arange(600) % 3, {"max_iter": 4, "shuffle": False}
    ours = PerceptronClassifier(**PLAIN, **options, device=device).fit(X, NOISY, weights)
    theirs = linear_model.Perceptron(tol=None, **options).fit(X, NOISY, sample_weight=weights)
    assert_array_equal(ours.coef_, theirs.coef_)
    assert_array_equal(ours.decision_function(X), theirs.decision_function(X))
    assert_array_equal(pickle.loads(pickle.dumps(ours)).predict(X), theirs.predict(X))


@pytest.mark.parametrize(
    "form",
    [
        sparse.csr_matrix,
        sparse.coo_array,
        pd.DataFrame,
        np.asfortranarray,
        torch.from_numpy,
        lambda x: x.astype(np.float16),
        lambda x: x.astype(np.uint8),
        lambda x: x[::-1].copy()[::-1],
        lambda x: torch.from_numpy(x).bfloat16(),
        lambda x: torch.from_numpy(x).to_sparse(),
    ],
)
def test_every_form_of_rows_gives_the_same_model(form):
    expected, model = (
        PerceptronClassifier().fit(X, NOISY),
        PerceptronClassifier().fit(form(X), NOISY),
    )
    assert_array_equal(model.coef_, expected.coef_)
    assert_array_equal(model.predict(form(X)), expected.predict(X))


def test_read_only_memmap(tmp_path):
    np.save(tmp_path / "x.npy", X)
    model = PerceptronClassifier().fit(np.load(tmp_path / "x.npy", mmap_mode="r"), Y)
    assert_array_equal(model.coef_, PerceptronClassifier().fit(X, Y).coef_)


def test_five_epochs_and_five_more_equal_ten():
    model = PerceptronClassifier(max_iter=5, patience=None).fit(X, NOISY)
    for _ in range(5):
        model.partial_fit(X, NOISY)
    whole = PerceptronClassifier(max_iter=10, patience=None).fit(X, NOISY)
    assert_array_equal(model.coef_, whole.coef_)
    assert_array_equal(model.mistakes_, whole.mistakes_)


def test_partial_fit_takes_a_batch_of_one_class_and_refuses_a_stranger():
    model = PerceptronClassifier().partial_fit(X[:3], ["d"] * 3, classes=list("abcd"))
    assert model.predict(X[:1]).tolist() == ["d"]
    with pytest.raises(ValueError, match="label 'e'"):
        model.partial_fit(X[:1], ["e"])


def test_separating_weights_are_kept():
    model = PerceptronClassifier(margin=None, patience=None).fit(X, Y == 3)
    assert (model.stop_reason_, model.mistakes_[-1], model.score(X, Y == 3)) == ("converged", 0, 1)
    assert model.mistakes_[:-1].all() and len(model.mistakes_) == model.n_iter_


def test_stopping_does_not_depend_on_scale():
    large, small = (
        PerceptronClassifier(fit_intercept=False, margin=None).fit(X * s, NOISY)
        for s in (1, 2**-14)
    )
    assert large.stop_reason_ == small.stop_reason_ == "plateau"
    assert_array_equal(large.mistakes_, small.mistakes_)


def test_the_pocket_holds_the_best_epoch():
    def accuracy(keep, epochs):
        model = PerceptronClassifier(keep=keep, max_iter=epochs, patience=None, margin=None)
        return model.fit(X, NOISY).score(X, NOISY)

    lasts = [accuracy("last", epochs) for epochs in range(1, 7)]
    assert accuracy("best", 6) == max(lasts) > lasts[-1]


def test_balanced_weights_equal_the_same_sample_weights():
    y = NOISY == 3
    weights = np.where(y, 300 / y.sum(), 300 / (~y).sum())
    balanced = PerceptronClassifier(class_weight="balanced").fit(X, y)
    expected = PerceptronClassifier().fit(X, y, weights).coef_
    assert_allclose(balanced.coef_, expected, rtol=1e-4, atol=1e-4)


def test_dict_class_weights_go_by_label():
    labels = np.array(["z", "a"])[Y % 2]
    by_class = PerceptronClassifier(class_weight={"z": 4}).fit(X, labels)
    by_row = PerceptronClassifier().fit(X, labels, np.where(labels == "z", 4, 1))
    assert_allclose(by_class.coef_, by_row.coef_, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="class_weight names"):
        PerceptronClassifier(class_weight={"b": 4}).fit(X, labels)


@pytest.mark.parametrize("kind", [PerceptronClassifier, SigmoidPerceptronClassifier])
def test_rows_of_weight_zero_are_absent(kind):
    present, model = Y != 3, kind(max_iter=2).fit(X[Y != 3], Y[Y != 3] % 2)
    wild = np.where(present[:, None], X, 1e6).astype(np.float32)
    assert_array_equal(kind(max_iter=2).fit(wild, Y % 2, present * 1.0).coef_, model.coef_)
    before = model.coef_.copy()
    assert_array_equal(model.partial_fit(X, Y % 2, sample_weight=np.zeros(600)).coef_, before)
    models = [kind(max_iter=2, class_weight={3: 0}).fit(x, Y) for x in (X, wild)]
    assert_array_equal(models[0].coef_, models[1].coef_)


@pytest.mark.parametrize("margin", [None, "auto"])
@pytest.mark.parametrize("is_fitted", [False, True])
def test_training_goes_on_from_weights_set_by_hand(margin, is_fitted):
    model = PerceptronClassifier(margin=margin)
    if is_fitted:
        model.partial_fit([[0.0, 1.0], [1.0, 0.0], [2.0, 2.0]], [0, 1, 1], classes=[0, 1])
    model.coef_, model.intercept_ = np.array([[3.0, 1.0]]), np.array([-2.0])
    model.partial_fit([[50.0, 50.0]], [1], classes=[0, 1])
    assert_allclose([*model.coef_[0], *model.intercept_], [3, 1, -2])


def test_starting_weights_and_warm_start_equal_scikit_learns():
    start = {"coef_init": np.ones((10, 64), np.float32), "intercept_init": np.arange(10.0)}
    options = {"max_iter": 2, "shuffle": False, "warm_start": True}
    ours, theirs = (
        PerceptronClassifier(**PLAIN, **options),
        linear_model.Perceptron(tol=None, **options),
    )
    for arguments in start, {}:
        assert_array_equal(
            ours.fit(X, NOISY, **arguments).coef_, theirs.fit(X, NOISY, **arguments).coef_
        )
    with pytest.raises(ValueError, match="starting weights have shape"):
        ours.fit(X, Y, coef_init=np.ones(64))


@pytest.mark.parametrize("kind", [SigmoidPerceptronClassifier, MultiLayerPerceptronClassifier])
def test_gradient_training_goes_on(kind):
    model = kind(max_iter=2, warm_start=True).fit(X + 100, Y)
    first = model.loss_curve_[0]
    assert model.fit(X + 100, Y).loss_curve_[0] < first / 2
    assert model.partial_fit(X + 100, Y).n_iter_ == 3 and model.score(X + 100, Y) > 0.9


def test_a_rare_label_is_found():
    y = np.arange(600) % 2
    y[301] = 7
    assert PerceptronClassifier().fit(X, y).classes_.tolist() == [0, 1, 7]


def test_a_failed_fit_leaves_the_model_as_it_was():
    model, bad = PerceptronClassifier().fit(X, Y), X.copy()
    before, bad[500, 3] = (
        pickle.dumps([model.coef_, model._state["weights.weight"].numpy()]),
        np.nan,
    )
    for call in model.fit, model.partial_fit, lambda x, _: model.predict(x):
        with pytest.raises(ValueError, match="row 500 contains NaN"):
            call(bad, Y)
    with pytest.raises(ValueError, match="1 class"):
        model.fit(X[:, :5], np.zeros(600))
    assert pickle.dumps([model.coef_, model._state["weights.weight"].numpy()]) == before
    assert model.n_features_in_ == 64


def test_sparse_indices_outside_the_shape_are_refused():
    x = sparse.csr_matrix(X)
    x.indices[5] = 64
    with pytest.raises(ValueError, match="indices do not fit"):
        PerceptronClassifier().fit(x, Y)


def test_grid_search_and_the_fitted_layer():
    pipeline = make_pipeline(StandardScaler(), PerceptronClassifier())
    search = GridSearchCV(pipeline, {"perceptronclassifier__margin": [None, "auto"]}, cv=2).fit(
        X, Y
    )
    scaler, model = search.best_estimator_
    assert search.best_score_ > 0.8
    assert_array_equal(model.layer_.predict(torch.tensor(scaler.transform(X))), search.predict(X))


@pytest.mark.parametrize("kind", [PerceptronClassifier, MultiLayerPerceptronClassifier])
def test_inference_mode_and_autocast_do_not_reach_a_fit(kind):
    with torch.inference_mode(), torch.autocast("cpu"):
        model = kind(max_iter=2).fit(torch.tensor(X), Y)
    assert_array_equal(model.decision_function(X), kind(max_iter=2).fit(X, Y).decision_function(X))
