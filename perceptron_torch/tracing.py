"""Learning worked out as on paper, with a line for each row."""

import copy
import html
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, repeat
from typing import Any

from torch import Tensor

from perceptron_torch import kernels
from perceptron_torch.functional import bipolar_sigmoid, decide
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import Rule, Weights, reference
from perceptron_torch.layers import Perceptron, SigmoidPerceptron
from perceptron_torch.learning.settings import require_count
from perceptron_torch.output import text

_MOST_VISITS, _MOST_NUMBERS = 20_000, 1_000_000


@dataclass(frozen=True)
class Visit:
    """One row's turn. With several units, each unit has its own entry in all but the first three
    fields; only a step rule's `output` and `target` are then class indices, if the labels are."""

    epoch: int  # From 1.
    row: int  # From 0.
    inputs: tuple[float, ...]
    score: Any  # w·x + b, before the update.
    output: Any
    slope: Any  # A sigmoid's derivative at the score. `None` for a step.
    target: Any
    update: Any  # What is added to the bias and, times the inputs, to the weights.
    weights: Any  # After the update.
    bias: Any

    def columns(self) -> dict[str, Any]:
        """One number for each name: x1, x2, score, ..., w1, w2, b."""
        columns: dict[str, Any] = {}
        for name, value in vars(self).items():
            short = {"inputs": "x", "weights": "w", "bias": "b"}.get(name, name)
            columns |= _flattened(short, value, first=int(name in ("inputs", "weights")))
        return columns


class Trace(list[Visit]):
    """The visits in order. It shows as a table, in a terminal and in a notebook."""

    def cells(self) -> list[list[str]]:
        lines = [visit.columns() for visit in self]
        body = [[f"{value:.6g}" for value in line.values()] for line in lines]
        return [list(lines[0]), *body] if lines else []

    def __repr__(self) -> str:
        return text.table(self.cells())

    def _repr_html_(self) -> str:
        lines = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in line)
            for number, line in enumerate(self.cells())
            for tag in ["td" if number else "th"]
        )
        return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def trace(
    layer: Perceptron | SigmoidPerceptron,
    x: Any,
    y: Any,
    lr: float = 0.01,
    epochs: int = 1,
    margin: float | None = None,
    multiclass: Any = "joint",
) -> Trace:
    """Learn from the layer's weights over the rows in order. The layer is not changed.

    A `Perceptron` follows the rule, with the update `lr · (y - ŷ)`, and stops after an epoch
    without one. A `SigmoidPerceptron` steps down the gradient of each row's squared error, with
    the update `2 · lr · (y - σ) · slope`.

    Args:
        x: (rows, features).
        y: ±1, 0/1 or bool for one unit; class indices or (rows, units) for several.
        lr, margin, multiclass: As for `PerceptronRule`. A sigmoid takes only `lr`.
        epochs: The most passes over the rows.

    >>> import torch
    >>> layer = Perceptron(2, 1)
    >>> _ = layer.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.ones(1)})
    >>> trace(layer, [[2.0, 3.0]], [-1], lr=0.01)
    epoch  row  x1  x2  score  output  target  update    w1    w2     b
    1        0   2   3      6       1      -1   -0.02  0.96  0.94  0.98
    """
    require_count("epochs", epochs)
    if not isinstance(layer, Perceptron | SigmoidPerceptron):
        raise ValueError("trace needs a Perceptron or a SigmoidPerceptron")
    weights = Weights.of([p.detach().cpu().clone() for p in layer.parameters()], averaging=False)
    batch = Batch.checked(x, y, features=layer.in_features, units=layer.out_features)
    rule, passes = Rule(lr, margin, multiclass), repeat(batch.to(weights.weight.device), epochs)
    rows.require_finite(batch.x, among=batch.order)
    if isinstance(layer, Perceptron):
        visits = replay(weights, rule, passes)
    elif margin is None and multiclass == "joint":
        visits = _descend(weights, lr, passes)
    else:
        raise ValueError("margin and multiclass have no effect on a sigmoid; remove them")
    limit = most_visits(layer.in_features, layer.out_features)
    if len(batch) > limit or len(found := Trace(islice(visits, limit + 1))) > limit:
        raise ValueError(f"a trace of this layer is limited to {limit:,} visits; give it fewer")
    return found


