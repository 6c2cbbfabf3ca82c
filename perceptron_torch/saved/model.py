"""A trained model with its preprocessing, and the one file that holds both."""

import copy
import hashlib
import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from perceptron_torch.data.preprocessing import Preprocessing
from perceptron_torch.data.raw import Matrix
from perceptron_torch.data.readers import arrays, frames
from perceptron_torch.data.reading import Reading
from perceptron_torch.data.scaling import Scaling
from perceptron_torch.data.schema.categories import Categories
from perceptron_torch.data.schema.columns import LABEL, NUMBER, Column
from perceptron_torch.data.settings import MISSING
from perceptron_torch.functional import class_indices, probabilities
from perceptron_torch.inputs import rows
from perceptron_torch.layers import (
    KINDS,
    Layer,
    MultiLayerPerceptron,
    kind_name,
)
from perceptron_torch.learning.states import under
from perceptron_torch.output import files
from perceptron_torch.saved import in_place

FILE_NAME = "model.safetensors"
FORMAT_VERSION = 2


_METADATA_KEY = "perceptron_torch"


@dataclass
class Model:
    """Predicts from data as the user has it: a data frame, an array, or a file's path."""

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
        fill = torch.as_tensor(scaling.center if fill is None else fill).cpu().double().clone()
        preprocessing = Preprocessing(
            Categories.of_array(classes),
            scaling,
            fill,
            list(MISSING),
            is_multi_label=is_multi_label,
        )
        if feature_names is not None:
            names, label = [str(name) for name in feature_names], "label"
            while label in names:
                label += "_"
            preprocessing.columns = [*(Column(n, NUMBER) for n in names), Column(label, LABEL)]
            preprocessing.has_header = True
        return cls(layer, preprocessing, temperature)

    @property
    def classes(self) -> list[Any]:
        return self.preprocessing.classes.typed()

    @property
    def row_dtype(self) -> type:
        """NumPy's type for the rows that the layer takes."""
        return np.float64 if next(self.layer.parameters()).dtype == torch.float64 else np.float32

    @property
    def kind(self) -> str:
        return kind_name(self.layer)

    def predict(self, data: Any) -> np.ndarray:
        """Each row's label."""
        reading = self._reading(data)
        indices = self._in_place("classify", reading)
        if indices is None:
            indices = rows.joined(map(class_indices, self.score_slabs(self._slabs(reading))))
        return np.array(self.classes, self.preprocessing.classes.dtype).take(indices.numpy())

    def predict_proba(self, data: Any) -> np.ndarray:
        """(rows, classes), in the order of `classes`. The largest is the predicted class's."""
        temperature = self.require_temperature()
        return probabilities(torch.from_numpy(self.scores(data)), temperature).numpy()

    def require_temperature(self) -> float:
        if self.temperature is None:
            raise ValueError(
                "this model has no probabilities: it was saved without a temperature to calibrate "
                "them, as all files of format version 1 were; train it again"
            )
        return self.temperature

    def scores(self, data: Any) -> np.ndarray:
        """(rows, units). With two classes, a positive score means the second."""
        reading = self._reading(data)
        scores = self._in_place("scores", reading)
        if scores is None:
            scores = torch.cat(list(self.score_slabs(self._slabs(reading))))
        return scores.double().numpy()

    def transform(self, data: Any) -> Tensor:
        """The rows as `layer` takes them."""
        return torch.cat([slab.to_dense() for slab in self._slabs(self._reading(data))])

    def encode(self, data: Any) -> np.ndarray:
        """The rows as an exported graph takes them: categories and text encoded, numbers as is."""
        slabs = self._slabs(self._reading(data), scaled=False)
        return torch.cat([slab.to_dense().float() for slab in slabs]).numpy()

    def score_slabs(
        self, slabs: Iterable[Tensor], device: torch.device | None = None
    ) -> Iterator[Tensor]:
        """Scores in float64, so that a near-tie falls the same way in any batch on any device."""
        layer = copy.deepcopy(self.layer).requires_grad_(False)
        device = device or next(layer.parameters()).device
        device = device if device.type == "cuda" else torch.device("cpu")
        layer.to(device).double()
        for slab in slabs:
            scores = layer.scores(rows.send(slab, device)).cpu()
            if not scores.isfinite().all():
                raise ValueError(
                    "the scores overflowed: a feature is far outside the training range"
                )
            yield scores

    def save(self, path: str | PathLike[str]) -> None:
        state = {f"layer.{name}": value for name, value in self.layer.state_dict().items()}
        state |= {
            f"preprocessing.{name}": value for name, value in self.preprocessing.tensors().items()
        }
        options: dict[str, Any] = {"bias": any(name.endswith("bias") for name in state)}
        if isinstance(self.layer, MultiLayerPerceptron):
            options |= {
                "hidden_sizes": self.layer.hidden_sizes,
                "activation": self.layer.activation,
            }
        description = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "layer": options,
            "temperature": None if self.temperature is None else float(self.temperature),
            "preprocessing": self.preprocessing.describe(),
        }
        tensors = {name: value.cpu().contiguous() for name, value in state.items()}
        description["checksum"] = _checksum(description, tensors)
        files.write(
            Path(path), safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(description)})
        )

    def _reading(self, data: Any) -> Reading:
        if isinstance(data, str | PathLike):
            return Reading(self.preprocessing, str(data))
        if isinstance(data, dict) or hasattr(data, "columns"):
            return Reading(self.preprocessing, frames.from_frame(data))
        if isinstance(data, Tensor):
            data = data.cpu()
        elif not hasattr(data, "tocsr"):
            array = np.asarray(data)
            if array.dtype.kind in "OU" and array.ndim == 2:  # As objects, numbers stay numbers.
                table = frames.from_array(np.asarray(data, object), "the data")
                return Reading(self.preprocessing, table)
            data = array
        return Reading(self.preprocessing, arrays.matrix_of(data, None, "the data"))

    def _in_place(self, kernel: str, reading: Reading) -> Tensor | None:
        """Files never come this way, which spares the command the compiler's start."""
        given, about = reading.source, self.preprocessing
        if not (isinstance(given, Matrix) and in_place.serves(self.layer, about, given.x)):
            return None
        from perceptron_torch import kernels

        return in_place.apply(getattr(kernels, kernel), self.layer, about, given.x)

    def _slabs(self, reading: Reading, scaled: bool = True) -> Iterator[Tensor]:
        yield torch.empty(0, self.preprocessing.features)  # So that no rows give no predictions.
        for raw in reading:
            yield from reading.slabs(raw, self.layer.out_features, scaled, self.row_dtype)
        for note in reading.notes:
            warnings.warn(note, stacklevel=2)


def model_path(path: str | PathLike[str]) -> Path:
    path = Path(path).expanduser()
    return path / FILE_NAME if path.is_dir() else path


def load(path: str | PathLike[str]) -> Model:
    """Open a model file, or the one in a run's folder, on the CPU. It runs no code from it."""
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
    preprocessing = Preprocessing.restore(
        described["preprocessing"], under("preprocessing", tensors)
    )
    sizes = {len(tensor) for tensor in preprocessing.tensors().values()}
    if sizes != {sum(c.width for c in preprocessing.columns) or preprocessing.features}:
        raise ValueError("its columns and its scaling differ in number")
    layer = KINDS[described["kind"]](
        in_features=preprocessing.features,
        out_features=preprocessing.units,
        device="meta",  # Nothing is allocated for sizes that the file merely claims.
        **described["layer"],
    )
    layer.load_state_dict(under("layer", tensors), assign=True)
    return Model(layer, preprocessing, described.get("temperature"))
