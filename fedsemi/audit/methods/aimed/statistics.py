"""What pairs prove of one step, and of many composed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedsemi.core.claims import Curve
from fedsemi.core.subject import Participation, Rate
from fedsemi.stats import participation as ways
from fedsemi.stats.certified import Pairs
from fedsemi.stats.composition import Steps, composed_epsilon, composed_p_value

# From the shift that nine pairs in ten stay under, none of a million falls by so many standard deviations.
_USUAL, _DEVIATIONS = 0.9, 7.0
# Of a shift: what single precision may take off, and what is allowed however few the dimensions are.
_ROUNDING, _MOST_SLACK = 0.01, 0.5


@dataclass(frozen=True)
class OneStep:
    pairs: Pairs

    @property
    def trials(self) -> int:
        return len(self.pairs)

    def epsilon(self, delta: float, level: float) -> float:
        return self.pairs.curve(level).epsilon(delta)

    def gaussian_epsilon(self, delta: float, level: float) -> None:
        return None

    def ceiling(self, delta: float, level: float) -> float:
        return self.pairs.ceiling(delta, level)

    def p_value(self, curve: Curve) -> float:
        return self.pairs.p_value(curve)


@dataclass(frozen=True)
class Composed:
    """It tests a claimed ε itself, where one step tests the claimed curve."""

    groups: Sequence[Steps]
    claimed_epsilon: float | None
    delta: float

    @property
    def trials(self) -> int:
        return sum(len(pairs) for group in self.groups for pairs in group.pairs)

    def epsilon(self, delta: float, level: float) -> float:
        return composed_epsilon(self.groups, delta, level)

    def gaussian_epsilon(self, delta: float, level: float) -> None:
        return None

    def ceiling(self, delta: float, level: float) -> None:
        return None

    def p_value(self, curve: Curve) -> float:
        return 1.0 if self.claimed_epsilon is None else composed_p_value(self.groups, self.claimed_epsilon, self.delta)


def is_steady(pairs: Pairs) -> bool:
    """Whether every pair's shift is as near the usual one as a Gaussian step of one size would leave it."""
    shifts, size = pairs.present - pairs.absent, pairs.dimensions
    # The noise's length varies by 1/√(2k), and a cosine that is large already gains less by about u²/k.
    slack = _DEVIATIONS / math.sqrt(2 * size) + _DEVIATIONS**2 / size + _ROUNDING
    usual = np.quantile(shifts, _USUAL)
    return bool(usual > 0 and shifts.min() >= (1 - min(slack, _MOST_SLACK)) * usual)


def in_a_round(taking_part: Participation, certain: bool = False) -> ways.Participation:
    """How the canary takes part in one round, which is one step of a composition."""
    client = _way(None if certain else taking_part.rate, taking_part.seen)
    if taking_part.in_one_step:
        return client
    return ways.Nested(client, taking_part.steps, _way(taking_part.step_rate, seen=False))


def _way(rate: Rate | None, seen: bool) -> ways.Participation:
    return ways.Certain() if rate is None else (ways.Seen if seen else ways.Hidden)(rate.hits, rate.draws)
