"""CSV and its like, through Arrow. Cells stay text until they are typed."""

import csv
import io
import itertools
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedsemi.core.errors import InputError
from fedsemi.data.header import HEADER_WITHIN, LANGUAGE_KEY, Reading, Wanted, find_header
from fedsemi.data.limits import check_columns, check_memory
from fedsemi.data.table import PADDING, Table, tidied
from fedsemi.data.text import read_text

_SEPARATORS = ",;\t|"
# Reading a text table takes at least this many times its size in memory.
_LEAST_GROWTH = 3


def read_delimited(path: Path, wanted: Wanted, header: bool) -> Table:
    check_memory(_LEAST_GROWTH * path.stat().st_size, path)
    text = read_text(path)
    above, names, separator = find_header(_readings(text), str(path), wanted if header else ())
    check_columns(len(names), path)
    numbered = [str(number + 1) for number in range(len(names))]
    content, lines, quoted = (text + "\n").encode(), text.count("\n") + 1, '"' in text
    del text
    ragged: list[pyarrow.csv.InvalidRow] = []

    def skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
        ragged.append(row)
        return "error" if row.text.strip(PADDING + separator) else "skip"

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
    # Prose has line breaks and commas of its own.
    prose = any(key == LANGUAGE_KEY for _, key in wanted)
    if skipped + len(cells) + len(ragged) < lines and not (prose and _quotes_pair_up(content, separator)):
        _refuse_swallowed_rows(table)
    return tidied(table)


def _readings(text: str) -> list[Reading]:
    """The first lines, cut at each separator that they hold. A name whose quote is still open keeps its line break."""
    lines = itertools.islice(io.StringIO(text[: 16 << 20]), HEADER_WITHIN)
    return [
        Reading(number, [name if name.endswith("\n") else name.strip(PADDING) for name in fields], separator)
        for number, line in enumerate(lines)
        for separator in [mark for mark in _SEPARATORS if mark in line] or ","
        for fields in csv.reader([line], delimiter=separator, skipinitialspace=True)
    ]


def _quotes_pair_up(content: bytes, separator: str) -> bool:
    """Whether every field that opens with a quote ends with one."""
    mark = re.escape(separator).encode()
    field = rb'(?:"(?:[^"]++|"")*+"|(?!")[^\n' + mark + rb"]*+)"
    return re.fullmatch(rb"(?:" + field + rb"[\n" + mark + rb"])*+", content) is not None


def _refuse_swallowed_rows(table: Table) -> None:
    """A quote that is never closed takes the following rows into one cell."""
    pattern = rf"\n([^\n]*[{table.separator}]){{{min(max(len(table.names) - 1, 1), 20)}}}"
    for index, column in enumerate(table.columns):
        swallowed = pc.match_substring_regex(column, pattern).to_numpy()
        table.refuse(index, swallowed, 'takes in the rows below it. Close or remove its opening quote (").')
