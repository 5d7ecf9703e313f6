"""The one reader of tables: CSV, TSV and Parquet, through Arrow. Cells stay text until they are typed."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from fedsemi.data.limits import MAX_COLUMNS, check_file, check_memory, check_values
from fedsemi.errors import InputError, did_you_mean

PARQUET_SUFFIXES = (".parquet", ".pq")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50
# Reading a text table takes at least this many times its size in memory.
_LEAST_GROWTH = 3
_NUMERAL = re.compile(r"[-+]?[\d.,]+")
# Arrow leaves the quotes on a field that follows a space.
_PADDING = ' \t\r\n\0"\u00a0\u202f\u3000'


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
            raise _no_column(self.origin, name, key, self.names)
        if len(found) > 1:
            raise InputError(f"{self.origin} has {len(found)} columns called {name!r}. Rename all but one.")
        return found[0]

    def text(self, column: int) -> pa.ChunkedArray:
        """The column's cells, with "" for a blank."""
        try:
            return pc.fill_null(self.columns[column].cast(pa.string()), "")
        except pa.ArrowException:
            raise InputError(
                f"{self.origin}, column {self.names[column]!r} holds {self.columns[column].type}, which is "
                "neither text nor a number. List it in data.drop_columns, or load it with a function."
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


def read_table(path: Path, wanted: Sequence[tuple[str, str]], header: bool = True) -> Table:
    """`wanted` holds the columns that must exist, each with the key that names it. The header is the first
    row that has them. Without a header, columns are called 1, 2, and so on."""
    check_file(path)
    try:
        if path.suffix.lower() in PARQUET_SUFFIXES:
            return _read_parquet(path)
        return _read_text(path, wanted, header)
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it again as "CSV UTF-8".') from None
    except (pa.ArrowException, csv.Error, OSError) as error:
        raise InputError(f"{path} cannot be read as a table: {error!s:.200}. Export it again.") from None


def from_arrow(content: pa.Table, origin: str) -> Table:
    kept = [index for index, name in enumerate(content.column_names) if not name.startswith("__index_level_")]
    names = [content.column_names[index].strip() for index in kept]
    return _tidied(Table(origin, names, content.select(kept).columns, np.arange(len(content)) + 1))


def _read_parquet(path: Path) -> Table:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        check_values(file.metadata.num_rows, file.metadata.num_columns, path)
        return from_arrow(file.read(), str(path))


def _read_text(path: Path, wanted: Sequence[tuple[str, str]], header: bool) -> Table:
    check_memory(_LEAST_GROWTH * path.stat().st_size, path)
    text = path.read_text(encoding="utf-8-sig")
    above, separator, names = _header(text, str(path), wanted if header else ())
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}.")
    numbered = [str(number + 1) for number in range(len(names))]
    content, lines, quoted = (text + "\n").encode(), text.count("\n") + 1, '"' in text
    del text
    ragged: list[pyarrow.csv.InvalidRow] = []

    def skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
        ragged.append(row)
        return "error" if row.text.strip(_PADDING + separator) else "skip"

    skipped = above + header
    try:
        cells = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            # Only a single thread can number the rows. Wide tables need large blocks.
            pyarrow.csv.ReadOptions(use_threads=False, block_size=16 << 20, skip_rows=skipped, column_names=numbered),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=quoted,
                ignore_empty_lines=False,
                invalid_row_handler=skip_if_blank,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbered, pa.string())),
        )
    except pa.ArrowInvalid:
        if skipped >= lines:
            raise InputError(f"{path} has a header and no rows.") from None
        if not ragged:
            raise
        raise InputError(
            f"{path}, row {ragged[-1].number} has {ragged[-1].actual_columns} fields where the table has "
            f"{len(names)}: {ragged[-1].text!r:.80}. Complete or delete the row, and put a value that holds "
            f"{separator!r} in double quotes."
        ) from None
    numbers = np.arange(len(cells) + len(ragged)) + skipped + 1
    numbers = np.delete(numbers, [row.number - skipped - 1 for row in ragged])
    table = Table(str(path), names if header else numbered, cells.columns, numbers, separator)
    if skipped + len(cells) + len(ragged) < lines:
        _refuse_swallowed_rows(table)
    return _tidied(table)


