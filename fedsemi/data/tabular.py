"""Giving a table's columns their roles and types: label, client, numbers and text."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsemi.core.errors import InputError
from fedsemi.core.notes import Note
from fedsemi.data.dataset import Columns, Dataset, Labels, NumberColumn, Rows, TextColumn
from fedsemi.data.formats import read_table
from fedsemi.data.header import LANGUAGE_KEY
from fedsemi.data.labels import STRAY_FRACTION, numeric_labels, stray_fractions, text_labels
from fedsemi.data.limits import check_file
from fedsemi.data.numbers import MISSING, holds_numbers, read_numbers
from fedsemi.data.settings import Data
from fedsemi.data.table import NUMERAL, Table
from fedsemi.data.totals import refuse_named_totals, refuse_sums

_PURCHASE_ROW = re.compile(rb"\d+(,[01]){600}\s*")
# A spelling is taken for a slip if it has at most this share of the rows of its twin.
_MISSPELT_SHARE = 0.1
_LARGEST = float(np.finfo(np.float32).max)


def read_tabular(path: Path, data: Data) -> Dataset:
    check_file(path)
    with path.open("rb") as file:
        header = data.header and not _PURCHASE_ROW.fullmatch(file.readline(2000))
    label = data.label_column or ("label" if header else "1")
    wanted = [(data.language_column, LANGUAGE_KEY) if data.language_column else (label, "data.label_column")]
    if data.client_column:
        wanted.append((data.client_column, "data.client_column"))
    return tabular_dataset(read_table(path, wanted, header), data, label)


def tabular_dataset(table: Table, data: Data, label_name: str) -> Dataset:
    if data.language_column:
        return _language_dataset(table, data, table.find(data.language_column, LANGUAGE_KEY))
    label = table.find(label_name, "data.label_column")
    client = table.find(data.client_column, "data.client_column") if data.client_column else None
    dropped = {table.find(name, "data.drop_columns") for name in data.drop_columns}
    textual = {table.find(name, "data.text_columns") for name in data.text_columns}
    if label == client:
        raise InputError(f"data.client_column: {table.names[label]!r} is the label. Name another column.")
    refuse_named_totals(table, client)
    if client is not None and data.header:
        _refuse_second_header(table, label, client)
    features = [index for index in range(len(table.names)) if index not in dropped and index not in (label, client)]
    if not features:
        raise InputError(f"{table.origin} has no column left to learn from. Keep at least one feature.")
    for index in features:
        if not table.names[index]:
            raise InputError(
                f"{table.origin}, column {index + 1} has values and no name. Name it, or leave it out with "
                'data.drop_columns = [""].'
            )
    numbers = {
        index: values
        for index in (*features, label)
        if index not in textual and (values := _numbers_unless_text(table, index, data)) is not None
    }
    refuse_sums(table, numbers)

    notes: list[Note] = []
    titles = _titles(table, label)
    labels, classes = _labels(table, label, data, numbers.get(label), titles[label], notes)
    if classes and label not in numbers and label not in textual:
        _refuse_misspelt(table, label, labels, classes)
    owners, names = _owners(table, client, textual, titles, notes)
    columns: Columns = []
    for index in features:
        if index in numbers:
            columns.append(NumberColumn(titles[index], numbers[index]))
        else:
            codes, texts = table.categories(index)
            notes += _twin_notes(titles[index], texts)
            columns.append(TextColumn(titles[index], codes))
    return Dataset(columns, labels, classes, owners=owners, notes=tuple(notes), owner_names=names)


def _language_dataset(table: Table, data: Data, column: int) -> Dataset:
    client = table.find(data.client_column, "data.client_column") if data.client_column else None
    if client == column:
        raise InputError(f"data.client_column: {table.names[column]!r} is the text. Name another column.")
    if client is not None and data.header:
        _refuse_second_header(table, column, client)
    cells, textual = table.text(column), {table.find(name, "data.text_columns") for name in data.text_columns}
    table.refuse(column, pc.equal(cells, "").to_numpy(), "is no text. Fill it in, or delete the row.")
    notes: list[Note] = []
    owners, names = _owners(table, client, textual, _titles(table, column), notes)
    return Dataset([], np.zeros(len(table), np.float32), None, None, owners, tuple(notes), names, cells.to_pylist())


def _owners(
    table: Table, client: int | None, textual: set[int], titles: list[Note], notes: list[Note]
) -> tuple[Rows | None, tuple[str, ...]]:
    if client is None:
        return None, ()
    owners, names = _names(table, client, "names no client", titles[client], notes)
    if client not in textual:
        _refuse_misspelt(table, client, owners, names)
    return owners, tuple(names)


def _titles(table: Table, label: int) -> list[Note]:
    """What notes call the columns. If the label's name could be a label, the header may be a row of data."""
    name = table.names[label]
    if NUMERAL.fullmatch(name) or pc.any(pc.equal(table.text(label), name)).as_py():
        return [Note(f"#{index + 1}", own) for index, own in enumerate(table.names)]
    return [Note(own) for own in table.names]


