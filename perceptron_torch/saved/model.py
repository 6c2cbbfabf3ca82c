"""A trained model with its preprocessing, and the one file that holds both."""

import hashlib
import json
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from inspect import currentframe
from itertools import takewhile
from os import PathLike
from pathlib import Path
from traceback import walk_stack
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from perceptron_torch.data.preprocessing import Preprocessing, Scaling
from perceptron_torch.data.raw import Matrix, Raw
from perceptron_torch.data.readers import arrays, frames
from perceptron_torch.data.reading import Reading
from perceptron_torch.data.schema.categories import Categories
from perceptron_torch.data.schema.columns import LABEL, NUMBER, Column
from perceptron_torch.data.settings import MISSING
from perceptron_torch.functional import class_indices, probabilities
from perceptron_torch.inputs import rows
from perceptron_torch.layers import KINDS, Layer, describe
from perceptron_torch.learning.states import under
from perceptron_torch.output import files
from perceptron_torch.saved import scores as scoring

FILE_NAME = "model.safetensors"
FORMAT_VERSION = 3
_METADATA_KEY = "perceptron_torch"
_CPU = torch.device("cpu")


@dataclass
class Model:
    """A trained layer with its preprocessing, as `load` returns it.

    Its methods take `data` in the form that it was trained on: a file's path, a data frame, an
    array (rows, columns), a dict of columns, one row as a dict, a list of those, or for a model of
    one column a list of its cells.
    """

    layer: Layer
    preprocessing: Preprocessing
    temperature: float | None = None  # Divides the scores to give calibrated probabilities.

    @classmethod
    def for_arrays(
        cls,
        layer: Layer,
        classes: Any,
        temperature: float | None,
        feature_names: Sequence[str] | None = None,
        fill: Any = None,
        is_multi_label: bool = False,
    ) -> Self:
        """A model whose layer takes rows as they are.

        `classes` are the labels in the order of their units. `fill` (features,) stands in for
        missing values, and is zeros by default.
        """
        scaling = Scaling.none(layer.in_features)
        about = Preprocessing(Categories.of_array(classes), list(MISSING), scaling)
        about.is_multi_label = is_multi_label
        if fill is not None:
            scaling.fill.copy_(torch.as_tensor(fill))
        if feature_names is not None:
            features, labels = list(map(str, feature_names)), about.label_names
            while set(labels) & set(features):
                labels = [label + "_" for label in labels]
            about.columns = [Column(name, NUMBER) for name in features]
            about.columns += [Column(name, LABEL) for name in labels]
            about.has_header = True
        return cls(layer, about, temperature)

    @property
    def classes(self) -> list[Any]:
        return self.preprocessing.classes.typed()

    @property
    def row_dtype(self) -> type:
        """NumPy's type for the rows that the layer takes."""
        return np.float64 if next(self.layer.parameters()).dtype == torch.float64 else np.float32

    @property
    def kind(self) -> str:
        return describe(self.layer)["kind"]

    def predict(self, data: Any) -> np.ndarray:
        """Each row's label (rows,). With several labels a row, a 0/1 matrix (rows, labels)."""
        predicted = rows.joined(self.decide(scores).long() for scores in self._scores(data)).numpy()
        if self.preprocessing.is_multi_label:
            return predicted.reshape(-1, self.preprocessing.units)
        return np.array(self.classes, self.preprocessing.classes.dtype).take(predicted)

    def predict_proba(self, data: Any) -> np.ndarray:
        """(rows, classes), in the order of `classes`. With several labels a row, each one's own."""
        return self.probabilities(torch.from_numpy(self.scores(data))).numpy()

    def scores(self, data: Any) -> np.ndarray:
        """(rows, units). With two classes, a positive score means the second."""
        return torch.cat([scores.double() for scores in self._scores(data)]).numpy()

    def decide(self, scores: Tensor, threshold: float | None = None) -> Tensor:
        """Scores (rows, units) to class indices (rows,), or to a bool matrix (rows, labels).

        `threshold` is the probability above which a label, or the second of two classes, is picked.
        """
        about = self.preprocessing
        if threshold is not None:
            if about.units > 1 and not about.is_multi_label:
                raise ValueError(
                    f"a threshold is for two classes, and this model has {about.units:,}"
                )
            if not 0 < threshold < 1:
                raise ValueError(f"a threshold is a probability between 0 and 1, not {threshold}")
            scores = scores - self._temperature() * math.log(threshold / (1 - threshold))
        return scores > 0 if about.is_multi_label else class_indices(scores)

    def probabilities(self, scores: Tensor) -> Tensor:
        """Scores (rows, units) to (rows, classes)."""
        return probabilities(scores, self._temperature(), self.preprocessing.is_multi_label)

    def transform(self, data: Any) -> Tensor:
        """The rows as `layer` takes them."""
        return torch.cat([slab.to_dense() for slab in self._slabs(_source_of(data))])

    def encode(self, data: Any) -> np.ndarray:
        """The rows as an exported graph takes them: categories and text encoded, numbers as is."""
        slabs = self._slabs(_source_of(data), scaled=False)
        return torch.cat([slab.to_dense().float() for slab in slabs]).numpy()

    def score_slabs(
        self, slabs: Iterable[Tensor], device: torch.device | None = None
    ) -> Iterator[Tensor]:
        """Scores in float64, so that a near-tie falls the same way in any batch on any device."""
        device = device or next(self.layer.parameters()).device
        return scoring.in_float64(self.layer, slabs, device if device.type == "cuda" else _CPU)

    def save(self, path: str | PathLike[str]) -> None:
        parts = {
            "layer": self.layer.state_dict(),
            "preprocessing": vars(self.preprocessing.scaling),
        }
        tensors = {
            f"{part}.{name}": value.cpu().contiguous()
            for part, state in parts.items()
            for name, value in state.items()
        }
        layer = describe(self.layer)
        del layer["in_features"], layer["out_features"]  # The preprocessing tells them.
        description = {
            "format_version": FORMAT_VERSION,
            "kind": layer.pop("kind"),
            "layer": layer,
            "temperature": None if self.temperature is None else float(self.temperature),
            "preprocessing": self.preprocessing.describe(),
        }
        description["checksum"] = _checksum(description, tensors)
        metadata = {_METADATA_KEY: json.dumps(description)}
        files.write(Path(path), safetensors.torch.save(tensors, metadata))

    def _temperature(self) -> float:
        if self.temperature is None:
            raise ValueError(
                "this model has no probabilities: it was saved without a temperature to calibrate "
                "them, as all files of format version 1 were; train it again"
            )
        return self.temperature

    def _scores(self, data: Any) -> Iterator[Tensor]:
        source, about = _source_of(data), self.preprocessing
        if isinstance(source, Matrix) and scoring.can_be_in_place(self.layer, about, source.x):
            return scoring.in_place(self.layer, about, source)
        return self.score_slabs(self._slabs(source))

    def _slabs(self, source: str | Raw, scaled: bool = True) -> Iterator[Tensor]:
        yield torch.empty(0, self.preprocessing.features)  # So that no rows give no predictions.
        reading = Reading(self.preprocessing, source)
        for raw in reading:
            yield from reading.slabs(raw, scaled, self.row_dtype)
        for note in reading.notes:
            warnings.warn(note, stacklevel=_callers_level())


