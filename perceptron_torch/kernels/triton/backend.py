"""The CUDA back end: three launches for each block of rows, and no wait for the device.

For a block: score the rows, scan them in order (`scans`), then add all their steps to the
weights at once. That is the row-by-row rule's sequence of updates.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from perceptron_torch.functional import class_indices
from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.inputs.targets import TargetKind
from perceptron_torch.kernels.contract import Rule, Weights
from perceptron_torch.kernels.triton import products, scans

STANDARDIZES = False
BLOCK = 512
WORKSPACE_BYTES = 48 << 20  # Each of the scores, the steps and the Gram matrices.
MAX_SEARCH_TILE = 2048

_ROW_TILE, _FEATURE_TILE = 32, 32  # Larger tiles spill registers.


def reads_in_place(x: Tensor, weight: Tensor) -> bool:
    readable = [torch.float64]
    if weight.dtype == torch.float32:  # Triton cannot compile a float64 product of narrower rows.
        readable += [torch.float32, torch.float16, torch.bfloat16]
    return x.device == weight.device and x.dtype in readable


def run(batch: Batch, weights: Weights, rule: Rule) -> tuple[Tensor, Tensor]:
    order = batch.order
    assert order is not None
    weight, joint = weights.weight, rule.is_joint_for(batch)
    units, features = weight.shape
    affordable = triton.next_power_of_2(WORKSPACE_BYTES // (units * weight.element_size()) + 1) // 2
    block = max(_ROW_TILE, min(BLOCK, affordable))
    # Gram matrices do not depend on the weights, so one launch makes many blocks' worth.
    blocks_at_once = max(1, WORKSPACE_BYTES // (block * block * weight.element_size()))
    span = block * min(blocks_at_once, triton.cdiv(len(order), block))

    gram, scores = weight.new_empty(span, block), weight.new_empty(block, units)
    steps = weight.new_empty(block) if joint else torch.empty_like(scores)
    moved = weight.new_empty(2, block, dtype=torch.int32) if joint else None
    updated = weight.new_zeros(len(order), dtype=torch.int8)
    failed = weight.new_zeros((), dtype=torch.int32)
    settings = torch.tensor([2 * rule.lr, rule.margin or 0], dtype=weight.dtype, device="cpu")
    judging = batch.targets, batch.row_weights, rows.send(settings, weight.device)
    source = batch.x, *batch.x.stride(), order

    scan_options: dict[str, Any] = {
        "HAS_MARGIN": rule.margin is not None,
        "UNITS": units,
        "BLOCK": block,
    }
    if joint:
        search_tile = min(MAX_SEARCH_TILE, triton.next_power_of_2(units))
        scan = scans.scan_joint[(1,)]
        scan_options |= {"moved": moved, "UNIT_TILE": search_tile, "num_warps": 8}
    else:  # One warp, so that its sums need no shared memory.
        scan = scans.scan_independent[(units,)]
        scan_options |= {"HAS_SIGNS": batch.kind is TargetKind.SIGNS, "num_warps": 1}
    tile = _unit_tile(units)
    update = products.apply_steps[triton.cdiv(features, _FEATURE_TILE), triton.cdiv(units, tile)]
    update_sizes = units, features, block, tile, _FEATURE_TILE
    gram_tile = min(block, 2 * _ROW_TILE)
    gram_sizes = weights.bias is not None, features, block, gram_tile

    with torch.cuda.device_of(weight):
        for start in range(0, len(order), block):
            if start % span == 0:
                ahead = min(span, len(order) - start)
                grid = block // gram_tile, block // gram_tile, triton.cdiv(ahead, block)
                products.gram_rows[grid](gram, *source, start, ahead, *gram_sizes)
            count = min(block, len(order) - start)
            _score(scores, source, start, count, weight, weights.bias)
            scan(
                scores,
                gram,
                start % span,
                order,
                start,
                count,
                *judging,
                updated,
                failed,
                steps,
                **scan_options,
            )
            update(
                steps,
                moved,
                *source,
                start,
                count,
                weights.seen,
                weight,
                weights.bias,
                weights.weight_lag,
                weights.bias_lag,
                *update_sizes,
            )
    return updated.view(torch.bool), failed == 0


def apply(
    x: Tensor, order: Tensor, weight: Tensor, bias: Tensor | None, classify: bool
) -> tuple[Tensor, Tensor]:
    """The scores of rows `x[order]`, or their class indices; and whether the scores were finite."""
    results, verdicts = [], []
    with torch.cuda.device_of(weight):
        for part in rows.slabs(len(order), len(weight) * weight.element_size()):
            scores = weight.new_empty(part.stop - part.start, len(weight))
            _score(scores, (x, *x.stride(), order), part.start, len(scores), weight, bias)
            verdicts.append(scores.isfinite().all())
            results.append(class_indices(scores) if classify else scores)
    return torch.cat(results), torch.stack(verdicts).all()


def _score(
    scores: Tensor, source: Any, start: int, count: int, weight: Tensor, bias: Tensor | None
) -> None:
    units, features = weight.shape
    tile = _unit_tile(units)
    launch = products.score_rows[triton.cdiv(count, _ROW_TILE), triton.cdiv(units, tile)]
    launch(scores, *source, start, count, weight, bias, units, features, _ROW_TILE, tile)


def _unit_tile(units: int) -> int:
    return 16 if units <= 128 else 32
