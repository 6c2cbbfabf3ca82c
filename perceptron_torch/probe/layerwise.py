"""Probing the layers of a trained model, without Lightning."""

import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import binomtest
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor, nn
from tqdm.auto import tqdm

from perceptron_torch.estimator import PerceptronClassifier
from perceptron_torch.learning.settings import require_count
from perceptron_torch.metrics import Tally
from perceptron_torch.output import text
from perceptron_torch.probe.store import FeatureStore
from perceptron_torch.probe.streaming import Probe
from perceptron_torch.probe.taps import Labels, Pool, Taps, evaluating, is_labelled

_TRAIN = None  # The training loader's name among those of the test loaders.
_SCORED_AT_ONCE = 512


class LayerAccuracies(dict[str, float]):
    """Each layer's accuracy, for the first label set and the first test loader.

    Attributes:
        probes: The fitted `Probe` of each layer, and of each (layer, name) of named label sets.
        records: A dict for each layer, label set and test loader, for `pandas.DataFrame`.
    """

    def __init__(self) -> None:
        self.probes: dict[str | tuple[str, str], Probe] = {}
        self.records: list[dict[str, Any]] = []


def probe_layers(
    model: nn.Module,
    layers: Sequence[str] | str,
    classes: Any = None,
    train_loader: Any = None,
    test_loader: Any = None,
    *,
    labels: Labels | Mapping[str, Labels] = None,
    pool: Pool = "mean",
    control: bool | str = False,
    epochs: int = 1,
    memory_share: float = 0.25,
    progress: bool = True,
) -> LayerAccuracies:
    """Run the model once over each loader, and fit a `PerceptronClassifier` to each layer.

    Args:
        model: It runs in evaluation mode and is left as it was. It gets a batch's first item, or
            a dict's entries but the labels as keyword arguments.
        layers, pool: As for `ProbeCallback`.
        classes: Their number. Leave it out to take it from the labels.
        train_loader, test_loader: Iterables of batches. The second may be a dict of them by name.
        labels: As for `ProbeCallback`, or a dict of such label sets by name.
        control: Adds `control_accuracy` to the records: that of the same probe on shuffled labels
            or, given a name, on that label set.
        epochs: The passes over a training loader that augments its rows.
        memory_share: Of the machine's memory. Larger features go to temporary files.
        progress: Whether to show progress bars.

    >>> batches = [(torch.eye(3).repeat(10, 1), torch.arange(3).repeat(10))]
    >>> probe_layers(nn.Sequential(nn.ReLU(), nn.Tanh()), "*", batches, batches, progress=False)
    {'0': 1.0, '1': 1.0}
    """
    if test_loader is None and isinstance(classes, Iterable):
        classes, train_loader, test_loader = None, classes, train_loader
    if train_loader is None or test_loader is None or test_loader == {}:
        raise TypeError("probe_layers needs a training loader and a test loader")
    require_count("epochs", epochs)
    tests = dict(test_loader) if isinstance(test_loader, Mapping) else {"test": test_loader}
    label_sets = dict(labels) if isinstance(labels, Mapping) else {"labels": labels}
    studied = [name for name in label_sets if name != control] or [*label_sets]
    if isinstance(control, str):
        label_sets.setdefault(control, control)

    taps, result = Taps(layers, classes, label_sets, pool), LayerAccuracies()
    with closing(_Study(taps, list(tests), memory_share)) as study:
        # Code that is already compiled would never call the new hooks.
        with evaluating(model), torch.compiler.set_stance("force_eager"):
            taps.attach(model)
            for split, loader in [(_TRAIN, train_loader)] * epochs + [*tests.items()]:
                study.collect(model, split, tqdm(loader, split or "train", disable=not progress))
        for layer, count in (+taps.not_finite).items():
            warnings.warn(f"left out {count} rows of {layer} that are not finite", stacklevel=2)
        fit = cache(study.probe)  # A named control serves all the label sets.
        for layer, name in tqdm([*product(taps.layers, studied)], "probes", disable=not progress):
            probe, figures = fit(layer, name)
            result.probes.setdefault(layer, probe)
            if isinstance(labels, Mapping):
                result.probes[layer, name] = probe
            for test in tests:
                record = {"layer": layer, "labels": name, "test": test, **figures[test]}
                if control:
                    _, other = fit(layer, name, True) if control is True else fit(layer, control)
                    record["control_accuracy"] = other[test]["accuracy"]
                result.records.append(record)
                result.setdefault(layer, record["accuracy"])
    return result


