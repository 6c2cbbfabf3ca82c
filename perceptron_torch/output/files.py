"""Writing files so that a crash or a full disk never leaves half of one."""

import csv
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from perceptron_torch.output import text

PARTIAL = ".partial"


@contextmanager
def replacing(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Open a file that takes the place of `path` only once it is complete."""
    options: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": ""}
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
        with open(path, mode, **options) as file:
            yield file
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        with open(partial, mode, **options) as file:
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
        csv.writer(file, lineterminator="\n").writerows(map(text.cell, row) for row in rows)


def write_records(path: Path, records: Sequence[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(name for record in records for name in record))
    write_csv(path, [names, *([record.get(name) for name in names] for record in records)])
