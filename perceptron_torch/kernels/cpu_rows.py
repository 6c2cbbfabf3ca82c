"""The three things that the scan does with rows, chosen at compile time for dense or CSR.

Dense rows are a matrix; CSR rows are (starts, columns, values). `scores[i]` belongs to the row
at `order[start + i]`, and has `TILE_ROWS` spare lines, since tiles are written whole.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import overload

from perceptron_torch.kernels import cpu_dense as dense
from perceptron_torch.kernels import cpu_sparse as sparse
from perceptron_torch.kernels.compiling import OPTIONS
from perceptron_torch.kernels.cpu_dense import TILE_ROWS, TILE_UNITS

_SPARSE_ROWS_AHEAD = 4
_DENSE_BYTES_AHEAD = 2048


def _chosen_by_type(choose: Callable[..., Any]) -> Any:
    def stub() -> None:
        raise TypeError("only compiled code can call this")

    overload(stub, jit_options={"forceinline": True, **OPTIONS}, strict=False)(choose)
    return stub


@_chosen_by_type
def score_block(
    x: Any, order: Any, span: Any, weight: Any, bias: Any, units: Any, scores: Any
) -> Any:
    """Score the rows at places `span` = (start, stop) on `units` = (first, last)."""

    def dense_rows(
        x: Any, order: Any, span: Any, weight: Any, bias: Any, units: Any, scores: Any
    ) -> None:
        (start, stop), (unit, last) = span, units
        distance = max(stop - start, min(32, _DENSE_BYTES_AHEAD // (x.shape[1] * x.itemsize)))
        turn = 0
        while unit + TILE_UNITS <= last:
            for place in range(start, stop, TILE_ROWS):
                ahead, line = place + distance + turn, place - start
                dense.score_wide_tile(x, order, place, ahead, weight, bias, unit, scores, line)
            unit += TILE_UNITS
            turn = 2 - turn  # A wide tile prefetches half of the coming rows.
        while unit < last:
            for place in range(start, stop, TILE_ROWS):
                ahead, line = place + distance, place - start
                dense.score_narrow_tile(x, order, place, ahead, weight, bias, unit, scores, line)
            unit += 1

    units_side_by_side = weight.layout == "F"

    def sparse_rows(
        x: Any, order: Any, span: Any, weight: Any, bias: Any, units: Any, scores: Any
    ) -> None:
        starts, columns, values = x
        end = len(order) - 1
        for place in range(span[0], span[1]):
            dense.prefetch(starts, order[min(place + 2 * _SPARSE_ROWS_AHEAD, end)])
            coming = order[min(place + _SPARSE_ROWS_AHEAD, end)]
            sparse.prefetch_entries(columns, values, starts[coming], starts[coming + 1])
            start, stop = starts[order[place]], starts[order[place] + 1]
            sums = scores[place - span[0]]
            if units_side_by_side:  # Sparse work is never shared, so these are all the units.
                sparse.sparse_dots(columns, values, start, stop, weight, sums)
            for unit in range(units[0], units[1]):
                if not units_side_by_side:
                    sums[unit] = sparse.sparse_dot(columns, values, start, stop, weight, unit)
                sums[unit] += bias[unit]

    return dense_rows if isinstance(x, types.Array) else sparse_rows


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
            dense.rescore_narrow_tile(x, order, later, 0, weight, bias, unit, scores, line)

    def sparse_rows(
        x: Any, order: Any, span: Any, place: Any, weight: Any, bias: Any, unit: Any, scores: Any
    ) -> None:
        """A sparse block is one row."""

    return dense_rows if isinstance(x, types.Array) else sparse_rows


@_chosen_by_type
def add_row(target: Any, unit: Any, step: Any, x: Any, row: Any) -> Any:
    """target[unit] += step * x[row]"""

    def dense_rows(target: Any, unit: Any, step: Any, x: Any, row: Any) -> None:
        dense.add_dense_row(target, unit, step, x, row)

    def sparse_rows(target: Any, unit: Any, step: Any, x: Any, row: Any) -> None:
        sparse.add_sparse_row(x[1], x[2], x[0][row], x[0][row + 1], target, unit, step)

    return dense_rows if isinstance(x, types.Array) else sparse_rows
