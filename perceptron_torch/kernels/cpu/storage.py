"""What the scan does with rows, chosen at compile time for dense or CSR.

Dense rows are a matrix, or `Standardized`; CSR rows are (starts, columns, values). `scores[i]`
belongs to the row at `order[start + i]`, and has `TILE_ROWS` spare lines, since tiles are written
whole.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import overload

from perceptron_torch.kernels.cpu import dense, sparse
from perceptron_torch.kernels.cpu.compiling import OPTIONS, helper
from perceptron_torch.kernels.cpu.dense import TILE_ROWS, TILE_UNITS

_SPARSE_ROWS_AHEAD = 4
_DENSE_BYTES_AHEAD = 2048
_CACHED_BYTES = 256 << 10  # Rows that stay in the cache need no prefetching.


@helper
def _row_at(order: Any, place: int) -> Any:
    return order[min(place, len(order) - 1)]


def _chosen_by_type(choose: Callable[..., Any]) -> Any:
    def stub() -> None:
        raise TypeError("only compiled code can call this")

    overload(stub, jit_options={"forceinline": True, **OPTIONS}, strict=False)(choose)
    return stub


def _is_dense(x: Any) -> bool:
    return isinstance(x, types.Array | types.BaseNamedTuple)


@_chosen_by_type
def _bytes_of(x: Any) -> Any:
    """The size of one dense row, and of all."""
    if isinstance(x, types.Array):
        return lambda x: (x.shape[1] * x.itemsize, x.size * x.itemsize)
    return lambda x: _bytes_of(x.stored)


@_chosen_by_type
def score_block(
    x: Any, order: Any, span: Any, weight: Any, bias: Any, units: Any, scores: Any
) -> Any:
    """Score the rows at places `span` = (start, stop) on `units` = (first, last)."""

    def dense_rows(
        x: Any, order: Any, span: Any, weight: Any, bias: Any, units: Any, scores: Any
    ) -> None:
        (start, stop), (unit, last), (row_bytes, all_bytes) = span, units, _bytes_of(x)
        distance = max(stop - start, min(32, _DENSE_BYTES_AHEAD // row_bytes))
        is_large = all_bytes > _CACHED_BYTES
        while unit < last:
            is_first = unit == units[0]
            if not is_first and 1 < last - unit < TILE_UNITS <= last - units[0]:
                unit = last - TILE_UNITS  # One overlapping wide tile beats several narrow ones.
            is_wide = unit + TILE_UNITS <= last
            for place in range(start, stop, TILE_ROWS):
                ahead, line = place + distance, place - start
                if is_wide and is_first and is_large:
                    dense.prefetching_wide_tile(
                        x, order, place, ahead, weight, bias, unit, scores, line
                    )
                elif is_wide:
                    dense.wide_tile(x, order, place, ahead, weight, bias, unit, scores, line)
                elif is_first and is_large:
                    dense.prefetching_narrow_tile(
                        x, order, place, ahead, weight, bias, unit, scores, line
                    )
                else:
                    dense.narrow_tile(x, order, place, ahead, weight, bias, unit, scores, line)
            unit += TILE_UNITS if is_wide else 1

    units_side_by_side = weight.layout == "F"

    def sparse_rows(
        x: Any, order: Any, span: Any, weight: Any, bias: Any, units: Any, scores: Any
    ) -> None:
        starts, columns, values = x
        start, stop = span
        for place in range(start, stop):
            dense.prefetch(starts, _row_at(order, place + 2 * _SPARSE_ROWS_AHEAD))
            coming = _row_at(order, place + _SPARSE_ROWS_AHEAD)
            # For a pair of rows only the head, since `sparse_dot_pair` requests the rest.
            end = starts[coming + 1] if units_side_by_side else starts[coming]
            sparse.prefetch_entries(columns, values, starts[coming], end)
        if units_side_by_side:  # Sparse work is never shared, so these are all the units.
            row, sums = order[start], scores[0]
            sparse.sparse_dots(columns, values, starts[row], starts[row + 1], weight, sums)
            for unit in range(len(weight)):
                sums[unit] += bias[unit]
        else:
            one, other = order[start], order[stop - 1]
            spans = starts[one], starts[one + 1], starts[other], starts[other + 1]
            nexts = starts[_row_at(order, stop)], starts[_row_at(order, stop + 1)]
            for unit in range(units[0], units[1]):
                pair = sparse.sparse_dot_pair(columns, values, spans, nexts, weight, unit)
                scores[0, unit], scores[1, unit] = pair[0] + bias[unit], pair[1] + bias[unit]

    return dense_rows if _is_dense(x) else sparse_rows


@_chosen_by_type
def rescore(
    x: Any, order: Any, span: Any, place: Any, weight: Any, bias: Any, unit: Any, scores: Any
) -> Any:
    """After `unit` has changed, score the block's rows after `place` on it again."""

    def dense_rows(
        x: Any, order: Any, span: Any, place: Any, weight: Any, bias: Any, unit: Any, scores: Any
    ) -> None:
        for later in range(place + 1, span[1], TILE_ROWS):
            line = later - span[0]
            dense.narrow_tile(x, order, later, 0, weight, bias, unit, scores, line)

    def sparse_rows(
        x: Any, order: Any, span: Any, place: Any, weight: Any, bias: Any, unit: Any, scores: Any
    ) -> None:
        """With several units, a sparse block is one row."""

    return dense_rows if _is_dense(x) else sparse_rows


@_chosen_by_type
def add_row(targets: Any, unit: Any, steps: Any, x: Any, order: Any, place: Any) -> Any:
    """target[unit] += step * x[order[place]], for one or two targets and their steps."""

    def dense_rows(targets: Any, unit: Any, steps: Any, x: Any, order: Any, place: Any) -> None:
        dense.add_dense_row(targets, unit, steps, x, order, place)

    count = len(targets)

    def sparse_rows(targets: Any, unit: Any, steps: Any, x: Any, order: Any, place: Any) -> None:
        start, stop = x[0][order[place]], x[0][order[place] + 1]
        sparse.add_sparse_row(x[1], x[2], start, stop, targets[0], unit, steps[0])
        if count == 2:
            sparse.add_sparse_row(x[1], x[2], start, stop, targets[-1], unit, steps[-1])

    return dense_rows if _is_dense(x) else sparse_rows


@_chosen_by_type
def prepare(x: Any, order: Any, start: Any, stop: Any) -> Any:
    """Make the rows at these places readable."""

    def standardized_rows(x: Any, order: Any, start: Any, stop: Any) -> None:
        for place in range(start, stop):
            dense.standardize_row(x, order, place)

    def rows_as_they_are(x: Any, order: Any, start: Any, stop: Any) -> None:
        """They are read in place."""

    return standardized_rows if isinstance(x, types.BaseNamedTuple) else rows_as_they_are
