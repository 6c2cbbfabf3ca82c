"""What a user's DataLoader yields: a tuple (x, y) or (x, y, row weights), or a dict."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_TARGET_KEYS = "y", "label", "labels", "target", "targets"
_WEIGHT_KEYS = "weight", "weights", "sample_weight", "sample_weights"
_INPUT_KEYS = "x", "features", "inputs", "input", "image", "images"


@dataclass(frozen=True)
class Loaded:
    inputs: Any  # The rows, or a dict of a model's keyword arguments.
    targets: Any = None
    row_weights: Any = None

    @classmethod
    def of(cls, batch: Any) -> "Loaded":
        if isinstance(batch, Mapping):
            rest = dict(batch)
            targets, row_weights = _pop(rest, _TARGET_KEYS), _pop(rest, _WEIGHT_KEYS)
            inputs = rest.popitem()[1] if len(rest) == 1 else _pop(rest, _INPUT_KEYS)
            return cls(rest if inputs is None else inputs, targets, row_weights)
        if not isinstance(batch, Sequence):
            return cls(batch)
        if not 1 <= len(batch) <= 3:
            raise ValueError(f"a batch is (x, y) or (x, y, row weights), not {len(batch)} items")
        return cls(*batch)

    def required_targets(self) -> Any:
        if self.targets is None:
            raise ValueError(
                f"the batch has no labels: make it (x, y), or a dict with one of {_TARGET_KEYS}"
            )
        return self.targets

    def through(self, model: Callable[..., Any]) -> Any:
        return model(**self.inputs) if isinstance(self.inputs, Mapping) else model(self.inputs)

    def rows(self) -> Any:
        if isinstance(self.inputs, Mapping):
            raise ValueError(
                f"it is unclear which of {list(self.inputs)} holds the rows; "
                f"name it one of {_INPUT_KEYS}"
            )
        return self.inputs


def main_output(output: Any) -> Tensor:
    """A module's output, or the first of its outputs."""
    while not isinstance(output, Tensor):
        outputs = output.values() if isinstance(output, Mapping) else output
        if isinstance(outputs, str) or not isinstance(outputs, Iterable):
            raise ValueError(f"expected a tensor of features, got {type(output).__name__}")
        output = next(iter(outputs), None)
    return output


def _pop(batch: dict[Any, Any], keys: tuple[str, ...]) -> Any:
    return next((batch.pop(key) for key in keys if key in batch), None)
