"""Run the rule over these rows in this order, on whichever back end suits the weights."""

from perceptron_torch.kernels.contract import Outcome, Rule, Weights
from perceptron_torch.kernels.dispatch import run, scores
from perceptron_torch.kernels.standardizer import Standardizer

__all__ = ["Outcome", "Rule", "Standardizer", "Weights", "run", "scores"]
