"""Scoring and updating with dense rows, which are a matrix or `Standardized`.

A score is always summed the same way: feature j goes to lane j mod lanes, then the lanes are
folded in halves. So its bits do not depend on the tile, block, batch or thread that computed it.
"""

from typing import Any, NamedTuple

from numba.core import cgutils

from perceptron_torch.kernels.cpu.vectors import (
    I64,
    VECTOR_BYTES,
    Array,
    Vectors,
    emit_prefetch,
    emitted,
    later_place,
)

# A tile's sums stay in registers: AVX-512 has 32 of them, AVX2 has 16.
TILE_ROWS = 4
TILE_UNITS = 4 if VECTOR_BYTES == 64 else 3


class Standardized(NamedTuple):
    """Rows that are standardised into a small ring of rows, and read from there."""

    stored: Any
    ring: Any  # The row at `place` is in line `place` modulo the length, which is a power of two.
    center: Any
    scale: Any
    limit: Any


def _row_at(builder: Any, x: Any, order: Array, place: Any) -> tuple[Array, Any]:
    """The array from which the row at `place` is read, and a pointer to it."""
    if not isinstance(x, Standardized):
        return x, x.row_at(order, place)
    return x.ring, x.ring.address(builder.and_(place, builder.sub(x.ring.shape[0], I64(1))))


def _tile_scorer(units: int, prefetches: bool = True) -> Any:
    """Scores rows `order[place:place + TILE_ROWS]` on `units` units from `unit` on.

    The sums go to `scores[line:, unit:]`. Shuffled rows defeat the hardware's prefetcher, so the
    rows from `order[ahead]` on are requested along the way.
    """

    @emitted()
    def score_tile(builder: Any, x: Any, order: Array, place: Any, ahead: Any, *rest: Any) -> None:
        weight, bias, unit, scores, line = rest
        vectors, stored, tile = (
            Vectors(builder, weight.dtype),
            getattr(x, "stored", x),
            range(TILE_ROWS),
        )
        rows = [_row_at(builder, x, order, later_place(builder, order, place, i)) for i in tile]
        coming = [
            stored.row_at(order, later_place(builder, order, ahead, i)) for i in tile if prefetches
        ]
        unit_numbers = [builder.add(unit, I64(k)) for k in range(units)]
        unit_rows = [weight.address(number) for number in unit_numbers]
        sums = [[cgutils.alloca_once_value(builder, vectors.zero) for _ in unit_rows] for _ in rows]

        for offset, mask in vectors.sweep(weight.shape[1]):
            for row in coming:
                emit_prefetch(builder, builder.gep(row, [offset]))
            ws = [vectors.load(weight, unit_row, offset, mask) for unit_row in unit_rows]
            for row, row_sums in zip(rows, sums, strict=True):
                features = vectors.load(*row, offset, mask)
                for w, total in zip(ws, row_sums, strict=True):
                    builder.store(vectors.multiply_add(features, w, builder.load(total)), total)
        # A masked load also waits for the cache line of the lanes that it leaves out.
        last_lane = builder.or_(builder.sub(weight.shape[1], I64(1)), I64(vectors.lanes - 1))
        for row in coming:
            emit_prefetch(builder, builder.gep(row, [last_lane]))

        totals = iter(vectors.sum_each([builder.load(total) for row in sums for total in row]))
        biases = [builder.load(builder.gep(bias.data, [number])) for number in unit_numbers]
        for i in tile:
            results = scores.address(builder.add(line, I64(i)))
            for number, b in zip(unit_numbers, biases, strict=True):
                builder.store(builder.fadd(next(totals), b), builder.gep(results, [number]))

    return score_tile


wide_tile, narrow_tile = _tile_scorer(TILE_UNITS), _tile_scorer(1)
cached_narrow_tile = _tile_scorer(1, prefetches=False)


@emitted()
def add_row(builder: Any, targets: list[Array], unit: Any, steps: Any, x: Any, *at: Any) -> None:
    """It reads the row `at` an order's place once, for all the targets."""
    vectors, source = Vectors(builder, targets[0].dtype), _row_at(builder, x, *at)
    sizes = [vectors.splat(step) for step in steps]
    unit_rows = [target.address(unit) for target in targets]
    for offset, mask in vectors.sweep(targets[0].shape[1]):
        features = vectors.load(*source, offset, mask)
        for target, size, sums in zip(targets, sizes, unit_rows, strict=True):
            old = vectors.load(target, sums, offset, mask)
            vectors.store(vectors.multiply_add(size, features, old), sums, offset, mask)


@emitted()
def standardize_row(builder: Any, x: Standardized, order: Array, place: Any) -> None:
    """`Standardizer.apply` for the row at `place`, into its line of the ring."""
    vectors = Vectors(builder, x.ring.dtype)
    source, (_, target) = x.stored.row_at(order, place), _row_at(builder, x, order, place)
    low, high = vectors.splat(builder.fneg(x.limit)), vectors.splat(x.limit)
    for offset, mask in vectors.sweep(x.center.shape[0]):
        cells = vectors.load(x.stored, source, offset, mask)
        center, scale = (vectors.load(a, a.data, offset, mask) for a in (x.center, x.scale))
        z = builder.fmul(builder.fsub(cells, center), scale)
        z = vectors.smaller(vectors.larger(z, low), high)
        vectors.store(vectors.multiply_add(cells, vectors.zero, z), target, offset)
