"""Which reader a source needs."""

import errno
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from perceptron_torch.data import arrays, builtin, delimited, svmlight, tables
from perceptron_torch.data.raw import Matrix, Raw, Request, Table

_READERS: dict[str, Callable[[Path, Request], Iterator[Raw]]] = {
    ".xlsx": tables.read_xlsx,
    ".xlsm": tables.read_xlsx,
    ".parquet": tables.read_parquet,
    ".pq": tables.read_parquet,
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    ".safetensors": arrays.read_safetensors,
}


def is_builtin(source: str) -> bool:
    return source in builtin.NAMES and not Path(source).is_file()


def read_batches(source: str, request: Request) -> Iterator[Raw]:
    """The source's rows in order. An IDX folder gives a trained model its test set."""
    if is_builtin(source):
        yield builtin.read(source)
        return
    path = Path(source).expanduser()
    if not path.exists():
        names = ", ".join(builtin.NAMES)
        raise FileNotFoundError(errno.ENOENT, f"no such file or built-in set ({names})", source)
    try:
        if path.is_dir():
            own_test = None if request.features is None else own_test_set(source)
            matrix = own_test or arrays.read_idx(path, "train")
            if matrix is None:
                raise ValueError(
                    f"{path} is a folder without IDX files such as train-images-idx3-ubyte"
                )
            yield matrix
        elif path.suffix.lower() in _READERS:
            yield from _READERS[path.suffix.lower()](path, request)
        elif path.suffix.lower() in (".xls", ".ods", ".zip", ".json", ".jsonl", ".pt", ".pkl"):
            raise ValueError(f"{path}: {path.suffix} files are not read; save it as .csv or .xlsx")
        else:
            yield from (svmlight if svmlight.recognises(path, request) else delimited).read(
                path, request
            )
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {request.format.encoding or 'UTF-8'} text; save it as CSV UTF-8, or "
            "set data.encoding (Excel's plain CSV is cp1252 in western languages)"
        ) from error
    except (pa.ArrowException, zlib.error, EOFError, OSError, LookupError) as error:
        if isinstance(error, KeyError | IndexError | MemoryError):
            raise
        raise ValueError(f"{path} cannot be read: {error}") from error


def read(source: str, request: Request) -> Raw:
    first, *rest = read_batches(source, request)
    if rest:
        assert isinstance(first, Table)
        pieces = zip(first.columns, *(table.columns for table in rest), strict=True)  # type: ignore[union-attr]
        first = replace(
            first,
            columns=[pa.chunked_array([c for p in piece for c in p.chunks]) for piece in pieces],
        )
    if len(first) == 0:
        raise ValueError(f"{source} has no rows")
    return first


def own_test_set(source: str) -> Matrix | None:
    path = Path(source).expanduser()
    return (
        arrays.read_idx(path, "t10k", "test") if path.is_dir() and not is_builtin(source) else None
    )
