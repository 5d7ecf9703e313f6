"""What the auditor expects of a round's sum, knowing the scenario and its own data but no client's.

This guides the score alone. If it is off, the bound is weaker, never wrong.
"""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from fedsemi.core.gaussian import GaussianPair, Spectrum

# A direction in which the honest sum adds less than this share to the noise's variance is not worth tracking.
_NEGLIGIBLE = 0.003


@dataclass(frozen=True)
class RoundLaw:
    """With μ and Σ those of one clipped update, the honest sum has mean `honest`·μ and covariance
    `spread`·Σ + `mean_spread`·μμᵀ + `noise`·I."""

    honest: float
    spread: float
    mean_spread: float
    noise: float
    gain: float
    """From the server's mean update to the sum."""
    updates: float
    """How many updates the sum holds, with one in the canary's place."""
    canary_updates: float = 1.0
    """How often the canary is expected to enter the sum."""


@dataclass(frozen=True)
class Reference:
    """The clipped updates of mock clients, or of reference records, before one round."""

    mean: Tensor
    deviations: Tensor
    """From the mean. `covariance` takes over their memory."""
    largest_norm: float
    """Before clipping."""
    law: RoundLaw

    @cached_property
    def covariance(self) -> Spectrum:
        return Spectrum.of_rows(self.deviations.div_(max(len(self.deviations) - 1, 1) ** 0.5))

    @cached_property
    def honest_spread(self) -> Spectrum:
        """The honest sum's covariance over `law.spread`."""
        law = self.law
        spectrum = self.covariance.shrunk(len(self.deviations)).above(_NEGLIGIBLE * law.noise / law.spread)
        return spectrum.plus(self.mean * (law.mean_spread / law.spread) ** 0.5) if law.mean_spread else spectrum

    def pair(self, rounds: float = 1, noise_draws: float = 1, stand_in: bool = False) -> GaussianPair:
        """For the sum over `rounds` rounds. With `stand_in`, an honest update takes the absent canary's place."""
        spread = rounds * self.law.spread
        absent = spread + stand_in * self.law.canary_updates
        return GaussianPair(self.honest_spread, absent, spread, noise_draws * self.law.noise)
