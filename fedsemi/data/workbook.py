"""A table from an Excel workbook, through openpyxl."""

import itertools
import warnings
import zipfile
import zlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import openpyxl

from fedsemi.core.errors import InputError
from fedsemi.data.header import HEADER_WITHIN, Reading, Wanted, find_header
from fedsemi.data.limits import check_memory, check_values, unpacked_size
from fedsemi.data.table import PADDING, Table, cell_text, from_cells

# openpyxl passes on whatever its parsers raise; those of XML raise kinds of SyntaxError.
_DAMAGED = (zipfile.BadZipFile, zlib.error, EOFError, SyntaxError, LookupError, ValueError, TypeError)


def read_workbook(path: Path, wanted: Wanted, header: bool) -> Table:
    try:
        check_memory(unpacked_size(path), path)
        # Its warnings are about styles and the like, which would be lost on saving.
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            sought = wanted if header else ()
            sheet, readings = _sheet(book, str(path), sought)
            origin = f"{path}, sheet {sheet.title!r}" if len(book.worksheets) > 1 else str(path)
            return _table(sheet, origin, find_header(readings, origin, sought), header)
    except InputError:
        raise
    except _DAMAGED as error:
        raise InputError(
            f"{path} cannot be read as an Excel workbook: {error!s:.200}. Save it again, without a password."
        ) from None


def _sheet(book: Any, origin: str, wanted: Wanted) -> tuple[Any, list[Reading]]:
    """The one sheet that has the wanted columns, with its first rows."""
    sheets = []
    for sheet in book.worksheets:
        # Some programs state a wrong size, and the rows beyond it would be lost.
        sheet.reset_dimensions()
        rows = itertools.islice(sheet.values, HEADER_WITHIN)
        top = [[cell_text(cell).strip(PADDING) for cell in row] for row in rows]
        width = max(map(len, top), default=0)
        readings = [Reading(above, names + [""] * (width - len(names))) for above, names in enumerate(top)]
        # A list of the columns, one below the other, has one wanted name in a row, and a table has them all.
        merit = max((reading.merit(wanted)[:2] for reading in readings), default=(0, 0))
        sheets.append((merit, sheet, readings))
    best, sheet, readings = max(sheets, key=lambda entry: entry[0])
    titles = [repr(other.title) for merit, other, _ in sheets if merit == best]
    if len(titles) > 1 and best == (len(wanted), 2):
        raise InputError(f"{origin} has a table in the sheets {', '.join(titles)}. Save one, or join them into one.")
    return sheet, readings


def _table(sheet: Any, origin: str, top: Reading, header: bool) -> Table:
    numbers, rows, width = [], [], len(top.names)
    for number, row in enumerate(sheet.values, 1):
        if number > top.above + header and row.count(None) < len(row):
            numbers.append(number)
            rows.append(row)
            width = max(width, len(row))
            check_values(len(rows), width, origin)
    names = top.names + [""] * (width - len(top.names))
    columns = [[row[index] if index < len(row) else None for row in rows] for index in range(width)]
    table = from_cells(origin, names if header else [""] * width, columns, numbers)
    return table if header else replace(table, names=[str(index + 1) for index in range(len(table.names))])
