"""The three models, as torch modules."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from perceptron_torch import functional
from perceptron_torch.inputs.rows import as_rows, class_sums, require_finite
from perceptron_torch.inputs.targets import checked_targets, unit_count

Device = torch.device | str | None


class _Units(nn.Linear):
    """Weighted sums f = w·x + b, with `nn.Linear`'s arguments, names and shapes."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.random_start = None if self.weight.is_meta else _fingerprint(self.weight)

    def scores(self, x: Tensor) -> Tensor:
        """(..., in_features) to the weighted sums (..., out_features). `x` may be sparse CSR."""
        x = x if isinstance(x, Tensor) else as_rows(x).to(self.weight.device)
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"expected rows of {self.in_features} features, got {tuple(x.shape)}")
        return nn.functional.linear(x.to(self.weight.dtype), self.weight, self.bias)

    def predict(self, x: Tensor) -> Tensor:
        """(..., in_features) to (...): ±1 for one unit, the class index for several."""
        return _predictions(self.scores(x), x)

    def decision_line(self) -> tuple[float, float]:
        """(slope, intercept) of one unit on two features; see `functional.decision_line`."""
        return functional.decision_line(self.weight, self.bias)


class Perceptron(_Units):
    """Units with a step output of ±1. They start from zeros and learn by `PerceptronRule`.

    The arguments are `nn.Linear`'s, and it maps (..., in_features) to (..., out_features). Two
    classes share one unit; more have a unit each.

    >>> Perceptron(in_features=2, out_features=1).predict(torch.tensor([[2.0, 3.0]]))
    tensor([-1])
    """

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        return functional.step(self.scores(x))

    @classmethod
    @torch.no_grad()
    def from_class_means(cls, x: Tensor, y: Tensor) -> Self:
        """The minimum-distance classifier, which picks the class whose mean is nearest.

        `x` is (rows, features); `y` is (rows,), as ±1, 0/1, bool or class indices.
        """
        x, y = as_rows(x), as_rows(y)
        if x.dim() != 2 or len(x) == 0:
            raise ValueError(f"x must be (rows, features) with some rows, got {tuple(x.shape)}")
        require_finite(x)
        classes = max(2, int(y.nan_to_num(0, 0, 0).max()) + 1)
        if classes > max(2, len(x)):
            raise ValueError(f"y holds class {classes - 1}, but there are only {len(x)} rows")
        shape = len(x), unit_count(classes)
        labels = checked_targets(y, shape).to(x.device).flatten().long()
        labels = labels.clamp(min=0)  # One unit's -1 is class 0.
        counts = torch.bincount(labels, minlength=classes)
        if not counts.all():
            raise ValueError(f"class {int(counts.argmin())} has no rows, so it has no mean")

        return cls.from_means(class_sums(x, labels, classes) / counts[:, None])

    @classmethod
    def from_means(cls, means: Tensor) -> Self:
        """The same, from the means (classes, features): w_k = m_k and b_k = -‖m_k‖²/2."""
        weight, bias = means, -means.square().sum(dim=1) / 2
        if len(means) == 2:
            weight, bias = weight[1:] - weight[:1], bias[1:] - bias[:1]
        layer = cls(means.shape[1], len(weight), device=means.device, dtype=means.dtype)
        layer.load_state_dict({"weight": weight, "bias": bias})
        return layer


class SigmoidPerceptron(_Units):
    """Units with the smooth output σ(f) in (-1, 1). They learn by gradient descent.

    The arguments and shapes are `Perceptron`'s.

    >>> SigmoidPerceptron(in_features=2, out_features=3)(torch.ones(5, 2)).shape
    torch.Size([5, 3])
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.bipolar_sigmoid(self.scores(x))


class MultiLayerPerceptron(nn.Module):
    """Hidden layers of bipolar sigmoid (or "relu") units, then sigmoid output units.

    `hidden_sizes` has the units of each hidden layer. The rest is as for `Perceptron`.

    >>> MultiLayerPerceptron(2, hidden_sizes=[8], out_features=3)(torch.ones(5, 2)).shape
    torch.Size([5, 3])
    """

    def __init__(
        self,
        in_features: int,
        hidden_sizes: Sequence[int] | int,
        out_features: int,
        activation: str = "sigmoid",
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_sizes = [hidden_sizes] if isinstance(hidden_sizes, int) else list(hidden_sizes)
        if activation not in ("sigmoid", "relu"):
            raise ValueError(f"activation must be 'sigmoid' or 'relu', not {activation!r}")
        if any(size < 1 for size in self.hidden_sizes):
            raise ValueError(f"hidden_sizes must be positive, got {self.hidden_sizes}")
        self.in_features, self.out_features, self.activation = in_features, out_features, activation
        sizes = pairwise([in_features, *self.hidden_sizes, out_features])
        self.layers = nn.ModuleList(_Units(n, m, bias, device, dtype) for n, m in sizes)
        if bias and out_features > 2:
            # Start each class at its share, 1/K. From 1/2, the rush of all outputs towards -1
            # saturates them, and a saturated sigmoid has no gradient to come back by.
            nn.init.constant_(self.layers[-1].get_parameter("bias"), -math.log(out_features - 1))

    def scores(self, x: Tensor) -> Tensor:
        """(..., in_features) to the output units' weighted sums (..., out_features)."""
        activate = torch.relu if self.activation == "relu" else functional.bipolar_sigmoid
        for depth, layer in enumerate(self.layers):
            assert isinstance(layer, _Units)
            x = layer.scores(activate(x) if depth else x)
        return x

    def forward(self, x: Tensor) -> Tensor:
        return functional.bipolar_sigmoid(self.scores(x))

    def predict(self, x: Tensor) -> Tensor:
        """(..., in_features) to (...): ±1 for one unit, the class index for several."""
        return _predictions(self.scores(x), x)


Layer = Perceptron | SigmoidPerceptron | MultiLayerPerceptron
KINDS: dict[str, Any] = {
    "perceptron": Perceptron,
    "sigmoid": SigmoidPerceptron,
    "mlp": MultiLayerPerceptron,
}


def describe(layer: Layer) -> dict[str, Any]:
    """The layer's kind, and the arguments that make one like it."""
    described = {
        "kind": next(name for name, kind in KINDS.items() if isinstance(layer, kind)),
        "in_features": layer.in_features,
        "out_features": layer.out_features,
        "bias": any(parameter.dim() == 1 for parameter in layer.parameters()),
    }
    if isinstance(layer, MultiLayerPerceptron):
        described |= {"hidden_sizes": list(layer.hidden_sizes), "activation": layer.activation}
    return described


def is_untrained(layer: Layer) -> bool:
    """Whether its first weights are still the random ones that it was made with."""
    first = next(module for module in layer.modules() if isinstance(module, _Units))
    return _fingerprint(first.weight) == getattr(first, "random_start", None)


def _fingerprint(weight: Tensor) -> int:
    """A sum of the bits, which is exact on any device."""
    return int(weight.detach().float().view(torch.int32).sum(dtype=torch.int32))


def _predictions(scores: Tensor, x: Tensor) -> Tensor:
    # A NaN score would otherwise pass for a class. A traced graph cannot raise.
    if not torch.compiler.is_compiling() and not scores.detach().sum().isfinite():
        require_finite(as_rows(x))
        require_finite(scores.detach(), "score")
    return functional.decide(scores)
