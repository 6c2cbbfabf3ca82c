"""Triton kernels that run the rule through one block of rows without touching the weights.

Moving a unit by c·x[i] adds c·(x[i]·x[j] + 1) to its score of row j, and that product is in the
block's Gram matrix. So the scores can be kept current from mistake to mistake, and the scan jumps
over the right rows between them.

A `line` is a row's place in the block. `full_step` points to 2·lr, and `margin` to the margin.
"""

from types import FunctionType

import triton
import triton.language as tl

from perceptron_torch.kernels import update

# Triton's interpreter looks for `tl` in a function's globals, so this copy gets this module's.
_needs_update = triton.jit(FunctionType(update.needs_update.__code__, globals()))


@triton.jit
def _first(flags: tl.tensor, numbers: tl.tensor, NONE: tl.constexpr) -> tl.tensor:
    """The lowest of the `numbers` whose flag is set, or `NONE`."""
    return tl.min(tl.where(flags, numbers, NONE), 0)


@triton.jit
def _pick(values: tl.tensor, is_it: tl.tensor) -> tl.tensor:
    """The one value at which `is_it` is set. Triton cannot index a vector held in registers."""
    return tl.sum(tl.where(is_it, values, 0), 0)


@triton.jit
def _step_sizes(
    full_step: tl.tensor, row_weights: tl.tensor, row: tl.tensor, exists: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's step, and whether the row counts at all."""
    sizes = tl.where(exists, tl.load(full_step), 0.0)
    counts = exists
    if row_weights is not None:
        scale = tl.load(row_weights + row, exists, 0.0)
        sizes, counts = sizes * scale, scale != 0
    return sizes, counts


@triton.jit
def _report(
    updated: tl.tensor, hit: tl.tensor, failed: tl.tensor, zero_if_finite: tl.tensor
) -> None:
    """Flag the rows that were `hit`, and any score that was not finite: times 0, it is NaN."""
    tl.store(updated, 1, hit)
    tl.store(failed, 1, tl.sum(zero_if_finite, 0) != 0)


@triton.jit(do_not_specialize=["start", "count", "gram_start"])
def scan_independent(
    scores: tl.tensor,
    gram: tl.tensor,
    gram_start: tl.int64,
    order: tl.tensor,
    start: tl.int64,
    count: tl.int64,
    targets: tl.tensor,
    row_weights: tl.tensor,
    full_step: tl.tensor,
    margin: tl.tensor,
    updated: tl.tensor,
    failed: tl.tensor,
    steps: tl.tensor,
    HAS_MARGIN: tl.constexpr,
    HAS_SIGNS: tl.constexpr,
    UNITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program scans for one unit, and writes that unit's column of `steps`."""
    unit, line = tl.program_id(0), tl.arange(0, BLOCK)
    exists, least_lead = line < count, tl.load(margin)
    has_margin = tl.full((), HAS_MARGIN, tl.int1)
    row = tl.load(order + start + line, exists, 0)
    if HAS_SIGNS:
        positive = tl.load(targets + row * UNITS + unit) > 0
    else:
        positive = tl.load(targets + row) == unit
    sizes, counts = _step_sizes(full_step, row_weights, row, exists)
    step = tl.where(positive, sizes, -sizes)
    score = tl.load(scores + line * UNITS + unit, exists, 0.0)

    lead = tl.where(positive, score, -score)
    wrong = counts & _needs_update(lead, least_lead, positive, has_margin)
    place = _first(wrong, line, BLOCK)
    while place < BLOCK:
        later = exists & (line > place)
        overlap = tl.load(gram + (gram_start + place) * BLOCK + line, later, 0.0)
        score += _pick(step, line == place) * overlap
        lead = tl.where(positive, score, -score)
        wrong = counts & _needs_update(lead, least_lead, positive, has_margin)
        place = _first(wrong & later, line, BLOCK)

    # A row's score stops changing once it is judged, so `wrong` now holds every verdict.
    tl.store(steps + line * UNITS + unit, tl.where(wrong, step, 0.0), exists)
    tl.store(scores + line * UNITS + unit, score, exists)
    _report(updated + start + line, wrong, failed, score * 0)


@triton.jit(do_not_specialize=["start", "count", "gram_start"])
def scan_joint(
    scores: tl.tensor,
    gram: tl.tensor,
    gram_start: tl.int64,
    order: tl.tensor,
    start: tl.int64,
    count: tl.int64,
    targets: tl.tensor,
    row_weights: tl.tensor,
    full_step: tl.tensor,
    margin: tl.tensor,
    updated: tl.tensor,
    failed: tl.tensor,
    steps: tl.tensor,
    towards: tl.tensor,
    away: tl.tensor,
    HAS_MARGIN: tl.constexpr,
    UNITS: tl.constexpr,
    BLOCK: tl.constexpr,
    UNIT_TILE: tl.constexpr,
) -> None:
    """A single program scans the block, and writes each row's step and the two units it moves.

    It keeps each row's true score, and a ceiling that none of the row's other scores exceeds. A
    row that is ahead of its ceiling by more than the margin is right, so only the rest are read.
    """
    line = tl.arange(0, BLOCK)
    exists, least_lead = line < count, tl.load(margin)
    has_margin = tl.full((), HAS_MARGIN, tl.int1)
    row = tl.load(order + start + line, exists, 0)
    label = tl.load(targets + row)
    sizes, counts = _step_sizes(full_step, row_weights, row, exists)
    lines = scores + line * UNITS
    true_score = tl.load(lines + label, exists, 0.0)

    ceiling = tl.full((BLOCK,), float("-inf"), true_score.dtype)
    zero_if_finite = tl.zeros((BLOCK,), true_score.dtype)
    for first in range(0, UNITS, 8):
        some = (first + tl.arange(0, 8))[None, :]
        tile = tl.load(lines[:, None] + some, exists[:, None] & (some < UNITS), 0.0)
        is_other = (some < UNITS) & (some != label[:, None])
        ceiling = tl.maximum(ceiling, tl.max(tl.where(is_other, tile, float("-inf")), 1))
        zero_if_finite += tl.sum(tile * 0, 1)

    rivals = tl.full((BLOCK,), -1, tl.int32)  # It stays -1 for a row that is right.
    place = _first(counts & (true_score - ceiling <= least_lead), line, BLOCK)
    while place < BLOCK:
        here, later = line == place, exists & (line > place)
        overlap = tl.load(gram + (gram_start + place) * BLOCK + line, later, 0.0)
        true_unit = _pick(label, here)
        rival, best = _best_other(scores + place * UNITS, true_unit, UNITS, UNIT_TILE)
        lead = tl.load(scores + place * UNITS + true_unit) - best
        if _needs_update(lead, least_lead, rival < true_unit, has_margin):
            change = _pick(sizes, here) * overlap
            raised = tl.load(lines + true_unit, later, 0.0) + change
            lowered = tl.load(lines + rival, later, 0.0) - change
            # In a short block several warps load each cell. All must do so before one stores it.
            tl.debug_barrier()
            tl.store(lines + true_unit, raised, later)
            tl.store(lines + rival, lowered, later)
            true_score = tl.where(label == true_unit, raised, true_score)
            true_score = tl.where(label == rival, lowered, true_score)
            ceiling = tl.where(label == true_unit, ceiling, tl.maximum(ceiling, raised))
            ceiling = tl.where(label == rival, ceiling, tl.maximum(ceiling, lowered))
            zero_if_finite += raised * 0 + lowered * 0
            rivals = tl.where(here, rival, rivals)
            tl.debug_barrier()  # Other threads will read the scores that this one has stored.
        place = _first(counts & later & (true_score - ceiling <= least_lead), line, BLOCK)

    tl.store(steps + line, tl.where(rivals >= 0, sizes, 0.0))
    tl.store(towards + line, label)
    tl.store(away + line, rivals)
    _report(updated + start + line, rivals >= 0, failed, zero_if_finite)


@triton.jit
def _best_other(
    scores: tl.tensor, label: tl.tensor, UNITS: tl.constexpr, UNIT_TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first unit with the highest score, leaving out `label`, and that score."""
    rival = tl.zeros((), tl.int32)
    best = tl.full((), float("-inf"), scores.dtype.element_ty)
    for first in range(0, UNITS, UNIT_TILE):
        unit = first + tl.arange(0, UNIT_TILE)
        values = tl.load(scores + unit, (unit < UNITS) & (unit != label), float("-inf"))
        # Given a NaN, the threads of an argmax disagree, and would then part ways at a barrier.
        values = tl.where(values == values, values, float("-inf"))
        highest, where = tl.max(values, 0, return_indices=True)
        rival = tl.where(highest > best, first + where, rival)
        best = tl.where(highest > best, highest, best)
    return rival, best
