"""`kernels.sums` on the CPU."""

from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs import rows
from perceptron_torch.kernels.cpu import backend
from perceptron_torch.kernels.cpu.compiling import compiled, helper
from perceptron_torch.kernels.cpu.vectors import I64, Array, Vectors, emitted, later_place
from perceptron_torch.kernels.sums import Sums, Window
from perceptron_torch.kernels.threads import in_threads, split

_ROWS_AT_ONCE = 8  # Their sums stay in registers.


def column_sums(x: Tensor, order: Tensor, window: Window) -> Sums:
    like = torch.empty(0, dtype=torch.promote_types(x.dtype, torch.float32))
    if x.is_sparse_csr:
        parts = x.crow_indices(), x.col_indices(), x.values().to(like.dtype)
        x = rows.csr(parts[0], parts[1].contiguous(), parts[2].contiguous(), x.shape)
    elif not backend.reads_in_place(x, like):
        slabs = (rows.take(x, order[p]) for p in rows.slabs(len(order), rows.row_bytes(x)))
        copies = (s.to(like.dtype).clone(memory_format=torch.contiguous_format) for s in slabs)
        return reduce(Sums.plus, (column_sums(c, torch.arange(len(c)), window) for c in copies))
    arrays, places, bounds = backend.as_arrays(x), order.numpy(), np.stack(window[:3])
    shares = split(len(places), backend.thread_count(x, len(places), units=4))

    def add_share(thread: int) -> Sums:
        sums = Sums(*(table := np.zeros((len(Sums._fields), x.shape[1]))))
        sums.lowest[:], sums.highest[:] = np.inf, -np.inf
        own = places[shares[thread]]
        if x.is_sparse_csr:
            _add_sparse(table, arrays, own, bounds, window.clips, np.zeros(x.shape[1], np.int64))
        else:
            _add_dense(table, arrays, own, bounds, window.clips)
        return sums

    return reduce(Sums.plus, in_threads(add_share, len(shares)))


@emitted()
def _add_rows(
    builder: Any, table: Array, x: Array, order: Array, place: Any, bounds: Array, clips: Any
) -> None:
    """Adds the rows `x[order[place : place + _ROWS_AT_ONCE]]`."""
    vectors, numbers = Vectors(builder, table.dtype), range(_ROWS_AT_ONCE)
    sources = [x.row_at(order, later_place(builder, order, place, i)) for i in numbers]
    remaining = builder.sub(order.shape[0], place)
    lines = [table.address(I64(i)) for i in range(len(Sums._fields))]
    zero, one = vectors.zero, vectors.splat(vectors.element(1))
    for offset, mask in vectors.sweep(table.shape[1]):
        origin, low, high = (
            vectors.load(bounds, bounds.address(I64(i)), offset, mask) for i in range(3)
        )
        sums = Sums(*(vectors.load(table, line, offset, mask) for line in lines))
        for number, source in enumerate(sources):
            given = vectors.load(x, source, offset, mask)
            cell = vectors.smaller(vectors.larger(given, low), high)
            away = builder.fsub(cell, origin)
            filled = builder.select(builder.fcmp_unordered("!=", cell, zero), one, zero)
            added = Sums(
                builder.fadd(sums.cells, one),
                builder.fadd(sums.filled, filled),
                builder.fadd(sums.offsets, away),
                vectors.multiply_add(away, vectors.multiply_add(given, zero, away), sums.squares),
                vectors.smaller(sums.lowest, cell),
                vectors.larger(sums.highest, cell),
            )
            counts = builder.or_(builder.fcmp_unordered("==", cell, given), vectors.splat(clips))
            exists = builder.icmp_signed("<", I64(number), remaining)
            counts = builder.and_(counts, vectors.splat(exists))
            sums = Sums(*(builder.select(counts, *pair) for pair in zip(added, sums, strict=True)))
        for line, value in zip(lines, sums, strict=True):
            vectors.store(value, line, offset, mask)


@compiled
def _add_dense(table: Any, x: Any, order: Any, bounds: Any, clips: bool) -> None:
    for place in range(0, len(order), _ROWS_AT_ONCE):
        _add_rows(table, x, order, place, bounds, clips)


@helper
def _add_cell(table: Any, at: int, given: float, times: int, bounds: Any, clips: bool) -> None:
    origin, low, high = bounds[:, at]
    cells, filled, offsets, squares, lowest, highest = table
    cell = min(max(given, low), high)
    squares[at] += 0 * given
    if times and (clips or cell == given):
        cells[at] += times
        filled[at] += times * (cell != 0)
        offsets[at] += times * (cell - origin)
        squares[at] += times * (cell - origin) ** 2
        lowest[at], highest[at] = min(lowest[at], cell), max(highest[at], cell)


@compiled
def _add_sparse(table: Any, x: Any, order: Any, bounds: Any, clips: bool, stored: Any) -> None:
    starts, columns, values = x
    for row in order:
        for entry in range(starts[row], starts[row + 1]):
            _add_cell(table, columns[entry], values[entry], 1, bounds, clips)
            stored[columns[entry]] += 1
    for column in range(len(stored)):
        _add_cell(table, column, 0.0, max(0, len(order) - stored[column]), bounds, clips)