def _callers_level() -> int:
    """The `stacklevel` of the user's line. Generators put it at another depth in each method."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe())]
    return len(list(takewhile(lambda name: name.startswith("perceptron_torch."), modules)))


def _source_of(data: Any) -> str | Raw:
    if isinstance(data, str | PathLike):
        return str(data)
    if isinstance(data, list) and data and isinstance(data[0], dict):
        names = dict.fromkeys(name for record in data for name in record)
        data = {name: [record.get(name) for record in data] for name in names}
    if isinstance(data, dict) or hasattr(data, "columns"):
        return frames.from_frame(data)
    if isinstance(data, Tensor):
        data = data.cpu()
    elif not hasattr(data, "tocsr"):
        array = np.asarray(data)
        if array.dtype.kind in "OU" and array.ndim in (1, 2):
            cells = np.asarray(data, object)  # As objects, numbers stay numbers.
            return frames.from_array(cells[:, None] if cells.ndim == 1 else cells, "the data")
        data = array
    return arrays.matrix_of(data, None, "the data")


def model_path(path: str | PathLike[str]) -> Path:
    path = Path(path).expanduser()
    return path / FILE_NAME if path.is_dir() else path


def load(path: str | PathLike[str]) -> Model:
    """Open a model file, or the one in a run's folder, on the CPU. It runs no code from it.

    >>> labels = load("runs/rule").predict("new.csv")  # doctest: +SKIP
    """
    path = model_path(path)
    if not path.is_file():
        raise FileNotFoundError(f"there is no model file {path}")
    try:
        with safe_open(path, "pt") as file:
            description = (file.metadata() or {}).get(_METADATA_KEY)
            if description is None:
                raise ValueError(f"{path} is not a perceptron_torch model, or is damaged")
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged, truncated, or not a model file ({error})") from None
    try:
        described = json.loads(description)
        if described["format_version"] <= FORMAT_VERSION:
            return _restore(described, tensors)
    except (ValueError, KeyError, TypeError, RuntimeError, AttributeError) as error:
        raise ValueError(f"{path} is a damaged model file ({error!r})") from error
    raise ValueError(
        f"{path} has format version {described['format_version']}, newer than the "
        f"{FORMAT_VERSION} that this release reads; upgrade perceptron_torch (or it is damaged)"
    )


def _checksum(description: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(description).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _restore(described: dict[str, Any], tensors: dict[str, Tensor]) -> Model:
    checksum = described.pop("checksum", None)
    if (checksum or described["format_version"] != 1) and checksum != _checksum(described, tensors):
        raise ValueError("its checksum does not match")
    about = Preprocessing.restore(described["preprocessing"], under("preprocessing", tensors))
    sizes = {len(tensor) for tensor in vars(about.scaling).values()}
    if sizes != {sum(column.width for column in about.columns) or about.features}:
        raise ValueError("its columns and its scaling differ in number")
    layer = KINDS[described["kind"]](
        in_features=about.features,
        out_features=about.units,
        device="meta",  # Nothing is allocated for sizes that the file merely claims.
        **described["layer"],
    )
    layer.load_state_dict(under("layer", tensors), assign=True)
    return Model(layer, about, described.get("temperature"))
