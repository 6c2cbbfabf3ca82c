"""The row-by-row rule as matrix products over a block of rows.

Moving a unit by c·x[i] adds c·(x[i]·x[j] + 1) to its score of row j. So if S holds a block's
scores under the weights at its start, and G holds those products for i < j and 0 elsewhere, the
rule's steps C satisfy

    C = decide(S + C G).

A round evaluates the right side from the last round's C. A row depends only on earlier rows, so
once a round changes nothing before some row, every step up to that row's is the rule's own.
Those rows have settled, and the next block starts after them.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels.contract import Outcome, Rule, Weights
from perceptron_torch.kernels.fixed_point.steps import (
    Decisions,
    IndependentJudge,
    JointJudge,
    Steps,
)
from perceptron_torch.kernels.precision import full_precision

GRAM_BYTES = 64 << 20  # For G, which makes a block of 4,096 rows in float32.
MATRIX_BYTES = 16 << 20  # For each of a block's other matrices; about a dozen are alive at once.
ROUNDS_PER_CHECK = 4  # Asking which rows have settled makes the host wait for the device.
CHECKS_PER_BLOCK = 8


@dataclass(frozen=True)
class _Block:
    settled: int  # How many of the block's first rows are final.
    scores: Tensor
    decisions: Decisions


def run(batch: Batch, weights: Weights, rule: Rule) -> Outcome:
    weight = weights.weight
    updated = weight.new_zeros(len(batch), dtype=torch.bool)
    leads, finite = weight.new_zeros(len(batch)), weight.new_ones((), dtype=torch.bool)
    # A longer block settles at least as many rows in a round, so starting long wastes no round.
    rows_that_fit = max(1, MATRIX_BYTES // (max(weight.shape) * weight.element_size()))
    size = longest = min(rows_that_fit, math.isqrt(GRAM_BYTES // weight.element_size()))
    start = 0
    with full_precision(weight.device):
        while start < len(batch):
            # Sizes are powers of two, since MPS compiles anew for each. The last row pads them.
            wanted = min(size, len(batch) - start)
            size = min(size, 1 << (wanted - 1).bit_length())
            places = torch.arange(start, start + size, device=batch.x.device)
            block = batch.dense(places.clamp_(max=len(batch) - 1), weight)
            outcome = _settle(block, weights, rule, weights.seen + start, wanted)
            settled = outcome.settled
            _take_steps(outcome.decisions.steps, block.x, settled, weights, weights.seen + start)

            wrong = outcome.decisions.wrong.any(dim=0)
            if block.row_weights is not None:
                wrong &= block.row_weights != 0
            updated[start : start + settled] = wrong[:settled]
            leads[start : start + settled] = outcome.decisions.leads.amin(dim=0)[:settled]
            finite &= outcome.scores[:, :settled].isfinite().all()
            start += settled
            # Rows far beyond the settled ones are wasted work.
            size = min(2 << (settled - 1).bit_length(), longest)
    return Outcome(updated, leads, finite)


def _settle(block: Batch, weights: Weights, rule: Rule, visit: int, wanted: int) -> _Block:
    """Run rounds until the block's first `wanted` rows have settled, or its rounds are spent."""
    x, count = block.x, len(block)
    step_sizes = x.new_full((count,), 2 * float(rule.lr))
    if block.row_weights is not None:
        step_sizes *= block.row_weights
    judge_type = JointJudge if rule.is_joint_for(block) else IndependentJudge
    judge = judge_type(block, rule, len(weights.weight), step_sizes)

    first_scores = weights.weight @ x.T
    if weights.bias is not None:
        first_scores += weights.bias[:, None]
    if rule.noise:
        first_scores += rule.noise_for(block, visit, count, weights.weight).T
    gram = (x @ x.T).add_(0 if weights.bias is None else 1).triu_(diagonal=1)
    places = torch.arange(count, device=x.device).clamp_(max=wanted - 1)

    decisions = judge.decide(first_scores)
    for _ in range(CHECKS_PER_BLOCK):
        for _ in range(ROUNDS_PER_CHECK):
            scores = (decisions.steps @ gram).add_(first_scores)
            before, decisions = decisions, judge.decide(scores)
        # The first row that changed is final too, so even NaN scores cannot stop the progress.
        settled = 1 + int(torch.where(decisions.differ_from(before), places, wanted - 1).min())
        if settled == wanted:
            break
    return _Block(settled, scores, decisions)


def _take_steps(steps: Steps, x: Tensor, settled: int, weights: Weights, seen: int) -> None:
    """Add the settled rows' steps to the weights, and to the lags that `Weights` explains."""
    places = torch.arange(len(x), device=x.device)[:, None]
    is_settled = places < settled
    for weight, bias, factors in [
        (weights.weight, weights.bias, is_settled),
        (weights.weight_lag, weights.bias_lag, is_settled * (seen + places)),
    ]:
        if weight is None:
            continue
        factors = factors.to(x.dtype)
        for columns in rows.slabs(x.shape[1], len(weight) * x.element_size(), MATRIX_BYTES):
            weight[:, columns].add_(steps @ (factors * x[:, columns]))
        if bias is not None:
            bias += (steps @ factors)[:, 0]
