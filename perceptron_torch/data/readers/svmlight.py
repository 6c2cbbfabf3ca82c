"""svmlight/LIBSVM files, kept sparse."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from perceptron_torch.data.raw import Matrix, Request
from perceptron_torch.data.readers.lines import open_lines
from perceptron_torch.inputs.limits import MAX_FEATURES
from perceptron_torch.inputs.rows import as_rows

_LINE = re.compile(r"\s*[+-]?[\d.][\d.eE+-]*(\s+qid:\d+)?(\s+\d+:[^\s:,;]+)+\s*")


def recognises(path: Path, request: Request) -> bool:
    with open_lines(path, request.format.encoding) as file:
        lines = (line.partition("#")[0] for line in file.read(1 << 16).splitlines())
        first = next((line for line in lines if len(line.split()) > 1), "")
    return request.format.delimiter is None and _LINE.fullmatch(first) is not None


def read(path: Path, request: Request) -> Iterator[Matrix]:
    blocks = _blocks(path, request)
    if request.features is None:  # Training must see every line to know the width.
        from scipy import sparse

        matrices, parts = zip(*blocks, strict=True)
        width = max(x.shape[1] for x in matrices)
        for x in matrices:
            x.resize(x.shape[0], width)
        blocks = iter([(sparse.vstack(matrices, "csr"), [y for part in parts for y in part])])

    first_row = 0
    for x, spelled in blocks:
        # Other files follow the training file: in them, feature 0 may merely be absent.
        first = request.first_index
        first = int(not (x.indices == 0).any()) if first is None else first
        x = x[:, first:] if first else x
        notes = []
        if request.features is not None:
            if x.shape[1] > request.features:
                notes.append(f"ignored features past the {request.features:,} seen in training")
            x.resize(x.shape[0], request.features)
        labels = pa.array(spelled, pa.string())
        yield Matrix(as_rows(x), labels, str(path), None, first, first_row=first_row, notes=notes)
        first_row += x.shape[0]


def _blocks(path: Path, request: Request) -> Iterator[tuple[Any, list[str]]]:
    above = 0
    with open_lines(path, request.format.encoding) as file:
        while lines := file.read().splitlines():
            try:
                x = _parse(lines)
            except ValueError as error:
                raise ValueError(f"{path}: line {above + _bad_line(lines) + 1}: {error}") from None
            starts = (line.partition("#")[0].split(None, 1) for line in lines)
            yield x, [words[0] for words in starts if words]
            above += len(lines)


def _parse(lines: list[str]) -> Any:
    from sklearn.datasets import load_svmlight_file

    too_wide = ValueError(f"a feature's index is past the limit of {MAX_FEATURES:,}")
    try:
        x, _ = load_svmlight_file(
            io.BytesIO("\n".join(lines).encode()), zero_based=True, dtype="f4"
        )
    except OverflowError:
        raise too_wide from None
    if x.shape[1] > MAX_FEATURES:
        raise too_wide
    return x


def _bad_line(lines: list[str]) -> int:
    """The parser does not say where it failed, so find out by halving."""
    if len(lines) == 1:
        return 0
    half = len(lines) // 2
    try:
        _parse(lines[:half])
    except ValueError:
        return _bad_line(lines[:half])
    return half + _bad_line(lines[half:])
