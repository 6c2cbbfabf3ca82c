"""The rule in plain torch, a row at a time, on any device. Every fast path is tested against it."""

import torch
from torch import Tensor

from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels.contract import Outcome, Rule, Weights


def independent_errors(scores: Tensor, signs: Tensor, margin: float | None) -> Tensor:
    """y - ŷ for each unit: 0 where it is right, ±2 where it is wrong."""
    if margin is None:
        return signs - torch.where(scores > 0, 1, -1)
    return 2 * signs * (signs * scores <= margin)


def joint_errors(scores: Tensor, signs: Tensor, margin: float | None) -> Tensor:
    """On a mistake, +2 for the true class's unit and -2 for the best wrong one."""
    units = torch.arange(len(scores), device=scores.device)
    is_true = signs > 0
    wrong_scores = scores.masked_fill(is_true, -torch.inf)
    is_rival = units == wrong_scores.argmax()
    if margin is None:
        mistake = scores.argmax() != signs.argmax()
    else:
        mistake = lead_of(scores, signs, is_joint=True) <= margin
    return 2 * mistake * (is_true.int() - is_rival.int())


def lead_of(scores: Tensor, signs: Tensor, is_joint: bool) -> Tensor:
    """How far the right answer is ahead. The last dimension of both is the units."""
    if not is_joint:
        return (signs * scores).amin(dim=-1)
    is_true = signs > 0
    return (scores * is_true).sum(dim=-1) - scores.masked_fill(is_true, -torch.inf).amax(dim=-1)


def run(batch: Batch, weights: Weights, rule: Rule) -> Outcome:
    weight, bias = weights.weight, weights.bias
    is_joint = rule.is_joint_for(batch)
    errors_of = joint_errors if is_joint else independent_errors
    leads = weight.new_zeros(len(batch))
    updated = torch.zeros(len(batch), dtype=torch.bool, device=weight.device)
    finite = torch.ones((), dtype=torch.bool, device=weight.device)

    for place in range(len(batch)):
        row = batch.dense(slice(place, place + 1), weight)
        x, signs = row.x[0], row.signs(len(weight))[0]

        # Not a matrix product, which TF32 or autocast would round.
        scores = (weight * x).sum(dim=1)
        if bias is not None:
            scores += bias
        if rule.noise:
            scores += rule.noise_for(batch, weights.seen + place, 1, weight)[0]
        errors = errors_of(scores, signs, rule.margin).to(weight.dtype)
        if row.row_weights is not None:
            errors *= row.row_weights[0]

        steps = rule.lr * errors
        weight += steps[:, None] * x
        if bias is not None:
            bias += steps

        late_steps = (weights.seen + place) * steps  # For averaging: see `Weights`.
        if weights.weight_lag is not None:
            weights.weight_lag += late_steps[:, None] * x
        if weights.bias_lag is not None:
            weights.bias_lag += late_steps

        updated[place], leads[place] = errors.any(), lead_of(scores, signs, is_joint)
        finite &= scores.isfinite().all()
    return Outcome(updated, leads, finite)
