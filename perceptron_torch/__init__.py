"""The perceptron as a PyTorch library. Each name loads what it needs on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perceptron_torch import functional
    from perceptron_torch.estimator import (
        MultiLayerPerceptronClassifier,
        PerceptronClassifier,
        SigmoidPerceptronClassifier,
    )
    from perceptron_torch.layers import MultiLayerPerceptron, Perceptron, SigmoidPerceptron
    from perceptron_torch.optim import PerceptronRule
    from perceptron_torch.probe import Probe
    from perceptron_torch.probe.callback import ProbeCallback
    from perceptron_torch.probe.layerwise import probe_layers
    from perceptron_torch.saved.model import load
    from perceptron_torch.tracing import trace
    from perceptron_torch.training.module import PerceptronModule

__version__ = "0.3.0"

_HOMES = {
    "MultiLayerPerceptron": "layers",
    "MultiLayerPerceptronClassifier": "estimator",
    "Perceptron": "layers",
    "PerceptronClassifier": "estimator",
    "PerceptronModule": "training.module",
    "PerceptronRule": "optim",
    "Probe": "probe",
    "ProbeCallback": "probe.callback",
    "SigmoidPerceptron": "layers",
    "SigmoidPerceptronClassifier": "estimator",
    "load": "saved.model",
    "probe_layers": "probe.layerwise",
    "trace": "tracing",
}
__all__ = [*_HOMES, "functional"]


def __getattr__(name: str) -> Any:
    if name == "functional":
        return import_module(f"{__name__}.functional")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
