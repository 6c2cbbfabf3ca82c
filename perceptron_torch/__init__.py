"""The perceptron as a PyTorch library. Lightning, scikit-learn and compilers load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from perceptron_torch import functional
from perceptron_torch.layers import MultiLayerPerceptron, Perceptron, SigmoidPerceptron
from perceptron_torch.optim import PerceptronRule

if TYPE_CHECKING:
    from perceptron_torch.estimator import PerceptronClassifier
    from perceptron_torch.saved.model import load
    from perceptron_torch.training.module import PerceptronModule

__version__ = "0.1.0"

__all__ = [
    "MultiLayerPerceptron",
    "Perceptron",
    "PerceptronClassifier",
    "PerceptronModule",
    "PerceptronRule",
    "SigmoidPerceptron",
    "functional",
    "load",
]

_LAZY_HOMES = {
    "PerceptronClassifier": "estimator",
    "PerceptronModule": "training.module",
    "load": "saved.model",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_HOMES[name]}"), name)
