"""The CPU back end: hands tensors to the compiled loops, on torch's number of threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.kernels import cpu_scan, cpu_team
from perceptron_torch.kernels.contract import WEIGHT_DTYPES, Examples, Rule, Weights
from perceptron_torch.kernels.cpu_dense import TILE_ROWS, TILE_UNITS
from perceptron_torch.kernels.cpu_vectors import CONVERTS_FLOAT16

T = TypeVar("T")

# In multiply-adds: what a thread must be given before waking it pays, for a call and a block.
MIN_WORK_PER_THREAD = 2_000_000
MIN_BLOCK_WORK_PER_THREAD = 80_000

_HALF_CARRIERS = {torch.bfloat16: torch.int16}
if CONVERTS_FLOAT16:
    _HALF_CARRIERS[torch.float16] = torch.uint16


def reads_in_place(x: Tensor, weight: Tensor) -> bool:
    if not x.is_cpu:
        return False
    if x.is_sparse_csr:
        packed = x.values().is_contiguous() and x.col_indices().is_contiguous()
        return packed and x.dtype == weight.dtype
    return (x.dtype in WEIGHT_DTYPES or x.dtype in _HALF_CARRIERS) and x.stride(1) == 1


def run(examples: Examples, order: Tensor, weights: Weights, rule: Rule) -> tuple[Tensor, bool]:
    x, places = _as_arrays(examples.x), order.numpy()
    weight = weights.weight.numpy()
    units, real = len(weight), weight.dtype.type
    bias, weight_lag, bias_lag = (None if t is None else t.numpy() for t in weights.slots[1:])
    bias = np.zeros(units, real) if bias is None else bias
    bias_lag = np.zeros(units, real) if bias_lag is None else bias_lag
    weight_lag = np.empty((0, 0), real) if weight_lag is None else weight_lag
    targets = examples.targets.numpy()
    given = (
        targets if targets.ndim == 1 else np.empty(0, np.int32),
        targets if targets.ndim == 2 else np.empty((0, 0), np.int8),
        np.empty(0, real) if examples.row_weights is None else examples.row_weights.numpy(),
    )
    joint, has_margin = rule.is_joint_for(examples), rule.margin is not None
    has_bias = weights.bias is not None
    settings = real(2 * rule.lr), real(rule.margin or 0), has_margin, joint, has_bias, weights.seen
    updated = np.zeros(len(places), np.bool_)

    def scan(part: slice, block: int, scores: np.ndarray, board: np.ndarray) -> bool:
        own = _laid_out_for(examples.x, len(places), weight[part])
        state = own, bias[part], weight_lag[part], bias_lag[part]
        finite = cpu_scan.scan(
            x, places, given, state, settings, part.start, block, scores, board, updated
        )
        if not np.may_share_memory(own, weight):
            weight[part] = own
        return bool(finite)

    def scan_alone(part: slice) -> bool:
        block, scores = _block_for(examples.x, weight[part])
        return scan(part, block, scores, cpu_team.new_board(1))

    threads = _thread_count(examples.x, len(places), units)
    if not joint:  # Units that learn alone can be split among threads outright.
        parts = _split(units, min(threads, units))
        finite = all(_in_threads(lambda thread: scan_alone(parts[thread]), len(parts)))
        return torch.from_numpy(updated), finite

    block, scores = _block_for(examples.x, weight)
    shares = 1 if examples.x.is_sparse_csr else block * weight.size // MIN_BLOCK_WORK_PER_THREAD
    board = cpu_team.new_board(max(1, min(threads, shares, units // TILE_UNITS)))

    def play(share: int) -> bool:
        if share:
            cpu_team.help_score(x, places, block, weight, bias, scores, board, share)
            return True
        try:
            return scan(slice(0, units), block, scores, board)
        finally:
            cpu_team.dismiss(board)

    finite = all(_in_threads(play, len(board)))
    return torch.from_numpy(updated), finite


def scores(x: Tensor, order: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The scores of rows `x[order]`, with the same bits as training sees."""
    arrays, places = _as_arrays(x), order.numpy()
    w = _laid_out_for(x, len(places), weight.numpy())
    b = np.zeros(len(w), w.dtype) if bias is None else bias.numpy()
    out = np.empty((len(places), len(w)), w.dtype)
    parts = _split(len(places), _thread_count(x, len(places), max(4, len(w))))

    def score(thread: int) -> None:
        part = parts[thread]
        cpu_scan.score_all(arrays, places[part], w, b, *_block_for(x, w), out[part])

    _in_threads(score, len(parts))
    return torch.from_numpy(out)


def _as_arrays(x: Tensor) -> Any:
    if x.is_sparse_csr:
        return x.crow_indices().numpy(), x.col_indices().numpy(), x.values().numpy()
    return (x.view(_HALF_CARRIERS[x.dtype]) if x.dtype in _HALF_CARRIERS else x).numpy()


def _entries(x: Tensor, rows: int) -> int:
    return rows * len(x.values()) // x.shape[0] if x.is_sparse_csr else rows * x.shape[1]


def _laid_out_for(x: Tensor, rows: int, weight: np.ndarray) -> np.ndarray:
    """Sparse rows want each feature's weights side by side, if they are enough to pay for it."""
    if x.is_sparse_csr and _entries(x, rows) > x.shape[1]:
        return np.asfortranarray(weight)
    return weight


def _block_for(x: Tensor, weight: np.ndarray) -> tuple[int, np.ndarray]:
    """The rows in a block, and room for their scores.

    A longer block reads the weights less often, but has more rows to score again after a mistake.
    """
    units = len(weight)
    block = 1 if x.is_sparse_csr else TILE_ROWS * min(4, 1 + units // 32)
    return block, np.empty((block + TILE_ROWS, units), weight.dtype)


def _thread_count(x: Tensor, rows: int, units: int) -> int:
    work = _entries(x, rows) * units * (8 if x.is_sparse_csr else 1)
    return max(1, min(torch.get_num_threads(), work // MIN_WORK_PER_THREAD))


def _split(count: int, parts: int) -> list[slice]:
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def _in_threads(work: Callable[[int], T], count: int) -> list[T]:
    """[work(0), work(1), ...], with work(0) on the calling thread."""
    if count == 1:
        return [work(0)]
    others = [_pool(os.getpid()).submit(work, index) for index in range(1, count)]
    try:
        first = work(0)
    finally:
        wait(others)  # Even on Ctrl-C: nothing may write once the caller has undone the step.
    return [first, *(other.result() for other in others)]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork.

    Numba's own `parallel=True` would reset torch's thread count and break forked loader workers.
    """
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="perceptron")