def _numbers_unless_text(table: Table, column: int, data: Data) -> NDArray[np.float64] | None:
    """Stray text among numbers is a fault, and retypes nothing."""
    numbers = read_numbers(table, column, data.decimal, 'Set data.decimal to "." or ",".')
    if not holds_numbers(table, column, numbers):
        return None
    table.refuse(
        column,
        numbers.foreign,
        "is not a plain number, in a column of numbers. Keep the number alone or empty the cell, or list the "
        "column in data.text_columns or data.drop_columns.",
    )
    table.refuse(column, np.abs(numbers.values) > _LARGEST, "is too large. Correct or empty the cell.")
    return numbers.values


def _labels(
    table: Table, column: int, data: Data, numbers: NDArray[np.float64] | None, title: Note, notes: list[Note]
) -> tuple[Labels, tuple[str, ...] | None]:
    where = f"{table.origin}, column {table.names[column]!r}"
    if numbers is None:
        codes, names = _names(table, column, "is no label", title, notes)
        notes += [
            Note(
                "A label that reads like a missing value is a class.",
                f"The label {name!r} is a class, not a missing value.",
            )
            for name in names
            if name.lower() in MISSING
        ]
        return text_labels(codes, names, data, where)
    table.refuse(
        column,
        np.isnan(numbers),
        "is no label. Fill it in or delete the row; if it is a class, list the column in data.text_columns.",
    )
    table.refuse(column, stray_fractions(numbers, data), STRAY_FRACTION)
    return numeric_labels(numbers, data, where, indices=False)


def _names(table: Table, column: int, problem: str, title: Note, notes: list[Note]) -> tuple[Rows, list[str]]:
    """A column of class or client names. They are kept as written: 007 is not 7."""
    codes, names = table.categories(column)
    if "" in names:
        table.refuse(column, codes == names.index(""), f"{problem}. Fill it in, or delete the row.")
    notes += _twin_notes(title, names)
    return codes, names


def _refuse_misspelt(table: Table, column: int, codes: NDArray[np.number], names: Sequence[str]) -> None:
    """A rare spelling of a common name would be one more class or client. Single letters differ by case."""
    counts = np.bincount(codes.astype(np.int64))
    for twins in _twins(names):
        rare, common = sorted(twins, key=counts.__getitem__)
        if len(names[rare]) > 1 and counts[rare] <= _MISSPELT_SHARE * counts[common]:
            table.refuse(
                column,
                codes == rare,
                f"looks like {names[common]!r:.40}. Spell them alike; if they differ, list the column in "
                "data.text_columns.",
            )


def _twins(texts: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The places of texts like "Male" and "male", which may or may not mean the same."""
    seen: dict[str, int] = {}
    for index, text in enumerate(texts):
        first = seen.setdefault(unicodedata.normalize("NFKC", text).casefold().removesuffix("."), index)
        if first != index:
            yield first, index


def _twin_notes(title: Note, texts: list[str]) -> list[Note]:
    return [
        Note(
            f"Column {title.text!r} has texts that are spelt nearly alike, which are kept apart.",
            f"Column {title.worded(True)!r} has both {texts[one]!r:.40} and {texts[other]!r:.40}, "
            "which are kept apart.",
        )
        for one, other in itertools.islice(_twins(texts), 1)
    ]


def _refuse_second_header(table: Table, label: int, client: int) -> None:
    """In files that were joined end to end, its names would pass for a class and a client."""
    named = [pc.equal(table.text(column), table.names[column]).to_numpy() for column in (label, client)]
    table.refuse(label, np.logical_and(*named), "repeats the header. Delete the row.")
