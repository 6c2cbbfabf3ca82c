"""`backend="triton"`: three kernels for each block of rows, and no wait for the device.

For a block: score the rows, scan them in order (`scans`), then add all their steps to the
weights at once. That is the row-by-row rule's sequence of updates.
"""

from dataclasses import replace
from typing import Any, TypedDict

import torch
import triton
from torch import Tensor

from perceptron_torch.inputs.batch import Batch
from perceptron_torch.inputs.targets import TargetKind
from perceptron_torch.kernels.contract import Outcome, Rule, Weights
from perceptron_torch.kernels.fixed_point import backend as fixed_point
from perceptron_torch.kernels.reference import lead_of
from perceptron_torch.kernels.triton import products, scans

STANDARDIZES = False
BLOCK = 512
WORKSPACE_BYTES = 48 << 20  # For each of the scores, the steps and the Gram matrices.
MAX_SEARCH_TILE = 2048

_ROW_TILE, _FEATURE_TILE = 32, 32  # Larger tiles spill registers.

apply = fixed_point.apply  # Scoring is one matrix product, which needs no kernel of ours.


class _Rows(TypedDict):
    """The arguments by which a kernel finds the rows `x[order[start : start + count]]`."""

    x: Tensor
    row_stride: int
    column_stride: int
    order: Tensor
    start: int
    count: int


def reads_in_place(x: Tensor, weight: Tensor) -> bool:
    readable = [torch.float64]
    if weight.dtype == torch.float32:  # Triton cannot compile a float64 product of narrower rows.
        readable += [torch.float32, torch.float16, torch.bfloat16]
    return x.device == weight.device and x.dtype in readable


def run(batch: Batch, weights: Weights, rule: Rule) -> Outcome:
    job = _Job(batch, weights, rule)
    with torch.cuda.device_of(weights.weight):
        for start in range(0, len(batch), job.block):
            if start % job.gram_rows == 0:
                job.fill_gram(start)
            job.score(start)
            job.scan(start)
            job.note_leads(start)
            job.take_steps(start)
    return Outcome(job.updated.view(torch.bool), job.leads, job.failed == 0)


class _Job:
    """The workspace of one run, and a method for each launch."""

    def __init__(self, batch: Batch, weights: Weights, rule: Rule) -> None:
        self.batch, self.weights, self.rule = batch, weights, rule
        self.joint = rule.is_joint_for(batch)
        weight = weights.weight
        self.units, self.features = weight.shape
        self.unit_tile = 16 if self.units <= 128 else 32

        # A block's length must be a power of two.
        room = WORKSPACE_BYTES // weight.element_size()
        rows_that_fit = triton.next_power_of_2(room // self.units + 1) // 2
        self.block = block = max(_ROW_TILE, min(BLOCK, rows_that_fit))
        # Gram matrices do not depend on the weights, so one launch makes those of many blocks.
        self.gram_rows = block * min(max(1, room // block**2), triton.cdiv(len(batch), block))

        self.gram = weight.new_empty(self.gram_rows, block)
        self.scores = weight.new_empty(block, self.units)
        self.steps = weight.new_empty(block) if self.joint else torch.empty_like(self.scores)
        self.towards = weight.new_empty(block, dtype=torch.int32) if self.joint else None
        self.away = weight.new_empty(block, dtype=torch.int32) if self.joint else None
        self.updated = weight.new_zeros(len(batch), dtype=torch.int8)
        self.leads = weight.new_empty(len(batch))
        self.failed = weight.new_zeros((), dtype=torch.int32)
        # These are tensors because Triton would round a Python float to float32.
        self.full_step = weight.new_full((), 2 * float(rule.lr))
        self.margin = weight.new_full((), float(rule.margin or 0))

    def fill_gram(self, start: int) -> None:
        ahead, tile = self._rows(start, self.gram_rows), min(self.block, 2 * _ROW_TILE)
        grid = self.block // tile, self.block // tile, triton.cdiv(ahead["count"], self.block)
        products.gram_rows[grid](
            gram=self.gram,
            **ahead,
            HAS_BIAS=self.weights.bias is not None,
            FEATURES=self.features,
            BLOCK=self.block,
            ROW_TILE=tile,
        )

    def score(self, start: int) -> None:
        block = self._rows(start, self.block)
        grid = triton.cdiv(block["count"], _ROW_TILE), triton.cdiv(self.units, self.unit_tile)
        products.score_rows[grid](
            scores=self.scores,
            **block,
            weight=self.weights.weight,
            bias=self.weights.bias,
            UNITS=self.units,
            FEATURES=self.features,
            ROW_TILE=_ROW_TILE,
            UNIT_TILE=self.unit_tile,
        )
        if self.rule.noise:
            visit, count = self.weights.seen + start, block["count"]
            self.scores[:count] += self.rule.noise_for(self.batch, visit, count, self.scores.T)

    def note_leads(self, start: int) -> None:
        """The scans leave each row's scores as they were when it was judged."""
        visits = self.batch.part(slice(start, start + self.block))
        signs = replace(visits, targets=visits.targets[visits.order]).signs(self.units)
        self.leads[start:][: self.block] = lead_of(self.scores[: len(visits)], signs, self.joint)

    def scan(self, start: int) -> None:
        shared: dict[str, Any] = {
            "scores": self.scores,
            "gram": self.gram,
            "gram_start": start % self.gram_rows,
            "order": self.batch.order,
            "start": start,
            "count": min(self.block, len(self.batch) - start),
            "targets": self.batch.targets,
            "row_weights": self.batch.row_weights,
            "full_step": self.full_step,
            "margin": self.margin,
            "updated": self.updated,
            "failed": self.failed,
            "steps": self.steps,
            "HAS_MARGIN": self.rule.margin is not None,
            "UNITS": self.units,
            "BLOCK": self.block,
        }
        if self.joint:
            tile = min(MAX_SEARCH_TILE, triton.next_power_of_2(self.units))
            scans.scan_joint[(1,)](
                **shared, towards=self.towards, away=self.away, UNIT_TILE=tile, num_warps=8
            )
        else:
            has_signs = self.batch.kind is TargetKind.SIGNS
            # A single warp can sum without shared memory.
            scans.scan_independent[(self.units,)](**shared, HAS_SIGNS=has_signs, num_warps=1)

    def take_steps(self, start: int) -> None:
        grid = triton.cdiv(self.features, _FEATURE_TILE), triton.cdiv(self.units, self.unit_tile)
        products.apply_steps[grid](
            steps=self.steps,
            towards=self.towards,
            away=self.away,
            **self._rows(start, self.block),
            seen=self.weights.seen,
            weight=self.weights.weight,
            bias=self.weights.bias,
            weight_lag=self.weights.weight_lag,
            bias_lag=self.weights.bias_lag,
            UNITS=self.units,
            FEATURES=self.features,
            BLOCK=self.block,
            UNIT_TILE=self.unit_tile,
            FEATURE_TILE=_FEATURE_TILE,
        )

    def _rows(self, start: int, most: int) -> _Rows:
        x, order = self.batch.x, self.batch.order
        assert order is not None
        return _Rows(
            x=x,
            row_stride=x.stride(0),
            column_stride=x.stride(1),
            order=order,
            start=start,
            count=min(most, len(order) - start),
        )
