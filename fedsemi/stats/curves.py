"""Trade-off curves: a claim says that no test has a true-positive rate above `power(false-positive rate)`.

Every curve here serves both tails, that is, it holds with the two worlds swapped too.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedsemi.stats import Floats

# From here the second term of δ moves ε by under a part in 10⁷, and a root finder would meet only rounding.
_LARGE_MU = 1e4


@dataclass(frozen=True)
class Line:
    """(ε, δ)-DP."""

    epsilon: float
    delta: float

    def power(self, fpr: Floats) -> Floats:
        return np.minimum(math.exp(min(self.epsilon, 700)) * fpr + self.delta, 1.0)

    def size(self, tpr: Floats) -> Floats:
        return np.maximum(tpr - self.delta, 0.0) * math.exp(-self.epsilon)


@dataclass(frozen=True)
class Gaussian:
    """μ-GDP (Dong, Roth and Su 2022): telling N(0, 1) from N(μ, 1)."""

    mu: float

    def power(self, fpr: Floats) -> Floats:
        from scipy import special  # Not at the top: checking a scenario imports this module.

        return special.ndtr(special.ndtri(fpr) + self.mu)

    def size(self, tpr: Floats) -> Floats:
        from scipy import special

        return special.ndtr(special.ndtri(tpr) - self.mu)

    def epsilon(self, delta: float) -> float:
        """The smallest ε with Φ(μ/2 − ε/μ) − e^ε·Φ(−μ/2 − ε/μ) ≤ δ."""
        from scipy import optimize, special

        mu = self.mu
        if mu > _LARGE_MU and delta > 0:
            return mu * (mu / 2 - float(special.ndtri(delta)))

        def excess(epsilon: float) -> float:
            second = epsilon + special.log_ndtr(-mu / 2 - epsilon / mu)
            return float(special.ndtr(mu / 2 - epsilon / mu) - math.exp(min(second, 0.0)) - delta)

        if mu <= 0 or excess(0.0) <= 0:
            return 0.0
        return float(optimize.brentq(excess, 0.0, mu * (mu / 2 + 40), xtol=1e-12))


@dataclass(frozen=True)
class Profile:
    """The lower envelope of many (ε, δ) claims, as the corners of a concave polygon."""

    fpr: Floats
    tpr: Floats

    @classmethod
    def of(cls, epsilons: Floats, deltas: Floats) -> "Profile":
        """Each claim bounds the power twice: by e^ε·u + δ, and by its mirror image 1 − e^−ε·(1 − δ − u)."""
        slopes = np.exp(np.concatenate([epsilons[::-1], -epsilons]))
        heights = np.concatenate([deltas[::-1], 1 - np.exp(-epsilons) * (1 - deltas)])
        lines: list[tuple[float, float, float]] = []  # slope, height, and the rate from which it is lowest
        for slope, height in zip(slopes, heights, strict=True):
            start = 0.0
            while lines:
                steeper, lower, since = lines[-1]
                start = (height - lower) / (steeper - slope) if steeper > slope else 0.0
                if start > since:
                    break
                lines.pop()
                start = 0.0
            if start < 1:
                lines.append((slope, height, start))
        corners = [(start, slope * start + height) for slope, height, start in lines]
        fpr, tpr = np.array([*corners, (1.0, lines[-1][0] + lines[-1][1])]).T
        return cls(fpr, tpr)

    def power(self, fpr: Floats) -> Floats:
        return np.minimum(np.interp(fpr, self.fpr, self.tpr), 1.0)

    def size(self, tpr: Floats) -> Floats:
        return np.interp(tpr, self.tpr, self.fpr)
