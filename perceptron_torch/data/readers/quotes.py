"""Quotes as people type them, rewritten as the standard ones that Arrow reads.

Left alone, Arrow would drop the quotes of `"Hi" she said`, and let a quote that is never closed
swallow the rows below it.
"""

import re

from perceptron_torch.data.readers.lines import Lines, count_lines
from perceptron_torch.inputs.limits import MAX_ROW_CHARACTERS
from perceptron_torch.output.text import quoted

QUOTED = r'"(?:[^"]++|"")*+"'
# Tab-separated text often has no quoting. Two stray quotes must not join its rows into one cell.
_QUOTED_AMONG_TABS = r'(?:"(?:[^"\r\n]++|"")*+"|"(?:[^"\t]++|"")*+")'
_SINGLE_QUOTED = r"'(?:[^'\t\r\n]++|'')*+'"


def standardize(text: str, delimiter: str, lines: Lines | None = None) -> str:
    """A cell is quoted if it starts and ends with a quote. Any other is read as written.

    `lines` is the file that `text` came from, for a quoted cell that goes on past its end.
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
    pieces, done = [], 0
    while (at := _match(standard, text, done).end()) < len(text):
        before = text[done:at].rstrip(blanks)
        is_inside_cell = bool(before) and before[-1] not in delimiter + "\r\n"
        if not is_inside_cell and lines and still_open.match(text, at):
            text += _until_closed(lines, is_tab)
        found = _match(cell, text, at)
        if is_inside_cell:
            pieces.append(text[done : found.end()])
        elif found["quoted"]:
            mark = text[at]
            pieces += before, quoted(found["quoted"][1:-1].replace(2 * mark, mark))
        elif lines and not is_tab and text[at] == '"' and found[0].count('"') == 1:
            raise ValueError(
                f"{lines.path}: a quote on line {lines.count - count_lines(text[at:]) + 1:,} is "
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
