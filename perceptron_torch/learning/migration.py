"""Learners for what format version 1 stored. They go on as it did: on the rows as given."""

import math
from dataclasses import replace
from typing import Any

import torch

from perceptron_torch.kernels import Weights
from perceptron_torch.layers import MultiLayerPerceptron
from perceptron_torch.learning.descent import SGDLearner
from perceptron_torch.learning.learner import Learner
from perceptron_torch.learning.margins import Lengths, automatic_margin
from perceptron_torch.learning.rule import RuleLearner
from perceptron_torch.learning.stopping import Stopping


def restore_rule(learner: RuleLearner, weights: Weights, margin: float | None) -> None:
    """`margin` is the number that training used, if it had got that far."""
    learner.start_from([torch.zeros_like(tensor) for tensor in weights.last()])
    learner.weights, learner.rows_learned = weights, max(1, weights.seen)
    profile = learner.profile
    profile.standardizes, profile.measures_rows = False, learner.settings.margin == "auto"
    if profile.measures_rows and margin is not None:
        # The length of row for which today's formula gives that margin.
        profile.is_surveyed, profile.rows = True, max(1, weights.seen)
        per_length = learner.lr * automatic_margin(1.0, weights.weight.shape[1], profile.rows)
        profile.lengths = Lengths(typical=margin / per_length, longest=math.inf)


def restore_sgd(learner: SGDLearner) -> None:
    layer, learner.rows_learned = learner.network, 1
    learner.profile = replace(learner.profile, standardizes=False, measures_rows=False)
    boost = math.sqrt(max(1, layer.out_features / 10))  # Version 1's automatic rates.
    if isinstance(layer, MultiLayerPerceptron):
        learner.fixed_lr = min(0.45, 0.22 * boost)
    else:
        learner.fixed_lr = min(0.1, 1.5 / math.sqrt(layer.in_features)) * boost


def restore_stopping(learner: Learner, saved: dict[str, Any]) -> None:
    learner.stopping = Stopping(epochs=saved["epochs"], reason=saved["reason"])
    learner.pocket, learner.pocket_errors = saved["pocket"], saved["pocket_errors"]
    # The default rule is now judged by another measure, which has no earlier value.
    if not (isinstance(learner, RuleLearner) and learner.is_automatic):
        learner.stopping.lowest = saved["lowest"]
        learner.stopping.stale_epochs = saved["stale_epochs"]
