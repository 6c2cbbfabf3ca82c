"""Features that are arrays already: .npy, .npz, .safetensors, and folders of IDX files."""

import gzip
import math
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import pyarrow as pa
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from perceptron_torch.data.raw import Matrix, Request
from perceptron_torch.inputs.limits import require_modest_expansion
from perceptron_torch.inputs.rows import as_rows
from perceptron_torch.output import text

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_LABEL_NAMES = {"y", "label", "labels", "target", "targets"}


def matrix_of(features: Any, labels: Any, source: str) -> Matrix:
    """Rows of any shape are flattened; (height, width) is remembered for the pictures."""
    if isinstance(features, np.ndarray) and features.dtype.kind not in "biuf":
        raise ValueError(f"{source}: features must be real numbers, not {features.dtype}")
    x = as_rows(features)
    if x.dim() < 2 or 0 in x.shape[1:] or x.is_complex():
        raise ValueError(f"{source}: expected real (rows, features), got shape {tuple(x.shape)}")
    sides = [side for side in x.shape[1:] if side > 1]
    image_shape = sides if len(sides) == 2 else None
    if labels is not None:
        if isinstance(labels, torch.Tensor):
            labels = (labels.double() if labels.is_floating_point() else labels).numpy()
        if labels.shape not in ((len(x),), (len(x), 1)):
            raise ValueError(f"{source}: {len(x):,} rows, but labels of shape {labels.shape}")
        labels = labels.reshape(-1)
        labels = pa.array(
            labels.astype(str if labels.dtype.kind == "S" else labels.dtype.newbyteorder("="))
        )
    return Matrix(x if x.dim() == 2 else x.flatten(1), labels, source, image_shape)


def read_npy(path: Path, request: Request) -> Iterator[Matrix]:
    array, label = _mapped(path), request.label
    labels, column = None, None
    if isinstance(label, str):
        labels = _mapped(Path(label).expanduser())
    elif request.cuts_label and array.ndim == 2 and array.shape[1] != request.features:
        label = request.label_column if label is None else label
        column = -1 if label is None else label
        if column not in (0, -1, array.shape[1] - 1):
            raise ValueError(f"{path}: the label column of a .npy file must be its first or last")
        array, labels = array[:, 1:] if column == 0 else array[:, :-1], array[:, column]
    matrix = matrix_of(array, labels, str(path))
    matrix.is_mapped, matrix.label_column = True, column
    yield matrix


def _mapped(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"{path} is not a complete .npy file of numbers or text: {error}"
        ) from None


def read_npz(path: Path, request: Request) -> Iterator[Matrix]:
    try:
        with ZipFile(path) as archive:
            require_modest_expansion(path, sum(member.file_size for member in archive.infolist()))
        with np.load(path) as stored:
            arrays = dict(stored)
    except (BadZipFile, ValueError, MemoryError) as error:
        raise ValueError(f"{path} is not a readable .npz file: {error}") from None
    yield _from_named(arrays, request, str(path))


def read_safetensors(path: Path, request: Request) -> Iterator[Matrix]:
    try:
        arrays = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is not a readable .safetensors file: {error}") from None
    yield _from_named(arrays, request, str(path))


def _from_named(arrays: Mapping[str, Any], request: Request, source: str) -> Matrix:
    holds = f"it holds {text.listed([f'{name} {tuple(a.shape)}' for name, a in arrays.items()])}"
    label = request.label
    if label is None:
        vectors = [name for name, a in arrays.items() if a.ndim and math.prod(a.shape[1:]) == 1]
        likely = [name for name in vectors if name.lower() in _LABEL_NAMES] or vectors
        label = likely[0] if len(likely) == 1 and len(arrays) > 1 else None
    elif label not in arrays:
        raise ValueError(f"data.label: {source} has no array {label!r}; {holds}")
    features = [a for name, a in arrays.items() if a.ndim > 1 and name != label]
    if len(features) != 1:
        raise ValueError(f"{source} must hold one array of features and one of labels; {holds}")
    return matrix_of(features[0], None if label is None else arrays[str(label)], source)


def read_idx(folder: Path, *prefixes: str) -> Matrix | None:
    """The images and labels whose names contain one of `prefixes`, as in MNIST's folder."""
    found: list[Path] = []
    for kind in "images", "labels":
        paths = {
            path.name.removesuffix(".gz"): path
            for path in sorted(folder.glob(f"*{kind}*idx*"))
            if path.is_file() and any(prefix in path.name for prefix in prefixes)
        }
        if len(paths) > 1:
            raise ValueError(f"{folder} holds several sets of {kind}: {text.listed(list(paths))}")
        found += paths.values()
    if len(found) == 1:
        raise ValueError(f"{found[0]} lacks its matching file of images or labels")
    return matrix_of(_idx_array(found[0]), _idx_array(found[1]), str(found[0])) if found else None


def _idx_array(path: Path) -> np.ndarray:
    with gzip.open(path) if path.suffix == ".gz" else open(path, "rb") as file:
        try:
            zero, kind, dimensions = struct.unpack(">HBB", file.read(4))
            shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        except struct.error:
            zero = None
        if zero != 0 or kind not in _IDX_TYPES:
            raise ValueError(f"{path} is not an IDX file")
        size = math.prod(shape) * np.dtype(_IDX_TYPES[kind]).itemsize
        require_modest_expansion(path, size)
        data = file.read(size + 1)
    if len(data) != size:
        raise ValueError(f"{path} does not hold the {size:,} bytes that its header claims")
    return np.frombuffer(data, _IDX_TYPES[kind]).reshape(shape)
