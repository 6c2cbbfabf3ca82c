"""The mathematics of the perceptron, without state."""

import torch
from torch import Tensor

from perceptron_torch.inputs.targets import as_signs


def bipolar_sigmoid(scores: Tensor) -> Tensor:
    """σ(f) = 2 / (1 + exp(-f)) - 1, computed as tanh(f / 2), which cannot overflow."""
    return torch.tanh(scores / 2)


def step(scores: Tensor) -> Tensor:
    """+1 where the score is above zero, otherwise -1.

    A step has no slope, which would silently stop the layers before it from learning, so the
    backward pass uses the sigmoid's derivative.

    >>> step(torch.tensor([-2.0, 0.0, 6.0]))
    tensor([-1., -1.,  1.])
    """
    smooth = bipolar_sigmoid(scores)
    signs = 2 * (scores > 0).to(smooth.dtype) - 1
    return signs + (smooth - smooth.detach())  # Adds exactly zero, and the sigmoid's gradient.


def decide(scores: Tensor) -> Tensor:
    """Scores (..., units) to predictions (...): ±1 for one unit, else the first best class."""
    if scores.shape[-1] == 1:
        return 2 * (scores[..., 0] > 0).long() - 1
    return scores.argmax(dim=-1)


def class_indices(scores: Tensor) -> Tensor:
    """As `decide`, with 0 and 1 for one unit."""
    return decide(scores).clamp(min=0)


def probabilities(scores: Tensor, temperature: float, is_multi_label: bool = False) -> Tensor:
    """Scores (..., units) to (..., classes): softmax(scores / temperature).

    One unit gives [1 - p, p], with p = sigmoid(score / temperature). The most probable class is
    always the predicted one. With `is_multi_label`, each unit gives its own label's p.

    >>> probabilities(torch.tensor([[0.0], [2.0]]), temperature=2.0)
    tensor([[0.5000, 0.5000],
            [0.2689, 0.7311]])
    """
    if is_multi_label:
        return torch.sigmoid(scores / temperature)
    if scores.shape[-1] == 1:
        scores = torch.cat([torch.zeros_like(scores), scores], dim=-1)
    shares = torch.softmax(scores / temperature, dim=-1)
    # Rounding can turn a narrow win into a tie, which an earlier class would then take.
    winner = scores.argmax(dim=-1, keepdim=True)
    lost = shares.argmax(dim=-1, keepdim=True) != winner
    is_winner = torch.arange(shares.shape[-1], device=shares.device) == winner
    just_above = shares.amax(dim=-1, keepdim=True) * (1 + torch.finfo(shares.dtype).eps)
    return torch.where(lost & is_winner, just_above, shares)


def squared_error(outputs: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """E = Σ (output - y)² over the units, with y in {-1, +1}.

    Args:
        outputs: (..., units), such as a `SigmoidPerceptron` returns; (rows,) is one unit.
        targets: for one unit ±1, 0/1 or bool; for several, class indices (...) or ±1 (..., units).
        reduction: "mean" or "sum" over the rows, or "none" for each row's error.

    >>> squared_error(torch.tensor([[0.5], [0.0]]), torch.tensor([1, 0]))
    tensor(0.6250)
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if outputs.dim() == 1:
        outputs = outputs[:, None]
    errors = row_errors(outputs, as_signs(targets, outputs.shape))
    if reduction == "none":
        return errors
    return errors.mean() if reduction == "mean" else errors.sum()


def row_errors(outputs: Tensor, signs: Tensor) -> Tensor:
    """Each row's squared error against ±1 `signs` of the outputs' own shape, unchecked."""
    return (outputs - signs).square().sum(dim=-1)


def decision_line(weight: Tensor, bias: Tensor | float | None = None) -> tuple[float, float]:
    """The line b + w1·x1 + w2·x2 = 0 of one unit, as (slope, intercept) of x2 against x1.

    A vertical line (w2 = 0) is returned as (inf, the x1 at which it stands).

    >>> decision_line(torch.tensor([1.0, 2.0]), 4.0)
    (-0.5, -2.0)
    """
    if weight.shape not in ((2,), (1, 2)):
        raise ValueError(f"a line needs one unit with two weights, not shape {tuple(weight.shape)}")
    w1, w2 = weight.flatten().tolist()
    b = bias.item() if isinstance(bias, Tensor) else bias or 0.0
    if w2 != 0:
        return -w1 / w2, -b / w2
    if w1 == 0:
        raise ValueError("both weights are zero, so there is no decision line")
    return float("inf"), -b / w1
