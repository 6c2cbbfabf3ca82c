"""One sheet of an .xlsx file."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from perceptron_torch.data.raw import Table
from perceptron_torch.data.readers.frames import column_of
from perceptron_torch.data.readers.layout import SAMPLE_ROWS, Request, find_layout
from perceptron_torch.inputs.limits import MAX_SHEET_CELLS
from perceptron_torch.output import text


def read(path: Path, request: Request) -> Iterator[Table]:
    try:
        rows = _values(path, request.format.sheet)
    except (KeyError, SyntaxError) as error:
        raise ValueError(f"{path} is not a readable .xlsx file: {error}") from error
    sample = [["" if v is None else str(v).strip() for v in row] for row in rows[:SAMPLE_ROWS]]
    layout = find_layout(sample, request, str(path))
    columns = zip(*rows[layout.first_data_row :], strict=True)
    yield layout.table([column_of(list(column), request.format.decimal) for column in columns])


def _values(path: Path, name: str | None) -> list[list[Any]]:
    """Numbers, text and `None`, from the first row that is not empty to the last."""
    from openpyxl import load_workbook
    from openpyxl.cell.read_only import EMPTY_CELL

    rows: list[list[Any]] = []
    valueless, width = set(), 0
    with closing(load_workbook(path, read_only=True, data_only=True)) as book:
        sheet = _sheet(book, name, path)
        for cells in _rows(sheet):
            valueless |= {c.coordinate for c in cells if c is not EMPTY_CELL and _is_valueless(c)}
            row = [c.value if type(c.value) in (int, float) else _text(c.value) for c in cells]
            while row and row[-1] is None:
                row.pop()
            rows.append(row)
            width = max(width, len(row))
            if len(rows) * max(width, 50) > MAX_SHEET_CELLS:  # Even an empty row takes memory.
                raise ValueError(f"{path} spans more than the limit of {MAX_SHEET_CELLS:,} cells")
    if valueless:  # Either blank cells with a style, or formulas that were never calculated.
        with closing(load_workbook(path, read_only=True)) as book:
            for cell in (cell for cells in _rows(book[sheet.title]) for cell in cells):
                if cell.data_type == "f" and cell.coordinate in valueless:
                    raise ValueError(
                        f"{path}: the formula in cell {cell.coordinate} has no stored value; "
                        "open the file in a spreadsheet program, recalculate and save it"
                    )
    filled = [number for number, row in enumerate(rows) if row]
    rows = rows[filled[0] : filled[-1] + 1] if filled else []
    return [row + [None] * (width - len(row)) for row in rows]


def _is_valueless(cell: Any) -> bool:
    return cell.value is None and cell.data_type == "n"


def _text(value: Any) -> str | None:
    return None if value is None or not str(value).strip() else str(value)


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # The size that a sheet claims is often wrong.
    return sheet.iter_rows()


def _sheet(book: Any, name: str | None, path: Path) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets if sheet.sheet_state == "visible"}
    if name is None and len(sheets) > 1:
        filled = [t for t in sheets if any(_text(c.value) for r in _rows(sheets[t]) for c in r)]
        if len(filled) > 1:
            raise ValueError(f"{path} has several sheets ({text.listed(filled)}); set data.sheet")
        name = filled[0] if filled else None
    if name is not None and name not in sheets:
        raise ValueError(f"{path} has no sheet {name!r}; it has {text.listed(list(sheets))}")
    return sheets[name or next(iter(sheets))]
