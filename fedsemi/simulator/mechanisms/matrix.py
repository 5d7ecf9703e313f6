"""What `blt` and `banded` share: the rounds' noise is C⁻¹z, for a lower-triangular C and independent Gaussian z.

Multiplying the releases by C gives Cx + z, so the whole run is one Gaussian release with the sensitivity of Cx.
Here C is a Toeplitz matrix whose columns are rescaled, and its longest column has norm 1.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fedsemi.core.claims import Guarantee
from fedsemi.core.errors import InputError
from fedsemi.core.mechanism import Mechanism, Memory, Release, Sums, Window
from fedsemi.stats import Floats
from fedsemi.stats.accounting import GaussianReleases

if TYPE_CHECKING:
    from torch import Tensor

    from fedsemi.core.rng import Rng

# The observer stops once all but this share of a round's squared signal is out. That costs 0.3% of the bound.
_UNHEARD = 0.005


class MatrixMechanism(Mechanism):
    samplings = ("cyclic",)
    correlated = True
    separates_turns = True
    # Whoever knows the other clients' updates can work out the earlier noise from the releases.
    secret_memory = False
    takes_extra_clients = True

    @property
    def coefficients(self) -> Floats:
        """The Toeplitz matrix's first column. It starts at 1, never rises, and is never negative."""
        raise NotImplementedError

    @property
    def scales(self) -> Floats:
        """For each round, what its column is divided by."""
        raise NotImplementedError

    def correlate(self, fresh: Tensor, round_: int, memory: Memory) -> Memory:
        """Turns `fresh` in place into this round's entry of the Toeplitz matrix's inverse times z."""
        raise NotImplementedError

    @property
    def separation(self) -> int:
        return self.training.min_separation or 1

    def check(self) -> None:
        if self.separation > (most := self.sampler.population // self.sampler.size):
            raise InputError(
                f"training.min_separation: with {self.sampler.size} of {self.sampler.population} clients in each "
                f"round, some must return after {most}. Use at most that, a smaller cohort, or more clients."
            )

    def notes(self) -> list[str]:
        return [f"The whole run's ε is for a client whose turns are {self.separation} or more rounds apart."]

    def release(self, sums: Sums, round_: int, memory: Memory, rng: Rng) -> Release:
        noise = rng.normal(*sums.vector.shape)
        memory = self.correlate(noise, round_, memory)
        sums.vector.add_(noise, alpha=self.noise_multiplier * self.clip_norm * float(self.scales[round_ - 1]))
        return Release(sums.vector.div_(self.divisor), memory)

    def worst_turns(self) -> list[int]:
        """As early and as close together as may be (Kalinin and Lampert 2024, Theorem 2)."""
        return list(range(1, self.training.rounds + 1, self.separation))

    def round_claims(self, round_: int) -> list[Guarantee]:
        return [self._claim([round_])]

    def run_claims(self) -> list[Guarantee]:
        return [self._claim(self.worst_turns())]

    def windows(self, round_: int) -> list[Window]:
        """This round's row of CᵀC holds all that the releases say about it."""
        reach, scales = self._reach, self.scales
        first, last = max(round_ - reach + 1, 1), min(round_ + reach - 1, self.training.rounds)
        column = self._column(round_)[first - 1 : last]
        row = (
            np.convolve(column[::-1], self.coefficients[: len(column)])[: len(column)][::-1] / scales[first - 1 : last]
        )
        squared_norm = float(column @ column)
        return [Window(first, tuple((row / squared_norm).tolist()), 1 / squared_norm)]

    @cached_property
    def _reach(self) -> int:
        heard = np.cumsum(self.coefficients**2)
        return int(np.searchsorted(heard, (1 - _UNHEARD) * heard[-1])) + 1

    def _column(self, round_: int) -> Floats:
        column = np.zeros(self.training.rounds)
        below = self.coefficients[: len(column) - round_ + 1]
        column[round_ - 1 : round_ - 1 + len(below)] = below / self.scales[round_ - 1]
        return column

    def _claim(self, turns: list[int]) -> Guarantee:
        """No entry of C is negative, so a client does worst to send the same update in each of its turns."""
        # Rounded, so that rounds with equal columns make one claim.
        sensitivity = round(float(np.linalg.norm(sum(map(self._column, turns)))), 12)
        return GaussianReleases(self.noise_multiplier / sensitivity, replace=self.replaces)


def running_sums(numerator: Floats, denominator: Floats, rounds: int) -> Floats:
    """The weights of z in the noise on the sum of updates, if the Toeplitz column is this ratio's power series."""
    from scipy.signal import lfilter

    return np.asarray(lfilter(denominator, numerator, np.ones(rounds)))


def lasting(rounds: int) -> Floats:
    """The share of the run's running sums in which each of those weights occurs."""
    return np.arange(rounds, 0, -1) / rounds
