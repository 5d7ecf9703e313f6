"""Reading a column of a table as numbers, with either decimal mark."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsemi.data.table import Table

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "none", "unknown", "missing", "?", "-", "–", "—", ".")
_SPACES = r" '\x{a0}\x{202f}"
_GROUPING = {".": f"[,{_SPACES}]", ",": f"[.{_SPACES}]"}
_NUMBER = {
    mark: rf"(?i)^[-+−]?(((\d+|[1-9]\d?\d?({group}\d\d\d)+)([{mark}]\d*)?|[{mark}]\d+)"
    r"(e[-+]?\d+)?|inf|infinity)$"
    for mark, group in _GROUPING.items()
}
_SAMPLE = 1000

_CURRENCIES = (
    "USD EUR JPY GBP CNY RMB AUD CAD CHF HKD SGD SEK KRW NOK NZD INR MXN TWD ZAR BRL DKK PLN THB ILS IDR CZK AED TRY "
    "HUF CLP SAR PHP MYR COP RUB RON ARS EGP NGN KES PKR BDT VND UAH kr Rs Rp Fr"
)
_DIGITS = rf"(\d+([.,{_SPACES}]\d{{3}})*([.,]\d+)?|[.,]\d+)"
_PREFIX = rf"([A-Z]{{0,3}}\p{{Sc}}|({_CURRENCIES.replace(' ', '|')})\.?)"
_UNIT = r"([)+*-]|[%‰°\p{Sc}\pL][%°²³/.\p{Sc}\pL]*([ /]\pL+)?[23]?)"
# A number with a currency, a unit or an accountant's sign; an amount with cents after any word; or a decimal
# before anything at all, perhaps in brackets or quotes.
_DRESSED = (
    rf"^([(<>≤≥~=']*[-+−]?{_PREFIX}?[{_SPACES}]?[-+−]?{_DIGITS}[{_SPACES}]?{_UNIT}?"
    rf"|\pL{{3,}}[{_SPACES}]?[-+−]?[\d.,]+[.,]\d\d"
    r"""|([\pL.]+\d*\(|[\[("'=]*)[-+−]?\d+[.,]\d+[^\d.,].*)$"""
)
# Seats, stages and ranks, like 12B, 3a and 2nd.
_NUMBERED_CODE = r"^\d+([A-Za-fh-ln-z]|st|nd|rd|th)$"


class Numbers(NamedTuple):
    values: NDArray[np.float64]
    """NaN where the cell is missing or foreign."""
    foreign: NDArray[np.bool_]
    """The cells that are neither a number nor a way to write "missing"."""


def read_numbers(table: Table, column: int, decimal: str | None = None, fix: str = "") -> Numbers:
    """`decimal` is the decimal mark, if it is known. `fix` says what to do where the file leaves it open."""
    kind = table.columns[column].type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        values = table.columns[column].cast(pa.float64(), safe=False).to_numpy()
        return Numbers(values, np.zeros(len(table), bool))
    cells = table.text(column)
    mark = decimal or _proven_mark(cells[:_SAMPLE]) or _open_mark(table, column, fix)
    if mark == ".":
        try:
            return Numbers(cells.cast(pa.float64()).to_numpy(), np.zeros(len(table), bool))
        except pa.ArrowInvalid:
            pass  # Some cell is missing, grouped or foreign.
    numeric = pc.match_substring_regex(cells, _NUMBER[mark])
    plain = pc.replace_substring_regex(cells.filter(numeric), rf"{_GROUPING[mark]}|^\+", "")
    plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), "−", "-")
    values = np.full(len(table), np.nan)
    values[numeric.to_numpy()] = plain.cast(pa.float64()).to_numpy()
    missing = pc.is_in(pc.ascii_lower(cells), pa.array(MISSING))
    return Numbers(values, ~pc.or_(numeric, missing).to_numpy())


def holds_numbers(table: Table, column: int, numbers: Numbers) -> bool:
    """Whether most of a column's cells, or most of its distinct cells, are numbers, perhaps with a unit. The
    second finds numbers among which one word for "missing" prevails."""
    if not numbers.foreign.any():
        return True
    texts, counts = pc.value_counts(table.text(column).filter(numbers.foreign)).flatten()
    dressed = pc.match_substring_regex(texts, _DRESSED)
    # One letter after every number is a unit, and several make codes.
    if len(pc.unique(pc.utf8_slice_codeunits(texts, -1))) > 1:
        dressed = pc.and_not(dressed, pc.match_substring_regex(texts, _NUMBERED_CODE))
    dressed, counts = dressed.to_numpy(zero_copy_only=False), counts.to_numpy()
    plain = numbers.values[~np.isnan(numbers.values)]
    most_cells = len(plain) + counts[dressed].sum() >= counts[~dressed].sum()
    return bool(most_cells or len(np.unique(plain)) + dressed.sum() > (~dressed).sum())


def _fits(cells: pa.ChunkedArray) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    point, comma = (pc.match_substring_regex(cells, _NUMBER[mark]).to_numpy() for mark in ".,")
    return point, comma


def _proven_mark(cells: pa.ChunkedArray) -> str | None:
    """The mark of the cells that can be read in one way only, like 1,5 and unlike 1,500."""
    point, comma = _fits(cells)
    if (point == comma).all():
        return None
    return "." if point.sum() >= comma.sum() else ","


def _open_mark(table: Table, column: int, fix: str) -> str:
    """The mark of a column whose first cells do not tell: from its other cells, or else the other columns."""
    cells = table.text(column)
    has_point, has_comma = (pc.match_substring(cells, mark).to_numpy() for mark in ".,")
    marked = has_point | has_comma
    if not marked.any():
        return "."
    if mark := _proven_mark(cells.filter(marked)):
        return mark
    ambiguous = marked & _fits(cells)[0]
    if not ambiguous.any():
        return "."
    others = {_proven_mark(other[:_SAMPLE]) for other in table.columns if pa.types.is_string(other.type)}
    others.discard(None)
    if len(others) == 1:
        return str(others.pop())
    # Semicolons are how decimal commas are saved; elsewhere a lone point is a decimal point.
    if table.separator == ";" or others or (ambiguous & has_comma).any():
        table.refuse(column, ambiguous, f"could have a decimal mark or a thousands mark. {fix}")
    return "."
