"""Triton matrix products that gather shuffled rows and widen them as they load.

They read the rows in place, and TF32 settings and autocast cannot reach them. A `line` is a row's
place in its block. Row and unit numbers are int64, because a tensor may have over 2^31 elements.
"""

import triton
import triton.language as tl


@triton.jit
def _multiply_add(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)


@triton.jit
def _dots(
    left: tl.tensor,
    left_exists: tl.tensor,
    left_stride: tl.tensor,
    right: tl.tensor,
    right_exists: tl.tensor,
    right_stride: tl.tensor,
    total: tl.tensor,
    FEATURES: tl.constexpr,
) -> tl.tensor:
    """total[i, j] + the dot product of the rows that start at pointers left[i] and right[j]."""
    for first in range(0, FEATURES, 32):
        feature = (first + tl.arange(0, 32)).to(tl.int64)
        exists = feature < FEATURES
        a_mask = left_exists[:, None] & exists[None, :]
        b_mask = exists[:, None] & right_exists[None, :]
        a = tl.load(left[:, None] + feature[None, :] * left_stride, a_mask, 0.0)
        b = tl.load(right[None, :] + feature[:, None] * right_stride, b_mask, 0.0)
        total = _multiply_add(a.to(total.dtype), b.to(total.dtype), total)
    return total


@triton.jit(do_not_specialize=["start", "count"])
def score_rows(
    scores: tl.tensor,
    x: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    order: tl.tensor,
    start: tl.int64,
    count: tl.int64,
    weight: tl.tensor,
    bias: tl.tensor,
    UNITS: tl.constexpr,
    FEATURES: tl.constexpr,
    ROW_TILE: tl.constexpr,
    UNIT_TILE: tl.constexpr,
) -> None:
    """scores[i] = weight @ x[order[start + i]] + bias, for i below count."""
    line = tl.program_id(0).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE)
    unit = tl.program_id(1).to(tl.int64) * UNIT_TILE + tl.arange(0, UNIT_TILE)
    has_line, has_unit = line < count, unit < UNITS
    rows = x + tl.load(order + start + line, has_line, 0) * row_stride
    total = tl.zeros((ROW_TILE, UNIT_TILE), scores.dtype.element_ty)
    total = _dots(
        rows, has_line, column_stride, weight + unit * FEATURES, has_unit, 1, total, FEATURES
    )
    if bias is not None:
        total += tl.load(bias + unit, has_unit, 0.0)[None, :]
    inside = has_line[:, None] & has_unit[None, :]
    tl.store(scores + line[:, None] * UNITS + unit[None, :], total, inside)


@triton.jit(do_not_specialize=["start", "count"])
def gram_rows(
    gram: tl.tensor,
    x: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    order: tl.tensor,
    start: tl.int64,
    count: tl.int64,
    HAS_BIAS: tl.constexpr,
    FEATURES: tl.constexpr,
    BLOCK: tl.constexpr,
    ROW_TILE: tl.constexpr,
) -> None:
    """gram[i, j] = row i · row j of the same block, plus 1 if there is a bias.

    The scans read only j > i, so tiles below the diagonal are left unwritten.
    """
    if tl.program_id(1) >= tl.program_id(0):
        block = tl.program_id(2) * BLOCK
        line = block + tl.program_id(0) * ROW_TILE + tl.arange(0, ROW_TILE)
        later = tl.program_id(1) * ROW_TILE + tl.arange(0, ROW_TILE)
        has_line, has_later = line < count, block + later < count
        left = x + tl.load(order + start + line, has_line, 0) * row_stride
        right = x + tl.load(order + start + block + later, has_later, 0) * row_stride
        total = tl.zeros((ROW_TILE, ROW_TILE), gram.dtype.element_ty)
        total = _dots(
            left, has_line, column_stride, right, has_later, column_stride, total, FEATURES
        )
        if HAS_BIAS:
            total += 1
        tl.store(gram + line[:, None] * BLOCK + later[None, :], total)


@triton.jit
def _add_to(target: tl.tensor, change: tl.tensor, mask: tl.tensor) -> None:
    tl.store(target, tl.load(target, mask) + change, mask)


@triton.jit(do_not_specialize=["start", "count", "seen"])
def apply_steps(
    steps: tl.tensor,
    towards: tl.tensor,
    away: tl.tensor,
    x: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    order: tl.tensor,
    start: tl.int64,
    count: tl.int64,
    seen: tl.int64,
    weight: tl.tensor,
    bias: tl.tensor,
    weight_lag: tl.tensor,
    bias_lag: tl.tensor,
    UNITS: tl.constexpr,
    FEATURES: tl.constexpr,
    BLOCK: tl.constexpr,
    UNIT_TILE: tl.constexpr,
    FEATURE_TILE: tl.constexpr,
) -> None:
    """weight += steps.T @ rows, and the same for the bias and the lags.

    `steps` is (BLOCK, UNITS). For the joint rule it is (BLOCK,), and `towards` and `away` name the
    unit that moves towards each row and the one that moves away from it.
    """
    feature = tl.program_id(0).to(tl.int64) * FEATURE_TILE + tl.arange(0, FEATURE_TILE)
    unit = tl.program_id(1).to(tl.int64) * UNIT_TILE + tl.arange(0, UNIT_TILE)
    has_feature, has_unit = feature < FEATURES, unit < UNITS
    change = tl.zeros((UNIT_TILE, FEATURE_TILE), weight.dtype.element_ty)
    lag_change = tl.zeros((UNIT_TILE, FEATURE_TILE), weight.dtype.element_ty)
    bias_change = tl.zeros((UNIT_TILE,), weight.dtype.element_ty)
    bias_lag_change = tl.zeros((UNIT_TILE,), weight.dtype.element_ty)

    for first in range(0, BLOCK, 32):
        line = first + tl.arange(0, 32)
        has_line = line < count
        if towards is None:
            inside = has_unit[:, None] & has_line[None, :]
            step = tl.load(steps + line[None, :] * UNITS + unit[:, None], inside, 0.0)
        else:
            size = tl.load(steps + line)[None, :]
            is_raised = tl.load(towards + line)[None, :] == unit[:, None]
            is_lowered = tl.load(away + line)[None, :] == unit[:, None]
            step = tl.where(is_raised, size, 0.0) - tl.where(is_lowered, size, 0.0)
        row = tl.load(order + start + line, has_line, 0)
        places = row[:, None] * row_stride + feature[None, :] * column_stride
        rows = tl.load(x + places, has_line[:, None] & has_feature[None, :], 0.0).to(change.dtype)
        change = _multiply_add(step, rows, change)
        bias_change += tl.sum(step, 1)
        if weight_lag is not None:
            late_step = step * (line.to(tl.int64) + start + seen).to(change.dtype)[None, :]
            lag_change = _multiply_add(late_step, rows, lag_change)
            bias_lag_change += tl.sum(late_step, 1)

    tile = unit[:, None] * FEATURES + feature[None, :]
    in_tile = has_unit[:, None] & has_feature[None, :]
    # Every program has summed its units' bias, so only those of the first features add it.
    owns_bias = unit < tl.where(tl.program_id(0) == 0, UNITS, 0)
    _add_to(weight + tile, change, in_tile)
    if bias is not None:
        _add_to(bias + unit, bias_change, owns_bias)
    if weight_lag is not None:
        _add_to(weight_lag + tile, lag_change, in_tile)
    if bias_lag is not None:
        _add_to(bias_lag + unit, bias_lag_change, owns_bias)
