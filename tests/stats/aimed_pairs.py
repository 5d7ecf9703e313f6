"""Pairs of known mechanisms, for the tests of the aimed audit's statistics."""

import numpy as np
from scipy import stats

from fedsemi.stats.certified import Pairs
from fedsemi.stats.cosine import cosine_at, null_score
from fedsemi.stats.participation import Certain, Hidden
from fedsemi.stats.strata import Goal, plan_strata

DELTA = 1e-5
BOTH = Goal(steps=50, rate=0.1)


def gaussian_scores(rng, absent, mu, k, replayable=True):
    """The Gaussian mechanism's present scores, through the noise's length and its cosine with the canary."""
    cosine = cosine_at(absent if replayable else rng.normal(size=len(absent)), k)
    length = np.sqrt(rng.chisquare(k, len(absent)))
    return null_score((length * cosine + mu) / np.sqrt(length**2 + 2 * mu * length * cosine + mu**2), k)


def gaussian_pairs(seed, count=4000, mu=1.0, k=7850, goal=BOTH, delta=DELTA, replayable=True):
    rng = np.random.default_rng(seed)
    strata = plan_strata(count, delta, k, mu, goal)
    absent = strata.draw(0, rng.random(count))
    return Pairs(strata, absent, gaussian_scores(rng, absent, mu, k, replayable), k)


def sampled(rate, kind=Hidden, draws=10**9):
    return Certain() if rate == 1 else kind(round(rate * draws), draws)


def at_most(alarms, runs, rate):
    """A count that a method with this false-alarm rate passes 999 times in 1,000."""
    return alarms <= stats.binom.ppf(0.999, runs, rate)
