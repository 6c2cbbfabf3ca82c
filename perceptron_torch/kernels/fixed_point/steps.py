"""What the rule does about every row of a block at once, given their scores.

Scores and steps are (units, rows). The step at [k, i] adds that multiple of row i to unit k.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from perceptron_torch.inputs.batch import Batch
from perceptron_torch.kernels.contract import Rule, needs_update

# Up to here the joint rule's steps are stored in full. Summing them entry by entry takes one
# thread for each unit and column, which for few units would leave most of a GPU idle.
FEW_UNITS = 128


class Steps(Protocol):
    def __matmul__(self, matrix: Tensor, /) -> Tensor:
        """(units, rows) @ (rows, columns)."""


@dataclass(frozen=True)
class Decisions:
    steps: Steps
    wrong: Tensor  # Whether to update: (units, rows), or (1, rows) for the joint rule.
    leads: Tensor  # Of the same shape.
    rivals: Tensor | None = None  # (1, rows): the joint rule's best wrong unit.

    def differ_from(self, other: "Decisions") -> Tensor:
        """For each row, whether its steps are not the same in both."""
        differ = self.wrong != other.wrong
        if self.rivals is not None:
            differ |= self.wrong & (self.rivals != other.rivals)
        return differ.any(dim=0)


class IndependentJudge:
    """Each unit that is wrong about a row moves by the row's sign for that unit."""

    def __init__(self, block: Batch, rule: Rule, units: int, step_sizes: Tensor) -> None:
        self.margin = rule.margin
        self.signs = block.signs(units).T.contiguous()
        self.is_positive = self.signs > 0
        self.full_steps = self.signs * step_sizes

    def decide(self, scores: Tensor) -> Decisions:
        leads = self.signs * scores
        wrong = _falls_short(leads, self.margin, loses_tie=self.is_positive)
        return Decisions(self.full_steps * wrong, wrong, leads)


class JointJudge:
    """On a mistake the true unit moves towards the row, and the best wrong unit away from it."""

    def __init__(self, block: Batch, rule: Rule, units: int, step_sizes: Tensor) -> None:
        self.margin = rule.margin
        self.labels = block.targets.long()[None]
        self.units = torch.arange(units, device=step_sizes.device)
        self.unit_column = self.units[:, None]
        self.is_true = self.unit_column == self.labels
        self.towards, self.away = self.is_true * step_sizes, -step_sizes
        self.towards_and_away = torch.stack([step_sizes, self.away])

    def decide(self, scores: Tensor) -> Decisions:
        best_wrong, rivals = scores.masked_fill(self.is_true, -torch.inf).max(dim=0, keepdim=True)
        lead = scores.gather(0, self.labels) - best_wrong
        loses_tie = rivals < self.labels if self.margin is None else True
        wrong = _falls_short(lead, self.margin, loses_tie)
        steps: Steps
        if len(self.units) <= FEW_UNITS:
            steps = torch.where(self.unit_column == rivals, self.away, self.towards).mul_(wrong)
        else:
            moved = torch.cat([self.labels, rivals])
            steps = TwoStepsARow(moved, self.towards_and_away * wrong, self.units)
        return Decisions(steps, wrong, lead, rivals)


class TwoStepsARow:
    """Steps in which row i moves only the two units `moved[:, i]`, by `sizes[:, i]`.

    The entries are sorted by unit, and `embedding_bag` sums each unit's in turn. `index_add_`
    would be shorter, but on a GPU it adds in an order that changes from run to run.
    """

    def __init__(self, moved: Tensor, sizes: Tensor, units: Tensor) -> None:
        sorted_units, entries = moved.flatten().sort(stable=True)
        self.starts = torch.searchsorted(sorted_units, units)
        self.rows = entries % moved.shape[1]
        self.sizes = sizes.flatten().index_select(0, entries)

    def __matmul__(self, matrix: Tensor, /) -> Tensor:
        return embedding_bag(
            self.rows, matrix, self.starts, mode="sum", per_sample_weights=self.sizes
        )


def _falls_short(lead: Any, margin: float | None, loses_tie: Any) -> Any:
    """`needs_update`, on tensors. With a margin every tie updates, which saves operations."""
    return needs_update(lead, 0.0, loses_tie, False) if margin is None else lead <= margin
