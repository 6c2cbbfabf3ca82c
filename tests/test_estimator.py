import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn import datasets, linear_model
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from perceptron_torch import PerceptronClassifier

X, Y = datasets.load_digits(return_X_y=True)
X, Y = X[:600].astype(np.float32), Y[:600]
NOISY = np.where(np.arange(600) % 7 == 0, (Y + 1) % 10, Y)
PLAIN = {"lr": 0.5, "margin": 0, "multiclass": "ovr", "keep": "last", "patience": None}


@parametrize_with_checks(
    [PerceptronClassifier()],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": "the rule depends on the rows' order"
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
    assert_array_equal(balanced.coef_, PerceptronClassifier().fit(X, y, weights).coef_)


def test_a_rare_label_is_found():
    y = np.arange(600) % 2
    y[301] = 7
    assert PerceptronClassifier().fit(X, y).classes_.tolist() == [0, 1, 7]


def test_a_failed_fit_leaves_the_model_as_it_was():
    model, bad = PerceptronClassifier().fit(X, Y), X.copy()
    before, bad[500, 3] = pickle.dumps([model.coef_, model._weights.weight.numpy()]), np.nan
    for call in model.fit, model.partial_fit, lambda x, _: model.predict(x):
        with pytest.raises(ValueError, match="row 500 contains NaN"):
            call(bad, Y)
    with pytest.raises(ValueError, match="1 class"):
        model.fit(X[:, :5], np.zeros(600))
    assert pickle.dumps([model.coef_, model._weights.weight.numpy()]) == before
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
