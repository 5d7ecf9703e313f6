"""The `rank` tests: exact tests of a trade-off curve that need no calibration set.

With the k-th largest of n₀ absent scores as threshold, the true false-positive rate is U ~ Beta(k, n₀−k+1).
Given the threshold, the count t of present scores above it is binomial. So a claim TPR ≤ g(FPR) has the
p-value P[V ≤ g(U)], with V ~ Beta(t, n₁−t+1) independent of U.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import optimize, special

from fedsemi.core.claims import Curve
from fedsemi.stats import Floats
from fedsemi.stats.curves import Gaussian, Line

# Expectations over a Beta variable are taken on its normal scores, where the trapezoid rule is very accurate.
_NODES = np.linspace(-8, 8, 81)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()
_ONE_SIGMA = [35, 45]


@dataclass(frozen=True)
class RankTests:
    """One test per entry: `hits` of `others` scores lay beyond the `rank`-th most extreme of `pivots`."""

    rank: Floats
    pivots: Floats
    hits: Floats
    others: Floats

    @classmethod
    def of(cls, absent: Floats, present: Floats, rng: np.random.Generator) -> "RankTests":
        """The tests of both tails, from sorted scores."""
        tests = _tail(absent, present, rng) + _tail(-present[::-1], -absent[::-1], rng)
        return cls(*np.array(tests, dtype=float).T)

    @classmethod
    def perfect(cls, absent: int, present: int) -> "RankTests":
        """What an attack that never errs would give."""
        tests = [(k, n, m, m) for n, m in ((absent, present), (present, absent)) for k in _ranks(n)]
        return cls(*np.array(tests, dtype=float).T)

    def p_value(self, curve: Curve) -> float:
        """The smallest p-value, corrected for the number of tests."""
        return min(1.0, float(self.p_values(curve).min()) * len(self.rank))

    def p_values(self, curve: Curve) -> Floats:
        fpr, tpr = self._quantiles
        allowed = curve.power(fpr)
        # Integrate over the narrower of g(U) and V: the other's distribution function is smooth on that scale.
        over_fpr = np.ptp(allowed[:, _ONE_SIGMA], axis=1) < np.ptp(tpr[:, _ONE_SIGMA], axis=1)
        over_tpr = ~over_fpr
        (a, b), (c, d) = self._shapes
        integrand = np.empty_like(fpr)
        integrand[over_fpr] = special.betainc(c[over_fpr], d[over_fpr], allowed[over_fpr])
        # The upper tail, as the mirrored law's lower one: SciPy's betaincc is ten times slower.
        integrand[over_tpr] = special.betainc(b[over_tpr], a[over_tpr], 1 - curve.size(tpr[over_tpr]))
        return np.where(self.hits > 0, integrand @ _WEIGHTS, 1.0)

    def epsilon(self, delta: float, level: float) -> float:
        """The largest ε whose line is rejected."""
        return largest_rejected(lambda epsilon: self.p_value(Line(epsilon, delta)), level)

    def gaussian_epsilon(self, delta: float, level: float) -> float:
        """The ε of the largest μ whose Gaussian curve is rejected."""
        return Gaussian(largest_rejected(lambda mu: self.p_value(Gaussian(mu)), level)).epsilon(delta)

    @cached_property
    def _shapes(self) -> list[tuple[Floats, Floats]]:
        counts = ((self.rank, self.pivots), (np.maximum(self.hits, 1), self.others))
        return [(count[:, None], (total - count + 1)[:, None]) for count, total in counts]

    @cached_property
    def _quantiles(self) -> list[Floats]:
        return [special.betaincinv(a, b, special.ndtr(_NODES)) for a, b in self._shapes]


def largest_rejected(p_value: Callable[[float], float], level: float) -> float:
    """Where a p-value that rises with its argument reaches `level`; 0 if it starts above."""
    if p_value(0.0) >= level:
        return 0.0
    low, high = 0.0, 1.0
    while p_value(high) < level:
        low, high = high, 2 * high
    return float(optimize.brentq(lambda at: np.log(max(p_value(at), 1e-300) / level), low, high, xtol=1e-7))


def _ranks(size: int) -> list[int]:
    return [2 * 4**power for power in range(32) if 2 * 4**power <= size / 2]


def _tail(pivots: Floats, others: Floats, rng: np.random.Generator) -> list[tuple[int, int, int, int]]:
    tests = []
    for rank in _ranks(len(pivots)):
        threshold = pivots[-rank]
        pivots_above, pivots_tied = _above_and_tied(pivots, threshold)
        hits, tied = _above_and_tied(others, threshold)
        # Ties are broken by a uniform key on each score. Only the threshold's own key need be drawn.
        place = rank - pivots_above
        hits += int(rng.binomial(tied, rng.beta(place, pivots_tied - place + 1)))
        tests.append((rank, len(pivots), hits, len(others)))
    return tests


def _above_and_tied(ordered: Floats, value: float) -> tuple[int, int]:
    first, end = int(np.searchsorted(ordered, value, "left")), int(np.searchsorted(ordered, value, "right"))
    return len(ordered) - end, end - first
