"""What scikit-learn users pass, brought to the forms that the learners take."""

from numbers import Integral
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d, validate_data
from torch import Tensor

from perceptron_torch.inputs import rows

_FLOATS = [np.float64, np.float32, np.float16]


def features(estimator: Any, X: Any, reset: bool) -> Tensor:
    """Rows as a tensor, not copied if they are usable as they are.

    NaN is left for the kernels to find, which saves a pass over the rows.
    """
    is_plain = (
        isinstance(X, np.ndarray) and X.dtype in (*_FLOATS, np.uint8) and X.flags.c_contiguous
    )
    is_plain = is_plain and type(X) is np.ndarray and X.ndim == 2 and X.size > 0
    if is_plain or isinstance(X, Tensor | np.memmap):
        x = rows.as_rows(X)
        if x.dim() != 2 or 0 in x.shape or x.is_complex():
            raise ValueError(
                f"X must be real numbers of shape (rows, features), got {x.dtype} "
                f"{tuple(x.shape)}. Reshape your data if it is one row or one feature."
            )
        validate_data(estimator, X, reset=reset, skip_check_array=True)
    else:
        _require_numeric_columns(X)
        is_narrow = getattr(getattr(X, "dtype", None), "itemsize", 8) <= 2
        dtypes = _FLOATS[1:] if is_narrow else _FLOATS
        options = {"accept_sparse": "csr", "dtype": dtypes, "ensure_all_finite": False}
        x = rows.as_rows(validate_data(estimator, X, reset=reset, order="C", **options))
    if x.is_sparse_csr and not reset:
        rows.require_valid_sparse(x)
    return x


def _require_numeric_columns(X: Any) -> None:
    for name, dtype in X.dtypes.items() if hasattr(getattr(X, "dtypes", None), "items") else ():
        try:
            dtype.kind in "biuf" or np.asarray(X[name], float)
        except (ValueError, TypeError):
            raise ValueError(
                f"the column {name!r} holds text or dates, and an estimator takes only numbers: "
                "encode it with a ColumnTransformer, or give the file to the train command"
            ) from None


def on_host(values: Any) -> Any:
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else values


def labels(estimator: Any, y: Any) -> np.ndarray:
    if y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None"
        )
    y = np.asarray(y.toarray() if hasattr(y, "toarray") else on_host(y))
    if y.ndim == 2 and y.shape[1] > 1:
        if y.dtype.kind not in "biuf" or ((y != 0) & (y != 1)).any():
            raise ValueError("a matrix y gives several labels a row, and must hold only 0 and 1")
        return y
    return y if y.ndim == 1 else column_or_1d(y, warn=True)


def classes_of(y: np.ndarray) -> np.ndarray:
    """The labels, sorted. Those of a matrix are its columns' numbers."""
    if y.ndim == 2:
        return np.arange(y.shape[1])
    try:
        classes = _distinct(y)
    except TypeError as error:
        raise ValueError(f"y has missing labels, or labels of mixed types: {error}") from None
    if y.dtype.kind not in "biuU":
        # Repeated, or scikit-learn would warn that every row has a class of its own.
        check_classification_targets(np.repeat(classes, 3))
    if len(classes) < 2:
        raise ValueError(
            f"y has {len(classes)} class, {classes.tolist()}; training needs two or more"
        )
    return classes


def _distinct(y: np.ndarray) -> np.ndarray:
    """`np.unique`, which on the usual labels would take as long as an epoch."""
    if y.dtype == object:
        return np.array(sorted(set(y)), dtype=object)
    guess = np.unique(y[:: 1 + len(y) // 256])
    if len(guess) > 4:
        return np.unique(y)
    unseen = np.logical_and.reduce([y != label for label in guess], initial=True)
    return np.union1d(guess, y[unseen]) if np.any(unseen) else guess


def label_positions(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    if len(classes) == 2:
        indices = y == classes[1]
        known = indices | (y == classes[0])
    elif y.dtype == object or classes.dtype == object:
        places = {label: place for place, label in enumerate(classes.tolist())}
        indices = np.fromiter((places.get(label, -1) for label in y.tolist()), np.int32, len(y))
        known = indices >= 0
    elif y.dtype.kind in "iu" and np.array_equal(classes, np.arange(len(classes))):
        indices, known = y, (y >= 0) & (y < len(classes))
    else:
        indices = np.searchsorted(classes[:-1], y)
        known = classes[indices] == y
    if not known.all():
        stranger = y[~known][:1].tolist()[0]
        raise ValueError(f"y has the label {stranger!r}, which is not among the classes {classes}")
    return indices if len(classes) == 2 else indices.astype(np.int32, copy=False)


def declared_classes(estimator: Any, classes: Any, y: np.ndarray) -> np.ndarray:
    """The `classes` of a partial_fit, which may be left out once the estimator knows them."""
    known = getattr(estimator, "classes_", None)
    classes = classes_of(y) if y.ndim == 2 else classes
    if classes is None and known is None:
        raise ValueError("the first call of partial_fit needs classes=, all labels that may come")
    declared = np.asarray(known) if classes is None else classes_of(labels(estimator, classes))
    if known is not None and not np.array_equal(declared, known):
        raise ValueError(f"classes={declared} differs from the earlier {known}")
    return declared


def sample_weights(given: Any, count: int) -> Any:
    """Their shape and values are left for `Batch` to check."""
    if given is None or isinstance(given, Tensor):
        return given
    return np.full(count, given, float) if np.isscalar(given) else np.asarray(given, float)


def starting_weights(
    own: list[Tensor],
    earlier: list[Tensor] | None,
    coef_init: Any = None,
    intercept_init: Any = None,
) -> list[Tensor]:
    """The `earlier` weights or the given ones, checked and made like a learner's `own`."""
    if earlier is None and coef_init is None and intercept_init is None:
        return []
    given: list[Any] = list(earlier or map(torch.zeros_like, own))
    if len(own) > 2 and (coef_init is not None or intercept_init is not None):
        raise ValueError("coef_init and intercept_init are for a model without hidden layers")
    if len(given) != len(own) or (intercept_init is not None and len(own) == 1):
        raise ValueError("the starting weights do not fit this model's layers or fit_intercept")
    given[0] = given[0] if coef_init is None else coef_init
    given[-1] = given[-1] if intercept_init is None else intercept_init
    checked = []
    for values, like in zip(map(rows.as_rows, given), own, strict=True):
        if values.shape != like.shape and (1, *values.shape) != like.shape:
            raise ValueError(
                f"the starting weights have shape {tuple(values.shape)}, but these features and "
                f"classes need {tuple(like.shape)}"
            )
        if not values.isfinite().all():
            raise ValueError("the starting weights contain NaN or infinity")
        checked.append(values.reshape(like.shape).to(like.dtype).to(like.device))
    return checked


def seed_of(random_state: Any) -> int:
    if isinstance(random_state, Integral):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31))


def is_present(device: torch.device) -> bool:
    return device.type != "cuda" or (device.index or 0) < torch.cuda.device_count()


def device_for(asked: torch.device | str | None, x: Tensor) -> torch.device:
    if asked is None:
        return x.device
    device = torch.device(asked)
    if not is_present(device):
        raise ValueError(f"device={asked!r} was asked for, but torch finds no such GPU")
    return torch.empty(0, device=device).device  # "cuda" becomes "cuda:0".
