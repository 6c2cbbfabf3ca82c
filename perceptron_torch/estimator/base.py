"""What the three estimators share: scikit-learn's protocol around a learner."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from perceptron_torch import functional
from perceptron_torch.earlier_formats import states as earlier_formats
from perceptron_torch.estimator import arguments
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.inputs.targets import unit_count
from perceptron_torch.layers import Layer
from perceptron_torch.learning.calibration import NO_BETTER_THAN_GUESSING
from perceptron_torch.learning.folds import Rows
from perceptron_torch.learning.learner import Learner
from perceptron_torch.learning.orders import Orders
from perceptron_torch.learning.scaling import measure
from perceptron_torch.learning.settings import (
    CommonSettings,
    OrderSettings,
    class_weight_by_index,
    require_count,
    taken_from,
)
from perceptron_torch.learning.states import checksum
from perceptron_torch.learning.stopping import EPOCH_LIMIT
from perceptron_torch.learning.training import Training
from perceptron_torch.scoring import layer_scores

_SORTED_BY_CLASS = (
    "this batch has only one class, which was rare so far; if the rows are sorted by class, "
    "shuffle them, or the model will forget each class as it learns the next"
)
CPU = torch.device("cpu")
S = TypeVar("S", bound=CommonSettings)


@contextmanager
def _in_plain_mode() -> Iterator[None]:
    """Features are often made under inference mode or autocast, which must not reach a fit."""
    with torch.inference_mode(False), ExitStack() as modes:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            modes.enter_context(torch.autocast(device, enabled=False))
        yield


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, BaseEstimator, CommonSettings, OrderSettings):
    """For every estimator.

    Args:
        max_iter: The most epochs that fit runs. By default held-out rows end training.
        random_state: Seeds the shuffles, the held-out rows, the noise and any starting weights.
        fit_intercept: Whether the units have a bias.
        warm_start: Let fit start from the weights that the estimator already has.
        device: Where to train, such as "cuda". By default, wherever the rows are.
    """

    _KIND: ClassVar[str]  # Of its layer.
    max_iter: int | None = None
    random_state: Any = 0
    fit_intercept: bool = True
    warm_start: bool = False
    device: torch.device | str | None = None

    @_in_plain_mode()
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        coef_init: Any = None,
        intercept_init: Any = None,
    ) -> Self:
        """Train anew. After an error the estimator is as it was.

        Args:
            X: (rows, features): an array, data frame, sparse matrix or tensor.
            y: (rows,) labels of any type, or for several labels a row a 0/1 matrix (rows, labels).
            sample_weight: (rows,). Each multiplies its row's step.
            coef_init, intercept_init: weights to start from, shaped as `coef_` and `intercept_`.

        >>> from perceptron_torch import PerceptronClassifier
        >>> PerceptronClassifier().fit([[0.0], [1.0]], ["no", "yes"]).predict([[2.0]]).tolist()
        ['yes']
        """
        if self.max_iter is not None:
            require_count("max_iter", self.max_iter)
        draft = self._draft()
        x, y = arguments.features(draft, X, reset=True), arguments.labels(draft, y)
        start = self._fitted_parameters() if self.warm_start else None
        draft._begin(arguments.classes_of(y), y)
        if start and not np.array_equal(getattr(self, "classes_", draft.classes_), draft.classes_):
            raise ValueError(f"warm_start needs the earlier classes, {self.classes_}, in y")
        batch, training = draft._prepared(x, y, sample_weight, is_whole_run=True)
        own = training.learner.method.parameters()
        if start := arguments.starting_weights(own, start, coef_init, intercept_init):
            training.start_from(start)
        with training.learner.method.threads():
            measures = training.fit(Rows(batch, draft._orders()), self.max_iter)
            beats_guessing = training.finish()
            draft._store(training, measures, batch)
        draft.validation_score_ = training.held_out_accuracy
        if not beats_guessing:
            warnings.warn(NO_BETTER_THAN_GUESSING, ConvergenceWarning, stacklevel=3)
        self.__dict__ = draft.__dict__
        return self

    @_in_plain_mode()
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One more epoch, on these rows. The arguments are `fit`'s.

        The first call needs `classes`, all the labels that may come, unless `y` is a matrix.
        """
        if self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all rows at once; for partial_fit pass a dict "
                "made with sklearn.utils.class_weight.compute_class_weight"
            )
        is_first, draft = not hasattr(self, "_state"), self._draft()
        x, y = arguments.features(draft, X, reset=is_first), arguments.labels(draft, y)
        classes = arguments.declared_classes(draft, classes, y)
        if is_first:
            draft._begin(classes, y)
        batch, training = draft._prepared(x, y, sample_weight, is_whole_run=False)
        learner, current = training.learner, self._fitted_parameters()
        goes_on = not is_first and learner.trains_like(self._state)
        if goes_on:
            training.load_state_dict(self._state)
        # Weights set by hand, or trained under settings that no longer hold, are a new start.
        if current and not (goes_on and checksum(current) == self._checksum):
            training.start_from(arguments.starting_weights(learner.method.parameters(), current))
        if learner.profile.looks_sorted(batch):
            warnings.warn(_SORTED_BY_CLASS, stacklevel=3)
        with learner.method.threads():
            measures = training.fit_more(batch, draft._orders())
            if measures or is_first:
                draft._store(training, measures, batch)
                self.__dict__ = draft.__dict__
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """(rows, features) to scores: (rows,) for two classes, else (rows, classes)."""
        scores = self._scores(X).numpy()
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> np.ndarray:
        """(rows, features) to labels (rows,), or after a matrix `y` to 0/1 (rows, labels)."""
        if getattr(self, "_label_dtype", None):
            return (self._scores(X) > 0).numpy().astype(self._label_dtype)
        indices = self._scores(X, classify=True)
        return self.classes_.take(indices.numpy())

    def predict_proba(self, X: Any) -> np.ndarray:
        """(rows, features) to calibrated probabilities (rows, classes), in the order of `classes_`.

        The most probable class is `predict`'s. With several labels a row, each has its own.
        """
        scores = self._scores(X).double()
        if self.temperature_ is None:
            raise ValueError(
                "this estimator was stored in format version 1, which has no probabilities; "
                "call fit or partial_fit"
            )
        return functional.probabilities(scores, self.temperature_, bool(self._label_dtype)).numpy()

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithms of `predict_proba`."""
        probabilities = self.predict_proba(X)
        return np.log(probabilities.clip(min=np.finfo(probabilities.dtype).tiny))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy. With several labels a row, all of a row's labels must be right."""
        return super().score(X, arguments.on_host(y), arguments.on_host(sample_weight))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the ordinary model file, for `load` and the commands predict and export."""
        from perceptron_torch.saved.model import Model

        layer, names = self.layer_.cpu(), getattr(self, "feature_names_in_", None)
        Model.for_arrays(
            layer, self.classes_, self.temperature_, names, self._means, bool(self._label_dtype)
        ).save(path)

    @property
    def layer_(self) -> Layer:
        """The kept weights as a new layer, which takes raw rows."""
        check_is_fitted(self)
        return self._fitted_layer().to(self._scoring_device(CPU))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.classifier_tags.multi_label = True
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(vars(type(self)()) | state)
        earlier_formats.update_estimator(self)

    def _new_learner(self, like: Tensor, features: int, count: int, is_whole_run: bool) -> Learner:
        """An untrained one, with weights of the dtype and device of `like`."""
        raise NotImplementedError

    def _fitted_parameters(self) -> list[Tensor] | None:
        raise NotImplementedError

    def _fitted_layer(self) -> Layer:
        raise NotImplementedError

    def _store_results(self, training: Training, measures: list[float]) -> None:
        raise NotImplementedError

    def _draft(self) -> Self:
        """A copy to work on, which takes the estimator's place only if all goes well."""
        draft = object.__new__(type(self))
        draft.__dict__.update(self.__dict__)
        return draft

    def _begin(self, classes: np.ndarray, y: np.ndarray) -> None:
        self.classes_, self.n_iter_ = classes, 0
        self.validation_score_: float | None = None
        self._label_dtype = y.dtype.str if y.ndim == 2 else None  # Set for several labels a row.
        self._seed = arguments.seed_of(self.random_state)
        self._means: np.ndarray | None = None
        self._deviations: np.ndarray | None = None
        self.__dict__.pop("_state", None)

    @property
    def _units(self) -> int:
        return len(self.classes_) if self._label_dtype else unit_count(len(self.classes_))

    def _prepared(
        self, x: Tensor, y: np.ndarray, sample_weight: Any, is_whole_run: bool
    ) -> tuple[Batch, Training]:
        """The checked rows, on the device if they fit, and a training that has not begun."""
        if len(y) != x.shape[0]:
            raise ValueError(f"X has {x.shape[0]} rows, but y has {len(y)} labels")
        if (y.ndim == 2) != bool(self._label_dtype):
            raise ValueError("y must be a matrix of labels in every call, or in none")
        device = arguments.device_for(self.device, x)
        # A partial_fit keeps the precision that training began with.
        earlier = self._fitted_parameters() if hasattr(self, "_state") else None
        is_wide = (earlier[0] if earlier else x).element_size() == 8 and rows.has_float64(device)
        like = torch.empty(0, dtype=torch.float64 if is_wide else torch.float32, device=device)
        if not x.is_sparse_csr and rows.fits_on(x, device):
            x = (x.to(like.dtype) if x.dtype == torch.float64 else x).to(device)

        targets = y > 0 if y.ndim == 2 else arguments.label_positions(y, self.classes_)
        weights = arguments.sample_weights(sample_weight, len(targets))
        batch = Batch.checked(x, targets, weights, features=x.shape[1], units=self._units)
        learner = self._new_learner(like, x.shape[1], len(batch), is_whole_run)
        return batch, Training(learner, self._seed)

    def _settings(self, kind: type[S]) -> S:
        indices = {label: index for index, label in enumerate(self.classes_.tolist())}
        class_weight = class_weight_by_index(self.class_weight, indices)
        return replace(taken_from(self, kind), class_weight=class_weight)

    def _orders(self) -> Orders:
        return Orders(self._seed if self.shuffle else None)

    def _store(self, training: Training, measures: list[float], batch: Batch) -> None:
        training.to(CPU)  # So that a pickle opens without a GPU.
        self._state: dict[str, Any] = training.state_dict()
        self.temperature_: float | None = training.temperature()
        self._store_results(training, measures)
        self._checksum = checksum(self._fitted_parameters() or [])
        self.n_iter_ += len(measures)
        self.stop_reason_ = training.stopping.reason or EPOCH_LIMIT
        profile = training.learner.profile
        if profile.measures:
            self._means, self._deviations = profile.moments.mean, profile.moments.deviation
        elif self._means is None and len(batch) and not batch.x.is_sparse_csr:
            # The exact rule measures nothing, and is not to be slowed down by a pass for this.
            moments = measure(lambda: [batch.part(Orders(0).sample(len(batch), 1024))])
            self._means, self._deviations = moments.mean, moments.deviation

    def _scores(self, X: Any, classify: bool = False) -> Tensor:
        """On the CPU. With `classify`, the class indices."""
        check_is_fitted(self)
        x = arguments.features(self, X, reset=False)
        device = self._scoring_device(x.device)
        dtype = None if rows.has_float64(device) else torch.float32
        parameters = [t.to(dtype=dtype).to(device) for t in self._fitted_parameters() or []]
        return layer_scores(getattr(self, "_network", None), x, parameters, classify).cpu()

    def _scoring_device(self, of_rows: torch.device) -> torch.device:
        device = torch.device(self.device or CPU) if of_rows == CPU else of_rows
        return device if arguments.is_present(device) else CPU
