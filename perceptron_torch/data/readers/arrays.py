"""Features that are arrays already: .npy, .npz, .safetensors, and folders of IDX files."""

import gzip
import math
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from perceptron_torch.data.raw import Matrix, Table
from perceptron_torch.data.readers.layout import Request
from perceptron_torch.inputs.limits import require_modest_expansion
from perceptron_torch.inputs.rows import as_rows
from perceptron_torch.output import text

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_LABEL_NAMES = {"y", "label", "labels", "target", "targets"}
_SET_NAME = re.compile(r"(?i)^(train|test)_|_(train|test)$")


def matrix_of(features: Any, labels: Any, source: str, name: str = "the label array") -> Matrix:
    """Rows of any shape are flattened; (height, width) is remembered for the pictures."""
    if isinstance(features, np.ndarray) and features.dtype.kind not in "biuf":
        raise ValueError(f"{source}: features must be real numbers, not {features.dtype}")
    x = as_rows(features)
    if x.dim() < 2 or 0 in x.shape[1:] or x.is_complex():
        raise ValueError(f"{source}: expected real (rows, features), got shape {tuple(x.shape)}")
    sides = [side for side in x.shape[1:] if side > 1]
    image_shape = sides if len(sides) == 2 else None
    labels = None if labels is None else _table_of(labels, name, x.shape[0], source)
    return Matrix(x if x.dim() == 2 else x.flatten(1), labels, source, image_shape)


def named_column(matrix: Matrix, name: str, setting: str) -> Table:
    """Another array of the matrix's archive, or a .npy file, with a value for each row."""
    array = _mapped(Path(name)) if name.endswith(".npy") else None
    array = matrix.arrays.get(_SET_NAME.sub("", name), array)
    if array is None or math.prod(array.shape[1:]) != 1:
        raise ValueError(f"{setting}: {name!r} is no vector in {matrix.source}, and no .npy file")
    return _table_of(array, name, len(matrix), matrix.source)


def _table_of(array: Any, name: str, count: int, source: str) -> Table:
    """A vector as a column with that name, or a matrix as columns that are numbered."""
    if isinstance(array, torch.Tensor):
        array = (array.double() if array.is_floating_point() else array).numpy()
    if array.ndim not in (1, 2) or len(array) != count:
        raise ValueError(f"{source}: {count:,} rows, but an array ({name}) of shape {array.shape}")
    array = array.astype(str if array.dtype.kind == "S" else array.dtype.newbyteorder("="))
    columns = list(map(pa.array, np.atleast_2d(array.T)))
    names = [name] if len(columns) == 1 else list(map(str, range(len(columns))))
    return Table(columns, names, source)


def read_npy(path: Path, request: Request) -> Iterator[Matrix]:
    array, label, labels = _mapped(path), request.label, None
    about, name, column = request.expected.about if request.expected else None, str(label), None
    # A model that was trained on a table finds its label among the columns by itself.
    is_all_features = about and (about.columns or array.shape[1:] == (about.features,))
    if isinstance(label, str):
        labels = _mapped(Path(label))
    elif array.ndim == 2 and not is_all_features:
        label = about.label_column if about and label is None else label
        if label not in (None, 0, -1, array.shape[1] - 1):
            raise ValueError(f"{path}: the label column of a .npy file must be its first or last")
        column = label if isinstance(label, int) else -1
        name, rest = ("first column", np.s_[1:]) if column == 0 else ("last column", np.s_[:-1])
        array, labels = array[:, rest], array[:, column]
    yield replace(matrix_of(array, labels, str(path), name), is_mapped=True, label_column=column)


def _mapped(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path.expanduser(), mode="r")
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{path} is not a complete .npy file of plain values: {error}") from None


def read_archive(path: Path, request: Request) -> Iterator[Matrix]:
    """A .npz or .safetensors file. Arrays with names such as x_test and y_test are its test set."""
    train: dict[str, Any] = {}
    test: dict[str, Any] = {}
    for name, array in _named_arrays(path).items():
        found = _SET_NAME.search(name)
        (test if found and "test" in found[0].lower() else train)[_SET_NAME.sub("", name)] = array
    label = None if request.label is None else _SET_NAME.sub("", str(request.label))
    if not (train and any(array.ndim > 1 for array in test.values())):
        yield _one_set(test | train, label, str(path))
    elif request.expected:
        yield _one_set(test, label, str(path))
    else:
        own = _one_set(test, label, str(path))
        yield replace(_one_set(train, label, str(path)), test=own if own.labels else None)


def _named_arrays(path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with np.load(path) as stored:
            return dict(stored)
    except (SafetensorError, ValueError, MemoryError) as error:
        raise ValueError(f"{path} is not a readable {path.suffix} file: {error}") from None


def _one_set(arrays: dict[str, Any], label: str | None, source: str) -> Matrix:
    holds = f"it holds {text.listed([f'{name} {tuple(a.shape)}' for name, a in arrays.items()])}"
    if label is None:
        vectors = [name for name, a in arrays.items() if a.ndim and math.prod(a.shape[1:]) == 1]
        likely = [name for name in arrays if name.lower() in _LABEL_NAMES] or vectors
        label = likely[0] if len(likely) == 1 and len(arrays) > 1 else None
    elif label not in arrays:
        raise ValueError(f"data.label: {source} has no array {label!r}; {holds}")
    features = [a for name, a in arrays.items() if a.ndim > 1 and name != label]
    if len(features) != 1:
        raise ValueError(f"{source} must hold one array of features and one of labels; {holds}")
    return replace(matrix_of(features[0], arrays.get(label or ""), source), arrays=arrays)


def read_folder(folder: Path, request: Request) -> Iterator[Matrix]:
    """IDX files, named as MNIST's are."""
    test = _read_idx(folder, "t10k", "test")
    if test and request.expected:
        yield test
    elif train := _read_idx(folder, "train"):
        yield replace(train, test=test)
    else:
        raise ValueError(f"{folder} is a folder without IDX files such as train-images-idx3-ubyte")


def _read_idx(folder: Path, *prefixes: str) -> Matrix | None:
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
