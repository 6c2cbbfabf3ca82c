"""The compiled loops over the rows.

A block of rows is scored at once, at the speed of a matrix product. The rows are then judged in
order, and after each update the block's later rows are scored again on the unit that changed. So
every row is judged by exactly the weights that the row-by-row rule would have.

Absent arrays (no row weights, no averaging) are empty, so that one compilation serves all modes.
The scans return whether all scores were finite.
"""

from typing import Any, NamedTuple

import numpy as np

from perceptron_torch.kernels.contract import needs_update
from perceptron_torch.kernels.cpu.blocks import add_row, prepare, rescore, score_block
from perceptron_torch.kernels.cpu.compiling import compiled, helper
from perceptron_torch.kernels.cpu.search import add_noise, first_reaching, highest_other
from perceptron_torch.kernels.cpu.team import score_together
from perceptron_torch.kernels.cpu.vectors import prefetch
from perceptron_torch.kernels.noise import PERIOD

_needs_update = helper(needs_update)
_TARGETS_AHEAD = 16


class Job(NamedTuple):
    x: Any
    order: np.ndarray
    labels: np.ndarray  # Either these class indices,
    signs: np.ndarray  # or these ±1 for each unit.
    row_weights: np.ndarray
    weight: np.ndarray  # The units from `first_unit` on.
    bias: np.ndarray
    weight_lag: np.ndarray
    bias_lag: np.ndarray
    updated: np.ndarray
    leads: np.ndarray
    scores: np.ndarray
    board: np.ndarray
    block: int
    first_unit: int
    seen: int
    full_step: Any
    margin: Any
    noise: Any
    draws: np.ndarray  # The table of noise, from `first_unit` on.
    first_draw: int
    all_units: int
    has_margin: bool
    has_bias: bool
    joint: bool


@helper
def _first_draw(job: Job, place: int) -> Any:
    return np.uint64(job.first_draw + place * job.all_units) % np.uint64(PERIOD)


@helper
def _move(job: Job, place: int, unit: int, sign: Any) -> None:
    """Move `unit` towards the row at `place`, or with a `sign` of -1 away from it."""
    step = sign * job.full_step
    if len(job.row_weights):
        row_weight = job.row_weights[job.order[place]]
        if row_weight == 0:
            return
        step *= row_weight
    job.updated[place] = True
    if job.has_bias:
        job.bias[unit] += step
    if len(job.weight_lag):
        late_step = job.weight.dtype.type(job.seen + place) * step
        add_row((job.weight, job.weight_lag), unit, (step, late_step), job.x, job.order, place)
        job.bias_lag[unit] += late_step
    else:
        add_row((job.weight,), unit, (step,), job.x, job.order, place)


@compiled
def scan_one_unit(job: Job) -> bool:
    """Two classes. A row costs so little here that the loops over units would double it."""
    order, scores, count = job.order, job.scores, len(job.order)
    place = prepared = 0
    while place < count:
        start, stop = place, min(place + job.block, count)
        prepare(job.x, order, prepared, stop)
        prepared = stop
        score_block(job.x, order, (start, stop), job.weight, job.bias, (0, 1), scores)
        while place < stop:
            prefetch(job.signs, order[np.uint64(min(place + _TARGETS_AHEAD, count - 1))])
            sign = job.weight.dtype.type(job.signs[np.uint64(order[np.uint64(place)]), 0])
            score = scores[np.uint64(place - start), 0]
            if job.noise:
                score += job.noise * job.draws[_first_draw(job, place)]
            lead = job.leads[np.uint64(place)] = sign * score
            place += 1
            if job.margin < lead < np.inf:
                continue
            if not np.isfinite(lead):
                return False
            if _needs_update(lead, job.margin, sign > 0, job.has_margin):
                _move(job, place - 1, 0, sign)
                break
    return True


@compiled
def scan_units(job: Job) -> bool:
    x, order, weight, bias, scores = job.x, job.order, job.weight, job.bias, job.scores
    units, count, real = len(weight), len(order), weight.dtype.type
    for start in range(0, count, job.block):
        span = start, min(start + job.block, count)
        prepare(x, order, span[0], span[1])
        score_together(x, order, span, weight, bias, scores, job.board)
        for place in range(span[0], span[1]):
            row, line, label = order[place], place - start, -1
            if len(job.labels):
                prefetch(job.labels, order[min(place + _TARGETS_AHEAD, count - 1)])
                label = job.labels[row] - job.first_unit
            if job.noise:
                add_noise(scores, line, units, job.noise, job.draws, _first_draw(job, place))
            highest = highest_other(scores, line, units, label)
            if np.isnan(highest):
                return False

            # Units that learn alone lower `least` as they are judged below.
            rival, least = -1, real(np.inf) if len(job.signs) else -highest
            if job.joint:
                lead = job.leads[np.uint64(place)] = scores[line, label] - highest
                if lead > job.margin:
                    continue
                rival = first_reaching(scores, line, 0, units, highest)
                if rival == label:
                    rival = first_reaching(scores, line, label + 1, units, highest)
                if not _needs_update(lead, job.margin, rival < label, job.has_margin):
                    continue

            unit = _next_suspect(job, line, 0, label, rival, highest)
            while unit < units:
                positive = unit == label
                if len(job.signs):
                    positive = job.signs[row, job.first_unit + unit] > 0
                sign = real(2 * positive - 1)
                lead = sign * scores[line, unit]
                least = min(least, lead)
                if job.joint or _needs_update(lead, job.margin, positive, job.has_margin):
                    _move(job, place, unit, sign)
                    rescore(x, order, span, place, weight, bias, unit, scores)
                unit = _next_suspect(job, line, unit + 1, label, rival, highest)
            if not job.joint:
                job.leads[np.uint64(place)] = least
    return True


@helper
def _next_suspect(job: Job, line: int, start: int, label: int, rival: int, highest: Any) -> int:
    """The first unit from `start` on that may need an update, or a number past the last unit."""
    if len(job.signs):
        return start
    other = units = len(job.weight)
    if job.joint:
        other = rival if rival >= start else units
    elif highest >= -job.margin:
        other = first_reaching(job.scores, line, start, units, -job.margin)
    return min(other, label) if label >= start else other


@compiled
def score_all(
    x: Any, order: Any, weight: Any, bias: Any, block: int, scores: Any, kept: Any, picks: Any
) -> bool:
    """Fill `kept` with the rows' scores or, if it is empty, `picks` with their classes."""
    units, finite = len(weight), True
    for start in range(0, len(order), block):
        span = start, min(start + block, len(order))
        score_block(x, order, span, weight, bias, (0, units), scores)
        for line in range(span[1] - start):
            highest = scores[line, 0] if units == 1 else highest_other(scores, line, units, -1)
            finite &= np.isfinite(highest)
            if len(kept):
                for unit in range(units):
                    kept[start + line, unit] = scores[line, unit]
            elif units == 1:
                picks[start + line] = highest > 0
            else:
                picks[start + line] = first_reaching(scores, line, 0, units, highest)
    return finite
