"""The CPU back end: hands tensors to the compiled loops, on torch's number of threads."""

from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels import noise
from perceptron_torch.kernels.contract import WEIGHT_DTYPES, Outcome, Rule, Weights
from perceptron_torch.kernels.cpu import scan, team
from perceptron_torch.kernels.cpu.dense import TILE_ROWS, TILE_UNITS, Standardized
from perceptron_torch.kernels.cpu.sparse import Csr
from perceptron_torch.kernels.cpu.vectors import CONVERTS_FLOAT16, VECTOR_BYTES
from perceptron_torch.kernels.standardizer import Standardizer
from perceptron_torch.kernels.threads import available, in_threads, split

# In multiply-adds: what a thread must be given before waking it pays, for a call and a block.
MIN_WORK_PER_THREAD = 10_000_000
MIN_BLOCK_WORK_PER_THREAD = 80_000

_CACHED_WEIGHT_BYTES = 12 << 20

_HALF_CARRIERS = {torch.bfloat16: torch.int16}
if CONVERTS_FLOAT16:
    _HALF_CARRIERS[torch.float16] = torch.uint16


def reads_in_place(x: Tensor, weight: Tensor) -> bool:
    """Whether it takes these rows as they are. Others reach it converted, a slab at a time."""
    if not x.is_cpu:
        return False
    if x.is_sparse_csr:
        packed = x.values().is_contiguous() and x.col_indices().is_contiguous()
        return packed and x.dtype == weight.dtype
    return x.dtype in (*WEIGHT_DTYPES, *_HALF_CARRIERS, torch.uint8) and x.stride(1) == 1


