"""Threads that share the scoring of each block for the joint rule.

A block takes microseconds, too little for a Python hand-over, so helpers watch a `board` of
counters: one line for each share of the units. The leader announces a block and does every share
that no helper has claimed. It never waits for a helper to turn up, so helpers may start late or
leave, and the result is the same.
"""

from typing import Any

import numpy as np
from numba import types

from perceptron_torch.kernels.cpu.blocks import prepare, score_block
from perceptron_torch.kernels.cpu.compiling import compiled, helper
from perceptron_torch.kernels.cpu.dense import TILE_UNITS
from perceptron_torch.kernels.cpu.vectors import Array, emitted

_ANNOUNCED, _CLAIMED, _DONE = 0, 16, 32  # Far enough apart to lie in different cache lines.
_DISMISSED = -1
_IDLE_POLLS = 1 << 24  # Some milliseconds: the leader has lost its core, so free this one.


def new_board(shares: int) -> np.ndarray:
    return np.zeros((shares, 48), dtype=np.int64)


def dismiss(board: np.ndarray) -> None:
    board[0, _ANNOUNCED] = _DISMISSED


@emitted(types.int64)
def _read(builder: Any, board: Array, share: Any, slot: Any) -> Any:
    return builder.load_atomic(board.address(share, slot), "acquire", 8)


@emitted(types.boolean)
def _raise_to(builder: Any, board: Array, share: Any, slot: Any, value: Any) -> Any:
    """Raise a counter to `value`; true if this thread was the one to do it."""
    old = builder.atomic_rmw("max", board.address(share, slot), value, "acq_rel")
    return builder.icmp_signed("<", old, value)


@helper
def _units_of(share: int, shares: int, units: int) -> tuple[int, int]:
    tiles = -(-units // TILE_UNITS)
    first, last = tiles * share // shares, tiles * (share + 1) // shares
    return first * TILE_UNITS, min(last * TILE_UNITS, units)


@helper
def score_together(
    x: Any, order: Any, span: Any, weight: Any, bias: Any, scores: Any, board: Any
) -> None:
    """The leader's part. A block is known by the place at which it stops."""
    shares, ticket = len(board), span[1]
    if shares > 1:
        _raise_to(board, 0, _ANNOUNCED, ticket)
    units = 0, len(weight)
    for share in range(shares):
        if shares > 1:
            units = _units_of(share, shares, len(weight))
        if share == 0 or _raise_to(board, share, _CLAIMED, ticket):
            score_block(x, order, span, weight, bias, units, scores)
            if share:
                _raise_to(board, share, _DONE, ticket)
    for share in range(1, shares):
        while _read(board, share, _DONE) < ticket:
            pass


@compiled
def help_score(
    x: Any, order: Any, block: int, weight: Any, bias: Any, scores: Any, board: Any, share: int
) -> None:
    units = _units_of(share, len(board), len(weight))
    latest = idle = 0
    while idle < _IDLE_POLLS:
        ticket = _read(board, 0, _ANNOUNCED)
        if ticket == _DISMISSED:
            return
        idle += 1
        if ticket > latest:
            latest, idle = ticket, 0
            if _raise_to(board, share, _CLAIMED, ticket):
                span = (ticket - 1) // block * block, ticket
                prepare(x, order, span[0], span[1])
                score_block(x, order, span, weight, bias, units, scores)
                _raise_to(board, share, _DONE, ticket)
