"""Hands work to a back end in pieces that it can read, and checks the outcome.

Small jobs on the CPU use NumPy: a torch call would leave its threads spinning on the cores that
the kernel is about to need.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.functional import class_indices
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels.contract import WEIGHT_DTYPES, Outcome, Rule, Weights
from perceptron_torch.kernels.precision import full_precision
from perceptron_torch.kernels.triton import requirements

CPU_KERNEL, _CPU = "cpu.backend", torch.device("cpu")
_MODULES = {"torch": "fixed_point", "triton": "triton.backend", "reference": "reference"}
# Compiled code cannot be interrupted, so each call is kept to about a second's work.
_PRODUCTS_PER_CALL = 1 << 34
_ROWS_PER_CALL = 1 << 22


def choose(backend: str, x: Tensor, weight: Tensor) -> str:
    """The module that runs the rule for these rows and weights."""
    if backend == "auto":  # Only the CPU kernel skips the zeros of sparse rows.
        return CPU_KERNEL if weight.is_cpu or x.is_sparse_csr else _MODULES["torch"]
    if backend == "triton":
        requirements.require_usable(x, weight.device)
    return _MODULES[backend]


def run(batch: Batch, weights: Weights, rule: Rule, backend: str = "auto") -> Outcome:
    """Train `weights` in place.

    After an error the weights are spoiled, and the caller must restore or drop them.
    """
    if weights.weight.dtype not in WEIGHT_DTYPES:
        raise ValueError(
            f"the rule needs float32 or float64 weights, not {weights.weight.dtype}, which would "
            "round its updates away; the rows may be half precision"
        )
    if len(batch) == 0:
        return Outcome(torch.zeros(0, dtype=torch.bool), torch.zeros(0), True)
    module = choose(backend, batch.x, weights.weight)
    device = _CPU if module == CPU_KERNEL else weights.weight.device
    in_place = device == weights.weight.device and _is_laid_out(weights, batch.x)
    working = weights if in_place else weights.map(lambda t: t.to(device).contiguous())
    if rule.standardizer is not None and not in_place:
        rule = replace(rule, standardizer=rule.standardizer.to(device))

    outcomes = []
    for piece, piece_rule in _pieces(batch, rule, working.weight, module == CPU_KERNEL):
        outcomes.append(_load(module).run(piece, working, piece_rule))
        working.seen += len(piece)
    updated, leads, verdicts = zip(*outcomes, strict=True)

    # A NaN or infinite feature spoils its scores even where the weight is 0. A clipped row is too
    # small to overflow weights whose scores were finite.
    is_clipped = batch.is_standardized or rule.standardizer is not None
    if not (all(verdicts) and (is_clipped or _stayed_finite(working, batch.x))):
        rows.require_finite(batch.x, among=batch.order)
        raise ValueError(
            f"the scores or weights overflowed {weights.weight.dtype}: "
            "scale the features down, lower lr or use float64"
        )
    if not in_place:
        weights.copy_(working)
    return Outcome(_joined(updated), _joined(leads), True)


def scores(x: Tensor, weight: Tensor, bias: Tensor | None = None, classify: bool = False) -> Tensor:
    """x @ weight.T + bias as the rule computes it: no copy of `x`, no TF32 and no autocast.

    With `classify`, each row's class index (0 or 1 for one unit), without holding all the scores.
    """
    is_kernel = choose("auto", x, weight) == CPU_KERNEL
    device = _CPU if is_kernel else weight.device
    weight = weight.to(device)
    weight = weight if x.is_sparse_csr and weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.to(device).contiguous()
    in_place = is_kernel and _reads_in_place(x, weight, is_kernel)
    apply, outcomes = _load(CPU_KERNEL).apply if is_kernel else _apply_by_torch, []
    for part in _parts(x.shape[0], x, weight, in_place, is_kernel):
        piece = rows.take(x, part)
        piece = piece if in_place else _readable(piece, weight, is_kernel)
        outcomes.append(apply(piece, weight, bias, classify))
    results, verdicts = zip(*outcomes, strict=True)
    if not all(verdicts):
        rows.require_finite(x)
        raise ValueError(f"the scores overflowed {weight.dtype}: scale the features down")
    return _joined(results)


def _apply_by_torch(x: Tensor, weight: Tensor, bias: Tensor | None, classify: bool) -> Any:
    with full_precision(weight.device):
        sums = torch.nn.functional.linear(x.to(weight.dtype), weight, bias)
    return class_indices(sums) if classify else sums, sums.isfinite().all()


@cache
def _load(module: str) -> Any:
    return import_module(f"{__package__}.{module}")


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _pieces(
    batch: Batch, rule: Rule, weight: Tensor, is_kernel: bool
) -> Iterator[tuple[Batch, Rule]]:
    """The work in pieces that the back end can read, copying a slab at a time where it must."""
    x, device = batch.x, weight.device
    # Only the CPU kernel standardises as it reads, and only dense rows.
    standardizer = None if is_kernel and not x.is_sparse_csr else rule.standardizer
    in_place = standardizer is None and _reads_in_place(x, weight, is_kernel)
    if batch.row_weights is not None and batch.row_weights.dtype != weight.dtype:
        batch = replace(batch, row_weights=batch.row_weights.to(weight.dtype))
    for part in _parts(len(batch), x, weight, in_place, is_kernel):
        if in_place:
            order = rows.send(batch.row_numbers(part), device).contiguous()
            yield Batch(x, batch.targets, batch.row_weights, order), rule
            continue
        piece = batch.gathered(part)
        if standardizer is None:
            staged = _readable(piece.x, weight, is_kernel)
        else:
            staged, rule = standardizer.apply(piece.x), replace(rule, standardizer=None)
        yield replace(piece, x=staged).to(staged.device).part(slice(None)), rule


def _parts(
    count: int, x: Tensor, weight: Tensor, in_place: bool, is_kernel: bool
) -> Iterator[slice]:
    if in_place:
        work = rows.row_bytes(x) // 4 * weight.shape[0] if weight.is_cpu else 1
        work = max(work, _PRODUCTS_PER_CALL // _ROWS_PER_CALL)
        return rows.slabs(count, work, _PRODUCTS_PER_CALL)
    size = 16 + rows.row_bytes(x)
    if is_kernel:
        return rows.slabs(count, size, rows.cached_budget(size))
    return rows.slabs(count, max(size, weight.shape[0] * weight.element_size()))


def _reads_in_place(x: Tensor, weight: Tensor, is_kernel: bool) -> bool:
    if is_kernel:
        return _load(CPU_KERNEL).reads_in_place(x, weight)
    return x.is_sparse_csr or x.device == weight.device  # The others convert each block.


def _readable(x: Tensor, weight: Tensor, is_kernel: bool) -> Tensor:
    if x.dtype == torch.float64:
        x = x.to(weight.dtype)  # Narrowed first and widened last, so that fewer bytes travel.
    x = rows.send(x, weight.device)
    if _reads_in_place(x, weight, is_kernel):
        return x
    x = x.to(weight.dtype)
    return x if x.is_sparse_csr else x.clone(memory_format=torch.contiguous_format)


def _is_laid_out(weights: Weights, x: Tensor) -> bool:
    """The sparse kernel also takes a weight whose features lie side by side."""
    weight, *others = weights.last() + weights.lags()
    is_readable = weight.is_contiguous() or (x.is_sparse_csr and weight.T.is_contiguous())
    return is_readable and all(map(Tensor.is_contiguous, others))


def _stayed_finite(weights: Weights, x: Tensor) -> bool:
    tensors = [tensor if at is ... else tensor[at] for tensor, at in weights.within_reach(x)]
    if not weights.weight.is_cpu:
        return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())
    return all(np.isfinite(tensor.numpy()).all() for tensor in tensors)
