"""Scoring and updating with dense rows.

A score is always summed the same way: feature j goes to lane j mod lanes, then the lanes are
folded in halves. So its bits do not depend on the tile, block, batch or thread that computed it.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from perceptron_torch.kernels.cpu.vectors import (
    I64,
    VECTOR_BYTES,
    Array,
    Vectors,
    at_most,
    emit_prefetch,
    emitter,
)

# A tile's sums stay in registers: AVX-512 has 32 of them, AVX2 has 16.
TILE_ROWS = 4
TILE_UNITS = 4 if VECTOR_BYTES == 64 else 3


def _tile_scorer(units: int, prefetched_rows: int) -> Any:
    """Scores rows `order[place:place + TILE_ROWS]` on `units` units from `unit` on.

    The sums go to `scores[line:, unit:]`. Shuffled rows defeat the hardware's prefetcher, so the
    rows from `order[ahead]` on are requested along the way.
    """

    def emit(builder: Any, x: Array, order: Array, place: Any, ahead: Any, *rest: Any) -> None:
        weight, bias, unit, scores, line = rest
        vectors = Vectors(builder, weight.dtype)
        end = builder.sub(order.shape[0], I64(1))

        def rows_from(array: Array, start: Any, count: int) -> list[Any]:
            places = (at_most(builder, builder.add(start, I64(i)), end) for i in range(count))
            return [array.row_at(order, place) for place in places]

        rows, coming = rows_from(x, place, TILE_ROWS), rows_from(x.stored, ahead, prefetched_rows)
        unit_numbers = [builder.add(unit, I64(k)) for k in range(units)]
        unit_rows = [weight.address(number) for number in unit_numbers]
        sums = [[cgutils.alloca_once_value(builder, vectors.zero) for _ in unit_rows] for _ in rows]

        for offset, mask in vectors.sweep(weight.shape[1]):
            for row in coming:
                emit_prefetch(builder, builder.gep(row, [offset]))
            ws = [vectors.load(weight, unit_row, offset, mask) for unit_row in unit_rows]
            for row, row_sums in zip(rows, sums, strict=True):
                features = vectors.load(x, row, offset, mask)
                for w, total in zip(ws, row_sums, strict=True):
                    builder.store(vectors.multiply_add(features, w, builder.load(total)), total)
        # A masked load also waits for the cache line of the lanes that it leaves out.
        last_lane = builder.or_(builder.sub(weight.shape[1], I64(1)), I64(vectors.lanes - 1))
        for row in coming:
            emit_prefetch(builder, builder.gep(row, [last_lane]))

        totals = iter(vectors.sum_each([builder.load(total) for row in sums for total in row]))
        biases = [builder.load(builder.gep(bias.data, [number])) for number in unit_numbers]
        for i in range(TILE_ROWS):
            results = scores.address(builder.add(line, I64(i)))
            for number, b in zip(unit_numbers, biases, strict=True):
                builder.store(builder.fadd(next(totals), b), builder.gep(results, [number]))

    @intrinsic
    def score_tile(  # type: ignore[no-untyped-def]
        _, x, order, place, ahead, weight, bias, unit, scores, line
    ):
        index = types.int64
        return emitter(types.none(x, order, index, index, weight, bias, index, scores, index), emit)

    return score_tile


wide_tile = _tile_scorer(TILE_UNITS, prefetched_rows=0)
narrow_tile = _tile_scorer(1, prefetched_rows=0)
prefetching_wide_tile = _tile_scorer(TILE_UNITS, prefetched_rows=TILE_ROWS)
prefetching_narrow_tile = _tile_scorer(1, prefetched_rows=TILE_ROWS)


@intrinsic
def add_dense_row(
    _: Any, targets: Any, unit: Any, steps: Any, x: Any, order: Any, place: Any
) -> Any:
    """target[unit] += step * x[order[place]] for each target and its step, reading the row once."""

    def emit(builder: Any, targets: list[Array], unit: Any, steps: Any, x: Array, *at: Any) -> None:
        vectors, source = Vectors(builder, targets[0].dtype), x.row_at(*at)
        sizes = [vectors.splat(step) for step in cgutils.unpack_tuple(builder, steps)]
        unit_rows = [target.address(unit) for target in targets]
        for offset, mask in vectors.sweep(targets[0].shape[1]):
            features = vectors.load(x, source, offset, mask)
            for target, size, sums in zip(targets, sizes, unit_rows, strict=True):
                old = vectors.load(target, sums, offset, mask)
                vectors.store(vectors.multiply_add(size, features, old), sums, offset, mask)

    return emitter(types.none(targets, types.int64, steps, x, order, types.int64), emit)


@intrinsic
def standardize_row(_: Any, x: Any, order: Any, place: Any) -> Any:
    """`Standardizer.apply` for the row at `place`, into its line of the ring."""

    def emit(builder: Any, x: Array, order: Array, place: Any) -> None:
        vectors = Vectors(builder, x.dtype)
        source, target = x.stored.row_at(order, place), x.row_at(order, place)
        low, high = vectors.splat(builder.fneg(x.limit)), vectors.splat(x.limit)
        for offset, mask in vectors.sweep(x.center.shape[0]):
            cells = vectors.load(x.stored, source, offset, mask)
            center, scale = (vectors.load(a, a.data, offset, mask) for a in (x.center, x.scale))
            z = builder.fmul(builder.fsub(cells, center), scale)
            z = vectors.multiply_add(
                cells, vectors.zero, vectors.smaller(vectors.larger(z, low), high)
            )
            vectors.store(z, target, offset)

    return emitter(types.none(x, order, types.int64), emit)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Request `array[index]`. An index out of range is harmless."""

    def emit(builder: Any, array: Array, index: Any) -> None:
        emit_prefetch(builder, array.address(index))

    return emitter(types.none(array, types.int64), emit)
