"""Refusing a row of sums, which would pass for a record, a class and a client."""

import re
from collections import Counter

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsemi.core.errors import InputError
from fedsemi.data.table import Table

# Among fewer numbers, one may be the sum of the others by chance.
_LEAST_TERMS = 8
# Cells are often saved with fewer digits than their sum was taken from.
_ROUNDING = 1e-3
# Some of the row's numbers may be means; but in a wide table, one column may add up by chance.
_LEAST_SHARE = 0.25
_SUMMARY = r"(?i)^((grand |sub-?)?totals?|sum|mean|average):?$"
_SUBTOTAL = r"(?i)^(sub-?total\b.*|.+ (sub-?)?total:?)$"
_PROBLEM = "marks a row of totals, which is no record. Delete the row."


def refuse_sums(table: Table, numbers: dict[int, NDArray[np.float64]]) -> None:
    """By its numbers, wherever the row stands and whatever it is called."""
    sums = {column: row for column, values in numbers.items() if (row := _sum_of_others(values)) is not None}
    for row, count in Counter(sums.values()).most_common(1):
        if count >= _LEAST_SHARE * sum(not np.isnan(values[row]) for values in numbers.values()):
            name = next(table.names[column] for column in sums if sums[column] == row)
            raise InputError(
                f"{table.origin}, row {table.row_numbers[row]} holds the totals of the other rows, as in column "
                f"{name!r}, and is no record. Delete the row."
            )


def refuse_named_totals(table: Table, client: int | None) -> None:
    """By its name, which also finds means and subtotals. A name that recurs may be a firm's or a category's."""
    for column in {0, client or 0}:
        last = table.columns[column][len(table) - 1].as_py()
        if isinstance(last, str) and re.match(_SUMMARY, last):
            same = pc.equal(table.text(column), last).to_numpy()
            if same.sum() == 1:
                table.refuse(column, same, _PROBLEM)
    if client is not None:
        cells = table.text(client)
        if subtotals := [name for name in pc.unique(cells).to_pylist() if re.match(_SUBTOTAL, name)]:
            same = pc.equal(cells, subtotals[0]).to_numpy()
            if same.sum() == 1 or subtotals[0].lower().startswith("sub"):
                table.refuse(client, same, _PROBLEM)


def _sum_of_others(values: NDArray[np.float64]) -> int | None:
    filled = np.where(np.isnan(values), 0, values)
    row = int(np.abs(filled).argmax())
    total, filled[row] = filled[row], 0
    if abs(filled.sum() - total) > _ROUNDING * abs(total) or np.count_nonzero(filled) < _LEAST_TERMS:
        return None
    # Signed values, such as 1 and -1, may cancel down to one of their own.
    return row if abs(total) > 2 * np.median(np.abs(filled[filled != 0])) and (filled != total).all() else None
