"""A text file in blocks of whole lines, within the limits on size."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from perceptron_torch.inputs.limits import MAX_ROW_CHARACTERS, require_modest_expansion

BLOCK_CHARACTERS = 4_000_000


@dataclass
class Lines:
    path: Path
    file: io.TextIOBase
    count: int = 0  # The lines read so far.
    characters: int = 0

    def read(self, least: int | None = None) -> str:
        """A block, or `least` characters, and the rest of the last line. Empty at the end."""
        text = self.file.read(BLOCK_CHARACTERS if least is None else least)
        begun = len(text) - 1 - max(text.rfind("\n"), text.rfind("\r"))
        rest = self.file.readline(MAX_ROW_CHARACTERS + 2)
        if begun + len(rest.rstrip("\r\n")) > MAX_ROW_CHARACTERS:
            raise ValueError(
                f"{self.path} has a line past the limit of {MAX_ROW_CHARACTERS:,} characters"
            )
        text += rest
        text += "\n" if text and text[-1] not in "\r\n" else ""
        self.count += count_lines(text)
        self.characters += len(text)
        require_modest_expansion(self.path, self.characters)
        return text


@contextmanager
def open_lines(path: Path, encoding: str | None) -> Iterator[Lines]:
    """Decompressed and decoded. Line endings stay as they are, since a cell may hold one."""
    with pa.input_stream(path) as stream:
        encoding = encoding or json.detect_encoding(stream.read(4))  # By the byte order mark.
    with io.TextIOWrapper(pa.input_stream(path), encoding, newline="") as file:
        yield Lines(path, file)


def count_lines(text: str) -> int:
    return text.count("\n" if "\n" in text else "\r")
