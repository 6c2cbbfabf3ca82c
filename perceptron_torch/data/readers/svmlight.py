"""svmlight/LIBSVM files, kept sparse."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from perceptron_torch.data.raw import Matrix, Table
from perceptron_torch.data.readers.layout import Request
from perceptron_torch.data.readers.lines import open_lines
from perceptron_torch.inputs.limits import MAX_FEATURES
from perceptron_torch.inputs.rows import as_rows

_LINE = re.compile(r"(\s*[+-]?[\d.][\d.,eE+-]*)?(\s+qid:\d+)?(\s+\d+:[^\s:,;]+)+\s*")


def recognises(path: Path, request: Request) -> bool:
    with open_lines(path, request.format.encoding) as file:
        lines = (line.partition("#")[0] for line in file.read(1 << 16).splitlines())
        first = next((line for line in lines if len(line.split()) > 1), "")
    return request.format.delimiter is None and _LINE.fullmatch(first) is not None


def read(path: Path, request: Request) -> Iterator[Matrix]:
    blocks, about = _blocks(path, request), request.expected.about if request.expected else None
    if about is None:  # Training must see every line to know the width.
        from scipy import sparse

        matrices, parts = zip(*blocks, strict=True)
        width = max(x.shape[1] for x in matrices)
        for x in matrices:
            x.resize(x.shape[0], width)
        blocks = iter([(sparse.vstack(matrices, "csr"), [y for part in parts for y in part])])

    source, first_row = str(path), 0
    for x, spelled in blocks:
        # Other files follow the training file: in them, feature 0 may merely be absent.
        first = about.first_index if about else None
        first = int(not (x.indices == 0).any()) if first is None else first
        x, notes = x[:, first:] if first else x, []
        if about:
            width = sum(column.is_feature for column in about.columns) or about.features
            if x.shape[1] > width:
                notes.append(f"ignored features past the {width:,} seen in training")
            x.resize(x.shape[0], width)
        comma = "," if any("," in cell for cell in spelled) else None  # Several labels a row.
        labels = Table([pa.array(spelled, pa.string())], ["first field"], source, comma, first_row)
        yield Matrix(
            as_rows(x), labels, source, first_index=first, first_row=first_row, notes=notes
        )
        first_row += x.shape[0]


def _blocks(path: Path, request: Request) -> Iterator[tuple[Any, list[str]]]:
    """Each block's features, and its labels as they are spelled."""
    with open_lines(path, request.format.encoding) as file:
        while text := file.read():
            lines = text.splitlines()
            starts = (line.partition("#")[0].split(None, 1) for line in lines)
            labels = ["" if ":" in words[0] else words[0] for words in starts if words]
            yield _parse(lines, file.number_of(text), path), labels


def _parse(lines: list[str], first_line: int, path: Path) -> Any:
    from sklearn.datasets import load_svmlight_file

    fault = f"a feature's index is past the limit of {MAX_FEATURES:,}"
    try:
        content = io.BytesIO("\n".join(lines).encode())
        x, _ = load_svmlight_file(content, zero_based=True, dtype="f4", multilabel=True)
        if x.shape[1] <= MAX_FEATURES:
            return x
    except (ValueError, OverflowError) as error:
        fault = str(error) if isinstance(error, ValueError) else fault
    if half := len(lines) // 2:  # The parser does not say where it failed, so try each half.
        _parse(lines[:half], first_line, path)
        _parse(lines[half:], first_line + half, path)
    raise ValueError(f"{path}: line {first_line}: {fault}")
