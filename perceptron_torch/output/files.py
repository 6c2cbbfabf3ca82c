"""Writing files so that a crash or a full disk never leaves half of one."""

import errno
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from perceptron_torch.output import text

PARTIAL = ".partial"


def is_open_as(path: Path, descriptor: int) -> bool:
    """Whether `path` is where that descriptor leads, as /dev/stdout is for 1."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False


@contextmanager
def replacing(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Open a file that takes the place of `path` only once it is complete."""
    options: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": ""}
    exists = path.exists()
    is_stream = path.parent.name == "fd" and path.name.isdigit()  # Such as /dev/fd/3.
    if exists and (is_stream or not path.is_file() or is_open_as(path, 1) or is_open_as(path, 2)):
        # The shell opened it, and has already emptied it if that was wanted.
        with open(path, mode.replace("w", "a"), **options) as file:
            yield file
        return
    path = path.resolve()
    # A name of its own, so that two writers at once never share a file.
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(6)}{PARTIAL}")
    try:
        if exists and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")
        with open(partial, mode.replace("w", "x"), **options) as file:
            if exists:
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename not in (None, str(partial)) or error.errno is None:
            raise
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error
    finally:
        if partial.exists():
            partial.unlink()


def write(path: Path, content: str | bytes | memoryview) -> None:
    with replacing(path, "w" if isinstance(content, str) else "wb") as file:
        file.write(content)


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    with replacing(path) as file:
        file.writelines((",".join(map(text.csv_cell, row)) or '""') + "\n" for row in rows)


def write_records(path: Path, records: Sequence[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(name for record in records for name in record))
    write_csv(path, [names, *([record.get(name) for name in names] for record in records)])