def run(batch: Batch, weights: Weights, rule: Rule) -> Outcome:
    assert batch.order is not None
    x, places, weight = as_arrays(batch.x), batch.order.numpy(), weights.weight.numpy()
    units, real = len(weight), weight.dtype.type

    def array_or_zeros(tensor: Tensor | None, *shape: int) -> np.ndarray:
        return np.zeros(shape, real) if tensor is None else tensor.numpy()

    bias, bias_lag = array_or_zeros(weights.bias, units), array_or_zeros(weights.bias_lag, units)
    weight_lag = array_or_zeros(weights.weight_lag, 0, 0)
    row_weights, has_signs = array_or_zeros(batch.row_weights, 0), batch.has_signs
    labels = np.empty(0, np.int32) if has_signs else batch.targets.numpy()
    signs = batch.targets.numpy() if has_signs else np.empty((0, 0), np.int8)
    joint = rule.is_joint_for(batch)
    draws = noise.table(joint, units, weights.weight.dtype, weights.weight.device).numpy()

    def job_for(part: slice, shares: int = 1) -> scan.Job:
        own = _laid_out_for(batch.x, len(places), weight[part])
        block, scores = _block_for(batch.x, own)
        shares = max(1, min(shares, block * own.size // MIN_BLOCK_WORK_PER_THREAD))
        return scan.Job(
            x=_standardized(x, rule.standardizer, block),
            order=places,
            labels=labels,
            signs=signs,
            row_weights=row_weights,
            weight=own,
            bias=bias[part],
            weight_lag=weight_lag[part],
            bias_lag=bias_lag[part],
            updated=np.zeros(len(places), np.bool_),
            leads=np.empty(len(places), np.float32),  # Precise enough to tell settled rows.
            scores=scores,
            board=team.new_board(shares),
            block=block,
            first_unit=part.start,
            seen=weights.seen,
            full_step=real(2 * rule.lr),
            margin=real(rule.margin or 0),
            noise=real(rule.noise),
            draws=draws[part.start :],
            first_draw=noise.first_entry(rule.seed, weights.seen, units),
            all_units=units,
            has_margin=rule.margin is not None,
            has_bias=weights.bias is not None,
            joint=joint,
        )

    def run_job(job: scan.Job) -> bool:
        try:
            finite = (scan.scan_one_unit if units == 1 else scan.scan_units)(job)
        finally:
            team.dismiss(job.board)
        if not np.may_share_memory(job.weight, weight):
            weight[job.first_unit :][: len(job.weight)] = job.weight
        return finite

    # A thread with less than a tile of units would read every row for next to nothing.
    threads = max(1, min(units // TILE_UNITS, thread_count(batch.x, len(places), units)))
    if not joint:  # Units that learn alone can be split among threads outright.
        jobs = [job_for(part) for part in split(units, threads)]
        finite = all(in_threads(lambda thread: run_job(jobs[thread]), threads))
        updated = reduce(np.logical_or, (job.updated for job in jobs))
        leads = reduce(np.minimum, (job.leads for job in jobs))
        return Outcome(torch.from_numpy(updated), torch.from_numpy(leads), finite)

    job = job_for(slice(0, units), 1 if batch.x.is_sparse_csr else threads)

    def play(share: int) -> Any:
        if share == 0:
            return run_job(job)
        # Standardising a row again is quicker than fetching it from another core's cache.
        own = _standardized(x, rule.standardizer, job.block)
        return team.help_score(own, places, job.block, weight, bias, job.scores, job.board, share)

    finite = in_threads(play, len(job.board))[0]
    return Outcome(torch.from_numpy(job.updated), torch.from_numpy(job.leads), finite)


def apply(x: Tensor, weight: Tensor, bias: Tensor | None, classify: bool) -> tuple[Tensor, bool]:
    """The rows' scores, or their class indices; and whether the scores were finite."""
    arrays, places = as_arrays(x), np.arange(x.shape[0])
    w = _laid_out_for(x, len(places), weight.numpy())
    b = np.zeros(len(w), w.dtype) if bias is None else bias.numpy()
    kept = np.empty((0 if classify else len(places), len(w)), w.dtype)
    picks = np.empty(len(places) if classify else 0, np.int64)
    parts = split(len(places), thread_count(x, len(places), max(4, len(w))))

    def score(thread: int) -> bool:
        part, room = parts[thread], _block_for(x, w)
        return scan.score_all(arrays, places[part], w, b, *room, kept[part], picks[part])

    finite = all(in_threads(score, len(parts)))
    return torch.from_numpy(picks if classify else kept), finite


def as_arrays(x: Tensor) -> Any:
    if x.is_sparse_csr:
        return Csr(x.crow_indices().numpy(), x.col_indices().numpy(), x.values().numpy())
    return (x.view(_HALF_CARRIERS[x.dtype]) if x.dtype in _HALF_CARRIERS else x).numpy()


def _standardized(x: Any, standardizer: Standardizer | None, block: int) -> Any:
    """The ring has room for a block, with lines that are whole cache lines."""
    if standardizer is None:
        return x
    center, scale = standardizer.center.numpy(), standardizer.scale.numpy()
    ring = standardizer.scale.new_zeros(block, -(-len(scale) // 16) * 16).numpy()
    return Standardized(x, ring, center, scale, scale.dtype.type(standardizer.limit))


def _entries(x: Tensor, count: int) -> int:
    return count * len(x.values()) // x.shape[0] if x.is_sparse_csr else count * x.shape[1]


def _laid_out_for(x: Tensor, count: int, weight: np.ndarray) -> np.ndarray:
    """Sparse rows want each feature's weights side by side, if they are enough to pay for it."""
    is_so_already = weight.strides[0] < weight.strides[1]
    if x.is_sparse_csr and (is_so_already or _entries(x, count) > x.shape[1]):
        return np.asfortranarray(weight)
    return weight


def _block_for(x: Tensor, weight: np.ndarray) -> tuple[int, np.ndarray]:
    """The rows in a block, and room for their scores.

    A longer block reads the weights less often, but has more rows to score again after a mistake.
    """
    units = len(weight)
    tiles = 1 if units < 32 else 2 if weight.nbytes < _CACHED_WEIGHT_BYTES else 8
    block = 1 if x.is_sparse_csr else tiles * TILE_ROWS
    return block, np.empty((block + TILE_ROWS, units + VECTOR_BYTES // 4), weight.dtype)


def thread_count(x: Tensor, count: int, units: int) -> int:
    work = _entries(x, count) * units * (8 if x.is_sparse_csr else 1)
    return max(1, min(available(), work // MIN_WORK_PER_THREAD))
