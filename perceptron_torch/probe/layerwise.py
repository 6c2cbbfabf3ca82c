"""Probing the layers of a trained model, without Lightning."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from perceptron_torch.inputs.loaded import Loaded
from perceptron_torch.learning.settings import require_count
from perceptron_torch.probe.taps import Labels, Pool, Taps


def probe_layers(
    model: nn.Module,
    layers: Sequence[str] | str,
    classes: int,
    train_loader: Iterable[Any],
    test_loader: Iterable[Any],
    *,
    epochs: int = 4,
    labels: Labels = None,
    pool: Pool = "mean",
) -> dict[str, float]:
    """Each named layer's test accuracy under a linear probe, from one forward pass an epoch.

    The model runs in evaluation mode and is left as it was. It gets a batch's first item, or a
    dict's entries but the labels as keyword arguments. Shuffle the training loader. The other
    arguments are `ProbeCallback`'s.
    """
    require_count("epochs", epochs)
    taps = Taps(layers, classes, labels, pool)
    modes = {module: module.training for module in model.modules()}
    hits: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    try:
        taps.attach(model.eval())
        for _ in range(epochs):
            for _ in _forward_passes(model, train_loader, taps):
                taps.learn()
        for _ in _forward_passes(model, test_loader, taps):
            for name, found in taps.judge().items():
                hits[name] += found.top1
                counts[name] += found.rows
    finally:
        taps.detach()
        for module, was_training in modes.items():
            module.training = was_training
    if not all(counts[name] for name in taps.layers):
        raise ValueError("the training or the test loader gave no rows with labels")
    return {name: hits[name] / counts[name] for name in taps.layers}


def _forward_passes(model: nn.Module, loader: Iterable[Any], taps: Taps) -> Iterator[None]:
    tensors = chain(model.parameters(), model.buffers())
    device = next((tensor.device for tensor in tensors), None)

    def placed(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: placed(item) for name, item in value.items()}
        return value.to(device) if isinstance(value, Tensor) else value

    for batch in loader:
        taps.expect(batch)
        if isinstance(batch, Mapping):
            loaded = Loaded.of({key: value for key, value in batch.items() if key != taps.labels})
        else:
            loaded = Loaded(batch[0])
        with torch.no_grad():
            replace(loaded, inputs=placed(loaded.inputs)).through(model)
        yield
