"""A saved model's two ways to score: prepared rows in float64, and an array where it lies."""

import copy
from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from perceptron_torch.data.preprocessing import Preprocessing
from perceptron_torch.data.raw import Matrix
from perceptron_torch.data.schema.columns import NUMBER
from perceptron_torch.data.schema.numbers import missing_numbers
from perceptron_torch.inputs import rows
from perceptron_torch.kernels.threads import torch_limited_to
from perceptron_torch.layers import Layer, MultiLayerPerceptron
from perceptron_torch.scoring import layer_scores

# Folding subtracts large numbers where a feature's mean dwarfs its deviation. These are the
# ratios up to which that leaves about six digits.
_MOST_FOR_FLOAT32, _MOST_FOR_FLOAT64 = 16, 1e9
_PRODUCTS_PER_THREAD = 1 << 26  # For less, the cores do more good reading the next batch.
_OVERFLOW = "the scores overflowed: a feature is far outside the training range"


def in_float64(layer: Layer, slabs: Iterable[Tensor], device: torch.device) -> Iterator[Tensor]:
    if isinstance(layer, MultiLayerPerceptron):
        score = copy.deepcopy(layer).requires_grad_(False).to(device, torch.float64).scores
    else:
        score = partial(_weighted_sums, *(each.detach().to(device) for each in layer.parameters()))
    weights = sum(map(Tensor.numel, layer.parameters()))
    for slab in slabs:
        with torch_limited_to(1 + slab.shape[0] * weights // _PRODUCTS_PER_THREAD):
            scores = score(x=rows.send(slab, device).double()).cpu()
            if not scores.isfinite().all():
                raise ValueError(_OVERFLOW)
        yield scores


def _weighted_sums(weight: Tensor, bias: Tensor | float = 0.0, *, x: Tensor) -> Tensor:
    """A few units at a time, since a large model in float64 would double the memory in use."""
    parts = rows.slabs(len(weight), 8 * weight.shape[1])
    return torch.cat([x @ weight[part].T.double() for part in parts], dim=1) + bias


def can_be_in_place(layer: Layer, about: Preprocessing, x: Tensor) -> bool:
    """It depends on no row's values, so a row takes the same route in any batch."""
    is_linear = not isinstance(layer, MultiLayerPerceptron) and layer.weight.is_cpu
    are_numbers = all(column.role == NUMBER for column in about.columns if column.is_feature)
    has_missing_codes = bool(about.columns and missing_numbers(about.missing))
    fits = x.shape[1] == about.features and x.shape[0] > 0
    is_precise = _largest_offset(about) <= _MOST_FOR_FLOAT64
    return is_linear and are_numbers and fits and is_precise and not has_missing_codes


def in_place(layer: Layer, about: Preprocessing, matrix: Matrix) -> Iterator[Tensor]:
    """The scaling is folded into the weights, so that the rows need no scaled copy."""
    parameters, scaling = [tensor.detach() for tensor in layer.parameters()], about.scaling
    weight = parameters[0]
    if scaling.center.any() or (scaling.scale != 1).any():
        is_wide = matrix.x.element_size() == 8 or _largest_offset(about) > _MOST_FOR_FLOAT32
        bias = parameters[1:] or [weight.new_zeros(len(weight))]
        folded = scaling.to_raw([weight, *bias])
        parameters = [tensor.to(torch.float64 if is_wide else weight.dtype) for tensor in folded]
    if matrix.x.is_sparse_csr:
        rows.require_valid_sparse(matrix.x)
    for part in rows.slabs(len(matrix), 8 * len(weight)):
        x = rows.take(matrix.x, part)
        try:
            yield layer_scores(layer, x, parameters)
        except ValueError:
            if not about.columns or x.is_sparse_csr:
                matrix.require_usable(about.features)  # Names the row among all, not in the slab.
                raise
            # For a model trained on a table, NaN is a missing value.
            yield layer_scores(
                layer, x.where(~x.isnan(), about.scaling.fill.to(x.dtype)), parameters
            )


def _largest_offset(about: Preprocessing) -> float:
    return abs(about.scaling.center.numpy() / about.scaling.scale.numpy()).max()
