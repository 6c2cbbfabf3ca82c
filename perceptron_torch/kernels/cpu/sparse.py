"""Scoring and updating with CSR rows.

Products go to the lanes that dense rows use and zeros add nothing, so a matrix with sorted
indices gives the same bits as its dense twin.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from numba.core import cgutils

from perceptron_torch.kernels.cpu.vectors import (
    I64,
    Array,
    Vectors,
    emit_prefetch,
    emitted,
    loop,
)


class Csr(NamedTuple):
    starts: Any
    columns: Any
    values: Any


def _span(builder: Any, x: Csr, row: Any) -> tuple[Any, Any]:
    return x.starts.index_at(row), x.starts.index_at(builder.add(row, I64(1)))


@contextmanager
def _entries(builder: Any, x: Csr, row: Any) -> Iterator[tuple[Any, Any]]:
    """A loop over the row's columns and values."""
    with loop(builder, *_span(builder, x, row)) as entry:
        column = builder.sext(builder.load(builder.gep(x.columns.data, [entry])), I64)
        yield column, builder.load(builder.gep(x.values.data, [entry]))


@emitted(result=None)
def dot(builder: Any, weight: Array, unit: Any, x: Csr, row: Any) -> Any:
    """weight[unit] · x[row]"""
    vectors = Vectors(builder, weight.dtype)
    total = cgutils.alloca_once_value(builder, vectors.zero)
    with _entries(builder, x, row) as (column, value):
        is_own = vectors.lanes_where("==", builder.and_(column, I64(vectors.lanes - 1)))
        alone = builder.select(is_own, vectors.splat(value), vectors.zero)
        w = vectors.splat(builder.load(builder.gep(weight.address(unit), [column])))
        builder.store(vectors.multiply_add(alone, w, builder.load(total)), total)
    return vectors.sum_each([builder.load(total)])[0]


@emitted()
def dots(builder: Any, weight: Array, results: Array, x: Csr, row: Any) -> None:
    """results[:] = weight @ x[row], where each feature's weights lie side by side in memory."""
    vectors = Vectors(builder, weight.dtype)
    storage = cgutils.alloca_once(builder, vectors.type, size=vectors.lanes)
    lanes = [builder.gep(storage, [I64(lane)]) for lane in range(vectors.lanes)]
    for unit, mask in vectors.sweep(weight.shape[0]):
        for lane in lanes:
            builder.store(vectors.zero, lane)
        with _entries(builder, x, row) as (column, value):
            lane = builder.gep(storage, [builder.and_(column, I64(vectors.lanes - 1))])
            w = vectors.load(weight, weight.address(I64(0), column), unit, mask)
            builder.store(vectors.multiply_add(vectors.splat(value), w, builder.load(lane)), lane)
        sums = [builder.load(lane) for lane in lanes]
        while half := len(sums) // 2:
            sums = [builder.fadd(sums[lane], sums[lane + half]) for lane in range(half)]
        vectors.store(sums[0], results.data, unit, mask)


@emitted()
def add_row(builder: Any, targets: list[Array], unit: Any, steps: Any, x: Csr, row: Any) -> None:
    vectors = Vectors(builder, targets[0].dtype)
    for target, step in zip(targets, steps, strict=True):
        with _entries(builder, x, row) as (column, value):
            cell = target.address(unit, column)
            builder.store(vectors.multiply_add(step, value, builder.load(cell)), cell)


@emitted()
def prefetch_row(builder: Any, x: Csr, row: Any) -> None:
    start, stop = _span(builder, x, row)
    for array in x.columns, x.values:
        per_cache_line = 512 // array.dtype.bitwidth
        end = builder.add(stop, I64(per_cache_line - 1))
        with loop(builder, start, end, per_cache_line) as entry:
            emit_prefetch(builder, builder.gep(array.data, [entry]))
