"""The noise in a released step, as measured on replays that differ in their randomness alone."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedsemi.diagnosis.replayed import Layout, Vector

# As shares of a tensor's variance. Chance puts no coordinate below the first, and one in a hundred below the last.
_LOW_VARIANCES = (0.01, 0.12, 0.35)
# Groups of coordinates share one variance unless they differ from it by this many standard errors.
_STANDARD_ERRORS = 4.5
_TWIN_NEIGHBOURS = 4
_TWIN_DISTANCE = 1e-3


@dataclass(frozen=True)
class Noise:
    draws: Vector
    """Replays × coordinates, centred, with null updates from every client."""
    variance: Vector
    """Of each coordinate, and never below `floor`."""
    low: NDArray[np.bool_]
    """Coordinates with clearly less noise than the rest."""
    floor: float
    """The variance of rounding."""
    mean: Vector

    @classmethod
    def of(cls, steps: Vector, layout: Layout, rounding: float) -> "Noise":
        draws, floor, half = steps - steps.mean(0), rounding**2, len(steps) // 2
        overall = draws.var(0, ddof=1)
        typical = max(float(overall.mean()), floor)
        # Coordinates are picked on one half of the replays, and measured on the other.
        picked, measured = draws[:half].var(0, ddof=1), draws[half:].var(0, ddof=1)

        def pooled(variances: Vector, replays: int, usual: float) -> float:
            own, error = max(float(variances.mean()), floor), (2 / (len(variances) * (replays - 1))) ** 0.5
            return own if abs(np.log(own / usual)) > _STANDARD_ERRORS * error + 0.05 else usual

        variance = np.empty(layout.size)
        for place in (place for place in layout.places.values() if place.stop > place.start):
            of_tensor = pooled(overall[place], len(steps), typical)
            tiers = np.digitize(picked[place] / of_tensor, _LOW_VARIANCES)
            for tier in np.unique(tiers):
                variance[place][tiers == tier] = pooled(measured[place][tiers == tier], half, of_tensor)
        return cls(draws, variance, variance < 0.9 * typical, floor, steps.mean(0))

    @property
    def typical(self) -> float:
        """A standard deviation."""
        return float(self.variance.mean() ** 0.5)

    @property
    def absent(self) -> bool:
        return self.typical**2 <= 2 * self.floor

    @cached_property
    def kurtosis(self) -> float:
        """1.8 for uniform noise, 3 for Gaussian and 6 for Laplace."""
        return float(np.mean((self.draws**2 / self.variance) ** 2))

    @property
    def odd(self) -> bool:
        """Whether there is noise, and it is clearly not Gaussian."""
        # Centring shrinks the draws.
        return not self.absent and not 2.4 < self.kurtosis / (1 - 1 / len(self.draws)) ** 2 < 4.2

    @property
    def bounded(self) -> bool:
        """Whether its tails are short, so that a value past their end gives a canary away."""
        return self.odd and self.kurtosis < 3

    def heavy_tailed(self, direction: Vector) -> bool:
        """A sum over many coordinates is Gaussian."""
        return np.abs(direction).max() > 0.5 and self.kurtosis > 4.2

    def along(self, direction: Vector) -> float:
        """The standard deviation of a projection. The few draws overrule the variances only if far from them."""
        independent = float(direction**2 @ self.variance) ** 0.5
        seen = max(float((self.draws @ direction).std(ddof=1)), float(direction @ direction * self.floor) ** 0.5)
        return independent if 0.5 * independent < seen < 2 * independent else seen

    def twins(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Disjoint pairs of coordinates that receive the same draws, up to a factor."""
        sizes = np.linalg.norm(self.draws, axis=0)
        # Coordinates of a sparse release match by chance, where few replays move them.
        dense = (np.diff(self.draws, axis=0) != 0).mean(0) > 0.25
        noised = np.flatnonzero(dense & (sizes**2 > 100 * len(self.draws) * self.floor))
        units = (self.draws[:, noised] / sizes[noised]).T
        order = np.argsort(units[:, 0])
        free, pairs = np.ones(len(order), bool), []
        for gap in range(1, _TWIN_NEIGHBOURS + 1):
            near = np.linalg.norm(units[order[gap:]] - units[order[:-gap]], axis=1) < _TWIN_DISTANCE
            for place in np.flatnonzero(near):
                if free[place] and free[place + gap]:
                    free[[place, place + gap]] = False
                    pairs.append(sorted(noised[order[[place, place + gap]]]))
        first, second = np.array(pairs, np.intp).reshape(-1, 2).T
        return first, second


def unit(vector: Vector) -> Vector:
    return np.asarray(vector / (np.linalg.norm(vector) or 1.0))


def cosine(first: Vector, second: Vector) -> float:
    return float(unit(first) @ unit(second))
