"""Linear probes: how well a model's inner features predict the labels."""

from perceptron_torch.probe.streaming import Probe

__all__ = ["Probe"]
