"""One row's scores, a vector at a time. A line of scores has a spare vector at its end."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from perceptron_torch.kernels.cpu.vectors import I64, Array, Vectors, call, emitted, loop


@emitted(result=None)
def highest_other(builder: Any, scores: Array, line: Any, units: Any, label: Any) -> Any:
    """The highest of `scores[line, :units]` leaving out `label`; NaN if any is not finite."""
    vectors = Vectors(builder, scores.dtype)
    lowest = vectors.splat(vectors.element(float("-inf")))
    highest = cgutils.alloca_once_value(builder, lowest)
    zeros = cgutils.alloca_once_value(builder, vectors.zero)  # f - f is 0 only for a finite f.
    for offset, mask in vectors.sweep(units):
        values = vectors.load(scores, scores.address(line), offset, mask)
        builder.store(builder.fadd(builder.load(zeros), builder.fsub(values, values)), zeros)
        counts = vectors.lanes_where("!=", builder.sub(label, offset))
        counts = counts if mask is None else builder.and_(counts, mask)
        others = builder.select(counts, values, lowest)
        builder.store(vectors.larger(others, builder.load(highest)), highest)
    best = vectors.sum_each([builder.load(highest)], add=vectors.larger)[0]
    return builder.fadd(best, vectors.sum_each([builder.load(zeros)])[0])


@emitted(types.int64)
def first_reaching(
    builder: Any, scores: Array, line: Any, start: Any, units: Any, level: Any
) -> Any:
    """The first unit from `start` on whose score is `level` or more; `units` or more if none."""
    vectors = Vectors(builder, scores.dtype)
    found = cgutils.alloca_once_value(builder, units)
    done, bits = builder.append_basic_block("done"), ir.IntType(vectors.lanes)
    with loop(builder, start, units, vectors.lanes) as offset:
        values = vectors.load(scores, scores.address(line), offset)
        reached = builder.bitcast(builder.fcmp_ordered(">=", values, vectors.splat(level)), bits)
        with builder.if_then(builder.icmp_unsigned("!=", reached, bits(0))):
            lane = call(builder, f"llvm.cttz.{bits}", bits, reached, cgutils.true_bit)
            builder.store(builder.add(offset, builder.zext(lane, I64)), found)
            builder.branch(done)
    builder.branch(done)
    builder.position_at_end(done)
    return builder.load(found)


@emitted()
def add_noise(
    builder: Any, scores: Array, line: Any, units: Any, noise: Any, draws: Array, first: Any
) -> None:
    """scores[line, :units] += noise * draws[first:]"""
    vectors, row = Vectors(builder, scores.dtype), scores.address(line)
    for offset, mask in vectors.sweep(units):
        drawn = vectors.load(draws, draws.address(first), offset, mask)
        added = builder.fmul(vectors.splat(noise), drawn)
        vectors.store(builder.fadd(vectors.load(scores, row, offset), added), row, offset)
