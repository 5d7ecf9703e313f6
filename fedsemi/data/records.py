"""A table from JSON: a list of records, or one record on each line."""

import itertools
from typing import Any

from fedsemi.core.errors import InputError
from fedsemi.data.limits import check_columns, check_values
from fedsemi.data.table import Table, fold, from_cells


def from_records(values: list[Any], origin: str) -> Table:
    """Rows are numbered from 1, and a key that a record lacks is a blank."""
    records = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise InputError(f'{origin}, row {number}: {record!r:.60} is no record. Write each as {{"name": value}}.')
    if len(records) < 2:
        raise InputError(f'{origin} holds no list of records. Save it as pandas does with to_json(orient="records").')
    # The fullest record sets the order, so that leaving blanks out changes nothing.
    fullest = max(records, key=len)
    names = list(dict.fromkeys(itertools.chain(fullest, itertools.chain.from_iterable(records))))
    spellings = {fold(name): name for name in fullest}
    for name in names[len(fullest) :]:
        if twin := spellings.get(fold(name)):
            raise InputError(f"{origin} has the key {twin!r} in some records and {name!r} in others. Spell it alike.")
    check_columns(len(names), origin)
    check_values(len(records), len(names), origin)
    columns = ([record.get(name) for record in records] for name in names)
    return from_cells(origin, [name.strip() for name in names], columns, range(1, len(records) + 1))
