"""The compiled loop over the rows.

A block of rows is scored at once, at the speed of a matrix product. The rows are then judged in
order, and after each update the block's later rows are scored again on the unit that changed. So
every row is judged by exactly the weights that the row-by-row rule would have.

Absent arrays (no row weights, no averaging) are empty, so that one compilation serves all modes.
"""

from typing import Any

from perceptron_torch.kernels import update
from perceptron_torch.kernels.compiling import compiled, helper
from perceptron_torch.kernels.cpu_dense import prefetch
from perceptron_torch.kernels.cpu_rows import add_row, rescore, score_block
from perceptron_torch.kernels.cpu_team import score_together

_needs_update = helper(update.needs_update)
_TARGETS_AHEAD = 16


@compiled
def scan(
    x: Any,
    order: Any,
    examples: Any,
    weights: Any,
    settings: Any,
    first_unit: int,
    block: int,
    scores: Any,
    board: Any,
    updated: Any,
) -> bool:
    """Train `weights`, the units from `first_unit` on. Returns whether all scores were finite."""
    labels, signs, row_weights = examples
    weight, bias, weight_lag, bias_lag = weights
    full_step, margin, has_margin, joint, has_bias, seen = settings
    real = weight.dtype.type
    units, count = len(weight), len(order)
    finite = True

    for start in range(0, count, block):
        span = start, min(start + block, count)
        score_together(x, order, span, weight, bias, scores, board)
        for place in range(span[0], span[1]):
            row, line = order[place], scores[place - start]
            coming = order[min(place + _TARGETS_AHEAD, count - 1)]
            label = -1
            if len(labels):
                prefetch(labels, coming)
                label = labels[row] - first_unit
            else:
                prefetch(signs, coming)

            # The units that may need an update are first, first + stride, ... up to last.
            first, last, stride = 0, units, 1
            wrong = False
            for unit in range(units):
                finite &= line[unit] - line[unit] == 0
            if joint:
                rival = _best_other(line, label)
                wrong = _needs_update(line[label] - line[rival], margin, rival < label, has_margin)
                if not wrong:
                    continue
                first, last, stride = min(label, rival), max(label, rival) + 1, abs(label - rival)

            unit = first - stride
            while unit + stride < last:
                unit += stride
                positive = unit == label if len(labels) else signs[row, first_unit + unit] > 0
                sign = real(2 * positive - 1)
                if not (wrong or _needs_update(sign * line[unit], margin, positive, has_margin)):
                    continue
                step = sign * full_step
                if len(row_weights):
                    if row_weights[row] == 0:
                        break
                    step *= row_weights[row]
                updated[place] = True
                add_row(weight, unit, step, x, row)
                if has_bias:
                    bias[unit] += step
                rescore(x, order, span, place, weight, bias, unit, scores)
                if len(weight_lag):
                    late_step = real(seen + place) * step
                    add_row(weight_lag, unit, late_step, x, row)
                    bias_lag[unit] += late_step
    return finite


@helper
def _best_other(scores: Any, label: int) -> int:
    """The first unit with the highest score, leaving out `label`."""
    best = 1 if label == 0 else 0
    highest = scores[best]
    for unit in range(len(scores)):
        if scores[unit] > highest and unit != label:
            best, highest = unit, scores[unit]
    return best


@compiled
def score_all(
    x: Any, order: Any, weight: Any, bias: Any, block: int, scores: Any, out: Any
) -> None:
    """out[i] = the scores of row order[i]."""
    for start in range(0, len(order), block):
        span = start, min(start + block, len(order))
        score_block(x, order, span, weight, bias, (0, len(weight)), scores)
        for place in range(span[0], span[1]):
            for unit in range(len(weight)):
                out[place, unit] = scores[place - start, unit]
