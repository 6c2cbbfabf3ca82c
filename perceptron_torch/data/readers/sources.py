"""Which reader a source needs."""

import errno
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from perceptron_torch.data.raw import Matrix, Raw, Request, stacked
from perceptron_torch.data.readers import arrays, builtin, delimited, frames, svmlight, workbook

_READERS: dict[str, Callable[[Path, Request], Iterator[Raw]]] = {
    ".xlsx": workbook.read,
    ".xlsm": workbook.read,
    ".parquet": frames.read_parquet,
    ".pq": frames.read_parquet,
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
        elif not path.is_file():
            raise ValueError(f"{path} is a pipe or a device, which cannot be read twice; save it")
        elif path.suffix.lower() in _READERS:
            yield from _READERS[path.suffix.lower()](path, request)
        elif path.suffix.lower() in (".xls", ".ods", ".zip", ".json", ".jsonl", ".pt", ".pkl"):
            raise ValueError(f"{path}: {path.suffix} files are not read; save it as .csv or .xlsx")
        else:
            reader = svmlight if svmlight.recognises(path, request) else delimited
            yield from reader.read(path, request)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {request.format.encoding or 'UTF-8'} text; save it as CSV UTF-8, or "
            "set data.encoding (Excel's plain CSV is cp1252 in western languages)"
        ) from error
    except (pa.ArrowException, zlib.error, EOFError, OSError, LookupError) as error:
        if isinstance(error, KeyError | IndexError | MemoryError):
            raise
        raise ValueError(f"{path} cannot be read: {error}") from error


def joined(batches: Iterable[Raw], source: str) -> Raw:
    parts: list[Any] = [batch for batch in batches if len(batch)]
    if not parts:
        raise ValueError(f"{source} has no rows")
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], Matrix):
        x = stacked([part.x for part in parts])
        return replace(
            parts[-1], x=x, labels=pa.chunked_array([p.labels for p in parts]), first_row=0
        )
    if any(part.names != parts[0].names for part in parts):
        raise ValueError(f"{source} has a column of lists that differ in length")
    pieces = zip(*(part.columns for part in parts), strict=True)
    chunks = ([c for piece in column for c in pa.chunked_array(piece).chunks] for column in pieces)
    return replace(parts[0], columns=list(map(pa.chunked_array, chunks)))


def own_test_set(source: str) -> Matrix | None:
    path = Path(source).expanduser()
    return (
        arrays.read_idx(path, "t10k", "test") if path.is_dir() and not is_builtin(source) else None
    )
