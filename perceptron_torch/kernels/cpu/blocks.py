"""What the scan does with a block of rows. Numba keeps only the branch for their type:
`Csr` has columns, `Standardized` has a ring, and a plain matrix has neither.

`scores[i]` belongs to the row at `order[start + i]`, and has `TILE_ROWS` spare lines, since tiles
are written whole. A block of sparse rows is one row.
"""

from typing import Any

from perceptron_torch.kernels.cpu import dense, sparse
from perceptron_torch.kernels.cpu.compiling import helper
from perceptron_torch.kernels.cpu.dense import TILE_ROWS, TILE_UNITS
from perceptron_torch.kernels.cpu.sparse import Csr
from perceptron_torch.kernels.cpu.vectors import prefetch

_SPARSE_ROWS_AHEAD = 4
_DENSE_FEATURES_AHEAD = 512
_CACHED_BYTES = 256 << 10  # Rows that stay in the cache need no prefetching.


@helper
def prepare(x: Any, order: Any, start: int, stop: int) -> None:
    """Make the rows at these places readable."""
    if hasattr(x, "ring"):
        for place in range(start, stop):
            dense.standardize_row(x, order, place)


@helper
def score_block(
    x: Any, order: Any, span: Any, weight: Any, bias: Any, units: Any, scores: Any
) -> None:
    """Score the rows at places `span` = (start, stop) on `units` = (first, last)."""
    (start, stop), (unit, last) = span, units
    if hasattr(x, "columns"):  # Sparse work is never shared, so these are all the units.
        _score_sparse_row(x, order, start, weight, bias, scores[0])
        return
    distance = max(stop - start, min(32, _DENSE_FEATURES_AHEAD // weight.shape[1]))
    is_large = (x.stored.nbytes if hasattr(x, "ring") else x.nbytes) > _CACHED_BYTES
    while unit < last:
        is_first = unit == units[0]
        if not is_first and 1 < last - unit < TILE_UNITS <= last - units[0]:
            unit = last - TILE_UNITS  # One overlapping wide tile beats several narrow ones.
        is_wide = unit + TILE_UNITS <= last
        for place in range(start, stop, TILE_ROWS):
            # Only the first tile of units requests new rows, for all the others.
            ahead, line = place + distance * is_first, place - start
            if is_wide:
                dense.wide_tile(x, order, place, ahead, weight, bias, unit, scores, line)
            elif is_first and is_large:
                dense.narrow_tile(x, order, place, ahead, weight, bias, unit, scores, line)
            else:
                dense.cached_narrow_tile(x, order, place, 0, weight, bias, unit, scores, line)
        unit += TILE_UNITS if is_wide else 1


@helper
def _score_sparse_row(x: Csr, order: Any, place: int, weight: Any, bias: Any, sums: Any) -> None:
    row, last = order[place], len(order) - 1
    prefetch(x.starts, order[min(place + 2 * _SPARSE_ROWS_AHEAD, last)])
    sparse.prefetch_row(x, order[min(place + _SPARSE_ROWS_AHEAD, last)])
    if len(weight) > 1 and weight.strides[0] < weight.strides[1]:
        sparse.dots(weight, sums, x, row)
        for unit in range(len(weight)):
            sums[unit] += bias[unit]
    else:
        for unit in range(len(weight)):
            sums[unit] = sparse.dot(weight, unit, x, row) + bias[unit]


@helper
def rescore(
    x: Any, order: Any, span: Any, place: int, weight: Any, bias: Any, unit: int, scores: Any
) -> None:
    """After `unit` has changed, score the block's rows after `place` on it again."""
    if hasattr(x, "columns"):
        return
    for later in range(place + 1, span[1], TILE_ROWS):
        dense.cached_narrow_tile(x, order, later, 0, weight, bias, unit, scores, later - span[0])


@helper
def add_row(targets: Any, unit: int, steps: Any, x: Any, order: Any, place: int) -> None:
    """target[unit] += step * x[order[place]], for one or two targets and their steps."""
    if hasattr(x, "columns"):
        sparse.add_row(targets, unit, steps, x, order[place])
    else:
        dense.add_row(targets, unit, steps, x, order, place)