class _Sample(NamedTuple):
    key: Hashable  # Of the features in the store. Label sets for the same rows share them.
    like: Tensor  # A batch's labels, for their dtype and shape.
    labels: bytearray  # Keeping a small tensor for each batch would fragment the heap.

    def targets(self) -> Tensor:
        flat = torch.frombuffer(self.labels.copy(), dtype=self.like.dtype)
        return flat.view(-1, *self.like.shape[1:])


class _Study:
    """The rows that each loader gave, and the probes that are fitted to them."""

    def __init__(self, taps: Taps, tests: list[str], memory_share: float) -> None:
        self.taps, self.tests, self.store = taps, tests, FeatureStore(memory_share)
        # By loader, layer and labels.
        self.samples: dict[tuple[str | None, str, str], _Sample] = {}

    def close(self) -> None:
        self.taps.detach()
        self.store.close()

    def collect(self, model: nn.Module, split: str | None, loader: Iterable[Any]) -> None:
        for batch in loader:
            self.taps.run(model, batch)
            found = list(self.taps.rows())
            if silent := sorted({*self.taps.layers} - {rows.layer for rows in found}):
                raise ValueError(f"{text.listed(silent)} did not run, so cannot be probed")
            for layer, features, targets in found:
                self.store.append(key := (split, layer, *targets), features)
                for name, y in targets.items():
                    new = _Sample(key, y, bytearray())
                    sample = self.samples.setdefault((split, layer, name), new)
                    sample.labels.extend(y.cpu().numpy().tobytes())

    def probe(
        self, layer: str, name: str, shuffled: bool = False
    ) -> tuple[Probe, dict[str, dict[str, Any]]]:
        """The fitted probe, and its figures for each test loader."""
        y = {split: self._labels(split, layer, name, shuffled) for split in (_TRAIN, *self.tests)}
        is_multi_label = y[_TRAIN].dim() == 2
        classes = y[_TRAIN].shape[1] if is_multi_label else self.taps.classes
        classes = classes or 1 + max(int(labels.max()) for labels in y.values())
        probe = _fitted(self._features(_TRAIN, layer, name), y[_TRAIN], classes)
        return probe, {
            test: _figures(probe, self._features(test, layer, name), y[test]) for test in self.tests
        }

    def _features(self, split: str | None, layer: str, name: str) -> np.ndarray:
        return self.store.read(self.samples[split, layer, name].key)

    def _labels(self, split: str | None, layer: str, name: str, shuffled: bool) -> Tensor:
        sample = self.samples.get((split, layer, name))
        y = sample.targets() if sample and sample.labels else torch.empty(0)
        places = is_labelled(y).nonzero()[:, 0]
        if not len(places):
            raise ValueError(f"the {split or 'training'} loader gave no finite rows with {name}")
        if shuffled:
            y[places] = y[places[np.random.default_rng(0).permutation(len(places))]]
        return y


def _fitted(x: np.ndarray, y: Tensor, classes: int) -> Probe:
    present, weights = is_labelled(y), None
    if not present.all():  # A weight of 0 leaves a row out without copying the others.
        y, weights = y.where(present, y.max()), present.numpy()
    # That a layer says nothing is a finding, which the records show beside the baseline.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return Probe.from_estimator(PerceptronClassifier().fit(x, y.numpy(), weights), classes)


def _figures(probe: Probe, x: np.ndarray, y: Tensor) -> dict[str, Any]:
    tally, places = Tally(probe.classes, probe.is_multi_label), is_labelled(y).nonzero()[:, 0]
    for part in places.split(_SCORED_AT_ONCE):
        tally.update(probe.scores(torch.from_numpy(x[part.numpy()])), y[part], probe.temperature)
    figures = {k: v for k, v in tally.compute().figures().items() if v is not None}
    accuracy, baseline = figures.pop("accuracy"), figures.pop("baseline_accuracy")
    answers = y[places].numel()
    interval = binomtest(round(accuracy * answers), answers).proportion_ci(method="wilson")
    return {
        "accuracy": accuracy,
        "low": float(interval.low),
        "high": float(interval.high),
        "baseline": baseline,
        **figures,
        "rows": len(places),
    }
