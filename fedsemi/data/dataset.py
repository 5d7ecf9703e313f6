"""A data set as its source gives it, before it is divided."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Dataset:
    features: NDArray[np.float32]
    """One entry per row; images are channels × height × width."""
    labels: NDArray[np.int64] | NDArray[np.float32]
    """Class numbers, or continuous values."""
    classes: tuple[str, ...] | None
    """The classes' names; None for a continuous label."""
    test_rows: Rows | None = None
    """The rows that the source itself sets aside for testing."""
