"""Bounds from many canaries in one training run, each included by a fair coin."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from fedsemi.core.claims import Curve
from fedsemi.stats import Floats
from fedsemi.stats.curves import Gaussian
from fedsemi.stats.rank import largest_rejected

_GUESSED_SHARE = 0.03
_SMALLEST_P = 1e-15


@dataclass(frozen=True)
class Guesses:
    canaries: int
    guesses: int
    correct: int

    def p_value_of_line(self, epsilon: float, delta: float) -> float:
        """Steinke, Nasr and Jagielski 2023 (arXiv:2305.08846), Corollary 5.4."""
        if self.correct == 0:
            return 1.0
        shortfalls = np.arange(self.correct + 1)
        at_least = special.bdtrc(self.correct - shortfalls - 1, self.guesses, special.expit(epsilon))
        slope = ((at_least[1:] - at_least[0]) / shortfalls[1:]).max()
        return min(float(at_least[0] + 2 * self.canaries * delta * slope), 1.0)

    def margin(self, curve: Curve, level: float) -> float:
        """Mahloujifar, Melis and Chaudhuri 2024 (arXiv:2410.22235), Algorithm 3. Positive rejects the curve."""
        wrong = self.guesses - self.correct
        right_mass, wrong_mass = level * self.correct / self.canaries, level * wrong / self.canaries
        for fewer in range(self.correct - 1, -1, -1):
            needed = float(curve.size(np.asarray(min(right_mass, 1.0))))
            if needed <= wrong_mass:
                break
            right_mass += fewer / (self.guesses - fewer) * (needed - wrong_mass)
            wrong_mass = needed
        return right_mass + wrong_mass - self.guesses / self.canaries

    def epsilon(self, delta: float, level: float) -> float:
        return largest_rejected(lambda epsilon: self.p_value_of_line(epsilon, delta), level)

    def gaussian_epsilon(self, delta: float, level: float) -> float:
        if self.margin(Gaussian(0.0), level) <= 0:
            return 0.0
        mu = optimize.brentq(lambda mu: self.margin(Gaussian(mu), level), 0.0, 40.0, xtol=1e-9)
        return Gaussian(mu).epsilon(delta)

    def p_value(self, curve: Curve) -> float:
        """The smallest level at which the curve is rejected."""
        if self.margin(curve, 1.0) <= 0:
            return 1.0
        if self.margin(curve, _SMALLEST_P) > 0:
            return _SMALLEST_P
        at = optimize.brentq(lambda log_p: self.margin(curve, math.exp(log_p)), math.log(_SMALLEST_P), 0.0)
        return math.exp(at)


class CanaryScores:
    """Scores of the canaries of one run. They are not independent trials, so `rank` does not apply."""

    def __init__(self, scores: Floats, included: NDArray[np.bool_], seed: int = 0) -> None:
        self.absent, self.present = np.sort(scores[~included]), np.sort(scores[included])
        self.trials = len(scores)
        # The number of guesses depends on the number of canaries alone.
        tail = max(round(_GUESSED_SHARE * len(scores) / 2), 1)
        ranked = included[np.lexsort((np.random.default_rng(seed).random(len(scores)), scores))]
        self.guesses = Guesses(len(scores), 2 * tail, int((~ranked[:tail]).sum() + ranked[-tail:].sum()))

    def noiseless(self) -> "CanaryScores":
        included = np.arange(self.trials) < len(self.present)
        return CanaryScores(included.astype(np.float64), included)

    def epsilon(self, delta: float, level: float) -> float:
        return self.guesses.epsilon(delta, level)

    def gaussian_epsilon(self, delta: float, level: float) -> float:
        return self.guesses.gaussian_epsilon(delta, level)

    def ceiling(self, delta: float, level: float) -> float:
        return Guesses(self.trials, self.guesses.guesses, self.guesses.guesses).epsilon(delta, level)

    def p_value(self, curve: Curve) -> float:
        return self.guesses.p_value(curve)
