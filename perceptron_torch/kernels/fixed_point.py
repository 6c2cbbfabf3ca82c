"""`backend="torch"`: the row-by-row rule as matrix products over a block of rows, on any device.

Moving a unit by c·x[i] adds c·(x[i]·x[j] + 1) to its score of row j. So if S holds a block's
scores under the weights at its start, and G holds those products for i < j and 0 elsewhere, the
rule's steps C satisfy

    C = decide(S + C G).

A round evaluates the right side from the last round's C. A row depends only on earlier rows, so
once a round changes nothing before some row, every step up to that row's is the rule's own.
Those rows have settled, and the next block starts after them.

Scores and steps are (units, rows). The step at [k, i] adds that multiple of row i to unit k.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from perceptron_torch.inputs import rows
from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels.contract import Outcome, Rule, Weights, needs_update
from perceptron_torch.kernels.precision import full_precision

GRAM_BYTES = 64 << 20  # For G, which makes a block of 4,096 rows in float32.
MATRIX_BYTES = 16 << 20  # For each of a block's other matrices; about a dozen are alive at once.
ROUNDS_PER_CHECK = 4  # Asking which rows have settled makes the host wait for the device.
CHECKS_PER_BLOCK = 8
# Up to here the joint rule's steps are stored in full. Summing them entry by entry takes one
# thread for each unit and column, which for few units would leave most of a GPU idle.
FEW_UNITS = 128


class _Decisions(NamedTuple):
    """What the rule does about every row of a block at once."""

    steps_times: Callable[[Tensor], Tensor]  # The steps @ a matrix (rows, columns).
    wrong: Tensor  # Whether to update: (units, rows), or (1, rows) for the joint rule.
    leads: Tensor  # Of the same shape.
    rivals: Tensor | None = None  # (1, rows): the joint rule's best wrong unit.

    def differ_from(self, other: "_Decisions") -> Tensor:
        """For each row, whether its steps are not the same in both."""
        differ = self.wrong != other.wrong
        if self.rivals is not None:
            differ |= self.wrong & (self.rivals != other.rivals)
        return differ.any(dim=0)


_Decide = Callable[[Tensor], _Decisions]  # From the scores.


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
            visit = weights.seen + start
            settled, scores, decisions = _settle(block, weights, rule, visit, wanted)
            _take_steps(decisions, block.x, settled, weights, visit)

            wrong = decisions.wrong.any(dim=0)
            if block.row_weights is not None:
                wrong &= block.row_weights != 0
            updated[start : start + settled] = wrong[:settled]
            leads[start : start + settled] = decisions.leads.amin(dim=0)[:settled]
            finite &= scores[:, :settled].isfinite().all()
            start += settled
            # Rows far beyond the settled ones are wasted work.
            size = min(2 << (settled - 1).bit_length(), longest)
    return Outcome(updated, leads, finite)


def _settle(
    block: Batch, weights: Weights, rule: Rule, visit: int, wanted: int
) -> tuple[int, Tensor, _Decisions]:
    """Run rounds until the block's first `wanted` rows have settled, or its rounds are spent.

    Returns how many rows have, and the last round's scores and decisions.
    """
    x, count = block.x, len(block)
    step_sizes = x.new_full((count,), 2 * float(rule.lr))
    if block.row_weights is not None:
        step_sizes *= block.row_weights
    decider = _joint_decider if rule.is_joint_for(block) else _independent_decider
    decide = decider(block, rule.margin, len(weights.weight), step_sizes)

    first_scores = weights.weight @ x.T
    if weights.bias is not None:
        first_scores += weights.bias[:, None]
    if rule.noise:
        first_scores += rule.noise_for(block, visit, count, weights.weight).T
    gram = (x @ x.T).add_(0 if weights.bias is None else 1).triu_(diagonal=1)
    places = torch.arange(count, device=x.device).clamp_(max=wanted - 1)

    decisions = decide(first_scores)
    for _ in range(CHECKS_PER_BLOCK):
        for _ in range(ROUNDS_PER_CHECK):
            scores = decisions.steps_times(gram).add_(first_scores)
            before, decisions = decisions, decide(scores)
        # The first row that changed is final too, so even NaN scores cannot stop the progress.
        settled = 1 + int(torch.where(decisions.differ_from(before), places, wanted - 1).min())
        if settled == wanted:
            break
    return settled, scores, decisions


def _take_steps(
    decisions: _Decisions, x: Tensor, settled: int, weights: Weights, seen: int
) -> None:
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
            weight[:, columns].add_(decisions.steps_times(factors * x[:, columns]))
        if bias is not None:
            bias += decisions.steps_times(factors)[:, 0]


def _independent_decider(block: Batch, margin: float | None, units: int, sizes: Tensor) -> _Decide:
    """Each unit that is wrong about a row moves by the row's sign for that unit."""
    signs = block.signs(units).T.contiguous()
    is_positive, full_steps = signs > 0, signs * sizes

    def decide(scores: Tensor) -> _Decisions:
        leads = signs * scores
        wrong = _falls_short(leads, margin, loses_tie=is_positive)
        return _Decisions((full_steps * wrong).matmul, wrong, leads)

    return decide


def _joint_decider(block: Batch, margin: float | None, units: int, sizes: Tensor) -> _Decide:
    """On a mistake the true unit moves towards the row, and the best wrong unit away from it."""
    labels, numbers = block.targets.long()[None], torch.arange(units, device=sizes.device)
    unit_column, away = numbers[:, None], -sizes
    is_true = unit_column == labels
    towards, towards_and_away = is_true * sizes, torch.stack([sizes, away])

    def decide(scores: Tensor) -> _Decisions:
        best_wrong, rivals = scores.masked_fill(is_true, -torch.inf).max(dim=0, keepdim=True)
        lead = scores.gather(0, labels) - best_wrong
        wrong = _falls_short(lead, margin, loses_tie=margin is not None or rivals < labels)
        if units <= FEW_UNITS:
            steps = torch.where(unit_column == rivals, away, towards).mul_(wrong)
            return _Decisions(steps.matmul, wrong, lead, rivals)
        product = _two_steps_a_row(torch.cat([labels, rivals]), towards_and_away * wrong, numbers)
        return _Decisions(product, wrong, lead, rivals)

    return decide


def _two_steps_a_row(moved: Tensor, sizes: Tensor, units: Tensor) -> Callable[[Tensor], Tensor]:
    """`steps_times` where row i moves only the two units `moved[:, i]`, by `sizes[:, i]`.

    The entries are sorted by unit, and `embedding_bag` sums each unit's in turn. `index_add_`
    would be shorter, but on a GPU it adds in an order that changes from run to run.
    """
    sorted_units, entries = moved.flatten().sort(stable=True)
    owners, starts = entries % moved.shape[1], torch.searchsorted(sorted_units, units)
    sizes = sizes.flatten().index_select(0, entries)
    return partial(embedding_bag, owners, offsets=starts, mode="sum", per_sample_weights=sizes)


def _falls_short(lead: Any, margin: float | None, loses_tie: Any) -> Any:
    """`needs_update`, on tensors. With a margin every tie updates, which saves operations."""
    return needs_update(lead, 0.0, loses_tie, False) if margin is None else lead <= margin
