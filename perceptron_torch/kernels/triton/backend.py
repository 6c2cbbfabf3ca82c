"""`backend="triton"`: a scan for each block of rows, and no wait for the device.

For a block: score the rows, scan them in order (`scans`), then add all their steps to the weights
at once. That is the row-by-row rule's sequence of updates. Only the scan needs a kernel of its own;
the rest are torch's matrix products.
"""

import torch
import triton
from torch import Tensor

from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels.contract import Outcome, Rule, Weights
from perceptron_torch.kernels.precision import full_precision
from perceptron_torch.kernels.reference import lead_of
from perceptron_torch.kernels.triton import scans

SHORTEST_BLOCK, LONGEST_BLOCK = 32, 512  # The scans need a power of two.
SLAB_BYTES = 16 << 20  # For each of a slab's matrices.
MAX_SEARCH_TILE = 2048


def run(batch: Batch, weights: Weights, rule: Rule) -> Outcome:
    weight, outcomes = weights.weight, []
    rows_that_fit = SLAB_BYTES // (max(weight.shape) * weight.element_size())
    block = triton.next_power_of_2(rows_that_fit + 1) // 2
    block = max(SHORTEST_BLOCK, min(LONGEST_BLOCK, block))
    with torch.cuda.device_of(weight), full_precision(weight.device):
        # Whatever does not depend on the weights is done for a slab of several blocks at once.
        for part in rows.slabs(len(batch), 1, block * max(1, rows_that_fit // block)):
            slab = batch.dense(part, weight)
            outcomes.append(_run_slab(slab, weights, rule, block, weights.seen + part.start))
    updated, leads, verdicts = zip(*outcomes, strict=True)
    return Outcome(torch.cat(updated), torch.cat(leads), torch.stack(verdicts).all())


def _run_slab(slab: Batch, weights: Weights, rule: Rule, block: int, visit: int) -> Outcome:
    x, weight, bias, count = slab.x, weights.weight, weights.bias, len(slab)
    is_joint, signs = rule.is_joint_for(slab), slab.signs(len(weight)).contiguous()
    row_weights = x.new_ones(count) if slab.row_weights is None else slab.row_weights
    # What an update adds to a unit's bias, and to its weight.
    bias_steps = 2 * float(rule.lr) * row_weights
    weight_steps = bias_steps[:, None] * x
    errors = x.new_zeros(signs.shape)  # The scans write ±1 for each unit that moves.
    scores = rule.noise_for(slab, visit, count, weight) if rule.noise else torch.zeros_like(errors)
    margin = x.new_full((), float(rule.margin or 0))  # Triton would round a float to float32.

    for part in rows.slabs(count, 1, block):
        scores[part].addmm_(x[part], weight.T)
        gram = weight_steps[part] @ x[part].T
        if bias is not None:
            scores[part].add_(bias)
            gram += bias_steps[part, None]
        given = scores[part], gram, len(gram), margin, errors[part]
        options = {"HAS_MARGIN": rule.margin is not None, "UNITS": len(weight), "BLOCK": block}
        if is_joint:
            options["UNIT_TILE"] = min(MAX_SEARCH_TILE, triton.next_power_of_2(len(weight)))
            scans.scan_joint[(1,)](*given, slab.targets[part], **options, num_warps=8)
        else:  # A single warp can sum without shared memory.
            scans.scan_independent[(len(weight),)](*given, signs[part], **options, num_warps=1)
        _add_steps(weight, bias, errors[part], weight_steps[part], bias_steps[part])

    if weights.weight_lag is not None:  # For averaging: see `Weights`.
        late_errors = errors * torch.arange(visit, visit + count, device=x.device)[:, None]
        _add_steps(weights.weight_lag, weights.bias_lag, late_errors, weight_steps, bias_steps)
    updated = errors.any(dim=1) & (row_weights != 0)
    # The scans leave each row's scores as they were when it was judged.
    return Outcome(updated, lead_of(scores, signs, is_joint), scores.isfinite().all())


def _add_steps(
    weight: Tensor, bias: Tensor | None, errors: Tensor, weight_steps: Tensor, bias_steps: Tensor
) -> None:
    weight.addmm_(errors.T, weight_steps)
    if bias is not None:
        bias.addmv_(errors.T, bias_steps)
