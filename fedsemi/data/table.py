"""A table's cells, whatever format they came in."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsemi.core.errors import InputError, did_you_mean

NUMERAL = re.compile(r"[-+]?[\d.,]+")
# Arrow leaves the quotes on a field that follows a space.
PADDING = ' \t\r\n\0"\u00a0\u200b\u202f\u3000\ufeff'


@dataclass(frozen=True)
class Table:
    origin: str
    names: list[str]
    columns: list[pa.ChunkedArray]
    row_numbers: NDArray[np.int64]
    """Each row's number as a spreadsheet shows it."""
    separator: str = ","

    def __len__(self) -> int:
        return len(self.row_numbers)

    def find(self, name: str, key: str = "") -> int:
        """The column called `name`, whatever its letter case and spacing."""
        exact = [index for index, own in enumerate(self.names) if own == name]
        found = exact or [index for index, own in enumerate(self.names) if fold(own) == fold(name)]
        if not found:
            raise no_column(self.origin, name, key, self.names)
        if len(found) > 1:
            raise InputError(f"{self.origin} has {len(found)} columns called {name!r}. Rename all but one.")
        return found[0]

    def text(self, column: int) -> pa.ChunkedArray:
        """The column's cells, with "" for a blank."""
        try:
            return pc.fill_null(self.columns[column].cast(pa.string()), "")
        except pa.ArrowException:
            raise InputError(
                f"{self.origin}, column {self.names[column]!r} holds lists or the like, not text or numbers. "
                "List it in data.drop_columns, or load it with a function."
            ) from None

    def categories(self, column: int) -> tuple[NDArray[np.int64], list[str]]:
        """Each row's index into the column's distinct texts, which stand in order of appearance."""
        raw = self.text(column).combine_chunks().dictionary_encode()
        texts = pc.replace_substring_regex(raw.dictionary, r"[\s\x{a0}]+", " ").to_pylist()
        tidy = pa.array([unicodedata.normalize("NFC", text) for text in texts]).dictionary_encode()
        return tidy.indices.to_numpy()[raw.indices.to_numpy()].astype(np.int64), tidy.dictionary.to_pylist()

    def refuse(self, column: int, faulty: NDArray[np.bool_], problem: str) -> None:
        """Raise on the first faulty cell of a column, if there is one."""
        if faulty.any():
            row, others = int(faulty.argmax()), int(faulty.sum()) - 1
            cell = self.text(column)[row].as_py()
            raise InputError(
                f"{self.origin}, row {self.row_numbers[row]}{f' (and {others:,} more)' if others else ''}, "
                f"column {self.names[column]!r}: {f'{cell!r:.60}' if cell else 'a blank'} {problem}"
            )


def fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def from_arrow(content: pa.Table, origin: str) -> Table:
    kept = [index for index, name in enumerate(content.column_names) if not name.startswith("__index_level_")]
    names = [content.column_names[index].strip() for index in kept]
    return tidied(Table(origin, names, content.select(kept).columns, np.arange(len(content)) + 1))


def from_cells(origin: str, names: list[str], columns: Iterable[Sequence[Any]], row_numbers: Sequence[int]) -> Table:
    """From Python's values, with None for a blank."""
    return tidied(
        Table(origin, names, [pa.chunked_array([_column(cells)]) for cells in columns], np.array(row_numbers))
    )


def _column(cells: Sequence[Any]) -> pa.Array:
    kinds = set(map(type, cells)) - {type(None)}
    if kinds & {list, dict}:
        # Refused when it is read, so that such a column can still be dropped.
        return pa.nulls(len(cells), pa.list_(pa.null()))
    if kinds and kinds <= {int, float}:
        with suppress(OverflowError, pa.ArrowInvalid):  # Long ids stay whole as text.
            return pa.array(cells)
    return pa.array([None if cell is None else cell_text(cell) for cell in cells], pa.string())


def cell_text(cell: Any) -> str:
    if isinstance(cell, float):
        # A fourth decimal shows that the point in 1.234 is no thousands mark.
        return re.sub(r"(\.\d{3})$", r"\g<1>0", repr(cell).removesuffix(".0"))
    return "" if cell is None else str(cell)


def no_column(origin: str, name: str, key: str, names: list[str]) -> InputError:
    listed = ", ".join(f"{own!r:.40}" for own in names[:30]) + (", ..." if len(names) > 30 else "")
    fix = f"Set {key} to one of them." if key else f"Name one of them {name!r}."
    hint = did_you_mean(name, names[:1000], repr)
    if key and any(map(NUMERAL.fullmatch, names)):
        hint += " If the file has no header, set data.header = false."
    return InputError(f"{origin} has no column {name!r}. Its columns are: {listed}. {fix}{hint}")


def tidied(table: Table) -> Table:
    """Without the padding of cells, blank rows, and the nameless blank columns of trailing separators."""
    names, columns, used = [], [], np.zeros(len(table), bool)
    for name, column in zip(table.names, table.columns, strict=True):
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            column = pc.utf8_trim(column, PADDING)
            filled = pc.fill_null(pc.not_equal(column, ""), False).to_numpy()
        else:
            filled = column.is_valid().to_numpy()
        used |= filled
        if name or filled.any():
            names.append(name)
            columns.append(column)
    if not used.any():
        raise InputError(f"{table.origin} has a header and no rows.")
    last = len(used) - int(used[::-1].argmax())
    columns = [column[:last] if used[:last].all() else column.filter(used) for column in columns]
    return Table(table.origin, names, columns, table.row_numbers[used], table.separator)
