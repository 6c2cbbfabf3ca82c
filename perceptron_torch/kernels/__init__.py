"""Run the rule over these rows in this order, on whichever back end suits the weights.

Small jobs on the CPU use NumPy: a torch call would leave its threads spinning on the cores that
the kernel is about to need.
"""

import math
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceptron_torch import rows
from perceptron_torch.kernels.contract import WEIGHT_DTYPES, Backend, Examples, Rule, Weights
from perceptron_torch.targets import checked_targets

__all__ = ["Examples", "Rule", "Weights", "checked_examples", "classify", "run", "scores"]

BACKENDS = ("auto", "reference")

# Compiled code cannot be interrupted, so each call is kept to about a second's work.
_PRODUCTS_PER_CALL = 1 << 34
_ROWS_PER_CALL = 1 << 22


def checked_examples(inputs: Any, targets: Any, row_weights: Any, weight: Tensor) -> Examples:
    """Check all but the features' values, which the kernels see for free in the scores."""
    if weight.dtype not in WEIGHT_DTYPES:
        raise ValueError(
            f"the rule needs float32 or float64 weights, not {weight.dtype}, which would round "
            "its updates away; the rows may be half precision"
        )
    x = rows.as_rows(inputs)
    units, features = weight.shape
    if x.dim() == 0 or x.shape[-1] != features:
        raise ValueError(f"expected rows of {features} features, got shape {tuple(x.shape)}")
    if x.is_complex():
        raise ValueError(f"features must be real numbers, not {x.dtype}")
    leading = tuple(x.shape[:-1])
    count = math.prod(leading)
    if count == 0:
        raise ValueError("there are no rows to train on")
    if x.is_sparse_csr:
        rows.require_valid_sparse(x)
    else:
        x = x.reshape(count, features)

    checked = checked_targets(rows.as_rows(targets), (*leading, units)).to(x.device)
    checked = checked.reshape(count, *checked.shape[len(leading) :]).contiguous()
    if row_weights is None:
        return Examples(x, checked)
    scales = rows.as_rows(row_weights).to(x.device, weight.dtype)
    if scales.shape != leading:
        raise ValueError(f"expected row weights of shape {leading}, got {tuple(scales.shape)}")
    scales = scales.reshape(count).contiguous()
    invalid = ~(scales.isfinite() & (scales >= 0))
    if invalid.any():
        row = int(invalid.nonzero()[0])
        raise ValueError(f"row weights must be finite and 0 or more; row {row} has {scales[row]}")
    return Examples(x, checked, scales)


def run(
    examples: Examples, order: Tensor | None, weights: Weights, rule: Rule, backend: str = "auto"
) -> Tensor:
    """Train `weights` in place. Returns whether each place in `order` called for an update.

    After an error the weights are spoiled; see `Weights.restored_on_error`.
    """
    home = weights.weight.device
    module = _module_for(examples.x, home, backend)
    device = _device_for(module, weights.weight)
    laid_out = [tensor.is_contiguous() for tensor in weights.tensors]
    laid_out[0] |= examples.x.is_sparse_csr and weights.weight.T.is_contiguous()
    in_place = device == home and all(laid_out)
    working = weights if in_place else weights.map(lambda t: t.to(device).contiguous())
    kernel: Backend = module.run

    flags, verdicts = [], []
    for part, part_order in _pieces(examples, order, working.weight, module):
        updated, finite = kernel(part, part_order, working, rule)
        working.seen += len(part_order)
        flags.append(updated)
        verdicts.append(finite)

    # A NaN or infinite feature spoils its scores even where the weight is 0.
    reached = (tensor[part] for tensor, part in working.within_reach(examples.x))
    if not (all(verdicts) and all(map(_all_finite, reached))):
        rows.require_finite(examples.x)
        raise ValueError(
            f"the scores or weights overflowed {weights.weight.dtype}: "
            "scale the features down, lower lr or use float64"
        )
    if not in_place:
        weights.copy_(working)
        weights.seen = working.seen
    return flags[0] if len(flags) == 1 else torch.cat(flags)


def scores(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias as the rule computes it: no copy of `x`, no TF32 and no autocast."""
    return _apply(x, weight, bias, classify=False)


def classify(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each row's class index (0 or 1 for one unit), without holding all the scores."""
    return _apply(x, weight, bias, classify=True)


def _apply(x: Tensor, weight: Tensor, bias: Tensor | None, classify: bool) -> Tensor:
    module = _module_for(x, weight.device, "auto")
    device = _device_for(module, weight)
    weight = weight.to(device).contiguous()
    bias = None if bias is None else bias.to(device).contiguous()
    unlabelled = Examples(x, torch.empty(1, device=x.device).expand(x.shape[0]))
    pieces = _pieces(unlabelled, None, weight, module)
    outcomes = [module.apply(part.x, order, weight, bias, classify) for part, order in pieces]
    results, verdicts = zip(*outcomes, strict=True)
    if not all(verdicts):
        rows.require_finite(x)
        raise ValueError(f"the scores overflowed {weight.dtype}: scale the features down")
    return results[0] if len(results) == 1 else torch.cat(results)


def _device_for(module: ModuleType, weight: Tensor) -> torch.device:
    return torch.device("cpu") if module is _load("cpu") else weight.device


def _row_numbers(start: int, stop: int, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.from_numpy(np.arange(start, stop))
    return torch.arange(start, stop, device=device)


def _pieces(
    examples: Examples, order: Tensor | None, weight: Tensor, module: ModuleType
) -> Iterator[tuple[Examples, Tensor]]:
    """The work in pieces that `module` can read, copying a slab at a time where it must."""
    x, device = examples.x, weight.device
    count = x.shape[0] if order is None else len(order)
    in_place = module.reads_in_place(x, weight)
    if in_place:
        work = rows.row_bytes(x) // 4 * len(weight) if weight.is_cpu else 1
        parts = rows.slabs(
            count, max(work, _PRODUCTS_PER_CALL // _ROWS_PER_CALL), _PRODUCTS_PER_CALL
        )
    else:
        parts = rows.slabs(count, rows.row_bytes(x) + 16)
    for part in parts:
        index = _row_numbers(part.start, part.stop, x.device) if order is None else order[part]
        if in_place:
            yield examples, rows.send(index, device).contiguous()
            continue
        taken = examples.take(index)
        scales = None if taken.row_weights is None else rows.send(taken.row_weights, device)
        staged = Examples(
            _staged(taken.x, weight, module), rows.send(taken.targets, device), scales
        )
        yield staged, _row_numbers(0, len(index), device)


def _staged(x: Tensor, weight: Tensor, module: ModuleType) -> Tensor:
    x = rows.send(x, weight.device)  # Before widening, so that fewer bytes travel.
    if module.reads_in_place(x, weight):
        return x
    x = x.to(weight.dtype)
    return x if x.is_sparse_csr else x.clone(memory_format=torch.contiguous_format)


def _all_finite(tensor: Tensor) -> bool:
    if tensor.is_cpu and tensor.numel():
        array = tensor.numpy()
        return math.isfinite(array.min()) and math.isfinite(array.max())
    return bool(tensor.isfinite().all())


def _module_for(x: Tensor, device: torch.device, backend: str) -> ModuleType:
    """Other devices, and sparse rows, go through the CPU kernel: one transfer a slab."""
    if backend == "reference":
        return _load("reference")
    return _load("cuda" if _triton_serves(device) and not x.is_sparse_csr else "cpu")


@cache
def _triton_serves(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("triton") is not None


@cache
def _load(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")
