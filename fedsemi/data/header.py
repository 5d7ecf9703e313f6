"""Finding the header among a table's first rows, which may start with a title."""

from collections.abc import Sequence
from typing import NamedTuple

from fedsemi.core.errors import InputError
from fedsemi.data.table import NUMERAL, fold, no_column

HEADER_WITHIN = 50
LANGUAGE_KEY = "data.language_column"

Wanted = Sequence[tuple[str, str]]
"""The columns that must exist, each with the key that names it."""


class Reading(NamedTuple):
    """One way to cut a row into names."""

    above: int
    """The number of rows before it."""
    names: list[str]
    separator: str = ","

    def merit(self, wanted: Wanted) -> tuple[int, ...]:
        found = {fold(name) for name, _ in wanted}.intersection(map(fold, self.names))
        # A title has one filled cell.
        filled = min(sum(map(bool, self.names)), 2)
        return len(found), filled, len(self.names), -self.above


def find_header(readings: list[Reading], origin: str, wanted: Wanted) -> Reading:
    """The first row with the wanted columns. If none is wanted, the first row of data."""
    if not any(any(reading.names) for reading in readings):
        raise InputError(f"{origin} has no table in its first {HEADER_WITHIN} rows. Export it again.")
    best = max(readings, key=lambda reading: reading.merit(wanted))
    alike = [reading for reading in readings if reading.separator == best.separator]
    if not wanted:
        return next(reading for reading in alike if any(reading.names))
    for above, names, _ in alike:
        if above <= best.above and len(names) > 1 and names[-1].endswith("\n"):
            raise InputError(f"{origin}, row {above + 1}: the name {names[-1]!r:.40} has a line break. Remove it.")
    for name, key in wanted:
        if fold(name) not in map(fold, best.names):
            raise no_column(origin, name, key, best.names)
    numbered = [str(number) for number in range(len(best.names) + 1)]
    if all(map(NUMERAL.fullmatch, best.names)) and best.names not in (numbered[:-1], numbered[1:]):
        raise InputError(f"{origin}, row {best.above + 1} holds numbers, not names. Set data.header = false.")
    # Rows above the header are skipped, so none of them may be data.
    for above, names, _ in alike:
        full = above < best.above and len(names) == len(best.names)
        if full and sum(bool(NUMERAL.fullmatch(name)) for name in names) > 1:
            raise InputError(f"{origin}, row {above + 1} is data above the header. Move or delete it.")
    return best
