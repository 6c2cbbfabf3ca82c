"""Rows' scores under a layer, as training computes them: no TF32, no autocast, no large copy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from perceptron_torch import kernels
from perceptron_torch.functional import class_indices
from perceptron_torch.inputs import rows
from perceptron_torch.kernels.precision import full_precision
from perceptron_torch.layers import Layer

_SLAB_BYTES = 4 << 20


class _Scores(torch.nn.Module):
    """`functional_call` can only call a module's `forward`."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer.scores(x)


def layer_scores(
    layer: Any, x: Tensor, parameters: Sequence[Tensor] | None = None, classify: bool = False
) -> Tensor:
    """(rows, features) to (rows, units), under the layer's parameters or these in their place.

    They are on the parameters' device, in float32 or wider. A cell that is not finite is an error.
    With `classify` they are class indices. Parameters without hidden units need no `layer`.
    """
    parameters = [
        tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
        for tensor in parameters or layer.parameters()
    ]
    if sum(tensor.dim() == 2 for tensor in parameters) == 1:
        weight, bias, *_ = *parameters, None
        return kernels.scores(x, weight, bias, classify).to(weight.device)
    scorer, like = _Scores(layer), parameters[0]
    named = dict(zip(dict(scorer.named_parameters()), parameters, strict=True))
    row_bytes = rows.row_bytes(x, like.device) + 16 * max(map(len, parameters))
    rows.require_finite(x)
    with full_precision(like.device):
        slabs = (rows.take(x, part) for part in rows.slabs(x.shape[0], row_bytes, _SLAB_BYTES))
        scores = torch.cat([functional_call(scorer, named, rows.converted(s, like)) for s in slabs])
    rows.require_finite(scores, "score")
    return class_indices(scores) if classify else scores
