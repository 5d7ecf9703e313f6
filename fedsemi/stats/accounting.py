"""What a mechanism claims: composed Gaussian releases, with or without Poisson sampling."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from fedsemi.core.claims import Curve, Guarantee
from fedsemi.core.errors import InputError
from fedsemi.stats.curves import Gaussian, Line, Profile

_FINE_GRID = 1e-4
_CURVE_POINTS = 200
# Any grid errs on the safe side, and the curve of a coarser one is the same to four digits.
_CURVE_COARSENESS = 10.0
# Less noise than this is lost when it is added to a sum in single precision.
_LEAST_NOISE = 1e-9
# Losses that spread wider overflow the accountant's grid. There is then so little noise that it hides next to nothing.
_WIDEST_SPREAD = 1e6


@dataclass(frozen=True)
class GaussianReleases:
    """`count` Gaussian releases, each of which includes the protected unit with probability `rate`."""

    noise_multiplier: float
    count: int = 1
    rate: float = 1.0
    replace: bool = False

    @property
    def unsampled(self) -> Gaussian:
        """Exact at rate 1, and a weaker guarantee than the true one below it."""
        if self.noise_multiplier < _LEAST_NOISE:
            raise InputError(
                f"privacy.noise_multiplier: {self.noise_multiplier:g} is lost in rounding. "
                f"Use at least {_LEAST_NOISE:g}, or 0 for no noise."
            )
        return Gaussian((2 if self.replace else 1) * math.sqrt(self.count) / self.noise_multiplier)

    def epsilon(self, delta: float, coarseness: float = 1.0) -> float:
        ceiling = self.unsampled.epsilon(delta)
        if self.rate >= 1:
            return ceiling
        if self._spread > _WIDEST_SPREAD:
            return min(self._bare_epsilon(delta), ceiling)
        return min(_sampled_epsilon(self, delta, coarseness), ceiling)

    def curve(self) -> Curve:
        if self.rate >= 1:
            return self.unsampled
        if self._spread > _WIDEST_SPREAD:
            return Line(0.0, self._chance_of_more_than(0))
        reach = min(max(self.epsilon(1e-10, _CURVE_COARSENESS), 1e-3), 60.0)
        epsilons = np.linspace(0, reach, _CURVE_POINTS)
        # The accountant returns the worse of adding and removing, so the curve holds in both tails.
        deltas = _loss_distribution(self, _CURVE_COARSENESS).get_delta_for_epsilon(epsilons)
        return Profile.of(epsilons, np.clip(deltas, 0, 1))

    @property
    def _mu(self) -> float:
        """Of one release."""
        return self.unsampled.mu / math.sqrt(self.count)

    @property
    def _spread(self) -> float:
        """Losses grow as 1/z², and with the number of releases."""
        return self._mu * (self._mu / 2 + 10) * math.sqrt(max(self.count * self.rate, 1.0))

    def _bare_epsilon(self, delta: float) -> float:
        """The unit is in at most `most` releases but for a chance that comes out of δ; those count unsampled."""
        most = bisect_left(range(self.count), True, key=lambda count: self._chance_of_more_than(count) < delta)
        return replace(self, count=most).unsampled.epsilon(delta - self._chance_of_more_than(most))

    def _chance_of_more_than(self, releases: int) -> float:
        from scipy import special  # Not at the top: checking a scenario imports this module.

        return float(special.betainc(releases + 1, self.count - releases, self.rate)) if releases < self.count else 0.0


@dataclass(frozen=True)
class EpsilonDelta:
    """A bare claim, which says nothing of any other δ."""

    claimed: float
    delta: float

    def epsilon(self, delta: float, coarseness: float = 1.0) -> float:
        if delta < self.delta:
            raise InputError(f"privacy.delta: the claim is for δ = {self.delta:g}, and says nothing of {delta:g}.")
        return self.claimed

    def curve(self) -> Curve:
        return Line(self.claimed, self.delta)


def worst(claims: Sequence[Guarantee], delta: float) -> Guarantee:
    """The claim with the largest ε. A coarse grid is enough to rank them."""
    if len(claims) == 1:
        return claims[0]
    return max(claims, key=lambda claim: claim.epsilon(delta, coarseness=20))


def noise_for(target: float, delta: float, claims_at: Callable[[float], Sequence[Guarantee]]) -> float:
    """The least noise multiplier, to within 0.1%, at which no claim spends more than `target`."""
    from scipy import optimize

    def solve(which: int, coarseness: float, start: float, step: float) -> float:
        def excess(log_noise: float) -> float:
            return claims_at(math.exp(log_noise))[which].epsilon(delta, coarseness) - target

        low = high = math.log(start)
        while excess(high) > 0:
            low, high = high, high + step
            if high > math.log(1e6):
                raise InputError(f"privacy.target_epsilon: no noise reaches {target}. Raise it.")
        while excess(low) <= 0:
            low, high = low - step, low
            if low < math.log(1e-3):
                raise InputError(f"privacy.target_epsilon: {target} needs next to no noise. Lower it, or use inf.")
        tolerance = 2e-4
        return math.exp(optimize.brentq(excess, low, high, xtol=tolerance) + tolerance)

    noise, settled = 1.0, {}
    while (which := _worst_index(claims_at(noise), delta)) not in settled:
        settled[which] = solve(which, 1.0, solve(which, 20.0, noise, 0.7), 0.02)
        noise = max(settled.values())
    return noise


def _worst_index(claims: Sequence[Guarantee], delta: float) -> int:
    return claims.index(worst(claims, delta))


@lru_cache(maxsize=4096)
def _sampled_epsilon(releases: GaussianReleases, delta: float, coarseness: float) -> float:
    return float(_loss_distribution(releases, coarseness).get_epsilon_for_delta(delta))


@lru_cache(maxsize=2)
def _loss_distribution(releases: GaussianReleases, coarseness: float) -> Any:
    """dp-accounting's pessimistic privacy loss distribution, as its PLD accountant builds it."""
    from dp_accounting import NeighboringRelation
    from dp_accounting.pld import privacy_loss_distribution

    # A grid that does not grow with the losses fills the memory.
    mu, spread = releases._mu, releases._spread
    finest = _FINE_GRID * max(1.0, spread / 40) * min(1.0, max(mu * 5, 0.01))
    # A hundredth of one release's deviation moves ε in its fifth digit, and the accountant is slow on finer grids.
    deviation = releases.rate * mu
    step = max(finest * coarseness, min(deviation / 100, 10 * finest))
    relation = NeighboringRelation.REPLACE_ONE if releases.replace else NeighboringRelation.ADD_OR_REMOVE_ONE
    single = privacy_loss_distribution.from_gaussian_mechanism(
        releases.noise_multiplier,
        sampling_prob=releases.rate,
        value_discretization_interval=step,
        neighboring_relation=relation,
    )
    return single.self_compose(releases.count) if releases.count > 1 else single
