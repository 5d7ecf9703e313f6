"""Scaling, imputation and category lists. All are fitted on the reference rows alone: fitted on the clients'
rows, they would tell about those rows outside the claim."""

import numpy as np
from numpy.typing import NDArray

from fedsemi.core.errors import InputError
from fedsemi.core.notes import Note
from fedsemi.data.dataset import Columns, Dataset, Features, Labels, NumberColumn, Rows, TextColumn
from fedsemi.data.limits import check_values
from fedsemi.data.settings import NAMED_SOURCES, Data

MAX_CATEGORIES = 100
_LEAST_PIXELS = 64
_NAMES_SHOWN = 12


def encode(dataset: Dataset, reference: Rows, data: Data) -> tuple[Features, Labels, list[Note]]:
    """The features and labels as the model gets them, and notes on what was done."""
    notes: list[Note] = []
    if dataset.texts:
        return np.empty((len(dataset.texts), 0), np.int64), dataset.labels, notes
    if isinstance(dataset.features, list):
        features: Features = _encode_columns(dataset.features, reference, data, notes)
        standardise = data.scale != "none"
    else:
        features, standardise = dataset.features, data.scale == "standard"
        # Integers may be tokens, which only the model can tell.
        if features.dtype == np.float32 or standardise:
            features = scaled(features, reference, data, notes)
    labels = dataset.labels
    if standardise and dataset.classes is None:
        labels = _standardised(labels, reference)
        notes.append(Note("The continuous label is standardised."))
    return features, labels, notes


def scaled(features: Features, reference: Rows, data: Data, notes: list[Note]) -> NDArray[np.float32]:
    """An array's values as real numbers."""
    values = features.astype(np.float32, copy=False)
    if data.scale == "standard":
        notes.append(Note("The features are standardised."))
        return _standardised(values, reference)
    if data.scale == "auto" and data.source not in NAMED_SOURCES and values[0].size >= _LEAST_PIXELS:
        sample = values[reference[:1000]]
        if sample.min() >= 0 and 128 <= sample.max() <= 255 and (sample == sample.round()).all():
            notes.append(Note("The features look like pixels of 0 to 255, and are divided by 255."))
            return values / np.float32(255)
    return values


def _standardised(values: NDArray[np.number], reference: Rows) -> NDArray[np.float32]:
    known = values[reference]
    mean, spread = known.mean(0, np.float64), known.std(0, np.float64)
    # What is constant on the reference rows is brought to the order of 1 all the same.
    spread = np.where(spread > 1e-12 * np.abs(mean), spread, np.maximum(np.abs(mean), 1))
    return ((values - mean.astype(values.dtype)) / spread.astype(values.dtype)).astype(np.float32, copy=False)


def _encode_columns(columns: Columns, reference: Rows, data: Data, notes: list[Note]) -> NDArray[np.float32]:
    numbers: list[tuple[Note, str]] = []
    texts: list[tuple[Note, str]] = []
    unused: list[tuple[Note, str]] = []
    # Each column with the categories that it keeps; a column of numbers has none.
    plan: list[tuple[NumberColumn | TextColumn, Rows]] = []
    for column in columns:
        if isinstance(column, TextColumn):
            kept = _common_categories(column.codes[reference])
            usable, detail = len(kept) > 0, f" ({len(kept)})"
        else:
            kept, missing = np.empty(0, np.int64), np.isnan(column.values)
            usable = not missing[reference].all()
            detail = f" ({missing.sum():,} missing)" if missing.any() else ""
        if usable:
            plan.append((column, kept))
            (texts if len(kept) else numbers).append((column.name, detail))
        else:
            unused.append((column.name, ""))
    if not plan:
        raise InputError(
            f"{data.source}: no column has a number or a repeated text in the {len(reference):,} reference "
            "rows. Add features, or raise data.reference."
        )
    for names, what in (
        (numbers, "Numbers, with the reference mean where missing"),
        (texts, "Text, with the categories that recur in the reference share"),
        (unused, "Left out, having no number or recurring text in the reference share"),
    ):
        if names:
            notes.append(Note(*(f"{what}: {_listed(names, show_data)}." for show_data in (False, True))))

    first = columns[0]
    rows = len(first.codes if isinstance(first, TextColumn) else first.values)
    starts = np.cumsum([0] + [max(len(kept), 1) for _, kept in plan])
    check_values(rows, int(starts[-1]), data.source)
    transposed = np.empty((starts[-1], rows), np.float32)
    for (column, kept), start in zip(plan, starts, strict=False):
        if isinstance(column, TextColumn):
            np.equal(kept[:, None], column.codes, out=transposed[start : start + len(kept)])
        else:
            transposed[start] = _encode_numbers(column.values, reference, data)
    return np.ascontiguousarray(transposed.T)


def _listed(columns: list[tuple[Note, str]], show_data: bool) -> str:
    more = f", and {len(columns) - _NAMES_SHOWN:,} more" if len(columns) > _NAMES_SHOWN else ""
    return ", ".join(name.worded(show_data) + detail for name, detail in columns[:_NAMES_SHOWN]) + more


def _common_categories(codes: Rows) -> Rows:
    """The commonest first, then by appearance, so that their spelling does not matter. A text that occurs
    once is an identifier or a remark."""
    distinct, first, counts = np.unique(codes, return_index=True, return_counts=True)
    order = np.lexsort((first, -counts))[:MAX_CATEGORIES]
    return distinct[order[counts[order] > 1]]


def _encode_numbers(values: NDArray[np.float64], reference: Rows, data: Data) -> NDArray[np.floating]:
    known = reference[~np.isnan(values[reference])]
    seen = values[known]
    filled = np.where(np.isnan(values), seen.mean(), values)
    binary = ((seen == 0) | (seen == 1)).all()
    return filled if binary or data.scale == "none" else _standardised(filled, known)
