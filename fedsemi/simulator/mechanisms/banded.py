"""Banded matrix factorisation (Choquette-Choo et al. 2023), in its Toeplitz form (McKenna 2024).

Every column of C has norm 1 and no more bands than the separation. A client's turns then meet in no row, and k of them
are k Gaussian releases.
"""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from fedsemi.core.errors import InputError
from fedsemi.core.mechanism import Memory
from fedsemi.core.settings import MAX_ROUNDS, Count, Table
from fedsemi.core.training import Training
from fedsemi.simulator.mechanisms.matrix import MatrixMechanism, lasting, running_sums
from fedsemi.stats import Floats

if TYPE_CHECKING:
    from torch import Tensor

# Each band is one more model in the server's memory and in every checkpoint. `blt` is for longer memories.
_MOST_DEFAULT_BANDS = 32
# A band that is this much smaller than the one before it, as a logarithm, is as good as absent.
_STEEPEST = -10.0


class BandedOptions(Table):
    bands: Annotated[Count, Field(le=MAX_ROUNDS)] | None = None
    """`banded`: the rounds over which an update is spread. At most `training.min_separation`, and by default that, up
    to 32."""


class Banded(MatrixMechanism):
    Options = BandedOptions

    @classmethod
    def defaults(cls, training: Training) -> dict[str, Any]:
        return {"bands": min(training.min_separation or 1, _MOST_DEFAULT_BANDS)}

    def check(self) -> None:
        super().check()
        if self.options.bands > self.separation:
            raise InputError(
                f"privacy.bands: the claim holds for at most training.min_separation = {self.separation} bands. "
                "Use no more, or remove the key."
            )

    @cached_property
    def coefficients(self) -> Floats:
        return _fitted(self.training.rounds, min(self.options.bands, self.training.rounds))

    @cached_property
    def scales(self) -> Floats:
        norms = np.sqrt(np.cumsum(self.coefficients**2))
        return np.pad(norms, (0, self.training.rounds - len(norms)), "edge")[::-1]

    def correlate(self, fresh: Tensor, round_: int, memory: Memory) -> Memory:
        for lag in range(1, len(memory) + 1):
            fresh.sub_(memory[f"lag{lag}"], alpha=float(self.coefficients[lag]))
        kept = [fresh, *(memory[f"lag{lag}"] for lag in range(1, len(memory) + 1))][: len(self.coefficients) - 1]
        return {f"lag{lag}": noise for lag, noise in enumerate(kept, 1)}


@lru_cache(maxsize=16)
def _fitted(rounds: int, bands: int) -> Floats:
    """Minimises the mean squared error of the running sums at a fixed ε."""
    from scipy import optimize
    from scipy.signal import correlate, lfilter

    def column(log_ratios: Floats) -> Floats:
        return np.exp(np.append(0, np.cumsum(log_ratios)))

    def log_error(log_ratios: Floats) -> tuple[float, Floats]:
        own = column(log_ratios)
        sums = running_sums(own, np.ones(1), rounds)
        weighted = lasting(rounds) * sums
        error, norm = weighted @ sums, own @ own
        # Raising coefficient j takes from the sums their own filtered copy, j rounds late.
        slopes = 2 * own / norm - 2 * correlate(weighted, lfilter(1, own, sums))[rounds - 1 :][:bands] / error
        return float(np.log(error * norm)), np.cumsum((slopes * own)[::-1])[::-1][1:]

    # The square root of the summing matrix. A column that never rises has an inverse that does not blow up.
    start = np.log(1 - 0.5 / np.arange(1, bands))
    if bands == 1:
        return column(start)
    bounds = [(_STEEPEST, 0.0)] * len(start)
    return column(optimize.minimize(log_error, start, jac=True, bounds=bounds, options={"maxiter": 100}).x)
