"""The rule's training a row at a time, with a record of each visit."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from perceptron_torch import kernels
from perceptron_torch.functional import decide
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import reference
from perceptron_torch.learning.orders import Orders
from perceptron_torch.learning.rule import RuleLearner

_MOST_VISITS, _MOST_NUMBERS = 20_000, 1_000_000


@dataclass(frozen=True)
class Visit:
    """One row's turn. With several units, `score`, `update`, `weights` and `bias` have an entry
    for each, and `output` and `target` are class indices."""

    epoch: int  # From 1.
    row: int  # From 0.
    inputs: tuple[float, ...]
    score: Any  # w·x + b, before the update.
    output: Any
    target: Any
    update: Any  # lr · (y - ŷ): what is added to the bias and, times the inputs, to the weights.
    weights: Any  # After the update.
    bias: Any

    def columns(self) -> dict[str, Any]:
        """One number for each name: x1, x2, score, ..., w1, w2, b."""
        columns: dict[str, Any] = {}
        for name, value in vars(self).items():
            short = {"inputs": "x", "weights": "w", "bias": "b"}.get(name, name)
            columns |= _flattened(short, value, first=int(name in ("inputs", "weights")))
        return columns


def most_visits(features: int, units: int) -> int:
    """How long a record may be, since each visit holds all the weights."""
    return max(1, min(_MOST_VISITS, _MOST_NUMBERS // ((features + 3) * (units + 1))))


def replay(
    learner: RuleLearner,
    batch: Batch,
    orders: Orders,
    epochs: int,
    only_updates: bool = False,
    as_raw: bool = False,
) -> Iterator[Visit]:
    """Train a new learner, until an epoch makes no update or the epochs are over.

    Inputs and weights are as the rule sees them, or with `as_raw` in the rows' own units.
    """
    batch = learner.present(batch)
    learner.survey([batch])
    for epoch in range(epochs):
        visits = orders.arrange(learner.weighted(batch), epoch)
        # A trial on a copy finds the updates, which spares a long wait between late ones.
        updating = kernels.run(visits, copy.deepcopy(learner.weights), learner.rule())
        for place in updating.nonzero()[:, 0].tolist() if only_updates else range(len(visits)):
            yield _visit(learner, visits.part(slice(place, place + 1)), epoch + 1, as_raw)
        if not updating.any():
            return


def _visit(learner: RuleLearner, visit: Batch, epoch: int, as_raw: bool) -> Visit:
    assert visit.order is not None
    rule, weights, row = learner.rule(), learner.weights, visit.gathered()
    standardizer, signs = rule.standardizer, row.signs(len(weights.weight))[0]
    raw = row.x.to_dense().to(weights.weight.dtype)
    x = standardizer.apply(raw) if standardizer else raw
    scores = kernels.scores(x, weights.weight, weights.bias)[0]
    errors_of = reference.joint_errors if rule.is_joint_for(row) else reference.independent_errors
    update = rule.lr * errors_of(scores, signs, rule.margin).to(scores.dtype)
    update *= 1 if row.row_weights is None else row.row_weights[0]
    update *= standardizer.damping(x)[0] if standardizer else 1

    kernels.run(visit, weights, rule)
    weight, *bias = (
        standardizer.to_raw(weights.last()) if standardizer and as_raw else weights.last()
    )
    is_multi_label = row.classes() is None
    return Visit(
        epoch=epoch,
        row=int(visit.order[0]),
        inputs=_plain((raw if as_raw else x)[0]),
        score=_plain(scores.squeeze(0)),
        output=_plain(2 * (scores > 0) - 1 if is_multi_label else decide(scores)),
        target=_plain(row.targets[0].squeeze(0)),
        update=_plain(update.squeeze(0) + 0.0),  # Turns -0.0 into 0.0.
        weights=_plain(weight.squeeze(0)),
        bias=_plain(bias[0].squeeze(0)) if bias else None,
    )


def _plain(values: Tensor) -> Any:
    """Nested tuples of the shortest decimals that name the values: 0.96, not 0.9599999785."""
    array = values.numpy()
    return _as_tuples(
        (array.astype(str).astype(float) if array.dtype.kind == "f" else array).tolist()
    )


def _as_tuples(values: Any) -> Any:
    return tuple(map(_as_tuples, values)) if isinstance(values, list) else values


def _flattened(name: str, value: Any, first: int) -> dict[str, Any]:
    """Features are numbered from `first`, as textbooks do, and units by their class from 0."""
    if not isinstance(value, tuple):
        return {} if value is None else {name: value}
    if not isinstance(value[0], tuple):
        return {f"{name}{number}": item for number, item in enumerate(value, first)}
    parts = (_flattened(f"{name}{unit}_", item, first) for unit, item in enumerate(value))
    return {key: item for part in parts for key, item in part.items()}