def _header(text: str, origin: str, wanted: Sequence[tuple[str, str]]) -> tuple[int, str, list[str]]:
    """The number of lines above the header, its separator and its names."""
    lines = list(itertools.islice(io.StringIO(text[: 16 << 20]), _HEADER_WITHIN))
    readings = [
        (number, separator, [name.strip(_PADDING) for name in fields])
        for number, line in enumerate(lines)
        for separator in [mark for mark in _SEPARATORS if mark in line] or ","
        for fields in csv.reader([line], delimiter=separator, skipinitialspace=True)
    ]
    if not any(any(names) for _, _, names in readings):
        raise InputError(f"{origin} has no table in its first {_HEADER_WITHIN} lines. Export it again.")
    sought = {fold(name) for name, _ in wanted}

    def merit(reading: tuple[int, str, list[str]]) -> tuple[int, ...]:
        number, _, names = reading
        # A title has one filled cell.
        filled = min(sum(map(bool, names)), 2)
        return len(sought.intersection(map(fold, names))), filled, len(names), -number

    best = max(readings, key=merit)
    if not wanted:
        return next(reading for reading in readings if reading[1] == best[1] and any(reading[2]))
    for number, line in enumerate(lines[: best[0] + 1]):
        fields = next(csv.reader([line], delimiter=best[1], skipinitialspace=True))
        if len(fields) > 1 and fields[-1].endswith("\n"):
            raise InputError(f"{origin}, row {number + 1}: the name {fields[-1]!r:.40} has a line break. Remove it.")
    for name, key in wanted:
        if fold(name) not in map(fold, best[2]):
            raise _no_column(origin, name, key, best[2])
    numbered = [str(number) for number in range(len(best[2]) + 1)]
    if all(map(_NUMERAL.fullmatch, best[2])) and best[2] not in (numbered[:-1], numbered[1:]):
        raise InputError(f"{origin}, row {best[0] + 1} holds numbers, not names. Set data.header = false.")
    # Rows above the header are skipped, so none of them may be data.
    for number, separator, names in readings:
        full = number < best[0] and separator == best[1] and len(names) == len(best[2])
        if full and sum(bool(_NUMERAL.fullmatch(name)) for name in names) > 1:
            raise InputError(f"{origin}, row {number + 1} is data above the header. Move or delete it.")
    return best


def _no_column(origin: str, name: str, key: str, names: list[str]) -> InputError:
    listed = ", ".join(f"{own!r:.40}" for own in names[:30]) + (", ..." if len(names) > 30 else "")
    fix = f"Set {key} to one of them." if key else f"Name one of them {name!r}."
    hint = did_you_mean(name, names[:1000], repr)
    if key and any(map(_NUMERAL.fullmatch, names)):
        hint += " If the file has no header, set data.header = false."
    return InputError(f"{origin} has no column {name!r}. Its columns are: {listed}. {fix}{hint}")


def _refuse_swallowed_rows(table: Table) -> None:
    """A quote that is never closed takes the following rows into one cell."""
    pattern = rf"\n([^\n]*[{table.separator}]){{{min(max(len(table.names) - 1, 1), 20)}}}"
    for index, column in enumerate(table.columns):
        swallowed = pc.match_substring_regex(column, pattern).to_numpy()
        table.refuse(index, swallowed, 'takes in the rows below it. Close or remove its opening quote (").')


def _tidied(table: Table) -> Table:
    """Without the padding of cells, blank rows, and the nameless blank columns of trailing separators."""
    names, columns, used = [], [], np.zeros(len(table), bool)
    for name, column in zip(table.names, table.columns, strict=True):
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            column = pc.utf8_trim(column, _PADDING)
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
