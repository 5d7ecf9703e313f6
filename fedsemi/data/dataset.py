"""A data set as its source gives it, before it is divided."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedsemi.core.notes import Note

Rows = NDArray[np.int64]
Features = NDArray[np.float32] | NDArray[np.int64]
Labels = NDArray[np.int64] | NDArray[np.float32]


@dataclass(frozen=True)
class NumberColumn:
    name: Note
    values: NDArray[np.float64]
    """NaN where missing."""


@dataclass(frozen=True)
class TextColumn:
    name: Note
    codes: Rows
    """Equal texts have equal codes."""


Columns = list[NumberColumn | TextColumn]


@dataclass(frozen=True)
class Dataset:
    features: Features | Columns
    """One entry per row, or a table's columns, which are encoded once the reference share is known."""
    labels: Labels
    """Class numbers, or continuous values."""
    classes: tuple[str, ...] | None
    """The classes' names; None for a continuous label."""
    test_rows: Rows | None = None
    """The rows that the source itself sets aside for testing."""
    owners: Rows | None = None
    """Each row's client, numbered from 0, where the source says."""
    notes: tuple[Note, ...] = ()
    """How the source was read, where a user might expect otherwise."""
    owner_names: tuple[str, ...] = ()
    texts: Sequence[str] = ()
    """For a language model, whose tokeniser makes the features and labels of them."""
