"""Scoring and updating with CSR rows.

Products go to the lanes that `dense` uses and zeros add nothing, so a matrix with sorted
indices gives the same bits as its dense twin.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from perceptron_torch.kernels.cpu.vectors import (
    I64,
    Array,
    Vectors,
    at_most,
    emit_prefetch,
    emitter,
    loop,
)


def _entry(builder: Any, columns: Array, values: Array, entry: Any) -> tuple[Any, Any]:
    column = builder.sext(builder.load(builder.gep(columns.data, [entry])), I64)
    return column, builder.load(builder.gep(values.data, [entry]))


@contextmanager
def _entries(builder: Any, columns: Array, values: Array, *span: Any) -> Iterator[tuple[Any, Any]]:
    with loop(builder, *span) as entry:
        yield _entry(builder, columns, values, entry)


def _signature(result: Any, columns: Any, values: Any, *others: Any) -> Any:
    return result(columns, values, types.int64, types.int64, *others)


@intrinsic
def sparse_dot_pair(
    _: Any, columns: Any, values: Any, spans: Any, coming: Any, weight: Any, unit: Any
) -> Any:
    """weight[unit] · row for two rows, whose entries are `spans` = (start, stop, start, stop).

    Each addition waits for the one before, so two rows side by side take the time of one. The
    two rows that start at `coming` are prefetched a little at a time: a burst would stall.
    """

    def emit(
        builder: Any, columns: Array, values: Array, spans: Any, coming: Any, *rest: Any
    ) -> Any:
        weight, unit = rest
        vectors = Vectors(builder, weight.dtype)
        unit_row, lanes = weight.address(unit), range(vectors.lanes)
        bits = ir.VectorType(ir.IntType(weight.dtype.bitwidth), vectors.lanes)
        masks = ir.ArrayType(bits, vectors.lanes)([[-(i == j) for i in lanes] for j in lanes])
        table = cgutils.global_constant(builder, "lane_masks", masks)

        def add(total: Any, entry: Any) -> None:
            column, value = _entry(builder, columns, values, entry)
            lane = builder.and_(column, I64(vectors.lanes - 1))
            mask = builder.load(builder.gep(table, [I64(0), lane]))
            alone = builder.and_(builder.bitcast(vectors.splat(value), bits), mask)
            alone = builder.bitcast(alone, vectors.type)
            w = vectors.splat(builder.load(builder.gep(unit_row, [column])))
            builder.store(vectors.multiply_add(alone, w, builder.load(total)), total)

        ends = [builder.sext(end, I64) for end in cgutils.unpack_tuple(builder, spans)]
        starts, stops = ends[::2], ends[1::2]
        sums = [cgutils.alloca_once_value(builder, vectors.zero) for _ in starts]
        shared = at_most(builder, *map(builder.sub, stops, starts))
        streams = [
            builder.bitcast(builder.gep(array.data, [start]), values.data.type)
            for start in cgutils.unpack_tuple(builder, coming)
            for array in (columns, values)
        ]
        turns = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, streams))
        with loop(builder, I64(0), shared) as offset:
            stream = builder.load(builder.gep(turns, [I64(0), builder.and_(offset, I64(3))]))
            emit_prefetch(builder, builder.gep(stream, [builder.add(offset, I64(4))]))
            for total, start in zip(sums, starts, strict=True):
                add(total, builder.add(start, offset))
        for total, start, stop in zip(sums, starts, stops, strict=True):
            with loop(builder, builder.add(start, shared), stop) as entry:
                add(total, entry)
        return cgutils.pack_array(builder, vectors.sum_each(list(map(builder.load, sums))))

    return emitter(
        types.UniTuple(weight.dtype, 2)(columns, values, spans, coming, weight, types.int64), emit
    )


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
