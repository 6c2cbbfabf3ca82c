"""The rule, sigmoid units and the MLP as scikit-learn classifiers."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from perceptron_torch import functional, kernels
from perceptron_torch.estimator.base import Classifier
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.limits import require_model_size
from perceptron_torch.inputs.targets import unit_count
from perceptron_torch.kernels.fixed_point.precision import full_precision
from perceptron_torch.layers import Layer, Perceptron, SigmoidPerceptron
from perceptron_torch.learning import migration, rates
from perceptron_torch.learning.descent import SGDLearner
from perceptron_torch.learning.learner import Learner
from perceptron_torch.learning.rule import RuleLearner
from perceptron_torch.learning.settings import (
    MAX_EPOCHS,
    NetworkSettings,
    RuleSettings,
    SGDSettings,
    with_settings_described,
)
from perceptron_torch.learning.starts import new_layer, set_parameters


class _Linear(Classifier):
    """One layer, held as `coef_` and `intercept_`, which users may also set."""

    coef_: np.ndarray
    intercept_: np.ndarray
    _LAYER: ClassVar[type[Perceptron | SigmoidPerceptron]]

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
        layer = self._LAYER(features, units, len(parameters) > 1, "meta", dtype)
        set_parameters(
            layer.to_empty(device="cpu"), parameters
        )  # By way of "meta", no random number is drawn.
        return layer

    def _store_weights(self, learner: Learner) -> None:
        weight, *bias = learner.kept()
        self.coef_ = weight.numpy()
        self.intercept_ = bias[0].numpy() if bias else np.zeros_like(self.coef_[:, 0])

    def _scores(self, x: Tensor) -> Tensor:
        return self._apply(kernels.scores, x)

    def _class_indices(self, x: Tensor) -> Tensor:
        return self._apply(kernels.classify, x)

    def _apply(self, kernel: Callable[..., Tensor], x: Tensor) -> Tensor:
        device, parameters = self._scoring_device(x), self._fitted_parameters() or []
        if not rows.has_float64(device):
            parameters = [tensor.float() for tensor in parameters]
        return kernel(x, *(tensor.to(device) for tensor in parameters))


class _ByGradient(Classifier, SGDSettings):
    _KIND: ClassVar[str]
    loss_curve_: np.ndarray

    def _learner_for(self, like: Tensor, features: int, count: int, is_whole_run: bool) -> Learner:
        settings = replace(SGDSettings.taken_from(self), class_weight=self._indexed_class_weight())
        shape = NetworkSettings.taken_from(self) if self._KIND == "mlp" else NetworkSettings()
        layer = new_layer(
            self._KIND, features, len(self.classes_), shape, self._seed, self.fit_intercept
        )
        layer = layer.to(like.dtype).to(like.device)
        return SGDLearner(layer, settings.for_rows(max(1, count), is_whole_run))

    def _automatic_epochs(self, learner: Learner, count: int) -> int:
        assert isinstance(learner, SGDLearner)
        return rates.automatic_epochs(learner.network, count, learner.settings.batch_size or count)

    def _store_results(self, learner: Learner, measures: list[float]) -> None:
        self._store_weights(learner)
        self.loss_curve_ = np.append(self.loss_curve_ if self.n_iter_ else [], measures)


@with_settings_described
@dataclass(kw_only=True, eq=False, repr=False)
class PerceptronClassifier(_Linear, RuleSettings):
    """The exact row-by-row perceptron rule; by default standardised, with a margin and averaged.

    Attributes:
        coef_, intercept_: the kept weights for raw rows, (units, features) and (units,).
        classes_: the labels, sorted. With two, a positive score means the second.
        n_iter_, mistakes_: the epochs run, and the rows that caused an update in each.
        stop_reason_: "converged", "plateau" or "epoch_limit".
        margin_: the margin used.
    """

    _LAYER: ClassVar[type[Perceptron]] = Perceptron

    def _learner_for(self, like: Tensor, features: int, count: int, is_whole_run: bool) -> Learner:
        require_model_size(len(self.classes_), features)
        units = unit_count(len(self.classes_))
        settings = replace(RuleSettings.taken_from(self), class_weight=self._indexed_class_weight())
        return RuleLearner.from_zeros(units, features, self.fit_intercept, like, settings)

    def _automatic_epochs(self, learner: Learner, count: int) -> int:
        return MAX_EPOCHS

    def _store_results(self, learner: Learner, measures: list[float]) -> None:
        assert isinstance(learner, RuleLearner)
        self._store_weights(learner)
        earlier = self.mistakes_ if self.n_iter_ else np.zeros(0, np.int64)
        self.mistakes_: np.ndarray = np.append(earlier, np.array(measures, np.int64))
        self.margin_ = learner.margin

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_version_1 = "standardize" not in state
        super().__setstate__(vars(type(self)()) | state if is_version_1 else state)
        if is_version_1 and "_weights" in state:
            weights = self.__dict__.pop("_weights")
            del self.__dict__["_automatic_margin"]
            self.standardize = False
            learner = RuleLearner(weights.last(), RuleSettings.taken_from(self))
            migration.restore_rule(learner, weights, self.margin_)
            learner.stopping.epochs = self.n_iter_
            learner.pocket = self._fitted_parameters() if self.keep == "best" else None
            self._state, self._calibration = learner.state_dict(), None


@with_settings_described
@dataclass(kw_only=True, eq=False, repr=False)
class SigmoidPerceptronClassifier(_Linear, _ByGradient):
    """Sigmoid units, trained by SGD on the squared error.

    Attributes:
        coef_, intercept_: the kept weights for raw rows, (units, features) and (units,).
        classes_, n_iter_, stop_reason_: as for `PerceptronClassifier`.
        loss_curve_: each epoch's mean squared error.
    """

    _LAYER: ClassVar[type[SigmoidPerceptron]] = SigmoidPerceptron
    _KIND: ClassVar[str] = "sigmoid"


@with_settings_described
@dataclass(kw_only=True, eq=False, repr=False)
class MultiLayerPerceptronClassifier(_ByGradient, NetworkSettings):
    """Hidden layers and sigmoid output units, trained by SGD on the squared error.

    Attributes:
        layer_: the trained network, which takes raw rows.
        classes_, n_iter_, stop_reason_: as for `PerceptronClassifier`.
        loss_curve_: each epoch's mean squared error.
    """

    _KIND: ClassVar[str] = "mlp"

    def _store_weights(self, learner: SGDLearner) -> None:
        self._network = copy.deepcopy(learner.network)
        set_parameters(self._network, learner.kept())

    def _fitted_parameters(self) -> list[Tensor] | None:
        return list(self._network.parameters()) if hasattr(self, "_network") else None

    def _fitted_layer(self) -> Layer:
        return copy.deepcopy(self._network)

    def _scores(self, x: Tensor) -> Tensor:
        return self._in_slabs(lambda scores: scores, x)

    def _class_indices(self, x: Tensor) -> Tensor:
        return self._in_slabs(functional.class_indices, x)

    @torch.no_grad()
    def _in_slabs(self, finish: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        rows.require_finite(x)
        device, network = self._scoring_device(x), self._network
        if device.type != "cpu":
            network = copy.deepcopy(network)
            network = (network if rows.has_float64(device) else network.float()).to(device)
        dtype = next(network.parameters()).dtype
        widest = max(tensor.shape[0] for tensor in network.parameters())
        with full_precision(device):
            parts = rows.slabs(x.shape[0], rows.row_bytes(x) + 16 * widest, 4 << 20)
            slabs = (rows.take(x, part).to(dtype).to(device) for part in parts)
            return torch.cat([finish(network.scores(slab)) for slab in slabs])


def _real(values: Any) -> Tensor:
    tensor = rows.as_rows(values)
    return tensor if tensor.dtype == torch.float32 else tensor.double()
