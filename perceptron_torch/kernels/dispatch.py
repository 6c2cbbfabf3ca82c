"""Hands work to a back end in pieces that it can read, and checks the outcome.

Small jobs on the CPU use NumPy: a torch call would leave its threads spinning on the cores that
the kernel is about to need.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import backends
from perceptron_torch.kernels.contract import WEIGHT_DTYPES, Backend, Outcome, Rule, Weights

# Compiled code cannot be interrupted, so each call is kept to about a second's work.
_PRODUCTS_PER_CALL = 1 << 34
_ROWS_PER_CALL = 1 << 22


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
    module, device = backends.choose(backend, batch.x, weights.weight)
    in_place = device == weights.weight.device and _is_laid_out(weights, batch.x)
    working = weights if in_place else weights.map(lambda t: t.to(device).contiguous())
    if rule.standardizer is not None and not in_place:
        rule = replace(rule, standardizer=rule.standardizer.to(device))

    outcomes = []
    for piece, piece_rule in _pieces(batch, rule, working.weight, module):
        outcomes.append(module.run(piece, working, piece_rule))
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
    return (
        outcomes[0] if len(outcomes) == 1 else Outcome(torch.cat(updated), torch.cat(leads), True)
    )


def scores(x: Tensor, weight: Tensor, bias: Tensor | None = None, backend: str = "auto") -> Tensor:
    """x @ weight.T + bias as the rule computes it: no copy of `x`, no TF32 and no autocast."""
    return _apply(x, weight, bias, backend, classify=False)


def classify(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """Each row's class index (0 or 1 for one unit), without holding all the scores."""
    return _apply(x, weight, bias, backend, classify=True)


def _apply(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str, classify: bool) -> Tensor:
    module, device = backends.choose(backend, x, weight)
    weight = weight.to(device)
    weight = weight if x.is_sparse_csr and weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.to(device).contiguous()
    in_place, outcomes = module.reads_in_place(x, weight), []
    for part in _parts(x.shape[0], x, weight, module, in_place):
        piece = x if in_place else _readable(rows.take(x, part), weight, module)
        first = part.start if in_place else 0
        order = rows.numbered(first, first + part.stop - part.start, device)
        outcomes.append(module.apply(piece, order, weight, bias, classify))
    results, verdicts = zip(*outcomes, strict=True)
    if not all(verdicts):
        rows.require_finite(x)
        raise ValueError(f"the scores overflowed {weight.dtype}: scale the features down")
    return results[0] if len(results) == 1 else torch.cat(results)


def _pieces(
    batch: Batch, rule: Rule, weight: Tensor, module: Backend
) -> Iterator[tuple[Batch, Rule]]:
    """The work in pieces that `module` can read, copying a slab at a time where it must."""
    x, device, standardizer = batch.x, weight.device, rule.standardizer
    if module.STANDARDIZES and not x.is_sparse_csr:
        standardizer = None
    in_place = standardizer is None and module.reads_in_place(x, weight)
    if batch.row_weights is not None and batch.row_weights.dtype != weight.dtype:
        batch = replace(batch, row_weights=batch.row_weights.to(weight.dtype))

    for part in _parts(len(batch), x, weight, module, in_place):
        if in_place:
            order = rows.send(_order_of(batch, part), device).contiguous()
            yield Batch(x, batch.targets, batch.kind, batch.row_weights, order), rule
            continue
        piece = batch.gathered(part)
        if standardizer is None:
            staged = _readable(piece.x, weight, module)
        else:
            staged, rule = standardizer.apply(piece.x), replace(rule, standardizer=None)
        yield replace(piece, x=staged, order=rows.numbered(0, len(piece), device)).to(device), rule


def _order_of(batch: Batch, part: slice) -> Tensor:
    if batch.order is None:
        return rows.numbered(part.start, part.stop, batch.x.device)
    return batch.order if part.stop - part.start == len(batch) else batch.order[part]


def _parts(
    count: int, x: Tensor, weight: Tensor, module: Backend, in_place: bool
) -> Iterator[slice]:
    if in_place:
        work = rows.row_bytes(x) // 4 * weight.shape[0] if weight.is_cpu else 1
        return rows.slabs(
            count, max(work, _PRODUCTS_PER_CALL // _ROWS_PER_CALL), _PRODUCTS_PER_CALL
        )
    size = 16 + rows.row_bytes(x)
    budget = rows.cached_budget(size) if backends.is_cpu_kernel(module) else rows.SLAB_BYTES
    return rows.slabs(count, size, budget)


def _readable(x: Tensor, weight: Tensor, module: Backend) -> Tensor:
    if x.dtype == torch.float64:
        x = x.to(weight.dtype)  # Narrowed first and widened last, so that fewer bytes travel.
    x = rows.send(x, weight.device)
    if module.reads_in_place(x, weight):
        return x
    x = x.to(weight.dtype)
    return x if x.is_sparse_csr else x.clone(memory_format=torch.contiguous_format)


def _is_laid_out(weights: Weights, x: Tensor) -> bool:
    """The sparse kernel also takes a weight whose features lie side by side."""
    weight, *others = weights.last() + weights.lags()
    is_readable = weight.is_contiguous() or (x.is_sparse_csr and weight.T.is_contiguous())
    return is_readable and all(map(Tensor.is_contiguous, others))


def _stayed_finite(weights: Weights, x: Tensor) -> bool:
    columns, tensors = weights.columns_within_reach(x), weights.last() + weights.lags()
    if isinstance(columns, Tensor):
        tensors = [tensor[:, columns] if tensor.dim() == 2 else tensor for tensor in tensors]
    if not weights.weight.is_cpu:
        return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())
    return all(np.isfinite(tensor.numpy()).all() for tensor in tensors)
