"""What the three estimators share: scikit-learn's protocol around a learner."""

import copy
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import wraps
from os import PathLike
from typing import Any, ParamSpec, Self, TypeVar

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from perceptron_torch import functional
from perceptron_torch.estimator import arguments
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.inputs.targets import unit_count
from perceptron_torch.layers import Layer
from perceptron_torch.learning.calibration import NO_BETTER_THAN_GUESSING, Calibration
from perceptron_torch.learning.learner import Learner
from perceptron_torch.learning.orders import Orders
from perceptron_torch.learning.settings import CommonSettings, OrderSettings, require_count
from perceptron_torch.learning.states import moved
from perceptron_torch.learning.stopping import EPOCH_LIMIT

CPU = torch.device("cpu")
P = ParamSpec("P")
R = TypeVar("R")


def _in_plain_mode(method: Callable[P, R]) -> Callable[P, R]:
    """Features are often made under inference mode or autocast, which must not reach a fit."""

    @wraps(method)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode(False))
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
                modes.enter_context(torch.autocast(device, enabled=False))
            return method(*arguments, **keywords)

    return call


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, BaseEstimator, CommonSettings, OrderSettings):
    """For every estimator.

    Args:
        max_iter: The most epochs that fit runs. By default 100 for the rule, and for SGD set by
            the number of rows.
        random_state: Seeds the shuffles and any random starting weights.
        fit_intercept: Whether the units have a bias.
        warm_start: Let fit start from the weights that the estimator already has.
        device: Where to train, such as "cuda". By default, wherever the rows are.
    """

    max_iter: int | None = None
    random_state: Any = 0
    fit_intercept: bool = True
    warm_start: bool = False
    device: torch.device | str | None = None

    @_in_plain_mode
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        coef_init: Any = None,
        intercept_init: Any = None,
    ) -> Self:
        """Train anew, from the given weights if any. After an error the estimator is as it was."""
        if self.max_iter is not None:
            require_count("max_iter", self.max_iter)
        draft = copy.copy(self)
        x, y = arguments.features(draft, X, reset=True), arguments.labels(draft, y)
        start = self._fitted_parameters() if self.warm_start else None
        draft._begin(arguments.classes_of(y))
        if start and not np.array_equal(getattr(self, "classes_", draft.classes_), draft.classes_):
            raise ValueError(f"warm_start needs the earlier classes, {self.classes_}, in y")
        batch = draft._batch(x, y, sample_weight)
        learner = draft._new_learner(x, len(batch), is_whole_run=True)
        start = arguments.starting_weights(learner.parameters(), start, coef_init, intercept_init)
        if start:
            learner.start_from(start)
        epochs = self.max_iter or draft._automatic_epochs(learner, len(batch))
        with learner.threads():
            draft._store(learner, learner.fit(batch, epochs, draft._orders()))
        if not learner.beats_guessing():
            warnings.warn(NO_BETTER_THAN_GUESSING, ConvergenceWarning, stacklevel=2)
        self.__dict__ = draft.__dict__
        return self

    @_in_plain_mode
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One more epoch, on these rows. The first call needs all the `classes`."""
        if self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all rows at once; for partial_fit pass a dict "
                "made with sklearn.utils.class_weight.compute_class_weight"
            )
        is_first, draft = not hasattr(self, "_state"), copy.copy(self)
        x, y = arguments.features(draft, X, reset=is_first), arguments.labels(draft, y)
        classes = arguments.declared_classes(draft, classes)
        if is_first:
            draft._begin(classes)
        batch = draft._batch(x, y, sample_weight)
        learner = draft._new_learner(x, len(batch), is_whole_run=False)
        like, current = learner.parameters()[0], self._fitted_parameters()
        current = arguments.starting_weights(learner.parameters(), current)
        if not is_first and learner.trains_like(self._state):
            learner.load_state_dict(moved(self._state, like.device, like.dtype))
        # Weights set by hand, or trained under settings that no longer hold, are a new start.
        if current and not learner.has_given(current):
            learner.start_from(current)
        with learner.threads():
            measures = learner.fit_more(batch, draft._orders())
        if measures or is_first:
            draft._store(learner, measures)
            self.__dict__ = draft.__dict__
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The scores: (rows,) for two classes, else (rows, classes)."""
        scores = self._scores(self._rows(X)).cpu().numpy()
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> np.ndarray:
        indices = self._class_indices(self._rows(X))
        return self.classes_.take(indices.cpu().numpy())

    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities, (rows, classes). The most probable class is `predict`'s."""
        scores, temperature = self._scores(self._rows(X)), self.temperature_
        if temperature is None:
            raise ValueError(
                "this estimator was stored in format version 1, which has no probabilities; "
                "call fit or partial_fit"
            )
        return functional.probabilities(scores.cpu().double(), temperature).numpy()

    def predict_log_proba(self, X: Any) -> np.ndarray:
        probabilities = self.predict_proba(X)
        return np.log(probabilities.clip(min=np.finfo(probabilities.dtype).tiny))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        return super().score(X, arguments.on_host(y), arguments.on_host(sample_weight))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the ordinary model file, for `load` and the commands predict and export."""
        from perceptron_torch.saved.model import Model

        names = getattr(self, "feature_names_in_", None)
        Model.for_arrays(self.layer_.cpu(), self.classes_, self.temperature_, names).save(path)

    @property
    def layer_(self) -> Layer:
        """The kept weights as a new layer, which takes raw rows."""
        check_is_fitted(self)
        return self._fitted_layer().to(self._scoring_device())

    @property
    def temperature_(self) -> float | None:
        """What the scores are divided by to give probabilities."""
        check_is_fitted(self)
        return self._calibration.temperature if self._calibration else None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _learner_for(self, like: Tensor, features: int, count: int, is_whole_run: bool) -> Learner:
        """An untrained one, with weights of the dtype and device of `like`."""
        raise NotImplementedError

    def _automatic_epochs(self, learner: Learner, count: int) -> int:
        raise NotImplementedError

    def _fitted_parameters(self) -> list[Tensor] | None:
        raise NotImplementedError

    def _fitted_layer(self) -> Layer:
        raise NotImplementedError

    def _store_results(self, learner: Learner, measures: list[float]) -> None:
        raise NotImplementedError

    def _scores(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _class_indices(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _begin(self, classes: np.ndarray) -> None:
        self.classes_, self.n_iter_ = classes, 0
        self._seed = arguments.seed_of(self.random_state)
        self.__dict__.pop("_state", None)

    def _batch(self, x: Tensor, y: np.ndarray, sample_weight: Any) -> Batch:
        device = arguments.device_for(self.device, x)
        if not x.is_sparse_csr and rows.fits_on(x, device):
            x = x.to(self._dtype_for(x)) if x.dtype == torch.float64 else x
            x = x.to(device)
        targets = arguments.label_positions(y, self.classes_, x.shape[0])
        weights = arguments.sample_weights(sample_weight, len(targets))
        units = unit_count(len(self.classes_))
        return Batch.checked(x, targets, weights, features=x.shape[1], units=units)

    def _dtype_for(self, x: Tensor) -> torch.dtype:
        """A partial_fit keeps the precision that training began with."""
        earlier = self._fitted_parameters() if hasattr(self, "_state") else None
        is_wide = (earlier[0] if earlier else x).element_size() == 8
        is_wide = is_wide and rows.has_float64(arguments.device_for(self.device, x))
        return torch.float64 if is_wide else torch.float32

    def _new_learner(self, x: Tensor, count: int, is_whole_run: bool) -> Learner:
        like = torch.empty(0, dtype=self._dtype_for(x), device=arguments.device_for(self.device, x))
        return self._learner_for(like, x.shape[1], count, is_whole_run)

    def _indexed_class_weight(self) -> Any:
        return arguments.class_weight_by_index(self.class_weight, self.classes_)

    def _orders(self) -> Orders:
        return Orders(self._seed if self.shuffle else None)

    def _store(self, learner: Learner, measures: list[float]) -> None:
        learner.to(CPU)  # So that a pickle opens without a GPU.
        self._state: dict[str, Any] = learner.state_dict()
        self._calibration: Calibration | None = learner.calibration()
        self._store_results(learner, measures)
        self.n_iter_ += len(measures)
        self.stop_reason_ = learner.stopping.reason or EPOCH_LIMIT

    def _rows(self, X: Any) -> Tensor:
        check_is_fitted(self)
        return arguments.features(self, X, reset=False)

    def _scoring_device(self, x: Tensor | None = None) -> torch.device:
        if x is not None and not x.is_cpu:
            return x.device
        device = torch.device(self.device or CPU)
        return device if arguments.is_present(device) else CPU
