"""Turning a source's labels into class numbers or continuous values."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedsemi.core.errors import InputError
from fedsemi.data.dataset import Labels, Rows
from fedsemi.data.limits import MAX_CLASSES
from fedsemi.data.settings import Data

STRAY_FRACTION = "is a fraction among classes. Correct it; for a continuous label, set data.classes = 0."
# A measured label has more fractions than this share of its rows.
_STRAY_SHARE = 0.1


def stray_fractions(values: NDArray[np.float64], data: Data) -> NDArray[np.bool_]:
    """The few labels that would turn classes into a continuous label."""
    fraction = values != np.round(values)
    if data.classes != 0 and 0 < fraction.sum() <= max(_STRAY_SHARE * len(values), 1):
        classes = len(np.unique(values[~fraction]))
        if classes > 1 and not _too_many(classes, len(values)):
            return fraction
    return np.zeros(len(values), bool)


def numeric_labels(
    values: NDArray[np.number], data: Data, where: str, indices: bool
) -> tuple[Labels, tuple[str, ...] | None]:
    """With `indices`, labels that could number a model's outputs keep their numbers."""
    if data.classes == 0 or (values != np.round(values)).any():
        return values.astype(np.float32), None
    distinct, codes = np.unique(values, return_inverse=True)
    _check_classes(len(distinct), len(values), where)
    if indices and distinct[0] >= 0 and distinct[-1] < MAX_CLASSES:
        return values.astype(np.int64), tuple(map(str, range(int(distinct[-1]) + 1)))
    return codes.astype(np.int64), tuple(str(int(value)) for value in distinct)


def text_labels(codes: Rows, names: Sequence[str], data: Data, where: str) -> tuple[Rows, tuple[str, ...]]:
    """Classes are numbered in alphabetical order."""
    if data.classes == 0:
        raise InputError(
            f"{where} holds text such as {names[0]!r:.40}, and regression needs numbers. "
            'Use model.kind = "softmax", or another label.'
        )
    _check_classes(len(names), len(codes), where)
    order = sorted(range(len(names)), key=names.__getitem__)
    return np.argsort(order)[codes], tuple(names[index] for index in order)


def _too_many(classes: int, rows: int) -> bool:
    return classes > MAX_CLASSES or (classes > 20 and classes > rows / 2)


def _check_classes(classes: int, rows: int, where: str) -> None:
    if classes < 2:
        raise InputError(f"{where} has one class only, so there is nothing to learn. Use another label.")
    if _too_many(classes, rows):
        raise InputError(
            f"{where} has {classes:,} classes in {rows:,} rows; the limit is {MAX_CLASSES:,}, and half the "
            'rows. For a continuous label, use model.kind = "linear" or data.classes = 0.'
        )
