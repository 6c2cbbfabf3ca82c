"""Scoring an array of numbers without a scaled copy: the scaling is folded into the weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from perceptron_torch.data.preprocessing import Preprocessing
from perceptron_torch.data.schema.columns import NUMBER
from perceptron_torch.data.schema.numbers import missing_numbers
from perceptron_torch.inputs import rows
from perceptron_torch.layers import Layer, MultiLayerPerceptron

# Folding subtracts large numbers where a feature's mean dwarfs its deviation. These are the
# ratios up to which that leaves about six digits.
_MOST_FOR_FLOAT32, _MOST_FOR_FLOAT64 = 16, 1e9


def serves(layer: Layer, about: Preprocessing, x: Tensor) -> bool:
    """It depends on no row's values, so a row takes the same route in any batch."""
    is_linear = not isinstance(layer, MultiLayerPerceptron) and layer.weight.is_cpu
    are_numbers = all(column.role == NUMBER for column in about.columns if column.is_feature)
    has_missing_codes = bool(about.columns and missing_numbers(about.missing))
    fits = x.shape[1] == about.features and x.shape[0] > 0
    is_precise = _largest_offset(about) <= _MOST_FOR_FLOAT64
    return is_linear and are_numbers and fits and is_precise and not has_missing_codes


def apply(kernel: Callable[..., Tensor], layer: Layer, about: Preprocessing, x: Tensor) -> Tensor:
    """`kernel` is `kernels.scores` or `kernels.classify`."""
    assert not isinstance(layer, MultiLayerPerceptron)
    weight = layer.weight.detach()
    bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()
    # NumPy, since a torch call would leave its threads spinning on the kernel's cores.
    center, scale = about.scaling.center.numpy(), about.scaling.scale.numpy()
    if center.any() or (scale != 1).any():
        folded = weight.numpy() / scale
        is_wide = x.element_size() == 8 or _largest_offset(about) > _MOST_FOR_FLOAT32
        parts = folded, bias.numpy() - (folded * center).sum(axis=1)
        weight, bias = (torch.from_numpy(part.astype("f8" if is_wide else "f4")) for part in parts)
    if x.is_sparse_csr:
        rows.require_valid_sparse(x)
    try:
        return kernel(x, weight, bias)
    except ValueError:
        if not about.columns or x.is_sparse_csr:
            raise
    # For a model trained on a table, NaN is a missing value.
    return kernel(torch.where(x.isnan(), about.fill.to(x.dtype), x), weight, bias)


def _largest_offset(about: Preprocessing) -> float:
    return abs(about.scaling.center.numpy() / about.scaling.scale.numpy()).max()
