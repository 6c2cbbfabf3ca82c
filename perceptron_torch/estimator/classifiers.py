"""The perceptron as a scikit-learn classifier."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from perceptron_torch import kernels
from perceptron_torch.estimator import arguments as inputs
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.inputs.limits import require_model_size
from perceptron_torch.inputs.targets import unit_count
from perceptron_torch.kernels import Rule, Weights
from perceptron_torch.kernels.cpu.shuffle import shuffled_orders
from perceptron_torch.layers import Perceptron
from perceptron_torch.learning.margins import automatic_margin
from perceptron_torch.learning.stopping import EPOCH_LIMIT, Stopping, patience_for, require_count

# An epoch of tiny data is quicker than a Python call, so several go into one call.
_VALUES_PER_CALL = 1 << 25
_ROWS_PER_CALL = 1 << 18


class PerceptronClassifier(ClassifierMixin, BaseEstimator):
    """The exact row-by-row perceptron rule, with a margin and averaging by default.

    Args:
        lr: an update moves the weights by `2 * lr * y * x`.
        margin: `None` updates on wrong rows; a number whenever `y * f <= margin`; "auto" is the
            number `2 * lr * mean ‖x‖²`.
        multiclass: "joint" or "ovr" (one against the rest).
        keep: "average", "last", or "best" (the epoch with the fewest training errors).
        max_iter: the most epochs that `fit` runs.
        patience: stop after this many epochs in which the mistakes fell by less than 1%; "auto" is
            5 epochs or 5,000 rows, whichever is more.
        shuffle: visit the rows in a new order each epoch.
        random_state: seeds the shuffles.
        class_weight: "balanced", or a dict from label to weight.
        fit_intercept: whether the units have a bias.
        device: where to train, such as "cuda". `None` is wherever the rows are.

    Attributes:
        coef_, intercept_: the kept weights, (units, features) and (units,).
        classes_: the labels, sorted. With two, a positive score means the second.
        n_iter_, mistakes_: the epochs run, and the rows that caused an update in each.
        stop_reason_: "converged", "plateau" or "epoch_limit".
        margin_: the margin used.
        layer_: the kept weights as a new `Perceptron` layer.
    """

    coef_: np.ndarray
    intercept_: np.ndarray

    def __init__(
        self,
        *,
        lr: float = 0.5,
        margin: float | str | None = "auto",
        multiclass: str = "joint",
        keep: str = "average",
        max_iter: int = 100,
        patience: int | str | None = "auto",
        shuffle: bool = True,
        random_state: Any = 0,
        class_weight: dict[Any, float] | str | None = None,
        fit_intercept: bool = True,
        device: torch.device | str | None = None,
    ) -> None:
        self.lr = lr
        self.margin = margin
        self.multiclass = multiclass
        self.keep = keep
        self.max_iter = max_iter
        self.patience = patience
        self.shuffle = shuffle
        self.random_state = random_state
        self.class_weight = class_weight
        self.fit_intercept = fit_intercept
        self.device = device

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train from zero weights. After an error the estimator is as it was."""
        require_count("max_iter", self.max_iter)
        draft = copy.copy(self)
        x, y = inputs.features(draft, X, reset=True), inputs.labels(draft, y)
        draft._start(x, inputs.classes_of(y))
        draft._train(x, y, sample_weight, self.max_iter, patience_for(self.patience, x.shape[0]))
        self.__dict__ = draft.__dict__
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One more epoch, on these rows. The first call needs all the `classes`."""
        if self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all rows at once; for partial_fit pass a dict "
                "made with sklearn.utils.class_weight.compute_class_weight"
            )
        first, draft = not hasattr(self, "classes_"), copy.copy(self)
        x, y = inputs.features(draft, X, reset=first), inputs.labels(draft, y)
        if first and classes is None:
            raise ValueError(
                "the first call of partial_fit needs classes=, all labels that may come"
            )
        declared = None if classes is None else inputs.classes_of(inputs.labels(draft, classes))
        if first:
            draft._start(x, declared)
        elif declared is not None and not np.array_equal(declared, self.classes_):
            raise ValueError(f"classes={declared} differs from the earlier {self.classes_}")
        elif self.keep == "average" and self._weights.weight_lag is None:
            raise ValueError("keep='average' was set after training began; call fit to start again")
        else:
            draft._weights = self._weights.map(torch.clone)
        draft._train(x, y, sample_weight, epochs=1, patience=None, partial=True)
        self.__dict__ = draft.__dict__
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The scores: (rows,) for two classes, else (rows, classes)."""
        scores = self._apply(kernels.scores, X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> np.ndarray:
        indices = self._apply(kernels.classify, X)
        return self.classes_.take(indices)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        return super().score(X, inputs.on_host(y), inputs.on_host(sample_weight))

    @property
    def layer_(self) -> Perceptron:
        check_is_fitted(self)
        state = {"weight": torch.tensor(self.coef_), "bias": torch.tensor(self.intercept_)}
        units, features = self.coef_.shape
        has_bias = self._weights.bias is not None
        layer = Perceptron(features, units, has_bias, self._scoring_device(), state["weight"].dtype)
        layer.load_state_dict(state, strict=has_bias)
        return layer

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _start(self, x: Tensor, classes: Any) -> None:
        units = unit_count(len(classes))
        require_model_size(len(classes), x.shape[1])
        dtype = torch.float64 if x.element_size() == 8 else torch.float32
        shapes = [(units, x.shape[1]), (units,) if self.fit_intercept else None]
        shapes += shapes if self.keep == "average" else []
        zeros: list[Any] = [shape and torch.zeros(shape, dtype=dtype) for shape in shapes]
        self._weights = Weights(*zeros)
        if x.is_sparse_csr:  # The sparse kernel's layout, and NumPy asks for huge pages.
            like = self._weights.weight.numpy()
            self._weights.weight = torch.from_numpy(np.zeros(like.shape, like.dtype, order="F"))
        self._seed = inputs.seed_of(self.random_state)
        self._automatic_margin = 0.0
        self.classes_, self.mistakes_ = classes, np.zeros(0, np.int64)
        self.__dict__.pop("coef_", None)

    def _train(
        self,
        x: Tensor,
        y: np.ndarray,
        sample_weight: Any,
        epochs: int,
        patience: int | None,
        partial: bool = False,
    ) -> None:
        stopping, device = Stopping(self.keep, patience), inputs.device_for(self.device, x)
        indices = inputs.class_indices(y, self.classes_, x.shape[0])
        scales = inputs.row_weights(
            self.class_weight, sample_weight, self.classes_, indices, partial
        )
        if not x.is_sparse_csr and rows.fits_on(x, device):
            x = x.to(device)
        weights = self._weights.map(lambda tensor: tensor.to(device))
        examples = Batch.checked(x, indices, scales, features=x.shape[1], units=len(weights.weight))
        rule = self._rule(x, 1.0 if scales is None else float(scales.mean()))
        if self.keep == "best" and hasattr(self, "coef_"):
            # The earlier pocket has to win its place again, on these rows.
            earlier = [torch.tensor(a, device=device) for a in (self.coef_, self.intercept_)]
            stopping.offer(earlier, _errors(examples, earlier))

        mistakes = self._run_epochs(examples, weights, rule, stopping, epochs)
        if partial:
            stopping.reason = None  # One batch without a mistake says nothing of the other rows.
        kept = weights.averaged() if stopping.wants_average() else None
        kept = kept or [tensor.clone() for tensor in stopping.last_or_pocket(weights.last())]
        self.coef_ = kept[0].cpu().contiguous().numpy()
        self.intercept_ = kept[1].cpu().numpy() if kept[1:] else np.zeros_like(self.coef_[:, 0])
        self._weights = weights.map(Tensor.cpu)  # So that a pickle opens without a GPU.
        self.mistakes_ = np.concatenate([self.mistakes_, mistakes])
        self.n_iter_, self.margin_ = len(self.mistakes_), rule.margin
        self.stop_reason_ = stopping.reason or EPOCH_LIMIT

    def _rule(self, x: Tensor, mean_row_weight: float) -> Rule:
        margin: Any = self.margin
        if not Rule(self.lr).lr > 0:
            raise ValueError("lr must be above 0, or nothing is learned")
        if margin == "auto":
            if not self._automatic_margin:  # Per unit of lr, which may change between calls.
                self._automatic_margin = automatic_margin(x, lr=mean_row_weight)
            margin = self._automatic_margin * self.lr
        return Rule(self.lr, margin, self.multiclass)

    def _run_epochs(
        self, examples: Batch, weights: Weights, rule: Rule, stopping: Stopping, limit: int
    ) -> list[int]:
        count = examples.x.shape[0]
        values = count * rows.row_bytes(examples.x) // 4 * len(weights.weight)
        most = max(1, min(_VALUES_PER_CALL // values, _ROWS_PER_CALL // count))
        most, first_call = min(most, limit), 1 + most // 6
        in_turn = None if self.shuffle else torch.from_numpy(np.tile(np.arange(count), most))
        mistakes: list[int] = []
        while stopping.reason is None and stopping.epochs < limit:
            # Short calls at first, or easy data would be run long past its convergence.
            affordable = min(most, max(first_call, stopping.epochs), limit - stopping.epochs)
            epochs = int(min(affordable, stopping.epochs_until_decision()))
            if in_turn is None:
                order = shuffled_orders(
                    count, self._seed, len(self.mistakes_) + len(mistakes), epochs
                )
            else:
                order = in_turn[: epochs * count]
            updated = kernels.run(examples.part(order), weights, rule).cpu().numpy()
            del order  # Or two would be alive as the next is made.
            counts = np.add.reduce(updated.reshape(epochs, count), 1, np.uint32).tolist()
            counted = stopping.record_updates(counts)
            mistakes += counts[:counted]
            weights.seen -= (epochs - counted) * count  # Past convergence, rows change nothing.
            if self.keep == "best":
                stopping.offer(weights.last(), _errors(examples, weights.last()))
        return mistakes

    def _apply(self, kernel: Callable[..., Tensor], X: Any) -> np.ndarray:
        check_is_fitted(self)
        x = inputs.features(self, X, reset=False)
        weight = rows.as_rows(self.coef_).to(x.device if x.is_cuda else self._scoring_device())
        return kernel(x, weight, rows.as_rows(self.intercept_).to(weight)).cpu().numpy()

    def _scoring_device(self) -> torch.device:
        device = torch.device(self.device or "cpu")
        return device if inputs.is_present(device) else torch.device("cpu")


def _errors(examples: Batch, parameters: list[Tensor]) -> float:
    """The training errors of fixed weights, counted with the rows' weights."""
    indices = kernels.classify(examples.x, *parameters).to(examples.targets.device)
    wrong = indices != examples.targets.flatten().clamp(min=0)  # One unit's -1 is class 0.
    return float((wrong if examples.row_weights is None else wrong * examples.row_weights).sum())
