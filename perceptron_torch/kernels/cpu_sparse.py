"""Scoring and updating with CSR rows.

Products go to the lanes that `cpu_dense` uses and zeros add nothing, so a matrix with sorted
indices gives the same bits as its dense twin.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from perceptron_torch.kernels.cpu_vectors import I64, Array, Vectors, emit_prefetch, emitter, loop


@contextmanager
def _entries(builder: Any, columns: Array, values: Array, *span: Any) -> Iterator[tuple[Any, Any]]:
    with loop(builder, *span) as entry:
        column = builder.sext(builder.load(builder.gep(columns.data, [entry])), I64)
        yield column, builder.load(builder.gep(values.data, [entry]))


def _signature(result: Any, columns: Any, values: Any, *others: Any) -> Any:
    return result(columns, values, types.int64, types.int64, *others)


@intrinsic
def sparse_dot(
    _: Any, columns: Any, values: Any, start: Any, stop: Any, weight: Any, unit: Any
) -> Any:
    """weight[unit] · the row whose entries are start to stop."""

    def emit(builder: Any, columns: Array, values: Array, start: Any, stop: Any, *rest: Any) -> Any:
        weight, unit = rest
        vectors = Vectors(builder, weight.dtype)
        sums = cgutils.alloca_once_value(builder, vectors.zero)
        lanes, unit_row = builder.bitcast(sums, vectors.element.as_pointer()), weight.address(unit)
        with _entries(builder, columns, values, start, stop) as (column, value):
            lane = builder.gep(lanes, [builder.and_(column, I64(vectors.lanes - 1))])
            w = builder.load(builder.gep(unit_row, [column]))
            builder.store(vectors.multiply_add(value, w, builder.load(lane)), lane)
        return vectors.sum_each([builder.load(sums)])[0]

    return emitter(_signature(weight.dtype, columns, values, weight, types.int64), emit)


@intrinsic
def sparse_dots(
    _: Any, columns: Any, values: Any, start: Any, stop: Any, weight: Any, sums: Any
) -> Any:
    """sums[:] = weight @ row, where each feature's weights lie side by side in memory."""

    def emit(builder: Any, columns: Array, values: Array, start: Any, stop: Any, *rest: Any) -> Any:
        weight, results = rest
        vectors = Vectors(builder, weight.dtype)
        storage = cgutils.alloca_once(builder, vectors.type, size=vectors.lanes)
        lanes = [builder.gep(storage, [I64(lane)]) for lane in range(vectors.lanes)]
        for unit, mask in vectors.sweep(weight.shape[0]):
            for lane in lanes:
                builder.store(vectors.zero, lane)
            with _entries(builder, columns, values, start, stop) as (column, value):
                lane = builder.gep(storage, [builder.and_(column, I64(vectors.lanes - 1))])
                w = vectors.load(weight, weight.address(I64(0), column), unit, mask)
                builder.store(
                    vectors.multiply_add(vectors.splat(value), w, builder.load(lane)), lane
                )
            sums = [builder.load(lane) for lane in lanes]
            while half := len(sums) // 2:
                sums = [builder.fadd(sums[lane], sums[lane + half]) for lane in range(half)]
            vectors.store(sums[0], results.data, unit, mask)

    return emitter(_signature(types.none, columns, values, weight, sums), emit)


@intrinsic
def add_sparse_row(
    _: Any, columns: Any, values: Any, start: Any, stop: Any, target: Any, unit: Any, step: Any
) -> Any:
    """target[unit] += step * row"""

    def emit(builder: Any, columns: Array, values: Array, start: Any, stop: Any, *rest: Any) -> Any:
        target, unit, step = rest
        vectors = Vectors(builder, target.dtype)
        with _entries(builder, columns, values, start, stop) as (column, value):
            place = target.address(unit, column)
            builder.store(vectors.multiply_add(step, value, builder.load(place)), place)

    return emitter(_signature(types.none, columns, values, target, types.int64, target.dtype), emit)


@intrinsic
def prefetch_entries(_: Any, columns: Any, values: Any, start: Any, stop: Any) -> Any:
    def emit(builder: Any, columns: Array, values: Array, start: Any, stop: Any) -> None:
        for array in columns, values:
            per_cache_line = 512 // array.dtype.bitwidth
            end = builder.add(stop, I64(per_cache_line - 1))
            with loop(builder, start, end, per_cache_line) as entry:
                emit_prefetch(builder, builder.gep(array.data, [entry]))

    return emitter(_signature(types.none, columns, values), emit)
