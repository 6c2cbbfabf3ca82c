"""Triton kernels that run the rule through one block of rows without touching the weights.

An update at row i adds `gram[i, j]` to the moved unit's score of row j, with the error's sign. So
the scores can be kept current from mistake to mistake, and the scan jumps over the right rows
between them.

A `line` is a row's place in the block, which has `count` rows. `scores` and `errors` are
(count, UNITS), and `margin` points to the margin.
"""

from types import FunctionType

import triton
import triton.language as tl

from perceptron_torch.kernels.contract import needs_update

# Triton's interpreter looks for `tl` in a function's globals, so this copy gets this module's.
_needs_update = triton.jit(FunctionType(needs_update.__code__, globals()))


@triton.jit
def _first(flags: tl.tensor, numbers: tl.tensor, NONE: tl.constexpr) -> tl.tensor:
    """The lowest of the `numbers` whose flag is set, or `NONE`."""
    return tl.min(tl.where(flags, numbers, NONE), 0)


@triton.jit
def _pick(values: tl.tensor, is_it: tl.tensor) -> tl.tensor:
    """The one value at which `is_it` is set. Triton cannot index a vector held in registers."""
    return tl.sum(tl.where(is_it, values, 0), 0)


@triton.jit(do_not_specialize=["count"])
def scan_independent(
    scores: tl.tensor,
    gram: tl.tensor,
    count: tl.int64,
    margin: tl.tensor,
    errors: tl.tensor,
    signs: tl.tensor,
    HAS_MARGIN: tl.constexpr,
    UNITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program scans for one unit, and writes that unit's column of `errors`."""
    line = tl.arange(0, BLOCK)
    cell, exists = line * UNITS + tl.program_id(0), line < count
    least_lead, has_margin = tl.load(margin), tl.full((), HAS_MARGIN, tl.int1)
    score = tl.load(scores + cell, exists, 0.0)
    sign = tl.load(signs + cell, exists, 0).to(score.dtype)

    wrong = exists & _needs_update(sign * score, least_lead, sign > 0, has_margin)
    place = _first(wrong, line, BLOCK)
    while place < BLOCK:
        later = exists & (line > place)
        score += _pick(sign, line == place) * tl.load(gram + place * count + line, later, 0.0)
        wrong = exists & _needs_update(sign * score, least_lead, sign > 0, has_margin)
        place = _first(wrong & later, line, BLOCK)

    # A row's score stops changing once it is judged, so `wrong` now holds every verdict.
    tl.store(errors + cell, sign, wrong)
    tl.store(scores + cell, score, exists)


@triton.jit(do_not_specialize=["count"])
def scan_joint(
    scores: tl.tensor,
    gram: tl.tensor,
    count: tl.int64,
    margin: tl.tensor,
    errors: tl.tensor,
    labels: tl.tensor,
    HAS_MARGIN: tl.constexpr,
    UNITS: tl.constexpr,
    BLOCK: tl.constexpr,
    UNIT_TILE: tl.constexpr,
) -> None:
    """A single program scans the block, and writes the errors of the two units that a row moves.

    It keeps each row's true score, and a ceiling that none of the row's other scores exceeds. A
    row that is ahead of its ceiling by more than the margin is right, so only the rest are read.
    """
    line = tl.arange(0, BLOCK)
    exists, least_lead = line < count, tl.load(margin)
    has_margin = tl.full((), HAS_MARGIN, tl.int1)
    label = tl.load(labels + line, exists, 0)
    lines = scores + line * UNITS

    true_score = tl.load(lines + label, exists, 0.0)
    ceiling = tl.full((BLOCK,), float("-inf"), true_score.dtype)
    for first in range(0, UNITS, 8):
        some = (first + tl.arange(0, 8))[None, :]
        is_other = exists[:, None] & (some < UNITS) & (some != label[:, None])
        tile = tl.load(lines[:, None] + some, is_other, float("-inf"))
        ceiling = tl.maximum(ceiling, tl.max(tile, 1))

    place = _first(exists & (true_score - ceiling <= least_lead), line, BLOCK)
    while place < BLOCK:
        later, true_unit = exists & (line > place), _pick(label, line == place)
        change = tl.load(gram + place * count + line, later, 0.0)
        rival, best = _best_other(scores + place * UNITS, true_unit, UNITS, UNIT_TILE)
        lead = tl.load(scores + place * UNITS + true_unit) - best
        if _needs_update(lead, least_lead, rival < true_unit, has_margin):
            raised = tl.load(lines + true_unit, later, 0.0) + change
            lowered = tl.load(lines + rival, later, 0.0) - change
            # In a short block several warps load each cell. All must do so before one stores it.
            tl.debug_barrier()
            tl.store(lines + true_unit, raised, later)
            tl.store(lines + rival, lowered, later)
            tl.store(errors + place * UNITS + true_unit, 1.0)
            tl.store(errors + place * UNITS + rival, -1.0)
            true_score = tl.where(label == true_unit, raised, true_score)
            true_score = tl.where(label == rival, lowered, true_score)
            ceiling = tl.where(label == true_unit, ceiling, tl.maximum(ceiling, raised))
            ceiling = tl.where(label == rival, ceiling, tl.maximum(ceiling, lowered))
            tl.debug_barrier()  # Other threads will read the scores that this one has stored.
        place = _first(later & (true_score - ceiling <= least_lead), line, BLOCK)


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