def most_visits(features: int, units: int) -> int:
    """How long a record may be, since each visit holds all the weights."""
    return max(1, min(_MOST_VISITS, _MOST_NUMBERS // ((features + 3) * (units + 1))))


def replay(
    weights: Weights, rule: Rule, epochs: Iterable[Batch], only_updates: bool = False
) -> Iterator[Visit]:
    """Train `weights` a row at a time, until an epoch makes no update or the epochs are over.

    Each epoch is a batch in visiting order. Inputs and weights are shown as the rule sees them.
    """
    for epoch, batch in enumerate(epochs, 1):
        seen = weights.seen
        rule = replace(rule, standardizer=None) if batch.is_standardized else rule
        # A trial on a copy finds the updates, which spares a long wait between late ones.
        updating = kernels.run(batch, copy.deepcopy(weights), rule).updated
        for place in updating.nonzero()[:, 0].tolist() if only_updates else range(len(batch)):
            weights.seen = seen + place  # The noise goes by the visit's number.
            yield _rule_visit(weights, rule, batch.part(slice(place, place + 1)), epoch)
        weights.seen = seen + len(batch)
        if not (updating.any() or rule.noise):
            return


def _rule_visit(weights: Weights, rule: Rule, visit: Batch, epoch: int) -> Visit:
    row, standardizer = visit.gathered(), rule.standardizer
    x = row.x.to_dense().to(weights.weight.dtype)
    x = standardizer.apply(x) if standardizer else x
    scores = kernels.scores(x, weights.weight, weights.bias)[0]
    signs = row.signs(len(scores))[0]
    errors_of = reference.joint_errors if rule.is_joint_for(row) else reference.independent_errors
    noisy = scores + rule.noise_for(row, weights.seen, 1, weights.weight)[0]
    update = rule.lr * errors_of(noisy, signs, rule.margin).to(scores.dtype)
    update *= 1 if row.row_weights is None else row.row_weights[0]
    kernels.run(visit, weights, rule)
    output = 2 * (scores > 0) - 1 if row.classes() is None else decide(scores)
    shown = {"score": scores, "output": output, "target": row.targets[0], "update": update}
    return _recorded(epoch, visit, x, weights, slope=None, **shown)


def _descend(weights: Weights, lr: float, epochs: Iterable[Batch]) -> Iterator[Visit]:
    for epoch, batch in enumerate(epochs, 1):
        for visit in (batch.part(slice(place, place + 1)) for place in range(len(batch))):
            row = visit.gathered()
            x, signs = row.x.to_dense().to(weights.weight.dtype), row.signs(len(weights.weight))[0]
            scores = kernels.scores(x, weights.weight, weights.bias)[0]
            output = bipolar_sigmoid(scores)
            slope = 0.5 * (output + 1) * (1 - output)
            update = 2 * lr * (signs - output) * slope
            weights.weight += update[:, None] * x
            if weights.bias is not None:
                weights.bias += update
            shown = {"score": scores, "output": output, "target": signs, "update": update}
            yield _recorded(epoch, visit, x, weights, slope=slope, **shown)


def _recorded(epoch: int, visit: Batch, x: Tensor, weights: Weights, **by_unit: Any) -> Visit:
    """One unit's values lose their unit dimension."""
    assert visit.order is not None
    by_unit |= {"weights": weights.weight, "bias": weights.bias}
    shown = {name: v if v is None else _plain(v.squeeze(0).numpy()) for name, v in by_unit.items()}
    return Visit(epoch, int(visit.order[0]), _plain(x[0].numpy()), **shown)


def _plain(values: Any) -> Any:
    """Nested tuples of the shortest decimals that name the values: 0.96, not 0.9599999785."""
    if values.ndim:
        return tuple(map(_plain, values))
    # Adding 0.0 turns -0.0 into 0.0.
    return float(str(values)) + 0.0 if values.dtype.kind == "f" else int(values)


def _flattened(name: str, value: Any, first: int) -> dict[str, Any]:
    """Features are numbered from `first`, as textbooks do, and units by their class from 0."""
    if not isinstance(value, tuple):
        return {} if value is None else {name: value}
    if not isinstance(value[0], tuple):
        return {f"{name}{number}": item for number, item in enumerate(value, first)}
    parts = (_flattened(f"{name}{unit}_", item, first) for unit, item in enumerate(value))
    return {key: item for part in parts for key, item in part.items()}
