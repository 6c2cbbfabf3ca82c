"""The rule, sigmoid units and the MLP as scikit-learn classifiers."""

import copy
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.estimator.base import Classifier
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.limits import require_model_size
from perceptron_torch.layers import KINDS, Layer
from perceptron_torch.learning.learner import Learner
from perceptron_torch.learning.settings import (
    NetworkSettings,
    RuleSettings,
    SGDSettings,
    for_rows,
    taken_from,
    with_settings_described,
)
from perceptron_torch.learning.starts import new_layer, set_parameters
from perceptron_torch.learning.training import Training


class _Linear(Classifier):
    """One layer, held as `coef_` and `intercept_`, which users may also set."""

    coef_: np.ndarray
    intercept_: np.ndarray

    @property
    def effects_(self) -> np.ndarray:
        """`coef_` times each feature's deviation: what a usual change in it adds to a score."""
        if getattr(self, "_deviations", None) is None:
            raise AttributeError("effects_ needs a fit that measured the features")
        return self.coef_ * self._deviations

    def _fitted_parameters(self) -> list[Tensor] | None:
        if not hasattr(self, "coef_"):
            return None
        weight = _real(self.coef_)
        bias = _real(getattr(self, "intercept_", np.zeros(len(weight)))).to(weight.dtype)
        return [weight, bias] if self.fit_intercept or bias.any() else [weight]

    def _fitted_layer(self) -> Layer:
        parameters = self._fitted_parameters()
        assert parameters is not None
        (units, features), dtype = parameters[0].shape, parameters[0].dtype
        layer = KINDS[self._KIND](features, units, len(parameters) > 1, "meta", dtype)
        set_parameters(layer.to_empty(device="cpu"), parameters)  # "meta" draws no random numbers.
        return layer

    def _store_weights(self, training: Training) -> None:
        weight, *bias = training.kept()
        self.coef_ = weight.numpy()
        self.intercept_ = bias[0].numpy() if bias else np.zeros_like(self.coef_[:, 0])


class _ByGradient(Classifier, SGDSettings):
    loss_curve_: np.ndarray

    def _new_learner(self, like: Tensor, features: int, count: int, is_whole_run: bool) -> Learner:
        shape = taken_from(self, NetworkSettings) if self._KIND == "mlp" else NetworkSettings()
        layer = new_layer(self._KIND, features, self._units, shape, self._seed, self.fit_intercept)
        settings = for_rows(self._settings(SGDSettings), max(1, count), is_whole_run)
        return Learner.for_sgd(layer.to(like.dtype).to(like.device), settings)

    def _store_results(self, training: Training, measures: list[float]) -> None:
        self._store_weights(training)
        self.loss_curve_ = np.append(self.loss_curve_ if self.n_iter_ else [], measures)


@with_settings_described()
@dataclass(kw_only=True, eq=False, repr=False)
class PerceptronClassifier(_Linear, RuleSettings):
    """The row-by-row perceptron rule. Its defaults need no scaling and no tuning.

    >>> from sklearn.datasets import load_wine
    >>> x, y = load_wine(return_X_y=True)
    >>> PerceptronClassifier().fit(x, y).score(x, y) > 0.97
    True

    Attributes:
        coef_, intercept_: the kept weights for raw rows, (units, features) and (units,).
        effects_: `coef_` times each feature's deviation, by which to rank the features.
        classes_: the labels, sorted. With two, a positive score means the second.
        n_iter_, mistakes_: the epochs run, and the rows that caused an update in each.
        stop_reason_: "converged", "plateau" or "epoch_limit".
        validation_score_: the accuracy on the held-out rows, or `None` if there were none.
        temperature_: what the scores are divided by to give probabilities.
        margin_, noise_: the margin and the noise used.
    """

    _KIND = "perceptron"

    def _new_learner(self, like: Tensor, features: int, count: int, is_whole_run: bool) -> Learner:
        require_model_size(len(self.classes_), features)
        shape, settings = (self._units, features), self._settings(RuleSettings)
        return Learner.for_rule(shape, self.fit_intercept, like, settings, self._seed)

    def _store_results(self, training: Training, measures: list[float]) -> None:
        self._store_weights(training)
        earlier = self.mistakes_ if self.n_iter_ else np.zeros(0, np.int64)
        self.mistakes_: np.ndarray = np.append(earlier, np.array(measures, np.int64))
        rule = training.learner.method.rule()  # type: ignore[union-attr]
        self.margin_, self.noise_ = rule.margin, rule.noise


@with_settings_described()
@dataclass(kw_only=True, eq=False, repr=False)
class SigmoidPerceptronClassifier(_Linear, _ByGradient):
    """Sigmoid units, trained by SGD on the squared error.

    >>> SigmoidPerceptronClassifier().fit([[0.0], [1.0]], [0, 1]).predict([[2.0]])
    array([1])

    Attributes:
        loss_curve_: each epoch's mean squared error.
        The others are `PerceptronClassifier`'s, but for `mistakes_`, `margin_` and `noise_`.
    """

    _KIND = "sigmoid"


@with_settings_described()
@dataclass(kw_only=True, eq=False, repr=False)
class MultiLayerPerceptronClassifier(_ByGradient, NetworkSettings):
    """Hidden layers and sigmoid output units, trained by SGD on the squared error.

    >>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]] * 25, [0, 1, 1, 0] * 25
    >>> MultiLayerPerceptronClassifier(activation="relu").fit(x, y).score(x, y)
    1.0

    Attributes:
        layer_: the trained network, which takes raw rows.
        loss_curve_: each epoch's mean squared error.
        classes_, n_iter_, stop_reason_, validation_score_: as for `PerceptronClassifier`.
    """

    _KIND = "mlp"

    def _store_weights(self, training: Training) -> None:
        self._network = copy.deepcopy(cast(Layer, training.learner.method.network))
        set_parameters(self._network, training.kept())

    def _fitted_parameters(self) -> list[Tensor] | None:
        return list(self._network.parameters()) if hasattr(self, "_network") else None

    def _fitted_layer(self) -> Layer:
        return copy.deepcopy(self._network)


def _real(values: Any) -> Tensor:
    tensor = rows.as_rows(values)
    return tensor if tensor.dtype == torch.float32 else tensor.double()
