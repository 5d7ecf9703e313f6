"""What a claim is made of."""

from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Unit = Literal["client", "record"]
Covers = Literal["round", "run"]
# Global models; one client's messages; or each step of one client's optimiser.
Sees = Literal["models", "messages", "steps"]


class Curve(Protocol):
    """A trade-off curve that holds with the two worlds swapped too."""

    def power(self, fpr: NDArray[np.float64]) -> NDArray[np.float64]:
        """The highest true-positive rate that the claim allows."""

    def size(self, tpr: NDArray[np.float64]) -> NDArray[np.float64]:
        """The inverse: the lowest false-positive rate at which the claim allows this power."""


class Guarantee(Protocol):
    """What a mechanism claims. It must be hashable."""

    def epsilon(self, delta: float, coarseness: float = 1.0) -> float:
        """A `coarseness` above 1 allows a quicker, rougher figure."""

    def curve(self) -> Curve: ...
