"""A text file in blocks of whole lines, within the limits on size, and with standard quotes."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from perceptron_torch.inputs.limits import MAX_ROW_CHARACTERS, require_modest_expansion
from perceptron_torch.output.text import quoted

BLOCK_CHARACTERS = 4_000_000
ONE_COLUMN = "\x1f"  # The delimiter of a table that needs none.
QUOTED = r'"(?:[^"]++|"")*+"'
# Tab-separated text often has no quoting. Two stray quotes must not join its rows into one cell.
_QUOTED_AMONG_TABS = r'(?:"(?:[^"\r\n]++|"")*+"|"(?:[^"\t]++|"")*+")'
_SINGLE_QUOTED = r"'(?:[^'\t\r\n]++|'')*+'"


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
        self.count += _count_lines(text)
        self.characters += len(text)
        require_modest_expansion(self.path, self.characters)
        return text

    def number_of(self, rest: str) -> int:
        """The number of the line on which `rest`, the end of what was read, begins."""
        return self.count - _count_lines(rest) + 1


@contextmanager
def open_lines(path: Path, encoding: str | None) -> Iterator[Lines]:
    """Decompressed and decoded. Line endings stay as they are, since a cell may hold one."""
    with pa.input_stream(path) as stream:
        encoding = encoding or json.detect_encoding(stream.read(4))  # By the byte order mark.
    with io.TextIOWrapper(pa.input_stream(path), encoding, newline="") as file:
        yield Lines(path, file)


def unquoted(cell: str, mark: str = '"') -> str:
    return cell[1:-1].replace(2 * mark, mark) if cell.startswith(mark) else cell


def _count_lines(text: str) -> int:
    return text.count("\n" if "\n" in text else "\r")


def standardize_quotes(text: str, delimiter: str, lines: Lines | None = None) -> str:
    """A cell is quoted if it starts and ends with a quote. Any other is read as written.

    Left alone, Arrow would drop the quotes of `"Hi" she said`, and let a quote that is never closed
    swallow the rows below it. `lines` is the file, for a cell that goes on past the end of `text`.
    """
    if '"' not in text and "'" not in text:
        return text
    ends, is_tab = re.escape(delimiter) + r"\r\n", delimiter == "\t"
    blanks, double = " \t".replace(delimiter, ""), _QUOTED_AMONG_TABS if is_tab else QUOTED
    standard = re.compile(
        rf"""(?:[^"']++|(?<![^{ends}]){double}(?=[{ends}])|(?<=[^{ends}{blanks}])["'])*+"""
    )
    cell = re.compile(rf"(?P<quoted>{double}|{_SINGLE_QUOTED})[{blanks}]*(?=[{ends}])|[^{ends}]*")
    still_open = re.compile(r'"(?:[^"]++|"")*+\Z')
    pieces, done, needs_closing = [], 0, delimiter not in ("\t", ONE_COLUMN)
    while (at := _match(standard, text, done).end()) < len(text):
        before = text[done:at].rstrip(blanks)
        is_inside_cell = bool(before) and before[-1] not in delimiter + "\r\n"
        if not is_inside_cell and lines and still_open.match(text, at):
            text += _until_closed(lines, is_tab)
        found = _match(cell, text, at)
        if is_inside_cell:
            pieces.append(text[done : found.end()])
        elif found["quoted"]:
            pieces += before, quoted(unquoted(found["quoted"], text[at]))
        elif lines and needs_closing and text[at] == '"' and found[0].count('"') == 1:
            raise ValueError(
                f"{lines.path}: a quote on line {lines.number_of(text[at:]):,} is "
                f"not closed at the end of a cell, within the limit of {MAX_ROW_CHARACTERS:,} "
                "characters; close it or remove it"
            )
        else:
            pieces += before, quoted(found[0])
        done = found.end()
    return "".join(pieces) + text[done:]


def _match(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    found = pattern.match(text, at)
    assert found is not None  # The patterns also match nothing.
    return found


def _until_closed(lines: Lines, is_tab: bool) -> str:
    more, limit = [], lines.characters + MAX_ROW_CHARACTERS
    while lines.characters < limit and (line := lines.read(0)):
        more.append(line)
        if line.count('"') % 2 or (is_tab and "\t" in line):
            break
    return "".join(more)
