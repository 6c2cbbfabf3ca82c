"""The rule worked out as on paper, with a line for each row."""

import copy
import html
from itertools import islice
from typing import Any

from perceptron_torch.inputs.batch import Batch
from perceptron_torch.layers import Perceptron
from perceptron_torch.learning.orders import FILE_ORDER
from perceptron_torch.learning.replay import Visit, most_visits, replay
from perceptron_torch.learning.rule import RuleLearner
from perceptron_torch.learning.settings import RuleSettings, require_count
from perceptron_torch.output import text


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
    layer: Perceptron,
    x: Any,
    y: Any,
    lr: float = 0.01,
    epochs: int = 1,
    margin: float | None = None,
    multiclass: Any = "joint",
) -> Trace:
    """Run the rule from the layer's weights over the rows in order. The layer is not changed.

    It ends after `epochs` epochs, or after one without an update. The other arguments are
    `PerceptronRule`'s.

    >>> import torch
    >>> layer = Perceptron(2, 1)
    >>> _ = layer.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.ones(1)})
    >>> trace(layer, [[2.0, 3.0]], [-1], lr=0.01)
    epoch  row  x1  x2  score  output  target  update    w1    w2     b
    1        0   2   3      6       1      -1   -0.02  0.96  0.94  0.98
    """
    require_count("epochs", epochs)
    settings = RuleSettings(lr=lr, margin=margin, multiclass=multiclass, standardize=False)
    learner = RuleLearner.from_layer(copy.deepcopy(layer).cpu(), settings)
    batch = Batch.checked(x, y, features=layer.in_features, units=layer.out_features)
    limit = most_visits(layer.in_features, layer.out_features)
    visits = replay(learner, batch.to(learner.weights.weight.device), FILE_ORDER, epochs)
    found = Trace(islice(visits, limit + 1 if len(batch) <= limit else 0))
    if max(len(batch), len(found)) > limit:
        raise ValueError(f"a trace of this layer is limited to {limit:,} visits; give it fewer")
    return found
