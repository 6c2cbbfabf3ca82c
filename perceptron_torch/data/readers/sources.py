"""Which reader a source needs, and the built-in sets."""

import errno
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np
import pyarrow as pa

from perceptron_torch.data.raw import Raw, Table
from perceptron_torch.data.readers import arrays, delimited, frames, svmlight, workbook
from perceptron_torch.data.readers.layout import Request
from perceptron_torch.inputs.limits import require_modest_expansion

TRUTH_TABLES = {"xor": [0, 1, 1, 0], "and": [0, 0, 0, 1], "or": [0, 1, 1, 1]}
_BUILT_IN = "digits", "iris", "wine", "breast_cancer", "moons", "blobs", "worked_example"
Reader = Callable[[Path, Request], Iterator[Raw]]
_READERS: dict[str, Reader] = {
    ".xlsx": workbook.read,
    ".xlsm": workbook.read,
    ".parquet": frames.read_parquet,
    ".pq": frames.read_parquet,
    ".npy": arrays.read_npy,
    ".npz": arrays.read_archive,
    ".safetensors": arrays.read_archive,
}


def read_batches(source: str, request: Request) -> Iterator[Raw]:
    """The source's rows in order. One with a test set of its own gives a trained model that."""
    path, names = Path(source).expanduser(), [*_BUILT_IN, *TRUTH_TABLES]
    if source in names and not path.is_file():
        yield _built_in(source)
        return
    if not path.exists():
        reason = f"no such file or built-in set ({', '.join(names)})"
        raise FileNotFoundError(errno.ENOENT, reason, source)
    try:
        yield from _reader(path, request)(path, request)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {request.format.encoding or 'UTF-8'} text; save it as CSV UTF-8, or "
            "set data.encoding (Excel's plain CSV is cp1252 in western languages)"
        ) from error
    except (pa.ArrowException, zlib.error, BadZipFile, EOFError, OSError, LookupError) as error:
        if isinstance(error, KeyError | IndexError | MemoryError):
            raise
        raise ValueError(f"{path} cannot be read: {error}") from error


def _reader(path: Path, request: Request) -> Reader:
    if path.is_dir():
        return arrays.read_folder
    if not path.is_file():
        raise ValueError(f"{path} is a pipe or a device, which cannot be read twice; save it")
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".zip", ".json", ".jsonl", ".pt", ".pkl"):
        raise ValueError(f"{path}: {path.suffix} files are not read; save it as .csv or .xlsx")
    if suffix in (".npz", ".xlsx", ".xlsm"):
        with ZipFile(path) as archive:
            require_modest_expansion(path, sum(each.file_size for each in archive.infolist()))
    if suffix in _READERS:
        return _READERS[suffix]
    return svmlight.read if svmlight.recognises(path, request) else delimited.read


def _built_in(name: str) -> Raw:
    if name in TRUTH_TABLES:
        return _points(name, np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), TRUTH_TABLES[name])
    if name == "worked_example":
        return _points(name, np.array([[2, 3], [1, 1]]), [-1, 1])
    from sklearn import datasets

    if name == "moons":
        return _points(name, *datasets.make_moons(600, noise=0.15, random_state=0))
    if name == "blobs":  # Linearly separable.
        centers = [[1.0, 3.5], [4.0, 1.0]]
        return _points(
            name, *datasets.make_blobs(100, centers=centers, cluster_std=0.7, random_state=0)
        )
    bunch = getattr(datasets, f"load_{name}")()
    if name == "digits":
        return arrays.matrix_of(bunch.images, bunch.target, name)
    return _points(name, bunch.data, bunch.target_names[bunch.target], bunch.feature_names)


def _points(name: str, x: np.ndarray, y: object, features: Sequence[str] = ("x1", "x2")) -> Table:
    return Table(list(map(pa.array, [*x.T, y])), [*map(str, features), "label"], name)
